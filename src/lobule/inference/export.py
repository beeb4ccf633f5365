"""A model as one ONNX graph, from uint8 pixels to scores."""

import io
import json
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import torch
from onnx import helper
from torch import Tensor, nn

from lobule.errors import UserError
from lobule.files import atomic_write
from lobule.inference.fusing import fuse_upsampling
from lobule.inference.model import Model
from lobule.inference.predictor import VIEWS, Predictor
from lobule.inference.runtimes import INPUT, onnx_runtime
from lobule.settings import PATCH_MULTIPLE
from lobule.tasks.arrays import flipped
from lobule.tasks.base import PatchTask

OPSET = 18
# One ONNX file holds 2 GB.
MOST_WEIGHTS = 4e8
TOLERANCE = 2e-3


class Scores(nn.Module):
    """The mean of some models' deployed scores over some flipped views, for the exporter to trace."""

    def __init__(self, models: Sequence[Model], views: Sequence[tuple[int, ...]]) -> None:
        super().__init__()
        self.models, self.views = nn.ModuleList(models), views

    def forward(self, pixels: Tensor) -> Tensor:
        models: Any = self.models
        if len(models) == len(self.views) == 1:
            return models[0].deployed(pixels)
        # All views go through each network as one batch, so that the graph holds that network once.
        batch = torch.cat([flipped(pixels, axes) for axes in self.views])
        total = torch.stack([model.deployed(batch) for model in models]).mean(0)
        each_view = total.reshape(len(self.views), -1, *total.shape[1:])
        turned_back = [
            flipped(each_view[number], [axis + 1 for axis in axes if total.ndim == 4])
            for number, axes in enumerate(self.views)
        ]
        return torch.stack(turned_back).mean(0)


def export_onnx(
    model: Model, path: Path, others: Sequence[Model] = (), flips: bool = False, folds_constants: bool = True
) -> None:
    """Write a model, or its mean with `others` and over flips, as ONNX. Raises `UserError` if it doesn't translate.

    The graph must give the scores of `lobule predict` on a batch of another shape than it was traced with.
    Without `folds_constants`, the graph's weights are the network's own, under their names.
    """
    name, plan, models = model.card.settings.name, model.card.plan, [model, *others]
    if not getattr(model.network, "exportable", True):
        raise UserError(f"{name} has steps that don't translate to ONNX. Use `lobule predict` or load_model.")
    if sum(weight.numel() for weight in model.parameters()) * len(models) > MOST_WEIGHTS:
        raise UserError(f"{name} has too many weights for one ONNX file. Use `lobule predict` or load_model.")
    fixed = isinstance(model.task, PatchTask)
    traced = (1, plan.patch, plan.patch, 3) if fixed else (1, 2 * PATCH_MULTIPLE, 2 * PATCH_MULTIPLE, 3)
    tried = (2, *traced[1:]) if fixed else (2, 3 * PATCH_MULTIPLE, 4 * PATCH_MULTIPLE, 3)
    sides = {} if fixed else {1: "height", 2: "width"}
    axes = {INPUT: {0: "batch"} | sides, "scores": {0: "batch"} | {axis + 1: s for axis, s in sides.items()}}
    pixels = np.random.default_rng(0).integers(96, 224, tried, np.uint8)
    graph, predictor = io.BytesIO(), Predictor([(each.card, each.runtime()) for each in models], flips)
    card = replace(model.card, thresholds=predictor.thresholds)
    try:
        # On a failure the exporter prints the whole graph, from C++ and whatever its `verbose` says.
        quiet = patch.object(torch._C, "_jit_onnx_log", lambda *_: None, create=True)
        with warnings.catch_warnings(action="ignore"), quiet, atomic_write(path) as aside:
            # The tracing exporter takes a second, where the newer one takes ten or more for every fold.
            torch.onnx.export(
                Scores(models, VIEWS if flips else VIEWS[:1]).eval(),
                (torch.zeros(traced, dtype=torch.uint8),),
                graph,  # type: ignore[arg-type]
                dynamo=False,
                do_constant_folding=folds_constants,
                opset_version=OPSET,
                input_names=[INPUT],
                output_names=["scores"],
                dynamic_axes=axes,
            )
            stored = onnx.load_from_string(graph.getvalue())
            fuse_upsampling(stored.graph)
            helper.set_model_props(stored, {"lobule": json.dumps(card.to_json())})
            aside.write_bytes(stored.SerializeToString())
            np.testing.assert_allclose(
                onnx_runtime(aside).scores(pixels), predictor.scores(pixels), atol=TOLERANCE
            )
    except OSError:
        raise
    # A user's network can fail to translate in many ways.
    except Exception as error:
        raise UserError(
            f"{name} doesn't translate to ONNX ({str(error).strip():.200}). Use `lobule predict` or load_model."
        ) from error

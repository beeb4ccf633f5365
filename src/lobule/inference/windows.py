"""Prediction over a slide, one window at a time."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from lobule.cohort.cases import Case
from lobule.cohort.probabilities import write_probabilities
from lobule.frame import Box, Window
from lobule.inference.model import Model
from lobule.settings import PATCH_MULTIPLE
from lobule.tasks.base import ShapeTask

BLOCK = 768


def predict_slide(
    model: Model,
    case: Case,
    probabilities: Path,
    wanted: Callable[[Window], bool] | None = None,
    side: int = BLOCK,
) -> pd.DataFrame:
    """Return the predicted shapes and write the probability map. Glass is skipped, and so is what isn't `wanted`.

    Each block is predicted with a margin of half a training patch, which is then discarded. Blocks and margins
    are multiples of the network's stride, so its pooling meets the same pixels wherever the seams fall.
    """
    plan = model.card.plan
    assert isinstance(model.task, ShapeTask)
    grid = case.extent.window(plan.scale.downsample(case.slide))
    decoder = model.task.decoder(plan, model.card.thresholds, grid)
    margin = PATCH_MULTIPLE * max(2, plan.patch // 2 // PATCH_MULTIPLE)
    classes = plan.class_map.names

    def blocks() -> Iterator[np.ndarray | None]:
        for column, row, block in grid.blocks(side):
            around, inner = grid.surroundings(Box(column, row, block.width, block.height), margin)
            if (wanted and not wanted(around)) or not case.has_tissue(around):
                yield None
                continue
            scores = model.scores(case.slide.read_window(around))
            decoder.add(column, row, scores, inner)
            yield scores[inner][..., : len(classes)]

    write_probabilities(probabilities, blocks(), side, grid, classes, case.slide.mpp)
    return decoder.finish()

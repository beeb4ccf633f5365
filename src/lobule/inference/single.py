"""One image through one model, for a notebook."""

from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import tifffile

from lobule.annotations import shape_table, write_shapes
from lobule.cohort.cases import Case, Reading
from lobule.cohort.manifest import Entry
from lobule.errors import UserError
from lobule.inference.card import ModelCard
from lobule.inference.chain import Chain
from lobule.inference.focus import Focus
from lobule.inference.predictor import Predictor
from lobule.inference.runtimes import Runtime, in_turn
from lobule.tasks.base import ImageTask, ObjectTask


def predict_image(
    card: ModelCard, runtime: Runtime, image: Any, mpp: float | None, shapes: Any
) -> pd.DataFrame:
    if isinstance(card.task, ObjectTask) and shapes is None:
        raise UserError(
            f"{card.settings.name} classifies given {card.task.label_kind}. Pass them as `shapes`."
        )
    with TemporaryDirectory() as scratch:
        if not isinstance(image, str | PathLike):
            tifffile.imwrite(Path(scratch, "image.tif"), _rgb(image), photometric="rgb")
            image, mpp = Path(scratch, "image.tif"), mpp or card.plan.scale.mpp
        if isinstance(shapes, pd.DataFrame):
            write_shapes(Path(scratch, "shapes.parquet"), shapes)
            shapes = Path(scratch, "shapes.parquet")
        entry = Entry("", Path(image).stem, Path(image), (Path(shapes),) if shapes else (), mpp=mpp)
        chain = Chain([Predictor([(card, in_turn(runtime))])], Focus(Case(entry, Reading(icc=card.icc))))
        if isinstance(card.task, ImageTask):
            entry = chain.labelled(entry)
            return pd.DataFrame(
                [{"label": entry.label, **{key: float(value) for key, value in entry.extra.items()}}]
            )
        found = list(chain.shapes()) or [shape_table([], [], origin="predicted")]
        return pd.concat(found, ignore_index=True)


def _rgb(image: Any) -> np.ndarray:
    pixels = np.asarray(image.convert("RGB") if hasattr(image, "convert") else image)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (3, 4) or not pixels.size:
        raise UserError(f"The image is {pixels.dtype} {pixels.shape}. Give uint8 RGB as (height, width, 3).")
    return pixels[..., :3]

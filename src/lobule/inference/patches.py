"""Prediction of a whole image's class, from the patches that cover it."""

from collections.abc import Iterator
from itertools import islice

import cv2
import numpy as np

from lobule.cohort.cases import Case
from lobule.errors import UserError
from lobule.inference.model import Model

PATCHES_AT_ONCE = 16


def classify_image(model: Model, case: Case) -> np.ndarray:
    """The task's scores, averaged over every patch with tissue, by its area, and over its half turn and flips."""
    patches, total, area = _patches(model, case), 0.0, 0
    while batch := list(islice(patches, PATCHES_AT_ONCE)):
        pixels, areas = (np.stack(part) for part in zip(*batch, strict=True))
        views = np.concatenate([pixels, pixels[:, ::-1], pixels[:, :, ::-1], pixels[:, ::-1, ::-1]])
        total += areas @ model.batch_scores(views).reshape(4, len(batch), -1).mean(axis=0)
        area += areas.sum()
    if not area:
        raise UserError(f"No tissue was found on {case.entry.image}, so it has no class. Remove its row.")
    return np.asarray(total / area)


def _patches(model: Model, case: Case) -> Iterator[tuple[np.ndarray, int]]:
    plan = model.card.plan
    for *_, block in case.extent.window(plan.scale.downsample(case.slide)).blocks(plan.patch):
        if case.has_tissue(block):
            # Mirrored to size, as in training.
            down, across = plan.patch - block.height, plan.patch - block.width
            margins = down // 2, down - down // 2, across // 2, across - across // 2
            yield (
                cv2.copyMakeBorder(case.slide.read_window(block), *margins, cv2.BORDER_REFLECT),
                block.width * block.height,
            )

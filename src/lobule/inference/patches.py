"""A patch classifier's scores at given places."""

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lobule.cohort.cases import Case
from lobule.errors import UserError
from lobule.frame import Box
from lobule.inference.focus import Focus
from lobule.inference.predictor import Predictor
from lobule.lanes import in_lanes

# Patches whose centres share a square of this side are cut from one read.
READ_SIDE = 1024
PIXELS_AT_ONCE = 2**17


def patch_scores(predictor: Predictor, case: Case, centres: np.ndarray, uncertainty: bool) -> np.ndarray:
    """(patch, channel) for level-0 centres (patch, 2). The image is mirrored at its edges, as in training."""
    side = predictor.plan.patch
    grid = case.extent.window(predictor.plan.scale.downsample(case.slide))
    middles = ((centres - grid[:2]) / grid.downsample).clip(0, [grid.width, grid.height])
    corners = np.floor(middles + 0.5).astype(int) - side // 2
    squares = (corners + side // 2) // READ_SIDE
    order = np.lexsort(squares.T)
    groups = np.split(order, np.flatnonzero(np.diff(squares[order], axis=0).any(axis=1)) + 1)
    at_once = max(1, PIXELS_AT_ONCE // (side**2 * len(predictor.views)))

    def predict(group: np.ndarray) -> np.ndarray:
        wanted = Box.around((*corners[group].min(axis=0), *corners[group].max(axis=0) + side))
        there = wanted.within(Box(0, 0, grid.width, grid.height))
        before, above, after, below = np.abs(np.subtract(wanted.corners, there.corners)).tolist()
        pixels = cv2.copyMakeBorder(
            case.slide.read_window(grid.part(*there)), above, below, before, after, cv2.BORDER_REFLECT
        )
        patches = sliding_window_view(pixels, (side, side, 3))[:, :, 0]
        batches = np.split(corners[group] - wanted[:2], range(at_once, len(group), at_once))
        return np.concatenate([predictor.scores(patches[xy[:, 1], xy[:, 0]], uncertainty) for xy in batches])

    return np.concatenate(list(in_lanes(predict, groups)))[np.argsort(order)]


def image_scores(predictor: Predictor, focus: Focus, uncertainty: bool) -> np.ndarray:
    """The mean over the patches with tissue that cover an image, by their areas."""
    case, plan = focus.case, predictor.plan
    grid = case.extent.window(plan.scale.downsample(case.slide))
    blocks = [block for *_, block in grid.blocks(plan.patch) if focus.touches(block)]
    if not blocks:
        raise UserError(f"No tissue was found on {case.entry.image}, so it has no class. Remove its row.")
    corners = np.array([block.corners for block in blocks])
    scores = patch_scores(predictor, case, (corners[:, :2] + corners[:, 2:]) / 2, uncertainty)
    return np.average(scores, axis=0, weights=[block.width * block.height for block in blocks])

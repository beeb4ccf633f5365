"""Choosing the regions of a cohort that are most worth correcting: those that are uncertain, and unlike each other."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd
import shapely

from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.manifest import Entry
from lobule.errors import UserError
from lobule.files import digest
from lobule.frame import Box
from lobule.inference.chain import Chain
from lobule.inference.predictor import Predictor
from lobule.inference.windows import InferenceRegion
from lobule.jobs.pool import Mapper

Item = TypeVar("Item")

LEAST_TISSUE = 0.5
# In the model's pixels. Nobody corrects more in one piece, and its shapes are held in memory.
SMALLEST_SIDE, LARGEST_SIDE = 32, 4096
THUMBNAIL_SIDE = 64


class Square(NamedTuple):
    """A part of a row's image that could be proposed."""

    entry: Entry
    box: Box


class Candidate(NamedTuple):
    """A square with what the model makes of it.

    Attributes:
        errors: How much the model expects to get wrong there, and `found` how much it finds.
        look: Numbers that are close for squares that look alike: their colours, and their counts of each class.
    """

    square: Square
    shapes: pd.DataFrame
    errors: float
    found: float
    look: np.ndarray


def free_squares(case: Case, side: float, reviewed: shapely.Geometry, most: int, seed: int) -> list[Square]:
    """Up to `most` squares of tissue that nobody has reviewed, in random order. `side` is in level-0 pixels."""
    extent, step = case.extent, max(1, round(side))
    x, y = (
        each.ravel()
        for each in np.mgrid[extent.x : extent.corners[2] : step, extent.y : extent.corners[3] : step]
    )
    corners = np.column_stack([x, y, x + step, y + step]).clip(max=extent.corners[2:] * 2)
    is_free = (corners[:, 2:] - corners[:, :2] >= np.minimum(step / 2, extent[2:])).all(axis=1)
    if case.slide.whole_slide:
        is_free &= case.tissue_shares(corners) >= LEAST_TISSUE
    corners = corners[is_free]
    if not reviewed.is_empty:
        # Shrunk, so that a square may lie right beside a reviewed one.
        shapely.prepare(reviewed)
        corners = corners[~shapely.intersects(reviewed, shapely.box(*(corners + np.array([1, 1, -1, -1])).T))]
    random = np.random.default_rng(int(digest(seed, case.entry.slide_id), 16))
    return [Square(case.entry, Box.around(each)) for each in random.permutation(corners)[:most].tolist()]


def checked_side(case: Case, downsample: float, patch: int, region_um: float | None) -> float:
    """A region's side in level-0 pixels: `region_um`, or else two of the model's patches."""
    side = region_um / case.slide.require_mpp() if region_um else 2 * patch * downsample
    if not SMALLEST_SIDE <= side / downsample <= LARGEST_SIDE:
        raise UserError(
            f"region_um={region_um} is {side / downsample:.0f} of the model's pixels. It must be from "
            f"{SMALLEST_SIDE} to {LARGEST_SIDE} of them."
        )
    return side


def in_turns(items: Iterable[Item], group: Callable[[Item], str], seed: int) -> list[Item]:
    """One item of each group, then the second of each, and so on. The groups' order is random."""
    groups = defaultdict(list)
    for item in items:
        groups[group(item)].append(item)
    turns = zip_longest(*(groups[name] for name in sorted(groups, key=lambda name: digest(seed, name))))
    return [item for item in chain.from_iterable(turns) if item is not None]


def predict_squares(
    predictors: Mapping[tuple[Path, ...], Predictor],
    reading: ReadOptions,
    share: Sequence[tuple[Square, tuple[Path, ...]]],
    mapper: Mapper,
) -> list[Candidate]:
    """Predict each square as an image of its own, by the models in the folders that come with it."""
    candidates = []
    for square, models in share:
        case, predictor = Case(replace(square.entry, region=square.box), reading), predictors[models]
        run = Chain([predictor], InferenceRegion(case, skips_glass=False), mapper=mapper)
        shapes = run.all_shapes()
        pixels = case.slide.thumbnail(THUMBNAIL_SIDE, square.box)[0].reshape(-1, 3)
        counts = shapes["label"].value_counts().reindex(predictor.plan.class_map.names, fill_value=0)
        look = np.concatenate([pixels.mean(axis=0), [pixels.std()], np.sqrt(counts.to_numpy(float))])
        errors, found = run.errors.get(0, np.zeros(2))
        candidates.append(Candidate(square, shapes, errors, found, look))
    return candidates


def most_worth_correcting(candidates: Sequence[Candidate], count: int) -> list[Candidate]:
    """The best `count`, the best first.

    A candidate is worth the errors that are expected in it. That falls the more it looks like one already chosen,
    and with each that its patient has already given.
    """
    if not candidates:
        return []
    looks = np.array([each.look for each in candidates])
    # Scaled so that two squares taken at random lie about 1 apart.
    looks = looks / (looks.std(axis=0).clip(min=1e-6) * np.sqrt(2 * looks.shape[1]))
    patients = np.array([each.square.entry.patient_id for each in candidates])
    # Where the model expects no error at all, variety decides.
    errors = np.array([each.errors for each in candidates]) + 1e-6
    novelty, given, chosen = np.ones(len(looks)), np.zeros(len(looks)), list[int]()
    for _ in range(min(count, len(candidates))):
        worth = errors * novelty / (1 + given)
        worth[chosen] = -1
        chosen.append(best := int(worth.argmax()))
        novelty = np.minimum(novelty, np.linalg.norm(looks - looks[best], axis=1))
        given += patients == patients[best]
    return [candidates[index] for index in chosen]

"""The steps of decoding against their libraries' own, and on tensors as a GPU runs them. All scores are synthetic."""

import cv2
import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage.measure import label
from skimage.segmentation import watershed

from lobule.annotations import ClassMap
from lobule.data.tiling import Scale
from lobule.frame import Window
from lobule.tasks import load_task
from lobule.tasks.decoding import Block
from lobule.tasks.plan import Plan
from lobule.tasks.points.decoding import find_peaks
from lobule.tasks.segmentation.decoding import pixel_classes
from lobule.tasks.segmentation.watershed import flood


def hills(seed, channels=1, side=96):
    noise = np.random.default_rng(seed).normal(size=(channels, side, side)).astype(np.float32)
    return 1 / (1 + np.exp(-12 * np.stack([cv2.GaussianBlur(each, (0, 0), 2.5) for each in noise])))


@pytest.mark.parametrize("seed", range(4))
def test_flooding_is_scikit_images_watershed(seed):
    (heights,) = hills(seed)
    seeds = ndimage.label(heights > 0.9)[0]
    mask = ndimage.binary_propagation(seeds > 0, mask=heights > 0.2)
    heights, seeds, mask = (np.pad(each, 1) for each in (heights, seeds, mask))
    found = flood(np.flatnonzero(mask), seeds[mask], heights[mask], mask.shape)
    assert len(set(found)) > 3
    assert (found == watershed(-heights, seeds, mask=mask)[mask]).all()


def test_a_pixels_class_is_the_likeliest_where_all_together_pass():
    scores = hills(0, 4) / 3
    assert (pixel_classes(list(scores), 0.6) == (scores.argmax(0) + 1) * (scores.sum(0) > 0.6)).all()


@pytest.mark.parametrize(
    ("name", "channels", "downsample"),
    [("segmentation", 3, 1), ("segmentation", 3, 2), ("points", 2, 1), ("boxes", 6, 1)],
)
def test_tensors_decode_to_the_shapes_that_arrays_do(name, channels, downsample):
    task, plan = load_task(name), Plan(name, ClassMap.build(["a", "b"]), Scale(0.5), 64, {"a": 9, "b": 9})
    scores = hills(1, channels)
    scores[:2] *= 0.5 if name != "boxes" else scores[:2] > 0.97
    scores[4:] += 5
    found = []
    for given in (scores, torch.from_numpy(scores)):
        decoder = task.decoder(plan, task.thresholds(None), Window(0, 0, 96, 96, downsample))
        shapes, rest = decoder.decode(Block(0, 0, np.s_[0:96, 0:96]), decoder.reduce(given))
        decoder.join(rest)
        shapes = decoder.joined(last=True) if shapes is None else shapes
        found.append([(row.label, row.geometry.wkt) for row in shapes.itertuples()])
    assert len(found[0]) > 10
    assert found[0] == found[1]


@pytest.mark.parametrize("levels", [1, 4, 50])
def test_flooding_flats_gives_each_seed_one_connected_piece(levels):
    heights = np.pad((hills(5)[0] * levels).round() / levels, 1)
    seeds, mask = np.pad(ndimage.label(hills(6)[0] > 0.95)[0], 1), np.pad(np.ones((96, 96), bool), 1)
    found = flood(np.flatnonzero(mask), seeds[mask], heights[mask], mask.shape).reshape(96, 96)
    assert found.min() == 1 and label(found, connectivity=1).max() == seeds.max() > 3


def test_expected_errors_are_those_that_calibrated_scores_make():
    plan = Plan("segmentation", ClassMap.build(["a", "b"]), Scale(0.5), 64, {"a": 9, "b": 9})
    decoder = load_task("segmentation").decoder(plan, {"foreground": 0.5}, Window(0, 0, 512, 512))
    chances = np.concatenate([hills(2, 1, 512), hills(3, 2, 512) ** 2])
    chances /= chances.sum(axis=0)
    truth = (np.random.default_rng(0).random((512, 512)) > chances.cumsum(axis=0)).sum(axis=0)
    wrong, found = decoder.expected_errors(Block(0, 0, np.s_[0:512, 0:512]), chances[1:], None)
    assert wrong == pytest.approx((truth != chances.argmax(axis=0)).sum(), rel=0.03)
    assert found == pytest.approx((truth > 0).sum(), rel=0.03)


def test_a_cell_is_doubtful_if_its_peak_is_low_or_its_class_unclear():
    plan = Plan("points", ClassMap.build(["a", "b"]), Scale(0.5), 64, {"a": 9, "b": 9})
    decoder = load_task("points").decoder(plan, {"peak": 0.2, "smoothing_um": 0.01}, Window(0, 0, 64, 64))
    scores = np.zeros((2, 64, 64), np.float32)
    # Sure; half as likely of the other class; low; and in the margin.
    scores[:, 10, [10, 20, 30, 60]] = [[0.8, 0.4, 0.3, 0.3], [0, 0.2, 0, 0]]
    errors = decoder.expected_errors(Block(0, 0, np.s_[0:48, 0:48]), scores, decoder.reduce(scores))
    assert errors == pytest.approx((0 + 1 / 3 + 1 / 4, 3))


def test_a_flat_map_is_one_cell_however_many_pixels_it_has():
    plan = Plan("points", ClassMap.build(["a"]), Scale(0.5), 64, {"a": 9})
    cells, heights = find_peaks(np.full((200, 256, 1), 0.5, np.float32), plan, 0.25)
    assert (cells.xy.tolist(), heights.tolist()) == ([[128, 100]], [pytest.approx(0.5)])

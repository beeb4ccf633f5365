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

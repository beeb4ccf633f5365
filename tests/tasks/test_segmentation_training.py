import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional

from lobule.annotations import IGNORE, ClassMap
from lobule.data.tiling import Scale
from lobule.frame import Window
from lobule.settings import Boundary, LossSettings
from lobule.tasks import load_task
from lobule.tasks.plan import Plan
from lobule.tasks.segmentation.labels import REACH, distance_maps
from lobule.tasks.segmentation.training import dice_loss

TASK = load_task("segmentation")
PLAN = Plan("segmentation", ClassMap.build(["duct"]), Scale(0.5), 64, {"duct": 20.0})


def touching_squares():
    objects = np.zeros((64, 64), np.int32)
    objects[10:30, 5:25], objects[10:30, 25:45], objects[34:54, 5:25] = 1, 2, 3
    classes = (objects > 0).astype(np.uint8)
    return objects, np.dstack([classes, *distance_maps(classes, objects)])


def test_gaps_are_ronnebergers_distances():
    objects, targets = touching_squares()
    eroded = [ndimage.binary_erosion(objects == number) for number in (1, 2, 3)]
    distances = np.sort([ndimage.distance_transform_edt(~mask) for mask in eroded], axis=0)
    expected = np.where(distances[0] > 0, np.minimum(distances[0] + distances[1], REACH), REACH)
    assert np.abs(targets[..., 2] - expected).max() < 1.5
    assert targets[20, 24, 2] == 3


def test_touching_objects_come_apart_by_their_cores():
    _, targets = touching_squares()
    scores = np.dstack([targets[..., 0], targets[..., 0] & (targets[..., 1] > 2)]).astype(np.float32)
    decoder = TASK.decoder(PLAN, TASK.thresholds(None), Window(100, 200, 64, 64))
    decoder.add(0, 0, scores, np.s_[0:64, 0:64])
    shapes = decoder.take(last=True)
    expected = [(105, 210, 125, 230), (125, 210, 145, 230), (105, 234, 125, 254)]
    assert np.abs(np.array([shape.bounds for shape in shapes["geometry"]]) - expected).max() <= 1
    assert set(shapes["origin"]) == {"predicted"}


def test_the_loss_is_weighted_cross_entropy_with_fading_auxiliary_outputs():
    targets = torch.tensor(touching_squares()[1])[None]
    main, auxiliary = torch.randn(2, 1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    loss = TASK.loss(PLAN, LossSettings(dice=0, boundary=Boundary.gaps, boundary_weight=10))
    weights = 1 + 10 * torch.exp(-(targets[..., 2].float() ** 2) / 50)
    each = functional.cross_entropy(auxiliary[:, :2], targets[..., 0].long(), reduction="none")
    added = loss([main, auxiliary], targets, 4) - loss([main], targets, 4)
    assert added.item() == pytest.approx(((each * weights).sum() / weights.sum() / 4).item(), rel=1e-3)


@pytest.mark.parametrize("boundary", Boundary)
def test_ignored_pixels_give_no_gradient(boundary):
    targets = torch.tensor(touching_squares()[1])[None]
    targets[:, :20, :, 0] = IGNORE
    logits = torch.zeros(1, 3, 64, 64, requires_grad=True)
    TASK.loss(PLAN, LossSettings(1, boundary, 5))([logits], targets, 1).backward()
    assert not logits.grad[..., :20, :].any()
    assert logits.grad[..., 20:, :].all()


def test_the_monitor_finds_the_threshold_unless_it_is_fixed():
    targets = torch.tensor(touching_squares()[1])[None]
    scores = (0.55 + 0.1 * targets[..., 0]).expand(1, 2, 64, 64)
    free, fixed = TASK.monitor(PLAN, None), TASK.monitor(PLAN, TASK.thresholds(0.2))
    for monitor in (free, fixed):
        monitor.update(scores, targets)
    assert free.best() == (1.0, {"foreground": 0.6})
    assert fixed.best() == (pytest.approx(2400 / (1200 + 4096)), {"foreground": 0.2})


def test_the_dice_term_is_monais():
    from monai.losses import DiceLoss

    predicted = torch.rand(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    true = (predicted.roll(1, 3) > torch.tensor([0.5, 0.9, 1.0]).view(1, 3, 1, 1)).float()
    expected = DiceLoss(batch=True, smooth_nr=1.0, smooth_dr=1.0)(predicted, true)
    torch.testing.assert_close(dice_loss(predicted, true), expected)

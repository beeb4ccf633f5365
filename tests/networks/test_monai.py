"""MONAI's networks and losses, by YAML alone."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from monai import losses

from lobule import UserError, api
from lobule.annotations import IGNORE, ClassMap
from lobule.data.tiling import Scale
from lobule.networks import build_network, run_network
from lobule.settings import Boundary, LossSettings
from lobule.tasks import load_task
from lobule.tasks.plan import Plan
from lobule.tasks.training import NamedLoss
from tests.cohorts import write_cohort
from tests.networks.test_contract import untrained

LEVELS = {"channels": [2, 4, 8], "strides": [2, 2]}
DYNAMIC = {
    "filters": [2] * 4,
    "kernel_size": [3] * 4,
    "strides": [1, 2, 2, 2],
    "upsample_kernel_size": [2] * 3,
}
# Their settings, and how many outputs each has in training.
DENSE = {
    "UNet": (LEVELS, 1),
    "AttentionUnet": (LEVELS, 1),
    "BasicUNetPlusPlus": ({"features": [2] * 6, "deep_supervision": True}, 4),
    "DynUNet": (DYNAMIC | {"deep_supervision": True, "deep_supr_num": 2}, 3),
    "SegResNetDS": ({"init_filters": 2, "dsdepth": 2}, 2),
    "FlexibleUNet": ({"backbone": "efficientnet-b0"}, 1),
}
CLASSIFIERS = {
    "DenseNet121": {"block_config": [1, 1], "growth_rate": 2},
    "SEResNet50": {"layers": [1, 1, 1, 1]},
    "EfficientNetBN": {"model_name": "efficientnet-b0"},
    "ResNet": {"block": "basic", "layers": [1] * 4, "block_inplanes": [2] * 4},
}
LOSSES = {
    **{
        f"{name}Loss": {}
        for name in (
            "Dice",
            "DiceCE",
            "DiceFocal",
            "GeneralizedDice",
            "GeneralizedDiceFocal",
            "Tversky",
            "Focal",
        )
    },
    **{f"{name}Loss": {} for name in ("HausdorffDT", "SoftclDice", "SoftDiceclDice", "MCC", "Boundary")},
    "AsymmetricUnifiedFocalLoss": {},
    "GeneralizedWassersteinDiceLoss": {"dist_matrix": [[0, 1], [1, 0]]},
    "NACLLoss": {"classes": 2, "dim": 2},
}
PLAN = Plan("segmentation", ClassMap.build(["duct"]), Scale(0.5), 32, {"duct": 20.0})


def network(name, arguments):
    return build_network({"_target_": f"monai.networks.nets.{name}", **arguments}, 5)


@pytest.mark.parametrize("name", DENSE)
def test_a_dense_network_gives_logits_of_the_images_size(name):
    built, image = network(name, DENSE[name][0]), torch.randn(2, 3, 32, 64)
    assert [output.shape for output in run_network(built, image)] == [(2, 5, 32, 64)] * DENSE[name][1]
    assert run_network(built.eval(), image)[0].shape == (2, 5, 32, 64)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_gives_a_logit_for_each_class(name):
    (logits,) = run_network(network(name, CLASSIFIERS[name]), torch.randn(2, 3, 32, 32))
    assert logits.shape == (2, 5)


def test_a_network_of_one_size_covers_a_larger_image_in_windows():
    pointwise, image, sizes = torch.nn.Conv2d(3, 2, 1), torch.randn(1, 3, 64, 96), set()
    expected = pointwise(image)
    pointwise.register_forward_pre_hook(lambda _, inputs: sizes.add(inputs[0].shape[2:]))
    torch.testing.assert_close(run_network(pointwise, image, side=32)[0], expected)
    assert sizes == {(32, 32)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"out_channels": 2}, "follows from the task"),
        ({"pretrained": True}, "whenever the saved model is opened"),
    ],
)
def test_what_lobule_decides_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        network("DenseNet121", arguments)


def test_a_function_is_never_run_even_if_it_is_monais():
    with pytest.raises(UserError, match=r"not a torch\.nn\.Module"):
        network("resnet18", {})
    with pytest.raises(UserError, match=r"not a torch\.nn\.Module"):
        NamedLoss({"_target_": "builtins.dict"}, 2)


@pytest.mark.parametrize("name", ["segresnet", "dynunet"])
def test_the_shipped_ones_score_a_pixel_alike_whatever_else_is_in_the_window(name):
    model = untrained(name)
    pixels = np.random.default_rng(0).integers(0, 256, (32, 512, 3), np.uint8)
    changed = pixels.copy()
    changed[:, 384:] = 255
    np.testing.assert_allclose(model.scores(pixels)[:, :64], model.scores(changed)[:, :64], atol=1e-6)


@pytest.mark.parametrize("name", LOSSES)
def test_ignored_pixels_give_no_gradient_under_any_loss(name):
    function = {"_target_": f"monai.losses.{name}", **LOSSES[name]}
    loss = load_task("segmentation").loss(PLAN, LossSettings(1, Boundary.gaps, 5, function=function))
    targets = torch.zeros(2, 32, 32, 4, dtype=torch.uint8)
    targets[:, 8:24, 8:24, 0], targets[:, :12, :, 0] = 1, IGNORE
    logits = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
    loss([logits], targets, 1).backward()
    assert logits.grad.isfinite().all()
    assert not logits.grad[..., :12, :].any()
    assert logits.grad[:, :2, 12:].any()


def test_a_loss_is_monais_own_on_the_reviewed_pixels():
    logits = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    classes, reviewed = logits.roll(1, 3).argmax(1), torch.arange(16).expand(2, 16, 16) < 10
    arguments = {"include_background": False, "to_onehot_y": True, "alpha": 0.3, "beta": 0.7}
    ours = NamedLoss({"_target_": "monai.losses.TverskyLoss", **arguments}, 3)(logits, classes, reviewed)
    theirs = losses.TverskyLoss(softmax=True, **arguments)(logits[..., :10], classes[:, None, :, :10])
    torch.testing.assert_close(ours, theirs)


def test_a_classifier_takes_a_loss_too():
    plan = Plan("classification", ClassMap.build(["a", "b"]), Scale(0.5), 32, {})
    function = {"_target_": "monai.losses.DiceCELoss", "lambda_dice": 0, "weight": [1, 1]}
    loss = load_task("classification").loss(plan, LossSettings(1, Boundary.gaps, 5, function=function))
    logits, true = torch.randn(6, 2, generator=torch.Generator().manual_seed(0)), torch.arange(6) % 2
    expected = torch.nn.functional.cross_entropy(logits, true)
    torch.testing.assert_close(loss([logits], true.view(6, 1, 1, 1) + 1, 1), expected)


def test_a_loss_for_something_else_is_refused():
    with pytest.raises(UserError, match="BoxGIoULoss can't compare logits"):
        NamedLoss({"_target_": "monai.losses.BoxGIoULoss"}, 2)


def test_a_network_and_a_loss_named_in_yaml_learn(study):
    (study / "conf/model").mkdir(parents=True)
    (study / "conf/model/mine.yaml").write_text(
        """# @package _global_
model:
  name: mine
  network: {_target_: monai.networks.nets.UNet, channels: [8, 8], strides: [1], norm: batch}
loss:
  function: {_target_: monai.losses.DiceFocalLoss, gamma: 1.0}
"""
    )
    given = {"model": "mine", "cohort": write_cohort(study / "data", 4), "folds": 2, "only_fold": 0}
    with pytest.raises(UserError, match="replaces cross-entropy and Dice"):
        api.train("loss.dice=2", **given)
    run = api.train("loss.function.gamma=2", **given, steps=50, lr=0.03, patch=64, batch_size=2)
    assert json.loads((run / "metrics.json").read_text())["dice"]["value"] > 0.85
    assert "monai.losses.DiceFocalLoss (gamma: 2)" in (run / "report.html").read_text()


def test_other_runs_do_not_import_monai():
    code = """
import pkgutil, sys, importlib, lobule.tasks, lobule.networks.imnet, lobule.training.network_learner
for module in pkgutil.walk_packages(lobule.tasks.__path__, "lobule.tasks."):
    importlib.import_module(module.name)
sys.exit("monai" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

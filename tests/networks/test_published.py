"""The papers' networks: their sizes, and the shortcuts that Lobule takes against the plain computation."""

import io
import itertools

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

from lobule.networks import build_network
from lobule.networks.nuclei_cnn import NucleiCNN
from lobule.networks.sccnn import SCCNN
from lobule.networks.tile_classifier import TileClassifier
from lobule.networks.tissue_unet import TissueUNet
from lobule.study import shipped
from tests.cohorts import settings

EXPERIMENTS = sorted(path.stem for path in shipped("conf").glob("experiment/*.yaml"))
# The authors' outputs, and the weights of their layer tables.
LAYER_TABLES = {
    "narayanan_tissue": (1, 771_825),
    "narayanan_imnet": (2, 500_467_430),
    "narayanan_micronet": (2, 456_257_958),
    "narayanan_drdin": (1, 801_169),
    "narayanan_sccnn": (4, 3_887_204),
    "li_nuclei": (2, 145_058),
    "mittal_vgg19": (3, 20_552_771),
    # torchvision's DenseNet-121 without its classifier, and the two heads.
    "wetstein_grader": (6, 6_953_856 + 1_055_750),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_experiment_composes_and_has_the_authors_weights(name):
    outputs, weights = LAYER_TABLES.get(name, (6, None))
    with torch.device("meta"):
        network = build_network(settings(f"experiment={name}").model.network, outputs)
    assert weights in (None, sum(weight.numel() for weight in network.parameters()))


def test_the_one_head_baseline_differs_only_in_its_loss():
    baseline = settings("experiment=wetstein_one_head")
    assert baseline.loss.agreement == 0
    assert baseline == settings("experiment=wetstein_grader", "loss.agreement=0")


@pytest.mark.parametrize("stride", [1, 2, 4])
def test_dense_nuclei_network_equals_classifying_patch_by_patch(stride):
    network, image = NucleiCNN(2, 4, norm=False, stride=stride).eval(), torch.randn(1, 3, 96, 96)
    convolutions = [layer for layer in network.layers if isinstance(layer, nn.Conv2d)]
    first, second, third, dense, output = (
        lambda features, conv=conv: functional.conv2d(features, conv.weight, conv.bias)
        for conv in convolutions
    )

    def classify(patch):
        features = functional.max_pool2d(first(patch), 3, 2).relu()
        features = functional.avg_pool2d(second(features).relu(), 3, 2)
        features = functional.avg_pool2d(third(features).relu(), 3, 2)
        return output(dense(features)).flatten()

    everywhere = network.layers(image)
    for y, x in itertools.product(range(36, 36 + 3 * stride, stride), (40, 40 + stride)):
        # 32 px, and real pixels where the authors' layers pad with zeros.
        expected = classify(image[..., y - 33 : y + 34, x - 33 : x + 34])
        assert torch.allclose(everywhere[0, :, y // stride, x // stride], expected, atol=1e-6)


@pytest.mark.parametrize("shift", [1, 3])
def test_the_neighbourhood_ensemble_is_the_mean_over_shifted_crops(shift):
    network, image = SCCNN(3, width=4, neighbourhood=shift).eval(), 30 * torch.randn(2, 3, 64, 64)
    together = network(image).exp()
    network.neighbourhood = 0
    shifts = itertools.product(range(-shift, shift + 1), repeat=2)
    each = torch.stack([network(image[..., 7 + y : 58 + y, 7 + x : 58 + x]).exp() for y, x in shifts])
    assert each.std(0).min() > 1e-4
    assert torch.allclose(together, each.mean(0), atol=1e-6)


def test_frozen_layers_and_their_statistics_stay_as_they_were():
    network = TileClassifier(3, "test_resnet", frozen=2).train()
    before = {name: value.clone() for name, value in network.state_dict().items()}
    network(torch.randn(4, 3, 48, 48)).square().sum().backward()
    torch.optim.AdamW(network.parameters(), weight_decay=10).step()
    kept = {
        name.rpartition(".")[0]
        for name, value in network.state_dict().items()
        if name.endswith(("weight", "running_mean")) and value.any() and value.equal(before[name])
    }
    assert kept == {f"encoder.conv1.{index}" for index in (0, 1, 3, 4)}


def test_nothing_is_frozen_at_random():
    network = TileClassifier(3, "test_resnet", weights="random", frozen=2)
    assert all(weight.requires_grad for weight in network.parameters())


@pytest.mark.parametrize("kind", [TissueUNet, NucleiCNN])
def test_windows_32_pixels_apart_agree_away_from_their_edges(kind):
    network, image = kind(2, width=2).eval(), torch.randn(1, 3, 32, 256)
    left, right = network(image[..., :224]), network(image[..., 32:])
    assert torch.allclose(left[..., 112:144], right[..., 80:112], atol=1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "build",
    [TissueUNet, NucleiCNN, SCCNN, lambda outputs: TileClassifier(outputs, "test_resnet", smallest=75)],
)
def test_an_exported_network_takes_other_sizes(build):
    network, file, image = build(3).eval(), io.BytesIO(), torch.randn(3, 3, 96, 128)
    axes = {"image": {0: "batch", 2: "height", 3: "width"}}
    torch.onnx.export(
        network, (torch.zeros(1, 3, 64, 64),), file, dynamo=False, input_names=["image"], dynamic_axes=axes
    )
    (exported,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"image": image.numpy()})
    np.testing.assert_allclose(exported, network(image).detach(), atol=1e-5)

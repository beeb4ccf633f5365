import pytest
import torch

from lobule import UserError
from lobule.networks import build_network
from lobule.report.methods import network_options
from lobule.training.optimizers import Muon

UNET = {"_target_": "lobule.networks.encoder_unet.EncoderUNet", "width": 8, "detail": True}
MEMBERS = {"first": UNET | {"encoder": "test_resnet"}, "second": UNET | {"encoder": "test_convnext"}}
ENSEMBLE = {"_target_": "lobule.networks.ensemble.Ensemble", "members": MEMBERS}


@pytest.mark.parametrize(("encoder", "added"), [("test_resnet", 0), ("test_convnext", 1), ("test_vit", 3)])
def test_the_levels_that_an_encoder_lacks_are_added_unless_it_is_frozen(encoder, added):
    network, image = build_network(UNET | {"encoder": encoder}, 3), torch.randn(2, 3, 64, 96)
    assert len(network.detail) == added
    logits = network(image)
    assert logits.shape == (2, 3, 64, 96)
    logits.square().mean().backward()
    assert all(weight.grad.any() for weight in network.detail.parameters())
    frozen = build_network(UNET | {"encoder": encoder, "frozen": True}, 3).eval()
    assert torch.equal(frozen.decode(frozen.encode(image), (64, 96)), frozen(image))


def test_added_levels_leave_the_names_of_the_other_weights_alone():
    plain, detailed = (
        build_network(MEMBERS["second"] | {"detail": detail}, 3).state_dict() for detail in (False, True)
    )
    assert all(detailed[name].shape == weight.shape for name, weight in plain.items())


def test_members_learn_from_their_own_patches_and_predict_together():
    network, image = build_network(ENSEMBLE, 3), torch.randn(4, 3, 64, 64)
    first, second = network.members.values()
    network(image)[:2].square().mean().backward()
    assert first.output.weight.grad.any()
    assert not second.output.weight.grad.any()
    with pytest.raises(UserError, match="batch_size"):
        network(image[:1])
    network.eval()
    assert torch.allclose(network(image), (first(image) + second(image)) / 2)


def test_the_methods_paragraph_names_the_members_encoders():
    text = network_options(ENSEMBLE)
    assert ("test_resnet" in text, "test_convnext" in text, "_target_" in text) == (True, True, False)


def test_muon_moves_a_pretrained_convnext_a_tenth_as_fast():
    network = build_network(ENSEMBLE, 3)
    layers = network.members["second"].encoder.stem_0, network.members["second"].output
    before = [layer.weight.detach().clone() for layer in layers]
    for weight in network.parameters():
        weight.grad = torch.ones_like(weight)
    Muon(network, 0.01, 0).step()
    moved = [(start - layer.weight).mean().item() for start, layer in zip(before, layers, strict=True)]
    assert moved == pytest.approx([0.001, 0.01], rel=1e-3)

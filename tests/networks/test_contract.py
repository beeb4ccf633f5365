import pytest
import timm
import torch
from safetensors.torch import save_file

from lobule import UserError, load_model
from lobule.annotations import ClassMap
from lobule.inference.model import Model, ModelCard
from lobule.networks import build_network
from lobule.networks.drdin import DRDIN
from lobule.networks.imnet import IMNet
from lobule.study import shipped
from lobule.tasks.plan import Plan
from lobule.tiles.scale import Scale
from tests.cohorts import discs, settings

MODELS = sorted(path.stem for path in shipped("conf").glob("model/*.yaml"))


def untrained(name, *overrides):
    chosen = settings(f"model={name}", *overrides).model
    plan = Plan(chosen.task, ClassMap.build(["duct", "nest"]), Scale(0.5), 64, {"duct": 20.0})
    return Model(ModelCard(chosen, plan, False, {"foreground": 0.4}, {"patients": [], "images": []}))


@pytest.mark.parametrize("name", MODELS)
def test_outputs_have_the_input_size_and_reach_every_weight(name):
    model = untrained(name)
    # ResNets start with some scales at zero, which would hide the layers behind them.
    for weight in model.parameters():
        weight.data += 0.01 * (weight == 0)
    outputs = model(torch.randint(256, (2, 64, 96, 3), dtype=torch.uint8))
    size = () if model.task.label_kind == "images" else (64, 96)
    assert {output.shape for output in outputs} == {(2, model.task.outputs(model.card.plan), *size)}
    sum(output.square().mean() for output in outputs).backward()
    assert [
        key for key, weight in model.named_parameters() if weight.grad is None or not weight.grad.any()
    ] == []


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_gives_the_same_scores_without_a_pickle(name, tmp_path):
    model, image = untrained(name).eval(), discs(0)[0][None]
    model.save(tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    assert {path.name for path in (tmp_path / "model").iterdir()} == {"model.json", "weights.safetensors"}
    assert loaded.card == model.card
    assert (loaded.batch_scores(image) == model.batch_scores(image)).all()


@pytest.mark.parametrize(("width", "weights"), [(8, 7_835_430), (16, 31_305_830), (64, 500_467_430)])
def test_published_imnet_has_the_weights_of_the_authors_layer_table(width, weights):
    with torch.device("meta"):
        network = IMNet(2, width, published=True)
        assert sum(weight.numel() for weight in network.parameters()) == weights
        assert [output.shape for output in network(torch.empty(1, 3, 512, 512))] == [(1, 2, 512, 512)] * 4


def test_the_other_published_networks_have_their_layer_tables_weights():
    with torch.device("meta"):
        networks = IMNet(2, 64, published=True, inception=False), DRDIN(1, norm=False)
    assert [sum(weight.numel() for weight in network.parameters()) for network in networks] == [
        456_257_958,
        801_169,
    ]


def test_a_model_file_can_name_only_a_network():
    with pytest.raises(UserError, match=r"not a torch\.nn\.Module"):
        build_network({"_target_": "builtins.dict"}, 2)


def test_a_damaged_or_newer_model_is_refused(tmp_path):
    untrained("imnet").save(tmp_path / "model")
    weights, card = tmp_path / "model" / "weights.safetensors", tmp_path / "model" / "model.json"
    weights.write_bytes(weights.read_bytes()[:1000])
    with pytest.raises(UserError, match="damaged"):
        load_model(tmp_path / "model")
    card.write_text(card.read_text().replace('"version": 1', '"version": 99', 1))
    with pytest.raises(UserError, match="newer Lobule"):
        load_model(tmp_path / "model")


def test_an_encoder_brings_its_weights_and_normalisation_from_a_file(tmp_path):
    source = timm.create_model("test_resnet")
    save_file(source.state_dict(), tmp_path / "lab.safetensors")
    encoder = "model.network.encoder=test_resnet"
    model = untrained("encoder_unet", encoder, f"model.network.weights={tmp_path}/lab.safetensors")
    model.load_pretrained()
    assert torch.equal(model.network.encoder.layer1[0].conv1.weight, source.layer1[0].conv1.weight)
    model.save(tmp_path / "model")
    (tmp_path / "lab.safetensors").unlink()
    assert (load_model(tmp_path / "model").mean.flatten() / 255).tolist() == pytest.approx(
        source.pretrained_cfg["mean"]
    )
    with pytest.raises(UserError, match="weights=random"):
        model.load_pretrained()


def test_another_encoders_file_is_never_a_silent_random_start(tmp_path):
    save_file({"unrelated": torch.zeros(1)}, tmp_path / "lab.safetensors")
    model = untrained("encoder_unet", f"model.network.weights={tmp_path}/lab.safetensors")
    with pytest.raises(UserError, match="it has no conv_stem"):
        model.load_pretrained()

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from lobule import UserError, load_model
from lobule.annotations import ClassMap
from lobule.data.tiling import Scale
from lobule.inference.export import export_onnx
from lobule.inference.model import Model, ModelCard
from lobule.networks import build_network
from lobule.study import shipped
from lobule.tasks.boxes.training import DetectorLoss
from lobule.tasks.plan import Plan
from tests.cohorts import settings

MODELS = sorted(
    path.stem
    for path in shipped("conf").glob("model/*.yaml")
    if settings(f"model={path.stem}").model.task not in ("tabular", "outcome")
)


def untrained(name, *overrides):
    chosen = settings(f"model={name}", *overrides).model
    plan = Plan(chosen.task, ClassMap.build(["duct", "nest"]), Scale(0.5), 64, {"duct": 20.0})
    return Model(ModelCard(chosen, plan, False, {"foreground": 0.4}, {"patients": [], "images": []}))


def training_outputs(model, image):
    if model.card.plan.task != "boxes":
        return model.network(image)
    targets = np.zeros((len(image), *image.shape[2:], 4), np.uint8)
    # An object for the anchors of each level.
    targets[0, :16, :16] = targets[0, 8:56, 40:88] = targets[1] = 1
    return model.network(image, *DetectorLoss().given_to_network(torch.from_numpy(targets)))


@pytest.mark.parametrize("name", MODELS)
def test_shapes_gradients_and_a_saved_copy(name, tmp_path, monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: pytest.fail("downloaded"))
    torch.manual_seed(0)
    model = untrained(name)
    task, channels = model.card.plan.task, model.task.outputs(model.card.plan)
    per_patch = task in ("classification", "grading")
    image = torch.randn(2, 3, *((48, 48) if per_patch else (64, 96)))
    shape = (2, channels) if per_patch else (2, channels, 64, 96)
    # ResNets start with some scales at zero, which would hide the layers behind them.
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.01 * (weight == 0)

    outputs = training_outputs(model, image)
    outputs = [outputs] if torch.is_tensor(outputs) else outputs
    assert {output.shape for output in outputs} == {() if task == "boxes" else shape}
    sum(output.square().mean() for output in outputs).backward()
    trainable = {key: weight for key, weight in model.named_parameters() if weight.requires_grad}
    assert trainable
    assert [key for key, weight in trainable.items() if weight.grad is None or not weight.grad.any()] == []

    model.eval().save(tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    assert {path.name for path in (tmp_path / "model").iterdir()} == {"model.json", "weights.safetensors"}
    shutil.rmtree(tmp_path / "model")
    assert loaded.card == model.card
    with torch.no_grad():
        assert model.network(image).shape == shape
        assert torch.equal(loaded.network(image), model.network(image))


def test_a_model_file_can_name_only_a_network():
    with pytest.raises(UserError, match=r"not a torch\.nn\.Module"):
        build_network({"_target_": "builtins.dict"}, 2)


def test_a_damaged_or_newer_model_is_refused(tmp_path):
    untrained("imnet").save(tmp_path / "model")
    weights, card = tmp_path / "model" / "weights.safetensors", tmp_path / "model" / "model.json"
    weights.write_bytes(weights.read_bytes()[:1000])
    with pytest.raises(UserError, match="damaged"):
        load_model(tmp_path / "model")
    card.write_text(json.dumps(json.loads(card.read_text()) | {"version": 99}))
    with pytest.raises(UserError, match="newer Lobule"):
        load_model(tmp_path / "model")


def test_another_encoders_file_is_never_a_silent_random_start(tmp_path):
    save_file({"unrelated": torch.zeros(1)}, tmp_path / "lab.safetensors")
    model = untrained("encoder_unet", f"model.network.weights={tmp_path}/lab.safetensors")
    with pytest.raises(UserError, match="it has no conv_stem"):
        model.load_pretrained()


class Untranslatable(torch.nn.Conv2d):
    def __init__(self, outputs):
        super().__init__(3, outputs, 1)

    def forward(self, image):
        return super().forward(image).erfinv()


def test_a_failed_export_says_why_and_prints_no_graph(tmp_path, capfd):
    model = untrained("imnet")
    model.network = Untranslatable(4)
    with pytest.raises(UserError, match=r"doesn't translate to ONNX.*erfinv"):
        export_onnx(model.eval(), tmp_path / "model.onnx")
    assert capfd.readouterr() == ("", "")

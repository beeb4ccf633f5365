"""Encoders from files, folders and the hub, with tiny random networks standing in for foundation models."""

import json
import shutil
from dataclasses import replace

import pytest
import timm
import torch
import yaml
from safetensors.torch import save_file

from lobule import UserError, load_model
from lobule.cli.overrides import jobs_for
from lobule.inference.model import Model
from lobule.settings import Settings
from lobule.settings_text import plain
from tests.cohorts import settings
from tests.networks.test_contract import untrained

OWN = [0.7, 0.58, 0.72], [0.21, 0.23, 0.18]
GIVEN = [0.1, 0.2, 0.3], [0.4, 0.5, 0.6]
GIVE = "model.mean=[0.1,0.2,0.3]", "model.std=[0.4,0.5,0.6]"
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
# Unlike the registry's networks of these names, so that they can't be built without their config.json.
ARGUMENTS = {"test_resnet": {"stem_width": 8}, "test_vit": {"depth": 3, "img_size": 32, "init_values": 1e-5}}


def publish(folder, architecture, normalisation=OWN):
    """Write a model in the layout of timm's repositories, and return its weights."""
    arguments = ARGUMENTS[architecture]
    weights = timm.create_model(architecture, num_classes=0, **arguments).state_dict()
    config = dict(zip(("mean", "std"), normalisation, strict=False))
    config |= {"input_size": [3, 32, 32], "fixed_input_size": architecture == "test_vit"}
    whole = {
        "architecture": architecture,
        "num_classes": 0,
        "model_args": arguments,
        "pretrained_cfg": config,
    }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(whole))
    save_file(weights, folder / "model.safetensors")
    return weights


def pretrained(name, *typed):
    (overrides,) = jobs_for(Settings, list(typed), multirun=False)
    model = untrained(name, *overrides)
    model.load_pretrained()
    return model.eval()


def normalisation(model):
    applied = [(values.flatten() / 255).tolist() for values in (model.mean, model.std)]
    recorded = model.card.settings.mean, model.card.settings.std
    assert applied == [pytest.approx(values) for values in recorded]
    return recorded


def has_weights(encoder, weights):
    first = next(value for value in weights.values() if value.ndim == 4)
    return any(torch.equal(first, value) for value in encoder.state_dict().values())


@pytest.fixture
def hub(study, monkeypatch):
    """Hugging Face's downloads, answered from a folder."""

    def download(repo_id, filename, **_):
        path = study / "hub" / repo_id / filename
        path.stat()
        return str(path)

    monkeypatch.setattr("timm.models._hub.hf_hub_download", download)
    return study / "hub"


@pytest.mark.parametrize(
    ("source", "architecture"),
    [("hf-hub:lab/tiny", "test_vit"), ("local-dir:hub/Müller (1)/tiny", "test_resnet")],
)
@pytest.mark.parametrize(
    "name", ["classifier", "encoder_unet", "densenet_grader", "resnet50", "ssd", "faster_rcnn"]
)
def test_every_network_takes_a_published_encoder_and_its_saved_model_needs_no_source(
    hub, name, source, architecture
):
    weights = publish(hub / source.partition(":")[2].removeprefix("hub/"), architecture)
    unfrozen = ["model.network.frozen=0"] if name == "resnet50" else []
    model = pretrained(name, f"model.network.encoder={source}", *unfrozen)
    assert has_weights(model.network.encoder, weights)
    model.save(hub.with_name("model"))
    shutil.rmtree(hub)
    saved, pixels = load_model(hub.with_name("model")), torch.randint(256, (1, 64, 64, 3), dtype=torch.uint8)
    assert normalisation(saved) == OWN
    with torch.no_grad():
        assert torch.equal(saved(pixels)[0], model(pixels)[0])


def test_a_bare_file_of_weights_is_refused_until_its_normalisation_is_given(study):
    weights = timm.create_model("test_vit").state_dict()
    save_file(weights, "lab.safetensors")
    # Another model's, as in a folder of downloads.
    (study / "config.json").write_text(
        json.dumps({"architecture": "resnet18", "mean": OWN[0], "std": OWN[1]})
    )
    recipe = "classifier", "model.network.encoder=test_vit", "model.network.weights=lab.safetensors"
    for given in ((), GIVE[:1]):
        with pytest.raises(UserError, match=r"lab.safetensors. Give model.mean=\[R,G,B\]"):
            pretrained(*recipe, *given)
    model = pretrained(*recipe, *GIVE)
    assert has_weights(model.network.encoder, weights)
    model.save(study / "model")
    (study / "lab.safetensors").unlink()
    assert normalisation(load_model(study / "model")) == GIVEN
    with pytest.raises(UserError, match="weights=random"):
        model.load_pretrained()


def test_a_file_brings_the_normalisation_beside_it_whatever_the_encoders_name(hub):
    publish(hub / "lab/tiny", "test_resnet", IMAGENET)
    weights = publish(hub / "tuned", "test_resnet")
    model = pretrained(
        "classifier",
        "model.network.encoder=hf-hub:lab/tiny",
        "model.network.weights=hub/tuned/model.safetensors",
    )
    assert has_weights(model.network.encoder, weights)
    assert normalisation(model) == OWN


def test_the_users_normalisation_outranks_the_weights_own(hub):
    publish(hub / "tiny", "test_resnet")
    recipe = "classifier", "model.network.encoder=local-dir:hub/tiny"
    assert normalisation(pretrained(*recipe, *GIVE)) == GIVEN
    assert normalisation(pretrained(*recipe, "model.mean=[0.75,0.62,0.75]")) == ([0.75, 0.62, 0.75], OWN[1])
    (hub.parent / "conf").mkdir()
    (hub.parent / "conf/config.yaml").write_text("model: {mean: [0.1, 0.2, 0.3], std: [0.4, 0.5, 0.6]}")
    assert normalisation(pretrained(*recipe)) == GIVEN


def test_a_configuration_without_a_normalisation_is_not_taken_for_imagenets(hub):
    publish(hub / "tiny", "test_resnet", ())
    with pytest.raises(UserError, match="Nothing says how images were normalised"):
        pretrained("classifier", "model.network.encoder=local-dir:hub/tiny")
    with pytest.raises(UserError, match=r"config\.json for the encoder hf-hub:lab/typo"):
        pretrained("classifier", "model.network.encoder=hf-hub:lab/typo")


def test_a_network_without_an_encoder_has_the_usual_normalisation_or_the_users(study):
    assert normalisation(pretrained("nuclei_cnn")) == ([0.75, 0.62, 0.75], [0.2, 0.2, 0.2])
    assert normalisation(pretrained("nuclei_cnn", *GIVE)) == GIVEN


@pytest.mark.parametrize("typed", ["model.mean=[123.7,116.3,103.5]", "model.mean=[0.5]", "model.std=[0,1,1]"])
def test_a_normalisation_in_other_units_is_refused(study, typed):
    with pytest.raises(UserError, match="three numbers"):
        settings(typed)


def test_an_ensembles_members_must_agree_and_are_saved_whole(hub):
    publish(hub / "first", "test_resnet")
    publish(hub / "second", "test_vit", IMAGENET)
    recipe = [
        "experiment=brca_m2c_best",
        "model.network.members.efficientnet.encoder=local-dir:hub/first",
        "model.network.members.convnext.encoder=local-dir:hub/second",
    ]
    card = untrained("drdin").card
    with pytest.raises(UserError, match="different normalisations"):
        Model(replace(card, settings=settings(*recipe).model)).load_pretrained()
    model = Model(replace(card, settings=settings(*recipe, *GIVE).model))
    model.load_pretrained()
    model.save(hub.with_name("model"))
    shutil.rmtree(hub)
    assert normalisation(load_model(hub.with_name("model"))) == GIVEN


def test_an_earlier_runs_experiment_is_repeated_with_the_normalisation_that_it_really_had(study):
    record = plain(settings("model=classifier", "model.mean=[0.75,0.62,0.75]"))
    (study / "now.yaml").write_text(yaml.safe_dump(record))
    del record["check_alignment"]
    (study / "earlier.yaml").write_text(yaml.safe_dump(record))
    assert settings("experiment=now.yaml").model.mean == [0.75, 0.62, 0.75]
    assert settings("experiment=earlier.yaml").model.mean == []

"""The models that come with Lobule, with no network to download from."""

import shutil

import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image

from lobule import UserError, api, load_model, open_slide, read_annotations
from lobule.commands.train import open_learner
from lobule.inference.runs import open_runtime
from lobule.study import PRETRAINED, pretrained_names, run_folder, shipped
from tests.cohorts import discs, read_csv, settings, write_cohort, write_outlines
from tests.inference.models import saved


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: pytest.fail("downloaded"))


def test_both_fit_in_twenty_megabytes_and_have_a_card():
    assert pretrained_names() == ["breast_cells", "breast_nuclei"]
    assert sum(path.stat().st_size for path in shipped(PRETRAINED).glob("breast_*/*")) < 20e6
    for name in pretrained_names():
        assert "## Limits" in (run_folder(name) / "MODEL_CARD.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", pretrained_names())
def test_the_graph_reads_the_weights_beside_it(name):
    pixels, model = discs(0)[0][None], load_model(name)
    assert open_runtime(run_folder(name), "cpu").scores(pixels) == pytest.approx(
        model.batch_scores(pixels), abs=1e-4
    )
    assert model.card.settings.network == settings(f"model={name}").model.network


def test_a_run_of_that_name_wins_but_a_folder_of_predictions_does_not(study):
    (study / "breast_cells").mkdir()
    assert run_folder("breast_cells").parent == shipped(PRETRAINED)
    assert run_folder(saved(study / "breast_nuclei", "ducts").name).resolve() == study / "breast_nuclei"


def test_the_nuclei_of_synthetic_images_are_scored_and_exported(study):
    out = api.evaluate(run="breast_nuclei", cohort=write_cohort(study, 2))
    assert pd.read_json(out / "metrics.json")["dice"]["value"] > 0.85
    assert read_csv(out / "predictions/cohort.csv")["model"][0] == "breast_nuclei"
    card = api.export(run="breast_nuclei").with_name("MODEL_CARD.md").read_text(encoding="utf-8")
    assert "Naylor" in card and card.count("## Running it") == 1


def test_fine_tuning_takes_the_network_and_the_order_of_its_classes(study):
    write_cohort(study, 4, annotations=lambda number: f"{number}.geojson")
    classes = ("lymphocyte", "epithelial", "stromal")
    for number in range(4):
        marks = [
            (name, shapely.Point(16 + 32 * place, 16 + 32 * place)) for place, name in enumerate(classes)
        ]
        write_outlines(study / f"{number}.geojson", marks)
    learner = open_learner(
        settings("start_from=breast_cells", "folds=2", "steps=1", "patch=64", "batch_size=2")
    )
    pixels, start = discs(9)[0][None], learner.module(learner.folds[0]).model.eval()
    start.card.shares = (original := load_model("breast_cells")).card.shares
    assert learner.classes == classes
    assert start.batch_scores(pixels) == pytest.approx(original.batch_scores(pixels), abs=1e-6)
    tuned = learner.fit(learner.folds[0], study / "work", lambda _: None)
    assert set(tuned.card.seen["images"]) > set(original.card.seen["images"])


def test_both_agree_on_a_real_section_and_know_their_training_images(study, public_data):
    section = open_slide(next(public_data.glob("breast_section/*.tif")))
    Image.fromarray(section.read(3000, 6000, 256, 256, mpp=0.5)).save("field.png")
    out = api.predict(run=pretrained_names(), images="field.png", mpp=0.5, flips=False).parent
    shapes = read_annotations(out / "field.geojson").shapes
    nuclei, cells = (shapes["geometry"][(shapes["label"] == "nucleus") == wanted] for wanted in (True, False))
    assert len(cells) > 40
    assert np.mean(shapely.intersects(shapely.union_all(nuclei), cells)) > 0.9
    assert 0 < float(read_csv(out / "measurements.csv")["uncertainty"][0]) < 0.6
    shutil.copy(min(public_data.glob("brca_m2c/images/*.png")), "known.png")
    with pytest.raises(UserError, match="was trained on patient known"):
        api.predict(run="breast_cells", images="known.png", mpp=0.5)

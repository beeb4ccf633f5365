"""Classification at points and in outlines, the border class, and frozen encoders."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
import torch
from PIL import Image
from sklearn.metrics import cohen_kappa_score, f1_score, roc_auc_score

from lobule import api, load_model
from lobule.annotations import ClassMap
from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.manifest import Entry
from lobule.data.sampling import UNCHANGED, PatchSampler
from lobule.data.tiling import Scale
from lobule.frame import Window
from lobule.networks.classifier import Classifier
from lobule.tasks import load_task
from lobule.tasks.plan import Plan
from lobule.training.preparation import prepare
from tests.cohorts import settings, write_cohort, write_outlines

ENCODER = ["model.network.encoder=test_resnet", "model.network.weights=random"]


def values(out):
    return {name: metric["value"] for name, metric in json.loads((out / "metrics.json").read_text()).items()}


def halves(shapes, patients=4):
    """Images that are dark left of x = 200."""
    for number in range(patients):
        pixels = np.random.default_rng(number).integers(200, 220, (300, 500, 3), np.uint8)
        pixels[:, :200] -= np.uint8([130, 170, 90])
        pixels[:, 200:, 1] -= 40
        Image.fromarray(pixels).save(f"{number}.png")
    write_outlines(Path("shapes.geojson"), shapes)
    rows = [(n, f"{n}.png", "shapes.geojson", 0.5) for n in range(patients)]
    pd.DataFrame(rows, columns=["patient_id", "image", "annotations", "mpp"]).to_csv(
        "cohort.csv", index=False
    )


def patches(*overrides):
    prepared = prepare(Path("cohort.csv"), settings("folds=2", *overrides))
    placing = prepared.task.placing(prepared.plan)
    return PatchSampler(list(prepared.tiles.values()), prepared.plan.patch, UNCHANGED, True, placing).batch(
        200, [0]
    )


AREAS = [("dark", shapely.box(0, 0, 200, 300)), ("pale", shapely.box(200, 0, 500, 300))]


def test_tiles_of_any_size_lie_wholly_in_their_outline(study):
    halves(AREAS)
    pixels, targets = patches("model=resnet50", "patch=48", "largest_tile=4")
    dark = (pixels[..., 1] < 128).mean(axis=(1, 2))
    assert np.abs(dark - (targets[:, 0, 0, 0] == 1)).max() <= 1 / 48


def test_a_cells_patch_is_centred_on_it(study):
    halves([("near", shapely.Point(190.5, 150.5)), ("far", shapely.Point(225.5, 20.5))])
    pixels, targets = patches("model=sccnn")
    edges = (pixels[:, 32, :, 1] < 128).sum(axis=1)
    assert np.abs(edges - np.where(targets[:, 0, 0, 0] == 1, 32 - 25, 32 + 10)).max() <= 2


def test_a_tile_classifier_learns_and_is_scored_over_its_map(study):
    halves(AREAS)
    run = api.train(
        "model=resnet50",
        *ENCODER,
        "augment.stain=0",
        cohort="cohort.csv",
        folds=2,
        only_fold="0",
        steps=80,
        patch=32,
        batch_size=8,
        lr=0.005,
    )
    # The tiles from x = 192 to 224 are a quarter dark, and can be only one class.
    assert 1 - 24 / 500 - 0.01 < values(run)["accuracy"] < 1 - 8 / 500 + 0.01
    again = api.evaluate(
        cohort="cohort.csv", predictions=run / "predictions/cohort.csv", task="classification"
    )
    assert values(again) == pytest.approx(values(run))


def test_scores_at_points_are_scikit_learns_and_a_missing_cell_is_wrong(study):
    random = np.random.default_rng(0)
    spots = shapely.points(np.mgrid[10:490:20, 10:290:40].reshape(2, -1).T)
    true, chance = random.integers(2, size=len(spots)), random.random(len(spots)).round(2)
    chance = (chance + 0.4 * true) / 1.4
    halves(list(zip(np.array(["a", "b"])[true], spots, strict=True)), patients=1)
    Path("theirs.csv").write_text("patient_id,image,annotations\n0,0.png,theirs.geojson\n")

    def scored(count):
        called = list(zip(np.array(["a", "b"])[(chance > 0.5).astype(int)], spots, strict=True))[:count]
        collection = json.loads(write_outlines(Path("theirs.geojson"), called).read_text())
        for feature, p in zip(collection["features"], chance, strict=False):
            feature["properties"]["measurements"] = {"p_b": p}
        Path("theirs.geojson").write_text(json.dumps(collection))
        return values(api.evaluate(cohort="cohort.csv", predictions="theirs.csv", task="classification"))

    assert scored(None)["auc"] == pytest.approx(roc_auc_score(true, chance), abs=2e-3)
    called = np.where(np.arange(len(true)) < 100, chance > 0.5, 2)
    fewer = scored(100)
    assert fewer["f1"] == pytest.approx(f1_score(true, called, labels=[0, 1], average="macro"))
    assert fewer["kappa"] == pytest.approx(cohen_kappa_score(true, called))


def test_froc_counts_false_points_per_square_millimetre(study):
    cells = [shapely.Point(20 * n + 10, 10) for n in range(10)]
    halves([("cell", cell) for cell in cells], patients=1)
    # The image is 0.0375 mm², so one false point is 27 per mm², and two are 53.
    found = [(cell, 0.9) for cell in cells[:5]] + [(cell, 0.5) for cell in cells[5:8]] + [(cells[8], 0.2)]
    found += [(shapely.Point(100, 100), 0.7), (shapely.Point(200, 100), 0.3)]
    collection = json.loads(
        write_outlines(Path("theirs.geojson"), [("cell", p) for p, _ in found]).read_text()
    )
    for feature, (_, score) in zip(collection["features"], found, strict=True):
        feature["properties"]["measurements"] = {"score": score}
    Path("theirs.geojson").write_text(json.dumps(collection))
    Path("theirs.csv").write_text("patient_id,image,annotations\n0,0.png,theirs.geojson\n")
    ours = values(api.evaluate(cohort="cohort.csv", predictions="theirs.csv", task="points"))
    assert ours["froc"] == pytest.approx(np.mean([0.5, 0.8, 0.9, 0.9, 0.9, 0.9]))


def test_the_border_follows_an_acinus_outline_and_parts_touching_ones(study):
    acini = [("acinus", shapely.box(x, 10, x + 30, 40)) for x in (10, 40)]
    halves([*acini, ("lumen", shapely.box(20, 20, 30, 30))], patients=1)
    options = {"border_class": 1, "border_pixels": 3}
    plan = Plan(
        "segmentation", ClassMap.build(["acinus", "lumen"]), Scale(0.5), 64, {"acinus": 30}, None, options
    )
    task, grid = load_task("segmentation"), Window(0, 0, 96, 64)
    case = Case(Entry("p", "s", Path("0.png"), (Path("shapes.geojson"),), mpp=0.5), ReadOptions())
    targets = task.labels(case, plan).targets(grid, 0, 0, 96, 64)
    assert targets[..., 3].sum() == 2 * (30**2 - 24**2)
    learnt = torch.from_numpy(np.where(targets[..., 3], 3, targets[..., 0])).long()
    logits = 20 * torch.nn.functional.one_hot(learnt, task.outputs(plan)).permute(2, 0, 1)[None].float()
    decoder = task.decoder(plan, task.thresholds(None), grid)
    decoder.add(0, 0, task.scores(logits, plan)[0].permute(1, 2, 0).numpy(), (slice(0, 64), slice(0, 96)))
    assert sorted(shape.area for shape in decoder.take(last=True)["geometry"]) == pytest.approx(
        [100, 800, 900], abs=20
    )


def test_a_frozen_encoder_is_run_once_for_all_folds_and_runs(study, monkeypatch):
    halves(AREAS)
    encoded, encode = [], Classifier.encode
    monkeypatch.setattr(
        Classifier, "encode", lambda self, image: encoded.append(len(image)) or encode(self, image)
    )
    chosen = [
        "model=classifier",
        *ENCODER,
        "model.network.frozen=true",
        "cohort=cohort.csv",
        "folds=2",
        "patch=64",
    ]
    api.train(*chosen, steps=2, only_fold="0")
    stored = set(Path("tiles").glob("**/*.safetensors"))
    encoded.clear()
    run = api.train(*chosen, steps=300, lr=0.05, only_fold="0")
    assert set(Path("tiles").glob("**/*.safetensors")) == stored != set()
    # All that is left is the check of the exported graph.
    assert sum(encoded) < 10
    assert values(run)["auc"] > 0.95
    assert not load_model(run / "models/fold_0").network.encoder.bn1.running_mean.any()


@pytest.mark.parametrize("model", ["encoder_unet", "classifier"])
def test_a_transformer_takes_patches_of_any_size(study, model):
    write_cohort(study, 4, label=lambda n: n % 2)
    chosen = [f"model={model}", "model.network.encoder=test_vit", "model.network.weights=random"]
    run = api.train(
        *chosen, "model.network.frozen=true", cohort="cohort.csv", folds=2, only_fold="0", steps=2, patch=64
    )
    assert load_model(run / "models/fold_0").mean.flatten().tolist() == [127.5] * 3

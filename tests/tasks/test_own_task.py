"""A task is added as one module, `screening.py`, with no file of Lobule edited."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import brier_score_loss

from lobule import UserError, api, load_model, tasks
from lobule.annotations import IGNORE
from lobule.cli.main import main
from lobule.tasks.training import BrierMonitor
from lobule.training.preparation import prepare
from tests.cohorts import discs, read_csv, settings, write_cohort

MODULE = Path(__file__).with_name("screening.py")
MODEL = """\
# @package _global_
model:
  name: screener
  task: screening
  network: {_target_: lobule.networks.sccnn.SCCNN, width: 2, neighbourhood: 0, dropout: 0.0}
task_options: {miss_cost: 2.0}
"""
QUICK = ["model=screener", "cohort=data/cohort.csv", "folds=2", "batch_size=8", "augment.stain=0"]


def forget():
    for name in ("screening", "lobule.tasks.screening"):
        sys.modules.pop(name, None)
    tasks.task_variants.cache_clear()
    tasks._task_module.cache_clear()


@pytest.fixture
def cohort(study, monkeypatch):
    """Synthetic images, of which the odd ones are darker."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    shutil.copy(MODULE, study)
    (study / "conf/model").mkdir(parents=True)
    (study / "conf/model/screener.yaml").write_text(MODEL)
    labels = {"label": lambda n: ("normal", "tumour")[n % 2], "annotations": lambda _: ""}
    manifest = write_cohort(study / "data", 8, side=64, **labels)
    for n in range(1, 8, 2):
        Image.fromarray(discs(n, 64)[0] // 2).save(study / "data" / f"P{n:02}.png")
    yield manifest
    forget()


def test_it_trains_is_scored_gets_its_report_and_predicts(study, cohort):
    assert main(["train", *QUICK, "steps=40", "task_options.miss_cost=3", "out=run"]) == 0
    metrics = json.loads((study / "run/metrics.json").read_text())
    assert (metrics["agreement"]["value"], metrics["flagged"]["value"]) == (1, 0.5)
    page = (study / "run/report.html").read_text()
    assert "screen images as normal or tumour" in page
    assert "miss_cost: 3.0" in page

    forget()
    assert load_model(study / "run/models/fold_0").card.plan.options == {"miss_cost": 3}
    predictions = api.predict(run=study / "run", images="data/P0?.png", mpp=0.5)
    assert read_csv(predictions)["label"].tolist() == ["normal", "tumour"] * 4
    scored = api.evaluate(cohort=cohort, predictions=predictions, task="screening")
    assert json.loads((scored / "metrics.json").read_text())["flagged"]["value"] == 0.5


def test_it_may_lie_in_the_package_instead(study, cohort, monkeypatch):
    (study / "package").mkdir()
    (study / MODULE.name).rename(study / "package" / MODULE.name)
    monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, str(study / "package")])
    prepared = prepare(cohort, settings("model=screener"))
    assert type(prepared.task).__module__ == "lobule.tasks.screening"
    assert prepared.plan.options == {"miss_cost": 2}


def test_editing_it_cuts_the_tiles_again(study, cohort):
    before = prepare(cohort, settings("model=screener")).tiles["P00"].path
    (study / MODULE.name).write_text(MODULE.read_text() + "# edited\n")
    forget()
    assert prepare(cohort, settings("model=screener")).tiles["P00"].path != before


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("task_options.miss_cost=high", "task_options.miss_cost: Value 'high'"),
        ("+task_options.cost=2", "no such option. It has miss_cost"),
        ("loss.dice=2", "only the segmentation task uses it"),
        ("model.task=screenig", "There is no task 'screenig'. Choose from: boxes"),
        ("model.task=this", "There is no task 'this'"),
        ("model.task=yaml", "lists none"),
    ],
)
def test_a_mistake_is_explained(cohort, mistake, message):
    with pytest.raises(UserError, match=message):
        api.tiles("model=screener", mistake, cohort=cohort)


def test_a_shipped_task_refuses_options(cohort):
    with pytest.raises(UserError, match="no options of its own"):
        api.tiles("model=classifier", "+task_options.miss_cost=2", cohort=cohort)
    assert (
        main(["tiles", "-m", "model=classifier,screener", "++task_options.miss_cost=3", f"cohort={cohort}"])
        == 0
    )


@pytest.mark.parametrize("shape", [(40,), (2, 4, 5)], ids=["patches", "pixels"])
def test_the_default_monitor_is_the_brier_score_of_what_was_reviewed(shape):
    random = np.random.default_rng(0)
    scores, true = random.random(40, np.float32), random.choice([0, 1, IGNORE], 40)
    monitor = BrierMonitor(1, {})
    targets = torch.tensor(true).view(*shape, *[1] * (4 - len(shape)))
    monitor.update(torch.tensor(scores).view(shape).unsqueeze(1), targets)
    assert 1 - monitor.best()[0] == pytest.approx(
        brier_score_loss(true[true < 2], scores[true < 2]), abs=1e-6
    )

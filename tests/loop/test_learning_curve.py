import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lobule import UserError, api
from lobule.cli.main import main
from lobule.commands.train import open_learner
from tests.cohorts import TINY, settings, write_cohort


def write_table(patients, effect):
    random, label = np.random.default_rng(0), np.arange(patients) % 4 == 0
    features = random.normal(size=(patients, 30)) + effect * label[:, None]
    table = pd.DataFrame(features).add_prefix("f").assign(patient_id=[f"P{n}" for n in range(patients)])
    table.assign(grade=np.where(label, "high", "low")).to_csv("table.csv", index=False)
    network = {"_target_": "sklearn.linear_model.LogisticRegression"}
    Path("linear.yaml").write_text(
        json.dumps({"model": {"name": "linear", "task": "tabular", "network": network}})
    )
    return "experiment=linear.yaml", "table=table.csv", "target=grade"


def test_smaller_training_sets_are_nested_and_balanced_and_score_the_same_patients(study):
    given = write_table(48, 0)
    folds = [
        open_learner(settings(*given, "cohort=null", f"train_fraction={share}")).folds
        for share in (0.25, 0.5, 1)
    ]
    for small, middle, whole in zip(*folds, strict=True):
        assert small.held_out == middle.held_out == whole.held_out
        assert set(small.training) < set(middle.training) < set(whole.training)
        high = [sum(int(name[1:]) % 4 == 0 for name in fold.training) for fold in (small, middle, whole)]
        assert (high, len(small.training), len(middle.training)) == ([2, 4, 8], 8, 16)
    with pytest.raises(UserError, match="final model is trained on all"):
        api.train(*given, train_fraction=0.5, final=True)


def test_a_network_sees_only_its_share(study):
    write_cohort(study, 9)
    learner = open_learner(settings(*TINY, "train_fraction=0.5"))
    assert len(learner.module(learner.folds[0]).model.card.seen["patients"]) == 3


@pytest.mark.parametrize(("effect", "verdict"), [(0.4, "better"), (0, "no clear gain")])
def test_compare_draws_the_curve(study, effect, verdict):
    assert not main(["train", "-m", *write_table(240, effect), "train_fraction=0.1,1", "out=sweep"])
    out = api.compare(runs=["sweep"], metric="auc")
    curve = pd.read_csv(out / "learning_curve.csv")
    scores = [pd.read_json(path)["auc"]["value"] for path in sorted(study.glob("sweep/*/metrics.json"))]
    assert curve["value"].tolist() == pytest.approx(scores)
    assert curve["change"][1] == pytest.approx(scores[1] - scores[0])
    assert (curve["patients"].tolist(), curve["verdict"][1]) == ([16, 160], verdict)
    assert "From 16 to 160 training patients" in (out / "report.html").read_text()

"""`lobule train` and `evaluate` for a patient's class, number or time, on synthetic bags and tables."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lifelines.utils import concordance_index
from scipy import stats
from sklearn.metrics import r2_score, roc_auc_score

from lobule.cli.main import main
from lobule.cohort.bags import BagHeader, write_bag
from lobule.commands import train
from lobule.errors import UserError
from lobule.networks import build_network
from lobule.tabular.model import load_tabular
from lobule.training.bag_module import BagSampler
from tests.cohorts import settings

QUICK = ["cohort=cohort.csv", "patients=patients.csv", "task_options.ensemble_size=2", "lr=0.01", "steps=40"]
PATCHES, WIDTH = 24, 12


def write_patients(count=72, sealed=12, seed=0, folder=".", width=WIDTH):
    """Half of the patients have a lesion, which is the first three patches of their last slide."""
    random, rows, folder = np.random.default_rng(seed), [], Path(folder)
    corners = 100 * np.column_stack(np.divmod(np.arange(PATCHES), 6))
    names, has_lesion = [f"S{seed}P{n:02}" for n in range(count)], np.arange(count) % 2
    for number, name in enumerate(names):
        for slide in "ab" if number % 3 == 0 else "b":
            features = random.normal(size=(PATCHES, width)).astype(np.float32)
            features[:3, :4] += 3 * has_lesion[number] * (slide == "b")
            write_bag(
                folder / f"{name}{slide}.h5", features, corners, BagHeader(PATCHES, width, "toy", 100), 8
            )
            rows.append(
                (name, f"{name}{slide}.h5", f"site {number // 2 % 2}", "test" if number < sealed else "")
            )
    pd.DataFrame(rows, columns=["patient_id", "embeddings", "site", "split"]).to_csv(
        folder / "cohort.csv", index=False
    )
    age = random.normal(60, 10, count)
    time = random.exponential(40 * np.exp(-2.5 * has_lesion - (age - 60) / 20))
    patients = pd.DataFrame(
        {
            "patient_id": names,
            "lesion": np.where(has_lesion, "present", "absent"),
            "burden": 10 * has_lesion + random.normal(size=count),
            "months": np.minimum(time, 50).round(1) + 0.1,
            "status": np.where(time < 50, "Dead", "Alive"),
            "age": age.round(),
            "grade": random.choice(["I", "II", "III"], count),
        }
    )
    patients.to_csv(folder / "patients.csv", index=False)
    return patients


def results(folder, table="predictions/out_of_fold.csv"):
    found = json.loads(Path(folder, "metrics.json").read_text())
    return pd.read_csv(Path(folder, table)), {name: each["value"] for name, each in found.items()}


def test_attention_finds_a_lesion_in_any_of_a_patients_slides_and_in_new_patients(study, capsys):
    patients = write_patients()
    patients.assign(lesion=patients["lesion"].mask(patients.index >= 70)).to_csv("patients.csv", index=False)
    assert not main(["train", "model=abmil", "target=lesion", *QUICK, "out=run"])
    rows, found = results("run")
    assert sorted(rows["patient_id"]) == patients["patient_id"][12:70].tolist()
    assert pd.read_csv("run/tables/flow.csv", index_col=0)["patients"]["Without a value of lesion"] == 2
    by_fold = [roc_auc_score(part["label"], part["p_present"]) for _, part in rows.groupby("fold")]
    assert found["auc"] == pytest.approx(np.mean(by_fold), abs=0.01)
    assert found["auc"] > 0.9 and found["p_site"] > 0.5
    attention = pd.read_csv(next(study.glob("run/predictions/*/S0P15b.attention.csv")))
    assert set(attention.nlargest(3, "attention")["patch"]) == {0, 1, 2}

    assert not main(["evaluate", "run=run", "split=test", "out=test"])
    rows, found = results("test", "predictions.csv")
    assert len(rows) == 12 and found["auc"] == roc_auc_score(rows["label"], rows["p_present"]) > 0.9
    assert len(json.loads(next(study.glob("splits/*/ledger.json")).read_text())["test_scorings"]) == 1

    new = write_patients(6, 0, seed=2, folder="new")
    assert not main(["predict", "run=run", "cohort=new/cohort.csv", "out=scores"])
    assert roc_auc_score(new["lesion"], pd.read_csv("scores/predictions.csv")["p_present"]) == 1

    write_patients(6, 0, seed=1, folder="other", width=WIDTH + 1)
    assert main(["evaluate", "run=run", "cohort=other/cohort.csv", "patients=other/patients.csv"]) == 2
    assert main(["evaluate", "run=run", "cohort=cohort.csv", "patients=patients.csv"]) == 2
    said = " ".join(capsys.readouterr().err.split())
    assert "different widths" in said and "was trained on patient S0P12" in said


def test_a_time_is_learnt_from_bags_beyond_the_covariates_and_compares_with_coxs_model(study):
    write_patients(sealed=0)
    outcome = ["target=months", "event=status", "horizon=12"]
    assert not main(
        ["train", "model=abmil", *outcome, "covariates=[age,grade]", *QUICK, "only_fold=0", "out=bags"]
    )
    rows, found = results("bags")
    both, alone = (
        concordance_index(rows["time"], -rows[name], rows["event"]) for name in ("risk", "clinical_risk")
    )
    assert found["c_index"] == pytest.approx(both) and found["c_index_gain"] == pytest.approx(both - alone)
    assert both > max(0.7, alone)
    assert (rows["risk_group"] == "high").equals(rows["risk"] > 0)

    table = ["table=patients.csv", "cohort=cohort.csv", "features=[age,grade]", "permutations=0"]
    assert not main(["train", "model=cox", *outcome, *table, "only_fold=0", "out=cox"])
    assert results("cox")[0]["risk"].tolist() == pytest.approx(rows["clinical_risk"].tolist())
    assert not main(["compare", "runs=[cox,bags]", "out=compared"])
    assert pd.read_csv("compared/comparison.csv")["difference"][0] == pytest.approx(both - alone)


def test_a_column_of_many_numbers_is_learnt_as_a_number(study):
    write_patients(sealed=0)
    assert not main(["train", "model=transformer", "target=burden", *QUICK, "only_fold=0", "out=run"])
    rows, found = results("run")
    assert found["r2"] == pytest.approx(r2_score(rows["value"], rows["predicted"])) and found["r2"] > 0.5


def test_a_held_out_patients_outcome_does_not_reach_the_model(study):
    patients, scores = write_patients(36, 0), []
    for _ in range(2):
        learner = train.open_learner(settings("model=abmil", "target=lesion", *QUICK[:-1], "steps=4"))
        fold = learner.folds[0]
        model = learner.fit(fold, study, lambda _: None)
        scores.append(learner.predict(model, learner.data.rows_of(fold.held_out)))
        patients.loc[patients["patient_id"].isin(fold.held_out), "lesion"] = "absent"
        patients.to_csv("patients.csv", index=False)
    pd.testing.assert_frame_equal(*scores)


def test_coxs_model_takes_categories_but_no_other_follow_up_and_is_tested_against_chance(study):
    patients = write_patients(90, 0).drop(columns=["patient_id", "burden"])
    patients.assign(os_days=patients["months"] * 30, relapse=patients["status"]).to_csv(
        "table.csv", index=False
    )
    assert not main(
        [
            "train",
            "model=cox",
            "table=table.csv",
            "target=months",
            "event=status",
            "permutations=19",
            "out=run",
        ]
    )
    model, (rows, found) = load_tabular("run/models/fold_0"), results("run")
    assert model.card.features == ["age", "lesion", "grade"] and len(rows) == 90
    assert found["p_chance"] == 0.05 and found["c_index"] > 0.7
    with pytest.raises(UserError, match="'IV', which the model has not met"):
        model.predict(patients.assign(grade="IV"))


def test_noise_is_not_called_better_than_chance(study):
    p = []
    for seed in range(12):
        random = np.random.default_rng(seed)
        table = (
            pd.DataFrame(random.normal(size=(30, 8)))
            .add_prefix("f")
            .assign(patient_id=range(30), risk=["a", "b"] * 15)
        )
        table.to_csv("table.csv", index=False)
        bayes = ["model.network={_target_:sklearn.naive_bayes.GaussianNB}", "~model.network.n_estimators"]
        chosen = settings(
            "model=involution_forest",
            *bayes,
            "cohort=null",
            "table=table.csv",
            "target=risk",
            "permutations=19",
        )
        p.append(train.open_learner(chosen).chance_p())
    assert stats.kstest(p, "uniform", alternative="greater").pvalue > 0.05


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model=abmil"], "Give target=COLUMN"),
        (["model=abmil", "target=months"], "Give event=COLUMN"),
        (["model=abmil", "target=stage"], "has no column 'stage'"),
        (["model=abmil", "target=lesion", "covariates=[lesion]"], "is the target"),
        (["model=cox", "table=patients.csv", "target=months"], "learns a time to an event"),
        (
            ["model=odx_classifier", "table=patients.csv", "target=months", "event=status"],
            "can't learn a time",
        ),
    ],
)
def test_mistakes_are_explained(study, overrides, message):
    write_patients(9, 0)
    with pytest.raises(UserError, match=message):
        train.open_learner(settings(*QUICK[:2], *overrides))


def test_a_sample_has_distinct_patches_of_all_slides_or_else_each_about_equally_often(tmp_path):
    bags = [(tmp_path / f"{start}.npy", count) for start, count in ((0, 3), (3, 7))]
    for (path, count), start in zip(bags, (0, 3), strict=True):
        np.save(path, np.arange(start, start + count, dtype=np.float32)[:, None])
    few = [BagSampler([bags], 4).batch(1, (seed,))[0].ravel() for seed in range(20)]
    assert all(len(set(each)) == 4 for each in few) and set(np.concatenate(few)) == set(range(10))
    assert set(np.bincount(BagSampler([bags], 25).batch(1, (0,))[0].ravel().astype(int))) == {2, 3}


@pytest.mark.parametrize("name", ["abmil", "mean_pool", "transformer"])
def test_a_network_of_bags_ignores_the_order_of_patches_and_their_repetition(name):
    network = build_network(settings(f"model={name}").model.network | {"features": WIDTH}, 3).eval()
    bags = torch.randn(2, 10, WIDTH, generator=torch.Generator().manual_seed(0))
    outputs, attention = network(bags)
    assert outputs.shape == (2, 3) and attention.shape == (2, 10)
    torch.testing.assert_close(attention.sum(1), torch.ones(2))
    torch.testing.assert_close(network(bags.flip(1).repeat(1, 2, 1))[0], outputs)

import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn import metrics as sklearn_metrics
from torchmetrics.functional.classification import binary_calibration_error

from lobule import UserError, api
from lobule.annotations import ClassMap
from lobule.data.tiling import Scale
from lobule.inference.model import Model, ModelCard
from lobule.settings import ModelSettings
from lobule.tasks.classification.training import AucMonitor
from lobule.tasks.plan import Plan
from tests.cohorts import discs, read_csv


def tiles(folder, labels):
    """Four images a patient. Label 1 has larger discs."""
    rows = []
    for number, label in enumerate(labels):
        Image.fromarray(discs(number, 50, radius=12 if label == "1" else 4)[0]).save(folder / f"{number}.png")
        rows.append({"patient_id": f"P{number // 4}", "image": f"{number}.png", "label": label})
    pd.DataFrame(rows).to_csv(folder / "cohort.csv", index=False)
    return read_csv(folder / "cohort.csv")


def evaluated(predictions, **settings):
    predictions.to_csv("theirs.csv", index=False, sep=";", decimal=",")
    out = api.evaluate(cohort="cohort.csv", predictions="theirs.csv", task="classification", **settings)
    return {name: metric["value"] for name, metric in json.loads((out / "metrics.json").read_text()).items()}


def test_metrics_agree_with_scikit_learn_and_torchmetrics(study):
    random, names = np.random.default_rng(0), np.array(["a", "b", "c"])
    true = random.integers(3, size=80)
    scores = np.exp(random.normal(size=(80, 3)) + np.eye(3)[true])
    scores /= scores.sum(axis=1, keepdims=True)
    found = scores.argmax(axis=1)
    theirs = tiles(study, names[true]).assign(
        label=names[found], p_a=scores[:, 0], p_b=scores[:, 1], p_c=scores[:, 2]
    )
    ours = evaluated(theirs)
    expected = {
        "f1": sklearn_metrics.f1_score(true, found, average="macro"),
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(true, found),
        "kappa": sklearn_metrics.cohen_kappa_score(true, found),
    }
    assert {name: ours[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    # A score's bin is 3% wide in odds, and may straddle two tenths.
    errors = [
        binary_calibration_error(torch.tensor(scores[:, n]), torch.tensor(true == n), 10) for n in range(3)
    ]
    assert ours["calibration_error"] == pytest.approx(np.mean(errors), abs=0.015)
    assert ours["auc"] == pytest.approx(
        sklearn_metrics.roc_auc_score(true, scores, multi_class="ovr"), abs=1e-3
    )
    assert evaluated(theirs.drop(columns=["p_a", "p_b", "p_c"]))["auc"] is None
    with pytest.raises(UserError, match="probability from 0 to 1"):
        evaluated(theirs.assign(p_a=50))


def test_ignored_labels_are_left_out_and_one_column_serves_two_classes(study):
    theirs = tiles(study, "01x1" * 2).assign(
        label=["0.0", "1.0", "1", "invasive"] * 2, p_1=[0.2, 0.9, 0.99, 0.6] * 2
    )
    ours = evaluated(theirs, classes={0: "other", 1: "invasive", "x": "ignore"})
    assert (ours["accuracy"], ours["auc"]) == (1, 1)


def test_the_operating_point_is_youdens_on_validation_patients_and_only_applied_to_the_others(study):
    random, true = np.random.default_rng(0), np.tile([0, 0, 0, 1], 20)
    validation, reported = 1 / (1 + np.exp(-random.normal(2 * true - 3, 1, (2, 80))))
    monitor = AucMonitor(["0", "1"])
    monitor.update(torch.tensor(np.c_[1 - validation, validation]), torch.tensor(true + 1).view(80, 1, 1, 1))
    point = monitor.best()[1]["threshold_1"]
    assert monitor.best()[1]["threshold_0"] == pytest.approx(1 - point)
    false, found, _ = sklearn_metrics.roc_curve(true, validation)
    assert np.subtract(*((validation[true == n] >= point).mean() for n in (1, 0))) == pytest.approx(
        max(found - false), abs=0.02
    )

    theirs = tiles(study, true.astype(str)).assign(label="0", p_1=reported, threshold_1=point)
    ours, called = evaluated(theirs), reported >= point
    assert [ours[f"operating_{name}/1"] for name in ("sensitivity", "specificity", "ppv")] == pytest.approx(
        [called[true == 1].mean(), 1 - called[true == 0].mean(), true[called].mean()]
    )
    assert (ours["recall/1"], ours["operating_sensitivity/0"]) == (0, None)
    theirs.loc[:3, "threshold_1"] = np.nan
    assert evaluated(theirs)["operating_sensitivity/1"] is None


class Sure(torch.nn.Module):
    def __init__(self, outputs):
        super().__init__()

    def forward(self, image):
        return torch.tensor([[0.75, 0.25]]).log().expand(len(image), 2)


def test_probabilities_take_back_the_classes_real_shares():
    plan = Plan("classification", ClassMap.build(["rare", "common"]), Scale(None), 64, {})
    chosen = ModelSettings(
        "sure", "classification", {"_target_": f"{__name__}:Sure"}, [0] * 3, [1] * 3, False
    )
    model = Model(ModelCard(chosen, plan, False, {}, {}, {"rare": 0.1, "common": 0.9}))
    found = model.predict(np.zeros((50, 50, 3), np.uint8))
    assert found.to_dict("records") == [{"label": "common", "p_rare": 0.25, "p_common": 0.75}]


def test_a_classifier_learns_and_evaluate_gives_its_numbers_again(study):
    tiles(study, [*"0110" * 4, ""])
    network = {"network": {"encoder": "test_resnet", "weights": "random"}}
    run = api.train(
        "model=classifier", cohort="cohort.csv", model=network, folds=2, steps=60, batch_size=8, lr=0.01
    )
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["auc"]["value"] > 0.9
    assert len(read_csv(run / "predictions" / "cohort.csv")) == 16
    again = api.evaluate(
        cohort="cohort.csv", predictions=run / "predictions" / "cohort.csv", task="classification"
    )
    assert {name: pytest.approx(metric) for name, metric in metrics.items()} == json.loads(
        (again / "metrics.json").read_text()
    )

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
import torch
from PIL import Image
from sklearn.metrics import cohen_kappa_score

from lobule import UserError, api, read_annotations
from lobule.evaluation import Tallies, estimate
from lobule.evaluation.metrics import grade_at, grade_numbers, kappa
from lobule.tasks import load_task
from lobule.tasks.grading.scoring import best_percentile, grading_scorer
from lobule.tasks.grading.training import GradeLoss, KappaMonitor
from tests.cohorts import read_csv, write_outlines

BOXES = [shapely.box(x, 16, x + 64, 80) for x in range(16, 400, 80)]
NETWORK = ["model=densenet_grader", "model.network.encoder=test_resnet", "model.network.weights=random"]


def cohort(name, grades, **columns):
    """A lesion is darker the higher its grade."""
    for number, own in enumerate(grades):
        write_outlines(Path(f"{name}{number}.geojson"), list(zip(map(str, own), BOXES, strict=False)))
        if name == "true":
            pixels = np.random.default_rng(number).integers(215, 240, (96, 416, 3), np.uint8)
            for box, grade in zip(BOXES, own, strict=True):
                pixels[16:80, int(box.bounds[0]) : int(box.bounds[2])] -= np.uint8(60 * grade)
            Image.fromarray(pixels).save(f"{number}.png")
    rows = [(n, f"{n}.png", f"{name}{n}.geojson", 1.0) for n in range(len(grades))]
    pd.DataFrame(rows, columns=["patient_id", "image", "annotations", "mpp"]).assign(**columns).to_csv(
        f"{name}.csv", index=False
    )
    return f"{name}.csv"


def values(out):
    return {name: metric["value"] for name, metric in json.loads((out / "metrics.json").read_text()).items()}


def test_lesion_and_patient_kappas_are_scikit_learns(study):
    random = np.random.default_rng(0)
    true = np.minimum(random.integers(1, 4, (12, 5)), np.arange(12)[:, None] % 3 + 1)
    called = (true + random.choice([-1, 0, 0, 0, 1], true.shape)).clip(1, 3)
    # Nothing is found in the last two patients, which counts as grade 0.
    theirs = cohort("called", [*called[:10], [], []], percentile=60)
    out = api.evaluate(cohort=cohort("true", true), predictions=theirs, task="grading")
    ours, true, called, highest = values(out), true[:10], called[:10], true.max(axis=1)
    patients = highest, np.r_[np.percentile(called, 60, axis=1, method="inverted_cdf"), 0, 0]
    assert ours["accuracy_patient"] == np.mean(np.equal(*patients))
    for name, weights in (("kappa", None), ("kappa_linear", "linear"), ("kappa_quadratic", "quadratic")):
        assert ours[name] == pytest.approx(cohen_kappa_score(true.ravel(), called.ravel(), weights=weights))
        assert ours[f"{name}_patient"] == pytest.approx(cohen_kappa_score(*patients, weights=weights))

    # Earlier versions stored no count of those patients.
    tallies, scorer = Tallies.load(out / "tallies.npz"), grading_scorer("123")
    del tallies.counts["patient_unpredicted"]
    assert estimate(tallies.completed(scorer), scorer)["kappa_patient"].value == ours["kappa_patient"]


@pytest.mark.parametrize("percentile", [1, 50, 80, 90, 100])
def test_a_percentile_is_the_nearest_rank(percentile):
    for counts in ([8, 0, 2], [0, 1, 0], [3, 3, 4], [7, 2, 1]):
        expected = np.percentile(np.repeat(range(3), counts), percentile, method="inverted_cdf")
        assert grade_at(np.array(counts), percentile) == expected


def test_the_percentile_rises_when_the_highest_lesion_is_rare_and_rightly_graded():
    def chosen(true, called):
        return best_percentile(
            Tallies(np.array(["p"]), np.array(["f"]), {"grades": np.array([[true, called]])})
        )

    assert (chosen([19, 0, 1], [19, 0, 1]), chosen([10, 0, 0], [7, 3, 0]), chosen([0, 5, 0], [0, 5, 0])) == (
        100,
        70,
        80,
    )


def test_the_loss_weighs_steps_and_skips_unknown_agreement():
    logits = torch.tensor([[2.0, 0, 0, 0, 0, 5]] * 2)
    targets = torch.tensor([[3, 0, 0, 0], [1, 3, 0, 0]], dtype=torch.uint8)[:, None, None]
    grade, agreement = -logits[0, :3].log_softmax(0), -logits[0, 3:].log_softmax(0)
    assert GradeLoss(0)([logits], targets, 1) == pytest.approx((2 * grade[2] + grade[0]) / 2)
    assert GradeLoss(1)([logits], targets, 1) == pytest.approx((2 * grade[2] + grade[0] + agreement[2]) / 2)


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["high", "Low", "intermediate"], ("Low", "intermediate", "high")),
        (["Grade 3", "grade 1", "G2"], ("grade 1", "G2", "Grade 3")),
        (["3", "1"], ("1", "2", "3")),
        (["III", "I"], ("I", "2", "III")),
    ],
)
def test_grades_are_put_in_their_order(labels, names):
    assert load_task("grading").class_map(labels, None).names == names


def test_a_grades_measurement_is_its_own_number():
    assert (grade_numbers(["G2", "G3"]), grade_numbers(["mild", "severe"])) == ([2, 3], [1, 2])


def test_grades_with_no_known_order_are_refused():
    with pytest.raises(UserError, match="order can't be told"):
        load_task("grading").class_map(["1", "2", "ungradable"], None)


def test_a_grader_learns_the_readers_consensus(study):
    true = np.random.default_rng(1).integers(1, 4, (6, 5))
    cohort("true", true)
    for number in range(6):
        write_outlines(Path(f"true{number}.geojson"), [("DCIS", box) for box in BOXES])
    ids = read_annotations("true0.geojson").shapes["id"].tolist()
    reads = [(n, ids[lesion], g, g, 4 - g) for (n, lesion), g in np.ndenumerate(true) if lesion < 4]
    pd.DataFrame(reads, columns=["slide_id", "object_id", "A", "B", "C"]).to_csv("readers.csv", index=False)
    given = ["cohort=true.csv", "readers=readers.csv"]
    run = api.train(
        *NETWORK, *given, folds=2, steps=80, patch=32, margin_um=0, lr=0.005, augment={"stain": 0}
    )
    assert values(run)["kappa_quadratic"] > 0.85
    graded = read_annotations(
        run / "predictions" / read_csv(run / "predictions/cohort.csv")["annotations"][0]
    ).shapes
    assert graded["id"].tolist() == ids[:4]
    assert graded["expected_agreement"].between(1 / 3, 1).all()
    assert values(api.evaluate(*given, predictions=run / "predictions/cohort.csv", task="grading")) == values(
        run
    )
    write_outlines(Path("true0.geojson"), [("DCIS", box) for box in BOXES[1:]])
    with pytest.raises(UserError, match=f"slide 0 has no shape with the id {ids[0]}\\."):
        api.train(*NETWORK, *given)
    Path("readers.csv").write_text("slide_id,object_id,A,B\n0,1,1,2\n")
    with pytest.raises(UserError, match=r"no shape with the id 1\..*position can't serve"):
        api.train(*NETWORK, *given)


def test_the_monitors_kappa_is_the_one_that_is_reported():
    random, monitor, confusion = np.random.default_rng(0), KappaMonitor(3, {}), np.zeros((3, 3))
    monitor.update(torch.rand(4, 6), torch.ones(4, 1, 1, 4))
    assert math.isnan(monitor.best()[0])
    monitor = KappaMonitor(3, {})
    for _ in range(5):
        scores, true = random.random((16, 6)), random.integers(3, size=16)
        monitor.update(torch.tensor(scores), torch.tensor(true + 1).view(16, 1, 1, 1))
        np.add.at(confusion, (true, scores[:, :3].argmax(axis=1)), 1)
        assert monitor.best()[0] == pytest.approx(kappa(confusion, 2), abs=1e-12)

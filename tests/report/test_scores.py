from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix, roc_auc_score

from lobule.annotations import ClassMap
from lobule.cohort.manifest import Cohort, Entry
from lobule.evaluation import Estimate, Tallies
from lobule.evaluation.calibration import RISKS, score_bins
from lobule.evaluation.survival import survival_scorer, survival_tallies
from lobule.report.document import figure_svg, new_figure, write_document
from lobule.report.scores import _patients_compared, score_finding, score_sections
from lobule.report.sections import groups_of
from lobule.tasks import load_task
from lobule.tasks.classification.scoring import class_counts, classification_scorer

CLASSES = ["benign", "tumour"]


@pytest.fixture(scope="module")
def scored():
    """Twelve patients of forty images, in two folds that are calibrated differently."""
    random = np.random.default_rng(0)
    images = pd.DataFrame({"patient": np.repeat(np.arange(12), 40), "true": random.integers(0, 2, 480)})
    images["fold"] = images["patient"] % 2
    images["p"] = 1 / (1 + np.exp(-random.normal(1.5 * images["true"] - 2 * images["fold"])))
    images["called"] = (images["p"] > 0.5).astype(int)

    def counts(rows):
        return class_counts(
            rows["true"].to_numpy(), rows["called"].to_numpy(), 2, np.c_[1 - rows["p"], rows["p"]]
        )

    tallies = Tallies.joined(
        [Tallies.of_fold(str(n % 2), [(f"P{n}", counts(rows))]) for n, rows in images.groupby("patient")]
    )
    entries = [
        Entry(f"P{n}", f"P{n}", Path("image.png"), site="north" if n < 5 else "south") for n in range(12)
    ]
    clinical = pd.DataFrame({"age": np.arange(40.0, 51)}, index=[f"p{n}" for n in range(11)])
    task = SimpleNamespace(headline=("auc", "accuracy"))
    sections = score_sections(
        tallies, classification_scorer(CLASSES), task, CLASSES, Cohort(Path(), entries), clinical
    )
    return images, {name: table for section in sections for name, table in section.tables.items()}


def test_the_area_under_the_roc_curve_is_the_mean_of_the_folds_aucs(scored):
    images, tables = scored
    expected = np.mean([roc_auc_score(rows["true"], rows["p"]) for _, rows in images.groupby("fold")])
    curve = tables["tables/roc"]
    assert np.trapezoid(curve["sensitivity"], curve["false_positive_rate"]) == pytest.approx(
        expected, abs=0.003
    )
    assert roc_auc_score(images["true"], images["p"]) < expected - 0.03


def test_calibration_and_confusion_are_scikit_learns(scored):
    images, tables = scored
    binned = RISKS[score_bins(images["p"].to_numpy())]
    assert binned == pytest.approx(images["p"], abs=0.004)
    observed, stated = calibration_curve(images["true"], binned, n_bins=10)
    assert tables["tables/calibration"][["observed", "stated"]].to_numpy() == pytest.approx(
        np.c_[observed, stated]
    )
    assert (
        tables["tables/confusion"]["count"].tolist()
        == confusion_matrix(images["true"], images["called"]).ravel().tolist()
    )


def test_each_subgroup_is_scored_on_its_own_patients(scored):
    images, tables = scored
    right = (images["true"] == images["called"]).groupby(images["patient"]).mean()
    groups = {
        "north": right[:5],
        "south": right[5:],
        "≤ 45": right[:6],
        "> 45": right[6:11],
        "not given": right[11:],
    }
    found = tables["tables/subgroups"].query("metric == 'accuracy'").set_index("group")
    assert found["patients"].to_dict() == {name: len(values) for name, values in groups.items()}
    assert found["value"].to_dict() == pytest.approx({name: values.mean() for name, values in groups.items()})


def one_case_each(true, risks, folds, sites=None):
    """The tables of a classifier's page, as they are stored and as they are shown."""
    rows = [
        Tallies.of_fold(
            str(fold), [(f"P{n}", class_counts(np.r_[label], np.r_[int(p > 0.5)], 2, np.c_[1 - p, p]))]
        )
        for n, (label, p, fold) in enumerate(zip(true, risks, folds, strict=True))
    ]
    entries = [Entry(f"P{n}", f"P{n}", Path("a.png"), site=sites and sites[n]) for n in range(len(true))]
    task, scorer = SimpleNamespace(headline=("auc", "accuracy")), classification_scorer(CLASSES)
    sections = score_sections(Tallies.joined(rows), scorer, task, CLASSES, Cohort(Path(), entries), None)
    return [
        {key: table for each in sections for key, table in getattr(each, kind).items()}
        for kind in ("tables", "shown")
    ]


def test_a_calibrated_model_looks_so_on_few_patients():
    random, points = np.random.default_rng(0), []
    for risks in random.random((8, 40)):
        points.append(
            one_case_each((random.random(40) < risks).astype(int), risks, [0] * 40)[0]["tables/calibration"]
        )
        assert points[-1]["amount"].sum() == 40
    points = pd.concat(points)
    # With a point for each tenth, this gap is 0.16.
    assert (points["observed"] - points["stated"]).abs().mean() < 0.1
    assert points["stated"].between(points["low"], points["high"]).mean() > 0.9


def test_a_subgroups_auc_says_how_many_patients_it_rests_on():
    """The north has only tumours in fold 1, so those three patients are compared with nobody."""
    true, risks = [0, 0, 1, 1, 1, 1, 1, 0, 1, 0, 1], [0.1, 0.6, 0.5, 0.9, 0.2, 0.3, 0.4, 0.1, 0.9, 0.1, 0.9]
    tables, shown = one_case_each(true, risks, [0] * 4 + [1] * 5 + [0] * 2, ["north"] * 7 + ["south"] * 4)
    found = tables["tables/subgroups"].query("metric == 'auc'")
    assert found[["patients", "patients_used", "value"]].to_numpy().tolist() == [[7, 4, 0.75], [4, 4, 1]]
    assert [cell.endswith("from 4 of 7") for cell in shown["tables/subgroups"]["AUC"]] == [True, False]


def test_a_c_index_rests_on_the_folds_that_have_an_event():
    times, risks = np.arange(1.0, 5), np.linspace(0.8, 0.2, 4)
    folds = [
        survival_tallies(fold, [f"{fold}{n}" for n in range(4)], times, np.full(4, event), risks, risks)
        for fold, event in (("a", 1), ("b", 0))
    ]
    assert _patients_compared(Tallies.joined(folds), survival_scorer(2.5))["c_index"] == 4


@pytest.mark.parametrize(
    ("patients", "auc", "finding"),
    [
        (
            40,
            (0.9, 0.8, 0.95),
            "AUC is 0.90 (95% interval 0.80 to 0.95) on 40 patients, where 0.5 is guessing",
        ),
        (
            40,
            (0.6, 0.45, 0.75),
            "AUC is 0.60 (95% interval 0.45 to 0.75) on 40 patients, which can't be told from",
        ),
        (9, (0.7, 0.3, 0.95), "9 patients are too few to tell how good the predictions are: AUC is 0.70"),
        (3, (0.99, 0.98, 1), "3 patients are too few"),
        (1, (None, None, None), "1 patient is too few"),
    ],
)
def test_the_finding_claims_no_more_than_the_patients_show(patients, auc, finding):
    tallies = Tallies(np.arange(patients), np.zeros(patients), {})
    assert score_finding(tallies, {"auc": Estimate(*auc)}, ["auc"], "patient").startswith(finding)


def test_a_measurement_that_most_patients_top_out_is_still_cut_in_two():
    values = pd.Series([*range(10), *[100] * 20], dtype=float)
    assert [(name, len(patients)) for name, patients in groups_of(values)] == [("≤ 9", 10), ("> 9", 20)]


def test_names_in_figures_are_not_mathematics_but_powers_of_ten_are():
    figure, axes = new_figure()
    axes.bar([r"$\a{$", "$b$"], [1, 1000], label="$c_$")
    axes.set(yscale="log", ylabel="$d^$")
    axes.legend()
    svg = figure_svg(figure).decode()
    assert all(f">{name}</text>" in svg for name in (r"$\a{$", "$b$", "$c_$", "$d^$"))
    assert "mathdefault{10^{2}}$</text>" not in svg


def ranked_boxes():
    """From the highest score down: right, right, false, right."""
    ranked = np.zeros((3, 2, 1001))
    ranked[:, [1, 1, 0, 1], [50, 150, 250, 350]] = 1
    return {"boxes": np.array([[3, 1, 4, 3, 4, 0]] * 3), "ranked": ranked}


GRADES = {
    "confusion": np.array([[3, 1], [0, 2]]),
    "grades": np.array([[4, 2], [3, 3]]),
    "percentile": np.array([80, 1]),
    "patient_confusion": np.array([[0, 0], [0, 1]]),
    "patient_unpredicted": np.array([1, 0]),
}
POINTS = {
    "points": np.array([[8, 1, 2, 1, 8, 10]] * 3),
    "froc": np.array([[8, 1, 2, 0.5]] * 10 + [[4, 0, 6, 0.5]] * 10),
}


@pytest.mark.parametrize(
    ("name", "counts", "expected"),
    [
        ("points", POINTS, {"froc": [[0, 2, 0.8]], "outcomes": [["benign", 16, 4, 2]]}),
        (
            "boxes",
            ranked_boxes(),
            {
                "precision_recall": [["benign", 0.25, 1], ["benign", 0.5, 1], ["benign", 0.5, 2 / 3]],
                "calibration": [["benign", 0.7, 0.5, 4], ["benign", 0.9, 1, 4]],
                "outcomes": [["benign", 6, 2, 2]],
            },
        ),
        (
            "grading",
            GRADES,
            {
                "confusion": [["benign", "benign", 6, 0.75]],
                "patient_confusion": [
                    ["benign", "benign", 0, 0],
                    ["benign", "tumour", 0, 0],
                    ["benign", "no lesion", 2, 1],
                ],
            },
        ),
    ],
)
def test_each_task_gets_the_plots_that_its_tallies_allow(tmp_path, name, counts, expected):
    task, tallies = load_task(name), Tallies.of_fold("0", [("A", counts), ("B", counts)])
    cohort = Cohort(Path(), [Entry(patient, patient, Path("image.png")) for patient in "AB"])
    sections = score_sections(tallies, task.scorer(ClassMap.build(CLASSES)), task, CLASSES, cohort, None)
    write_document(tmp_path, name, True, "", sections)
    assert {path.stem for path in tmp_path.glob("figures/*")} == set(expected)
    for plot, rows in expected.items():
        table = pd.read_csv(tmp_path / "tables" / f"{plot}.csv")
        assert table.iloc[: len(rows), : len(rows[0])].to_numpy().ravel().tolist() == pytest.approx(
            [cell for row in rows for cell in row], nan_ok=True
        )

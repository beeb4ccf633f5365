import json

import numpy as np
import pandas as pd
import pytest
import shapely
import shapely.affinity
from PIL import Image
from scipy import stats
from sklearn.metrics import cohen_kappa_score, confusion_matrix

from lobule import UserError
from lobule.analyses.agreement.readers import agreement_of
from lobule.analyses.grading import GradingSettings
from lobule.analyses.grading.run import run
from lobule.annotations import shape_table, write_geojson
from lobule.cli.main import main
from lobule.demo import generate_cohort
from lobule.settings import Consensus

WEIGHTS = {"kappa": None, "kappa_linear": "linear", "kappa_quadratic": "quadratic"}
BOXES = [shapely.box(20 * n, 2, 20 * n + 16, 18) for n in range(5)]
IDS = list("abcde")


def write(name, grades, shapes, **columns):
    rows = []
    for (patient, slide), lesions in grades.groupby(["patient_id", "slide_id"]):
        write_geojson(f"{slide}.{name}.geojson", shapes(lesions))
        row = {"patient_id": patient, "slide_id": slide, "image": f"{slide}.png", "mpp": 0.5}
        rows.append(row | {"annotations": f"{slide}.{name}.geojson"})
    pd.DataFrame(rows).assign(**columns).to_csv(f"{name}.csv", index=False)


@pytest.fixture
def grades(study):
    """Six synthetic patients, with two slides of five lesions each."""
    random, number = np.random.default_rng(1), np.arange(60)
    reads = (number // 10 % 3 + 1)[:, None] + random.choice([-1, 0, 1], (60, 4), p=[0.3, 0.62, 0.08])
    table = pd.DataFrame(reads.clip(1, 3), columns=["A", "B", "C", "AI"]).assign(
        patient_id=[f"P{n // 10}" for n in number],
        slide_id=[f"S{n // 5:02}" for n in number],
        object_id=IDS * 12,
    )
    for slide in table["slide_id"].unique():
        Image.fromarray(random.integers(0, 255, (20, 120, 3), np.uint8)).save(f"{slide}.png")
    table.drop(columns="AI").to_csv("readers.csv", index=False)
    write("cohort", table, lambda rows: shape_table(BOXES, rows["A"], origin="drawn", ids=IDS))
    write(
        "model",
        table,
        lambda rows: shape_table(BOXES, rows["AI"], origin="predicted", ids=IDS, p_1=(rows["AI"] == 1) * 0.9),
        percentile=[50] * 6 + [90] * 6,
    )
    return table


def analysed(**given):
    return run(GradingSettings(analysis="grading", **{"cohort": "cohort.csv"} | given))


def table_of(findings, name):
    return next(section.tables[name] for section in findings.sections if name in section.tables)


def model_grades(grades, percentiles):
    return [
        np.percentile(rows, percentile, method="inverted_cdf")
        for (_, rows), percentile in zip(grades.groupby("patient_id")["AI"], percentiles, strict=True)
    ]


def test_kappas_of_lesions_and_patients_agree_with_scikit_learn(study, grades):
    files = ["cohort=cohort.csv", "readers=readers.csv", "predictions=model.csv"]
    main(["analyse", "analysis=grading", *files, "out=out"])
    metrics = json.loads((study / "out" / "metrics.json").read_text())
    patients = grades.groupby("patient_id")[["A", "B", "C"]].max()
    patients["AI"] = model_grades(grades, [50] * 3 + [90] * 3)
    for level, table in (("lesion", grades), ("patient", patients)):
        # Of three grades, the median is the majority, or 2 when all differ.
        table = table.assign(consensus=table[["A", "B", "C"]].median(axis=1))
        for name, weights in WEIGHTS.items():
            for key, pair in (("A v C", "A C"), ("B v model", "B AI"), ("model", "consensus AI")):
                expected = cohen_kappa_score(
                    *table[pair.split()].T.to_numpy(int), labels=[1, 2, 3], weights=weights
                )
                assert metrics[f"{level}_{name}/{key}"]["value"] == pytest.approx(expected)
    assert pd.read_csv("out/patients.csv")["model"].tolist() == patients["AI"].tolist()
    lesions = pd.read_csv("out/lesions.csv")
    assert (lesions["p_1"] > 0).equals(grades["AI"] == 1) and set(lesions["area_um2"]) == {64}
    gaps = np.ptp(grades[["A", "B", "C", "AI"]].to_numpy(), axis=1)
    assert pd.read_csv("out/disagreements.csv")["gap"].tolist() == sorted(gaps[gaps > 0], reverse=True)


def test_confusion_matrices_have_the_first_reader_in_rows(grades):
    reads = grades.melt(["patient_id", "slide_id", "object_id"], ["A", "B"], "reader", "label").astype(str)
    (axes,) = agreement_of(reads, rule=Consensus.median).section("T").figures["t_confusion"].axes
    assert (axes.get_ylabel(), axes.get_xlabel()) == ("A", "B")
    drawn = {text.get_position()[::-1]: int(text.get_text()) for text in axes.texts}
    assert [drawn[spot] for spot in sorted(drawn)] == confusion_matrix(
        grades["A"], grades["B"]
    ).ravel().tolist()


def test_found_ducts_are_matched_by_overlap_and_not_by_id(grades):
    # The last two overlap their lesions by a third, and not at all.
    shifts = (2, 2, 2, 8, 20)
    moved = [shapely.affinity.translate(box, shift) for box, shift in zip(BOXES, shifts, strict=True)]
    write(
        "chain",
        grades,
        lambda rows: shape_table(moved, "duct", origin="predicted", ids=IDS[::-1], grade=rows["AI"] * 1.0),
    )
    found = analysed(predictions="chain.csv")
    matched = grades[grades["object_id"] < "d"]
    expected = cohen_kappa_score(matched["A"], matched["AI"])
    assert found.metrics["lesion_kappa/annotations v model"].value == pytest.approx(expected)
    assert "36 of the observers' 60 lesions, and 24 others" in found.summary
    assert found.patients["model"].astype(int).tolist() == model_grades(grades, [80] * 6)


@pytest.mark.parametrize(
    "given",
    [
        {"cohort": "model.csv"},
        {"cohort": None, "predictions": "model.csv"},
        {"cohort": "bare.csv", "predictions": "model.csv"},
    ],
)
def test_without_a_reference_the_models_grades_are_listed(grades, given):
    pd.read_csv("cohort.csv").drop(columns="annotations").to_csv("bare.csv", index=False)
    found = analysed(percentile=100, **given)
    assert not found.metrics
    assert table_of(found, "lesions")["model"].astype(int).tolist() == grades["AI"].tolist()
    assert found.patients["model"].astype(int).tolist() == grades.groupby("patient_id")["AI"].max().tolist()


def test_outlines_that_no_observer_graded_are_not_the_patients_lesions(grades):
    kept, order = grades[grades["object_id"] < "c"], ["low", "mid", "high"]
    labels = ["low", "high", "normal", "normal", "normal"]
    write("cohort", grades, lambda _: shape_table(BOXES, labels, origin="drawn"))
    write(
        "model", grades, lambda rows: shape_table(BOXES, "duct", origin="predicted", grade=rows["AI"] * 1.0)
    )
    found = analysed(predictions="model.csv", order=order)
    assert found.patients["model"].tolist() == [order[grade - 1] for grade in model_grades(kept, [80] * 6)]
    assert len(table_of(found, "lesions")) == len(kept)


def test_observers_may_grade_whole_slides_in_words(grades):
    order = ["low", "mid", "high"]
    highest = grades.groupby("slide_id")[["A"]].max().map(lambda grade: order[grade - 1].upper())
    highest.to_csv("slides.csv", sep=";")
    found = analysed(cohort="model.csv", readers="slides.csv", order=order, classes=dict(enumerate(order, 1)))
    assert not any(name.startswith("lesion") for name in found.metrics)
    expected = cohen_kappa_score(
        grades.groupby("patient_id")["A"].max(), model_grades(grades, [50] * 3 + [90] * 3), labels=[1, 2, 3]
    )
    assert found.metrics["patient_kappa/A v model"].value == pytest.approx(expected)


def test_sealed_patients_and_slides_without_predictions_are_left_out(grades):
    pd.read_csv("cohort.csv").assign(split=["test"] * 2 + ["train"] * 10).to_csv("cohort.csv", index=False)
    pd.read_csv("model.csv")[:-1].to_csv("model.csv", index=False)
    found = analysed(readers="readers.csv", predictions="model.csv")
    assert [(left.patient_id, left.slide_id) for left in found.excluded] == [("P0", ""), ("P5", "S11")]
    assert len(table_of(found, "lesions")) == 45 and "P0" not in set(found.patients["patient_id"])


def test_the_demo_is_graded_by_its_three_readers(study):
    generate_cohort(study / "data" / "demo", patients=3, side_um=448, mpp=2)
    found = analysed(cohort=None)
    reads = pd.read_csv("data/demo/grade_readers.csv").pivot(
        index="object_id", columns="reader", values="label"
    )
    both = reads[["R1", "R2"]].dropna()
    assert found.synthetic
    assert found.metrics["lesion_kappa/R1 v R2"].value == pytest.approx(
        cohen_kappa_score(both["R1"], both["R2"])
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("S00,z,A,1", "rows 2: slide S00 has no lesion z"),
        ("S99,a,A,1", "has no slide S99"),
        ("S00,a,A,4", "has 4, but the grades are 1, 2, 3"),
        ("S00,a,Model,1", "predictions=MANIFEST"),
    ],
)
def test_reads_that_fit_nothing_are_refused(study, grades, line, message):
    (study / "odd.csv").write_text(f"slide_id,object_id,reader,label\n{line}\n")
    with pytest.raises(UserError, match=message):
        analysed(readers="odd.csv")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"percentile": "high"}, "from 0 to 100"),
        ({"percentile": [50, 60] * 6}, "differ in `percentile`"),
        ({"patient_id": "Q"}, "made from this cohort"),
    ],
)
def test_predictions_that_fit_nothing_are_refused(grades, columns, message):
    pd.read_csv("model.csv").assign(**columns).to_csv("model.csv", index=False)
    with pytest.raises(UserError, match=message):
        analysed(predictions="model.csv")


@pytest.mark.parametrize("missed", [["P5"], [f"P{number}" for number in range(6)]])
def test_a_patient_in_whom_the_model_found_nothing_counts_against_it(grades, missed):
    def found_by_model(rows):
        shapes = shape_table(BOXES, rows["AI"], origin="predicted", ids=IDS)
        return shapes[:0] if rows["patient_id"].iloc[0] in missed else shapes

    write("model", grades, found_by_model)
    found = analysed(readers="readers.csv", predictions="model.csv")
    patients = grades.groupby("patient_id")[["A", "B"]].max().assign(AI=model_grades(grades, [80] * 6))
    patients.loc[missed, "AI"] = 0
    for name, other in (("A v model", "AI"), ("A v B", "B")):
        expected = cohen_kappa_score(patients["A"], patients[other], labels=[0, 1, 2, 3], weights="quadratic")
        assert found.metrics[f"patient_kappa_quadratic/{name}"].value == pytest.approx(expected)
    assert found.patients["model"].iloc[-1] == "no lesion"
    assert found.patients["model_rank"].tolist() == patients["AI"].tolist()
    assert f"no lesion in {len(missed)} of the patients" in found.summary


def test_a_model_that_copies_a_reader_scores_what_that_reader_scores(grades):
    reads = grades.assign(AI=grades["A"]).melt(
        ["patient_id", "slide_id", "object_id"], ["A", "B", "C", "AI"], "reader", "label"
    )
    found = agreement_of(reads.astype(str), model="AI", rule=Consensus.median)
    kappas = {name: found.metrics[f"kappa_quadratic/{name}"] for name in ("A", "AI for A", "AI")}
    assert kappas["AI for A"] == pytest.approx(kappas["A"])
    assert kappas["AI"].value > kappas["A"].value + 0.05
    finding = found.finding("kappa_quadratic", "lesions")
    model, people = (found.metrics[f"kappa_quadratic{end}"].value for end in ("_model", ""))
    assert f"is {model:.2f} against {people:.2f}" in finding


def test_the_tables_of_lesions_and_of_patients_count_by_the_consensus(grades):
    ages = pd.Series([40, 51, 62, 73, 84, np.nan], [f"P{n}" for n in range(6)], name="age")
    ages.rename_axis("patient_id").to_csv("ages.csv")
    found = analysed(readers="readers.csv", predictions="model.csv", patients="ages.csv")
    table = table_of(found, "lesions_by_grade")
    by_patient = grades.groupby("patient_id")[["A", "B", "C"]].max().median(axis=1)
    for column, given in (
        ("lesions", grades[["A", "B", "C"]].median(axis=1)),
        ("lesions/model", grades["AI"]),
        ("patients", by_patient),
    ):
        assert table[column].tolist() == [len(given), *((given == grade).sum() for grade in (1, 2, 3))]
    assert table.loc[0, ["lesions_per_patient", "area_mm2"]].tolist() == pytest.approx([10, 64e-6])
    described = table_of(found, "characteristics").set_index("level")
    assert described["All"].tolist() == ["6", "62 (51 to 73)", "1 (17%)"]
    assert described.loc["median (quartiles)", "p"] == pytest.approx(
        stats.mannwhitneyu(*(own for _, own in ages.dropna().groupby(by_patient))).pvalue
    )

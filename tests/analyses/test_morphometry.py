import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from PIL import Image
from scipy import integrate, stats
from shapely import affinity
from sklearn.metrics import roc_auc_score

from lobule import api
from lobule.analyses.morphometry import Distance, MorphometrySettings
from lobule.analyses.morphometry import contrasts as protocol
from lobule.analyses.morphometry.clustering import consensus_clusters
from lobule.analyses.morphometry.contrasts import bhattacharyya, read_risks, run_contrast
from lobule.analyses.morphometry.features import FEATURES, survey
from lobule.analyses.morphometry.report import feature_tests
from lobule.analyses.morphometry.run import run
from lobule.analyses.morphometry.second_cohort import outcome_auc
from lobule.analyses.slides import open_cohort
from lobule.cli.main import main
from lobule.cohort.patients import read_patients
from lobule.demo import ensure_manifest, generate_cohort
from lobule.errors import UserError
from lobule.evaluation import Scorer, Tallies, estimate
from lobule.evaluation.metrics import auc
from lobule.jobs import running
from lobule.settings.training import Unmarked
from tests.cohorts import write_cohort, write_outlines

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SCORES = (5, 8, 12, 16, 20, 24, 28, 33, 38, 39, 54, 55, 60, 63, 66, 70, 75, 78, 80, 85)
DUCT = ("duct", shapely.box(4, 4, 196, 196))


def settings(**given):
    return MorphometrySettings(analysis="morphometry", **{"cohort": "cohort.csv", "rounds": 3} | given)


def nuclei(random, disorder=20, side=8):
    oval = affinity.scale(shapely.Point(0, 0).buffer(1, 4), 8, 5)
    centres = 20 + 22 * np.array(list(product(range(side), repeat=2))) + random.uniform(-2, 2, (side**2, 2))
    return [affinity.translate(affinity.rotate(oval, random.normal(0, disorder)), *at) for at in centres]


def write_slides(folder, shapes, seed=0):
    """`shapes` maps `patient` or `patient.slide` to its labelled outlines."""
    folder.mkdir(exist_ok=True)
    random, rows = np.random.default_rng(seed), []
    for name, outlines in shapes.items():
        Image.fromarray(random.integers(80, 200, (200, 200, 3), np.uint8)).save(folder / f"{name}.png")
        write_outlines(folder / f"{name}.geojson", outlines)
        rows.append((name.partition(".")[0], name, f"{name}.png", f"{name}.geojson", 0.5))
    columns = ["patient_id", "slide_id", "image", "annotations", "mpp"]
    pd.DataFrame(rows, columns=columns).to_csv(folder / "cohort.csv", index=False)


def write_planted(folder, prefix="A", scores=SCORES, seed=0):
    random = np.random.default_rng(seed)
    named = {f"{prefix}{number:02}": score for number, score in enumerate(scores)}
    outlines = {
        name: [DUCT, *product(["nucleus"], nuclei(random, 4 + score / 2))] for name, score in named.items()
    }
    write_slides(folder, outlines, seed)
    table = pd.DataFrame({"Patient": list(named), "Score": scores})
    table.assign(Outcome=np.where(table["Score"] > 50, "Invasive", "none")).to_csv(
        folder / "patients.csv", index=False
    )


def measured(**given):
    cohort = open_cohort(chosen := settings(**given))
    return survey(cohort, chosen), cohort.excluded


def test_the_study_from_the_command_line(study):
    write_planted(study)
    write_planted(study / "other", "B", (10, 20, 30, 35, 60, 70, 80, 90), seed=1)
    second = [
        "second_cohort=other/cohort.csv",
        "second_patients=other/patients.csv",
        "outcome=Outcome",
        "event=invasive",
    ]
    given = ["analysis=morphometry", "cohort=cohort.csv", "patients=patients.csv", "rounds=6", "out=out"]
    clinical = pd.read_csv("patients.csv").assign(er=[1, 1, 1, 1, 1, 1, 0, 0, 0, 1, 0, 1, 1, *[0] * 7])
    clinical.to_csv("patients.csv", index=False)
    assert not main(["analyse", *given, "covariates=[ER]", *second])

    def table(name):
        return pd.read_csv(study / "out" / f"{name}.csv")

    patients, contrasts = table("patients"), table("contrasts").set_index("contrast")
    assert list(patients) == ["patient_id", *FEATURES, "risk"]
    assert list(patients["risk"]) == ["low"] * 9 + ["intermediate"] * 2 + ["high"] * 9
    assert contrasts.loc["high_vs_intermediate", "not_run"] == "9 against 2 patients; each side needs 5"
    assert list(contrasts["auc_nested"].dropna().index) == ["high_vs_low", "rest_vs_low", "high_vs_rest"]
    assert len(table("rounds")) == 3 * 6 * 12
    assert table("chosen").groupby("contrast")["share"].sum().to_numpy() == pytest.approx(3)
    assert table("signature")["feature"][0].startswith("orientation_")

    metrics, others = json.loads((study / "out/metrics.json").read_text()), table("second_patients")
    assert metrics["auc/high_vs_low"]["value"] > 0.8
    assert metrics["p_chance/high_vs_low"]["value"] < 0.05
    model = table("clinical_model").set_index("contrast").loc["high_vs_low"]
    assert (model["unit"], model["odds_ratio"]) == ("1 v 0", pytest.approx((2 / 7) / (6 / 3)))
    expected = roc_auc_score(others["event"] == "yes", others["high_risk_score"])
    assert metrics["auc/second_cohort"]["value"] == pytest.approx(expected)
    assert expected > 0.9
    assert "optimistic" in (study / "out/report.html").read_text()


def test_the_demos_planted_effect_is_found_and_its_null_is_not(study):
    generate_cohort(study / "demo", patients=12, side_um=448, mpp=1.0)
    found, _ = measured(cohort=str(ensure_manifest(study / "demo", "truth_nuclei")))
    clinical = read_patients(study / "demo/patients.csv")
    planted = feature_tests(found.features, read_risks(clinical, None, None))
    assert planted["feature"].iloc[0].startswith("orientation_")
    assert planted["q"].iloc[0] < 0.05
    assert feature_tests(found.features, read_risks(clinical, "null_marker", None))["q"].min() > 0.05


def test_shuffled_labels_give_chance_and_only_the_best_of_twelve_rises_above_it():
    random = np.random.default_rng(0)
    labels = np.repeat([0, 1], [28, 9])
    table = pd.DataFrame(random.normal(size=(37, 241)))
    table[7] += 4 * labels
    planted = run_contrast(table, labels, 5, 3, 0)
    assert planted.nested.value > 0.9
    assert planted.nested.low < 0.9 and planted.nested.high <= 1
    assert planted.favourites.index[0] == 7
    shuffled = [run_contrast(table, random.permutation(labels), 3, 3, seed) for seed in range(20)]
    assert np.mean([each.nested.value for each in shuffled]) == pytest.approx(0.5, abs=0.06)
    assert np.mean([each.pairs["auc"].mean() for each in shuffled]) == pytest.approx(0.5, abs=0.06)
    assert np.mean([each.pairs["auc"].max() for each in shuffled]) > 0.56


def test_splits_are_balanced_and_the_inner_choice_never_sees_a_test_patient(monkeypatch):
    labels, seen = np.repeat([0, 1], [20, 6]), []
    for name in ("trials", "best_pair"):
        real = getattr(protocol, name)
        monkeypatch.setattr(protocol, name, lambda *given, real=real: seen.append(given) or real(*given))
    run_contrast(pd.DataFrame(np.arange(26.0)), labels, 3, 1, 0)
    assert len(seen) == 6
    for (train, train_labels, test, *_), (inner, *_) in zip(seen[::2], seen[1::2], strict=True):
        assert list(np.bincount(train_labels)) == [4, 4]
        assert sorted([*train.ravel(), *test.ravel()]) == list(range(26))
        assert np.array_equal(inner, train)


def test_bhattacharyya_is_the_overlap_of_two_normal_curves():
    first, second = np.array([1.0, 2, 4, 5]), np.array([3.0, 8, 9])
    curves = [stats.norm(each.mean(), each.std(ddof=1)) for each in (first, second)]
    overlap = integrate.quad(lambda x: (curves[0].pdf(x) * curves[1].pdf(x)) ** 0.5, -50, 50)[0]
    features = np.column_stack([[*first, *second, np.nan], [0.1] * 4 + [1, 2, 3, 4]])
    assert bhattacharyya(features, np.repeat([0, 1], 4)) == pytest.approx(
        [-np.log(overlap), np.nan], nan_ok=True
    )


@pytest.mark.parametrize(("components", "distance"), [(2, Distance.euclidean), (5, Distance.pearson)])
def test_consensus_finds_two_groups(components, distance):
    groups = np.repeat([1, 2], [12, 8])
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 30)) + 5 * groups[:, None])
    table.iloc[0, 0] = table[5] = np.nan
    found = consensus_clusters(table, components, distance, 0)
    assert list(found.cluster) == list(groups)
    assert np.array_equal(found.matrix, groups[:, None] == groups)


@pytest.mark.parametrize("seed", range(5))
def test_an_outlier_does_not_become_a_cluster(seed):
    random, groups = np.random.default_rng(seed), np.repeat([1, 2], [24, 17])
    noise = random.normal(size=(41, 3)) @ random.normal(0, 0.58, (3, 40)) + random.normal(size=(41, 40))
    assert consensus_clusters(pd.DataFrame(noise), 2, Distance.euclidean, 0).cluster.value_counts().min() > 3
    table = noise + 2 * groups[:, None]
    table[0] += random.normal(0, 4, 40)
    found = consensus_clusters(pd.DataFrame(table), 2, Distance.euclidean, 0).cluster
    assert (found == groups).mean() > 0.9


def test_patients_lost_in_measuring_are_not_blamed_on_a_missing_table(study):
    random = np.random.default_rng(0)
    many, few = (list(product(["nucleus"], nuclei(random, side=side))) for side in (8, 3))
    write_slides(study, {"A": [DUCT, *many], "B": [DUCT, *few]})
    pd.DataFrame({"patient_id": ["B"], "score": [60]}).to_csv("scores.csv", index=False)
    summary = run(settings(patients="scores.csv")).summary
    assert "9 nuclei, and fewest_nuclei is 20" in summary and "patients=" not in summary


def test_slides_are_pooled_and_thin_patients_are_missing_not_zero(study):
    random = np.random.default_rng(0)
    many, few = (list(product(["nucleus"], nuclei(random, side=side))) for side in (8, 3))
    speck = ("nucleus", shapely.box(9, 9, 10, 10))
    slides = {
        "A.1": [DUCT, *many, many[0], speck],
        "B": [DUCT, *few],
        "A.2": [DUCT, *few],
        "C": many,
        "D": [DUCT],
    }
    write_slides(study, slides)
    findings = run(settings())
    patients = findings.patients.set_index("patient_id")
    assert list(patients) == list(FEATURES)
    assert patients.loc["A", "graph_nuclei"] == 64 + 9
    assert patients.loc[["B", "C", "D"]].isna().all(axis=None)
    reasons = {each.patient_id: each.reason for each in findings.excluded}
    assert ("9 nuclei" in reasons["B"], "regions=none" in reasons["C"], "nuclei=" in reasons["D"]) == (
        True,
    ) * 3
    assert list(findings.sections[-1].tables["slides"]["wrong_size"]) == [1, 0, 0]
    assert "features are given alone" in findings.summary


def test_other_processes_measure_the_same(study, monkeypatch):
    write_planted(study, scores=SCORES[:4])
    pd.read_csv("cohort.csv").assign(patient_id=list("ABBC")).to_csv("cohort.csv", index=False)
    write_outlines(study / "A01.geojson", [DUCT])
    here, left_out = measured()
    monkeypatch.setattr(running, "usable_cores", lambda: 2)
    for limit in ("TRIAL_SECONDS", "WORTHWHILE_SECONDS"):
        monkeypatch.setattr(running, limit, 0)
    there, left_out_there = measured()
    assert there.features.equals(here.features) and there.slides.equals(here.slides)
    assert [each.slide_id for each in left_out] == ["A01"] and left_out_there == left_out


def test_a_region_of_interest_may_be_renamed_or_in_a_file_of_its_own(study):
    outlines = [DUCT, *product(["nucleus"], nuclei(np.random.default_rng(0)))]
    half = shapely.box(0, 0, 97, 200)
    write_slides(study, {"A": [("Box", half), *outlines], "B": outlines})
    write_outlines(study / "regions.geojson", [("ROI", half)])
    manifest = pd.read_csv("cohort.csv").assign(annotations=["A.geojson", "B.geojson;regions.geojson"])
    manifest.to_csv("cohort.csv", index=False)
    assert measured(classes={"Box": "ROI"})[0].slides["nuclei"].tolist() == [32, 32]


def test_a_whole_slide_with_drawn_nuclei_must_say_what_was_reviewed(study):
    write_slides(study, {"A": [DUCT, *product(["nucleus"], nuclei(np.random.default_rng(0)))]})
    tifffile.imwrite("A.tif", np.asarray(Image.open("A.png")), tile=(64, 64))
    pd.read_csv("cohort.csv").assign(image="A.tif").to_csv("cohort.csv", index=False)
    with pytest.raises(UserError, match="unmarked=background"):
        measured()
    assert measured(unmarked=Unmarked.background)[0].slides["nuclei"].tolist() == [64]


def test_the_second_cohorts_auc_is_that_of_tallies():
    random = np.random.default_rng(0)
    events = random.integers(0, 2, 40)
    scores = random.integers(0, 6, 40) + 2 * events
    histograms = np.zeros((40, 2, 8))
    histograms[range(40), events, scores] = 1
    tallies = Tallies(np.arange(40), np.zeros(40), {"scores": histograms})
    expected = estimate(tallies, Scorer(lambda counts: {"auc": auc(counts["scores"])}))["auc"]
    assert outcome_auc(pd.Series(scores), pd.Series(events)) == pytest.approx(expected)


def test_only_nuclei_in_the_ducts_and_the_reviewed_part_count(study):
    outlines = list(product(["Nucleus"], nuclei(np.random.default_rng(0))))
    half = ("DCIS", shapely.box(0, 0, 97, 200))
    write_slides(
        study, {"A": [half, *outlines], "B": [half, ("ROI: nucleus", shapely.box(0, 0, 200, 141)), *outlines]}
    )
    assert list(measured(regions="dcis")[0].features["graph_nuclei"]) == [32, 24]
    assert list(measured(regions="none")[0].features["graph_nuclei"]) == [64, 48]


def test_a_qupath_cell_gives_its_nucleus(study):
    outlines = nuclei(np.random.default_rng(0))
    write_slides(study, {"A": list(product(["nucleus"], outlines)), "B": []})
    cells = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(outline.envelope),
            "nucleusGeometry": shapely.geometry.mapping(outline),
            "properties": {
                "objectType": "cell",
                "classification": {"name": "Tumor" if index < 40 else "Stroma"},
            },
        }
        for index, outline in enumerate(outlines)
    ]
    (study / "B.geojson").write_text(json.dumps(cells))
    shapes = measured(regions=None)[0].features.filter(like="shape_")
    assert shapes.loc["B"].to_numpy() == pytest.approx(shapes.loc["A"].to_numpy(), nan_ok=True)
    assert measured(regions=None, nuclei=["tumor"])[0].features.loc["B", "graph_nuclei"] == 40


def test_real_tnbc_masks(study, public_data):
    manifest = api.import_cohort(source="tnbc", path=public_data / "tnbc")
    found, excluded = measured(cohort=str(manifest), regions="none")
    assert (len(found.measured), len(found.slides), excluded) == (11, 50, [])
    assert found.features.drop(columns="graph_within_5um_disorder").notna().all(axis=None)
    assert found.features["shape_perimeter_ratio_median"].between(4 * np.pi, 17).all()
    assert found.features["orientation_information_1_mean"].between(-1, 0).all()


def test_a_second_cohort_may_share_no_patient_and_no_image(study):
    write_cohort(study, 2)
    write_cohort(study / "same", 1, patient_id=lambda _: " p01")
    write_cohort(study / "renamed", 1, patient_id=lambda _: "other")
    with pytest.raises(UserError, match="p01 is also in"):
        run(settings(second_cohort="same/cohort.csv"))
    with pytest.raises(UserError, match="same pixels"):
        run(settings(second_cohort="renamed/cohort.csv"))


@pytest.mark.parametrize(
    ("given", "table", "message"),
    [
        ({"distance": Distance.pearson}, "", "components=3"),
        ({"rounds": 0}, "", "rounds=0"),
        ({"signature": ["area"]}, "", "area is not a feature"),
        ({"outcome": "relapse"}, "", "second_patients"),
        ({"score": "odx"}, "", "patients=FILE"),
        ({"score": "odx"}, "patient,age\nP00,50", "no column 'odx'"),
        ({}, "patient,score\nP00,12\nP01,-99", "P01 is outside 0 to 100"),
        ({}, "patient,score\nP00,12\nP01,failed", "row 3"),
        ({}, "patient,risk\nP00,Low\nP01,medium", "medium"),
        ({}, "patient,score\nX,12", "none of its patients"),
    ],
)
def test_mistakes_are_named_before_anything_is_measured(study, given, table, message):
    write_cohort(study, 2)
    (study / "patients.csv").write_text(table)
    with pytest.raises(UserError, match=message):
        run(settings(**given, patients="patients.csv" if table else None))


def test_risk_groups_stand_in_for_scores():
    risks = read_risks(pd.DataFrame({"risk": ["High", None, "low"]}, index=["a", "b", "c"]), None, None)
    assert risks["risk"].to_dict() == {"a": "high", "c": "low"}

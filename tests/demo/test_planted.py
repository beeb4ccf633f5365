"""The planted effects, measured from the stored outlines alone."""

import numpy as np
import pandas as pd
import pytest
import shapely
from scipy import stats
from scipy.spatial import KDTree

from lobule.demo.clinical import draw_patient


def colocalisation(demo):
    """Morisita-Horn between lymphocytes and in situ cells over the ducts' Voronoi regions, per patient."""
    scores = {}
    for slide, nuclei in demo.nuclei.query("compartment != 'invasive'").groupby("slide"):
        seeds = KDTree(shapely.get_coordinates(shapely.centroid(demo.outlines(slide, "duct"))))
        region = seeds.query(shapely.get_coordinates(nuclei["centre"]))[1]
        p, q = (
            np.bincount(region[chosen], minlength=seeds.n) / chosen.sum()
            for chosen in (nuclei["label"] == "lymphocyte", nuclei["compartment"] == "duct")
        )
        scores[slide] = 2 * (p @ q) / (p @ p + q @ q)
    return pd.Series(scores).groupby(demo.slides["patient_id"]).mean()


def lymphocyte_share(demo):
    nuclei = demo.nuclei.query("compartment not in ('invasive', 'nest')")
    return (nuclei["label"] == "lymphocyte").groupby(nuclei["patient"]).mean()


def acini_per_lobule(demo):
    counts = pd.crosstab(demo.structures["patient"], demo.structures["label"])
    return counts["acinus"] / counts["lobule"]


def orientation_sd(demo):
    """The circular deviation of long axes within a duct, in degrees, per patient."""
    nuclei = demo.nuclei.query("compartment == 'duct'")
    rings = (shapely.get_coordinates(nuclei["geometry"]) @ [1, 1j]).reshape(len(nuclei), -1)[:, 1:]
    doubled = np.angle(((rings - rings.mean(axis=1, keepdims=True)) ** 2).sum(axis=1))
    spread = nuclei.assign(doubled=doubled).groupby(["patient", "parent"])["doubled"].agg(stats.circstd)
    return np.degrees(spread.groupby("patient").mean() / 2)


def along(ends, values):
    return np.interp(values, [float(end) for end in ends], list(ends.values()))


@pytest.mark.parametrize("seed", range(5))
def test_clinical_variables_are_not_confounded(seed):
    patients = pd.DataFrame([draw_patient(seed, index) for index in range(24)])
    assert patients.groupby(["site", "group", "grade"]).size().tolist() == [2] * 12
    assert patients.query("slides == 2").groupby(["site", "group"]).size().tolist() == [2] * 4
    variables = pd.get_dummies(
        patients[["site", "group", "grade", "age", "score", "null_marker"]], drop_first=True
    )
    assert np.abs(variables.corr().to_numpy() - np.eye(6)).max() < 0.2


def test_pure_dcis_has_more_lymphocytes(full):
    shares = lymphocyte_share(full).groupby(full.patients["group"]).mean()
    assert shares.to_dict() == pytest.approx(full.planted["lymphocyte_share_by_group"], rel=0.15)


def test_adjacent_dcis_has_closer_lymphocytes(full):
    scores, adjacent = colocalisation(full), full.patients["group"] == "adjacent"
    assert stats.mannwhitneyu(scores[adjacent], scores[~adjacent], alternative="greater").pvalue < 0.01


def test_nuclei_grow_and_vary_with_grade(full):
    nuclei = full.nuclei.query("compartment == 'duct'")
    grades = full.structures.loc[nuclei["parent"], "grade"].to_numpy(int)
    for grade, diameters in nuclei["diameter_um"].groupby(grades.astype(str)):
        assert diameters.median() == pytest.approx(
            full.planted["nuclear_diameter_um_by_grade"][grade], rel=0.04
        )
        assert np.log(diameters).std() == pytest.approx(
            full.planted["nuclear_log_diameter_sd_by_grade"][grade], rel=0.1
        )


def test_acini_dwindle_with_age(full):
    acini, age = acini_per_lobule(full), full.patients["age"]
    assert stats.spearmanr(acini, age).statistic < -0.8
    assert (acini / along(full.planted["acini_by_age"], age)).mean() == pytest.approx(1, abs=0.15)


def test_orientation_scatters_with_the_score(full):
    planted = along(full.planted["orientation_sd_degrees_by_score"], full.patients["score"])
    assert orientation_sd(full).to_numpy() == pytest.approx(planted, rel=0.15)


def test_ihc_subtypes_depend_on_the_compartment(full):
    assert full.nuclei["ihc"].notna().equals(full.nuclei["label"] == "lymphocyte")
    for compartment, planted in full.planted["ihc_shares_by_compartment"].items():
        found = full.nuclei.loc[full.nuclei["compartment"] == compartment, "ihc"].value_counts()[
            list(planted)
        ]
        assert found.sum() > 300
        assert stats.chisquare(found, found.sum() * np.array(list(planted.values()))).pvalue > 0.001


@pytest.mark.parametrize("measure", [lymphocyte_share, colocalisation, acini_per_lobule, orientation_sd])
def test_the_null_marker_explains_nothing(full, measure):
    assert stats.spearmanr(measure(full), full.patients["null_marker"]).pvalue > 0.05

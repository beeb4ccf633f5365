import math

import numpy as np
import pandas as pd
import pytest
import shapely
import statsmodels.formula.api as smf
from scipy import stats
from shapely import box
from statsmodels.stats.anova import anova_lm
from statsmodels.stats.multitest import multipletests

from lobule.analyses.involution.associations import associations, regress, van_der_waerden
from lobule.analyses.involution.measures import Tissues, lobular_outlines, measure_lobule
from lobule.annotations import shape_table

STROMA = box(0, 0, 200, 100)


def square(x, y, side):
    return box(x - side / 2, y - side / 2, x + side / 2, y + side / 2)


def tissues(shapes, mpp=1.0):
    """`shapes` are (label, geometry) pairs in microns."""
    pixels = [shapely.transform(shape, lambda xy: xy / mpp) for _, shape in shapes]
    return Tissues(shape_table(pixels, [label for label, _ in shapes], origin="drawn"), mpp)


def measured(shapes, region=STROMA, mpp=1.0):
    slide = tissues(shapes, mpp)
    body = region & shapely.union_all(lobular_outlines(slide, 100, 6))
    return measure_lobule(slide, region, body, 196, 500)


def lobule(style):
    """Acini of 30 and 40 um with lumens of 10 and 25 um, a speck, two vessels and a fat cell."""
    acini = [(square(30, 50, 30), square(30, 50, 10)), (square(80, 50, 40), square(80, 50, 25))]
    others = [
        ("epithelium", square(130, 20, 10)),
        ("vessel", square(130, 50, 5)),
        ("vessel", square(130, 80, 6)),
        ("fat", square(170, 50, 20)),
    ]
    walls = [("epithelium", whole if style == "stacked" else whole - lumen) for whole, lumen in acini]
    lumens = [("lumen", lumen) for _, lumen in acini if style != "holes"]
    stroma, outside = STROMA, box(-100, -100, 400, 300)
    if style == "tiled":
        stroma -= shapely.union_all([shape for _, shape in [*walls, *lumens, *others]])
        outside -= STROMA
    return [*walls, *lumens, *others, ("intralobular stroma", stroma), ("extralobular stroma", outside)]


@pytest.mark.parametrize(("style", "mpp"), [("stacked", 0.5), ("holes", 0.25), ("tiled", 0.495)])
def test_the_nine_measures_however_the_classes_were_drawn(style, mpp):
    epithelium = 800 + 975 + 100
    tdlu = 20000 - 61 - 400
    expected = (tdlu, 2, epithelium, epithelium / (tdlu - epithelium - 725), 2, 61, 400, 1250, 1)
    assert measured(lobule(style), mpp=mpp) == pytest.approx(expected)


def test_fat_and_vessels_in_a_box_but_outside_the_lobule_do_not_count():
    beside = [("fat", square(240, 50, 40)), ("vessel", square(100, 120, 8))]
    boxed = measured([*lobule("stacked"), *beside], box(-50, -50, 300, 150))
    assert boxed == pytest.approx(measured(lobule("stacked")))


def test_a_border_is_stroma_and_divides_acini():
    shapes = [("intralobular stroma", STROMA), ("epithelium", box(20, 20, 82, 50))]
    assert measured(shapes).acini_count == 1
    divided = measured([*shapes, ("border", box(50, 19, 52, 51))])
    assert (divided.acini_count, divided.epithelial_area_um2, divided.tdlu_area_um2) == (2, 1800, 20000)


def test_stroma_within_a_ring_of_epithelium_is_no_lumen():
    inner = square(50, 50, 30)
    shapes = [("intralobular stroma", STROMA), ("epithelium", square(50, 50, 50) - inner)]
    assert measured(shapes).large_lumen_count == 1
    assert measured([*shapes, ("intralobular stroma", inner)]).large_lumen_count == 0


def test_an_acinus_belongs_to_the_region_that_holds_most_of_it():
    left, right = (measured(lobule("stacked"), half) for half in (box(0, 0, 70, 100), box(70, 0, 200, 100)))
    assert (left.mean_acinus_area_um2, right.mean_acinus_area_um2) == (900, 1600)
    assert left.epithelial_area_um2 + right.epithelial_area_um2 == 1875


def test_what_cannot_be_measured_is_missing():
    bare = measured([("epithelium", square(50, 50, 10))])
    assert bare.acini_count == 0
    assert math.isnan(bare.mean_acinus_area_um2)
    assert math.isnan(bare.epithelium_to_stroma)


def test_gaps_are_closed_but_a_passing_duct_and_a_thin_strand_join_nothing():
    shapes = [
        ("intralobular stroma", box(0, 0, 98, 100)),
        ("intralobular stroma", box(102, 0, 200, 100)),
        ("epithelium", box(200, 0, 500, 100)),
        ("intralobular stroma", box(200, 100, 500, 105)),
        ("intralobular stroma", box(500, 0, 600, 100)),
    ]
    outlines = lobular_outlines(tissues(shapes), 100, 6)
    assert sorted(shapely.bounds(outlines)[:, 0]) == pytest.approx([0, 500], abs=1.5)
    assert sorted(shapely.area(outlines)) == pytest.approx([10000, 20000], rel=0.05)


@pytest.fixture
def patients():
    random, size = np.random.default_rng(0), 60
    table = pd.DataFrame({"age": random.uniform(35, 80, size), "noise": random.normal(size=size)})
    table["menopause"] = np.where(table["age"] + random.normal(0, 4, size) > 52, "post", "pre")
    table["histology"] = random.choice(["AH", "NP", "PDWA"], size)
    table["acini"] = np.exp(random.normal(-table["age"] / 20, 0.3))
    table.loc[[3, 7], "noise"] = table.loc[5, "age"] = table.loc[9, "menopause"] = np.nan
    return table


def test_scores_are_normal_quantiles_of_shared_ranks():
    scores = van_der_waerden(pd.DataFrame({"a": [5, np.nan, 1, 5, 9]}))["a"]
    assert scores.tolist() == pytest.approx(stats.norm.ppf([0.5, np.nan, 0.2, 0.5, 0.8]), nan_ok=True)


def test_regressions_match_statsmodels_and_age_explains_menopause(patients):
    scores = van_der_waerden(patients[["acini"]])
    table = associations(scores, patients, ["age", "noise", "menopause", "histology"], patients[["age"]])
    table, data = table.set_index("variable"), patients.assign(score=scores["acini"])
    for variable in ("noise", "menopause", "histology"):
        for suffix, terms in (("", ""), ("_adjusted", " + age")):
            fit, row = smf.ols(f"score ~ {variable}{terms}", data).fit(), table.loc[variable]
            assert row[f"p{suffix}"] == pytest.approx(anova_lm(fit, typ=2).loc[variable, "PR(>F)"])
            assert row[f"patients{suffix}"] == fit.nobs
            if variable != "histology":
                ours = [row[name + suffix] for name in ("slope", "low", "high")]
                assert ours == pytest.approx([fit.params.iloc[1], *fit.conf_int().iloc[1]])
    assert table["q"].tolist() == pytest.approx(multipletests(table["p"], method="fdr_bh")[1])
    assert table.loc["menopause", "q"] < 0.001
    assert table.loc["menopause", "q_adjusted"] > 0.05
    assert table.loc["menopause", "contrast"] == "pre v post"
    assert table.loc["age", "p_adjusted"] == table.loc["age", "p"]
    others = table.drop("age")
    assert others["q_adjusted"].tolist() == pytest.approx(
        multipletests(others["p_adjusted"], method="fdr_bh")[1]
    )
    adjusted = associations(scores, patients, ["noise"], patients[["age", "histology"]])
    fit = smf.ols("score ~ noise + age + histology", data).fit()
    assert adjusted.loc[0, ["slope_adjusted", "p_adjusted"]].tolist() == pytest.approx(
        [fit.params["noise"], fit.pvalues["noise"]]
    )


def test_too_few_patients_or_a_constant_give_no_test(patients):
    assert math.isnan(regress(patients["acini"][:3], patients["age"][:3]).p)
    assert math.isnan(regress(patients["acini"] * 0, patients["age"]).p)
    assert math.isnan(regress(patients["acini"], 2026 - patients["age"], patients["age"]).p)

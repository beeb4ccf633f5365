import numpy as np
import pandas as pd
import pytest
from statsmodels.formula.api import ols
from statsmodels.stats.anova import anova_lm

from lobule.evaluation import Tallies, estimate
from lobule.evaluation.comparison import compare_models
from lobule.evaluation.patients import agreement, patient_means
from lobule.tasks.points.scoring import points_scorer
from lobule.tasks.segmentation.scoring import segmentation_scorer
from tests.evaluation.simulation import simulated


def icc_by_anova(ratings):
    """Shrout and Fleiss' ICC(2,1) for two raters."""
    long = pd.DataFrame(
        [(*place, value) for place, value in np.ndenumerate(ratings)], columns=["rater", "case", "y"]
    )
    cases, raters, error = anova_lm(ols("y ~ C(case) + C(rater)", long).fit())["mean_sq"]
    return (cases - error) / (cases + error + 2 * (raters - error) / ratings.shape[1])


def test_the_icc_is_an_analysis_of_variances_and_the_limits_are_bland_and_altmans():
    random = np.random.default_rng(0)
    ratings = 1e6 + random.normal(0, 3, 9) + random.normal([[0], [2]], 1, (2, 9))
    found = agreement({"area": np.column_stack([ratings, [1, np.nan]])})
    value, without_each = found["icc_area"]
    assert [value, without_each[3], without_each[9]] == pytest.approx(
        [icc_by_anova(ratings), icc_by_anova(np.delete(ratings, 3, 1)), icc_by_anova(ratings)]
    )
    gaps = ratings[1] - ratings[0]
    assert [found[f"{name}_area"][0] for name in ("lower_limit", "bias", "upper_limit")] == pytest.approx(
        gaps.mean() + np.array([-1.96, 0, 1.96]) * gaps.std(ddof=1)
    )


@pytest.mark.parametrize(("follows", "icc"), [(False, 0), (True, 0.9)])
def test_the_amount_of_tissue_does_not_pass_for_agreement(follows, icc):
    """Raw counts would agree in both cases, since some patients have twenty times the area of others."""
    random, area = np.random.default_rng(0), np.geomspace(1, 20, 300)
    shared = random.normal(1000, 150, (1 if follows else 2, 300))
    true, predicted = (shared + random.normal(0, 50, (2, 300))) * area
    matches = np.minimum(true, predicted)
    row = np.column_stack([matches, predicted - matches, true - matches, area, matches, true])
    counts = {"points": np.stack([row, row], 1), "froc": row[:, None, :4]}
    found = estimate(Tallies(np.arange(300), np.zeros(300), counts), points_scorer(["cell"]))["icc_count"]
    assert np.corrcoef(true, predicted)[0, 1] > 0.9
    assert found.low < icc < found.high < found.low + 0.3


def test_the_mean_per_patient_leaves_out_those_who_lack_the_class():
    value, without_each = patient_means({"dice/a": np.array([0.2, np.nan, 0.6, 1])}, ["dice/a"])[
        "dice_per_patient/a"
    ]
    assert [value, *without_each] == pytest.approx([0.6, 0.8, 0.6, 0.6, 0.4])


def test_tallies_without_boundaries_are_joined_and_compared_by_what_they_have():
    earlier, scorer = simulated(np.random.default_rng(0), 8), segmentation_scorer(["duct"])
    later = Tallies(earlier.patients, earlier.folds, earlier.counts | {"boundaries": np.ones((8, 1, 9))})
    assert Tallies.joined([later, earlier]).counts.keys() == earlier.counts.keys()
    differences = compare_models(earlier, simulated(np.random.default_rng(1), 8), scorer)
    assert "hd95" not in differences
    assert 0 < differences["dice_per_patient"].p <= 1

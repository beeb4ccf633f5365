import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

from lobule.evaluation import Scorer, Tallies
from lobule.evaluation.comparison import compare_models, compare_recipes, holm
from tests.evaluation.training_noise import SCORER, Noise, two_recipes

MEAN = Scorer(lambda counts: {"share": counts["sums"][:, 0] / counts["sums"][:, 1]})


def shares(values):
    names = np.arange(len(values)).astype(str)
    return Tallies(
        names, np.full(len(values), "0"), {"sums": np.column_stack([values, np.ones(len(values))])}
    )


def test_for_a_mean_the_interval_is_that_of_a_paired_t_test():
    first, second = np.random.default_rng(0).uniform(0.4, 0.8, (2, 12))
    change = compare_models(shares(first), shares(second), MEAN)["share"].change
    assert change == pytest.approx(
        [np.mean(second - first), *stats.ttest_rel(second, first).confidence_interval()]
    )


@pytest.mark.parametrize(("patients", "tolerance"), [(9, 1e-12), (16, 0.03)])
def test_p_for_pooled_dice_is_that_of_scipys_permutation_test(patients, tolerance):
    (first,), (second,) = two_recipes(np.random.default_rng(1), patients, 1, Noise(), 0.05)
    rows = np.vstack([first.counts["pixels"], second.counts["pixels"]])

    def change(one, other, axis):
        before, after = (rows[side.astype(int)].sum(axis=-2).T for side in (one, other))
        return 2 * after[0] / (after[0] + after.sum(0)) - 2 * before[0] / (before[0] + before.sum(0))

    sides = np.arange(2 * patients).reshape(2, -1)
    scipys = stats.permutation_test(
        sides, change, permutation_type="samples", n_resamples=2000, rng=0, vectorized=True
    )
    assert compare_models(first, second, SCORER)["dice"].p == pytest.approx(scipys.pvalue, abs=tolerance)


def test_auc_is_compared_whatever_the_two_models_calibration():
    (first,), (second,) = two_recipes(np.random.default_rng(2), 12, 1, Noise(), 0.2)

    def shifted(tallies, before, after):
        scores = np.pad(tallies.counts["scores"], ((0, 0), (0, 0), (before, after)))
        return Tallies(tallies.patients, tallies.folds, tallies.counts | {"scores": scores})

    alike, apart = (
        compare_models(shifted(first, 0, 30), shifted(second, n, 30 - n), SCORER)["auc"] for n in (0, 30)
    )
    assert apart.p == pytest.approx(alike.p)
    assert alike.p < 0.05


def test_where_only_seeds_vary_recipes_get_welchs_test():
    first, second = [0.70, 0.72, 0.75], [0.78, 0.74, 0.83, 0.80]
    found = compare_recipes(
        *([shares(np.full(8, value)) for value in side] for side in (first, second)), MEAN
    )
    welch = stats.ttest_ind(second, first, equal_var=False)
    assert found["share"].p == pytest.approx(welch.pvalue)
    assert found["share"].change[1:] == pytest.approx(welch.confidence_interval())


def test_where_only_patients_vary_recipes_get_the_paired_t_test():
    first, second = np.random.default_rng(3).uniform(0.4, 0.8, (2, 12))
    found = compare_recipes([shares(first)] * 3, [shares(second)] * 3, MEAN)["share"]
    assert found.p == pytest.approx(stats.ttest_rel(second, first).pvalue)


def test_a_model_does_not_differ_from_itself():
    seeds, _ = two_recipes(np.random.default_rng(4), 20, 3, Noise())
    for found in (compare_models(seeds[0], seeds[0], SCORER), compare_recipes(seeds, seeds, SCORER)):
        assert [(each.change.value, each.p) for each in found.values()] == [(0, 1), (0, 1)]


def test_holm_is_statsmodels_and_skips_what_is_undefined():
    p = np.array([0.04, np.nan, 0.01, 0.3, 0.011, 0.9])
    assert np.delete(holm(p), 1) == pytest.approx(multipletests(np.delete(p, 1), method="holm")[1])
    assert np.isnan(holm(p)[1])


def test_with_training_noise_a_true_null_is_rejected_about_one_time_in_twenty():
    random = np.random.default_rng(5)
    studies = [two_recipes(random, 10, 3, Noise(seed=0.2)) for _ in range(300)]
    recipes = [compare_recipes(first, second, SCORER)["dice"].p <= 0.05 for first, second in studies]
    patients_alone = [
        compare_models(first[0], second[0], SCORER)["dice"].p <= 0.05 for first, second in studies[:80]
    ]
    assert 0.02 <= np.mean(recipes) <= 0.08
    assert np.mean(patients_alone) > 0.15


def test_a_planted_difference_is_found():
    random = np.random.default_rng(6)
    found = [compare_recipes(*two_recipes(random, 24, 3, Noise(), 0.3), SCORER)["dice"] for _ in range(30)]
    assert np.mean([each.p <= 0.05 and each.change.low > 0 for each in found]) >= 0.85

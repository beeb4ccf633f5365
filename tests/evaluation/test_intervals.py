import numpy as np
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.metrics import brier_score_loss
from statsmodels.api import GLM, add_constant, families
from statsmodels.stats.proportion import proportion_confint

from lobule import UserError
from lobule.evaluation import Tallies, estimate, values_by
from lobule.evaluation.estimates import bounded_interval, metric_range
from lobule.tasks.classification.scoring import classification_scorer
from lobule.tasks.segmentation.scoring import segmentation_scorer
from tests.evaluation import populations
from tests.evaluation.simulation import diagnosed, simulated

SCORER = segmentation_scorer(["duct"])


def rows(tallies, kept):
    return Tallies(
        tallies.patients[kept], tallies.folds[kept], {k: v[kept] for k, v in tallies.counts.items()}
    )


def value(tallies, name):
    return values_by(tallies, SCORER, np.zeros(len(tallies.patients)))[name][0]


@pytest.mark.parametrize(
    ("kind", "skill"),
    [
        ("outlines", 3.5),
        ("cells", 3.8),
        ("lesions", 2.3),
        ("tiles", 2.9),
        ("diagnoses", 2.66),
        ("grades", 3.2),
    ],
)
def test_headline_intervals_cover_high_values_in_twelve_patients_a_class(kind, skill):
    """Few trials, so the limit for a single metric is loose. `benchmarks/intervals.py` has the whole grid."""
    random = np.random.default_rng(0)
    found = getattr(populations, kind)(random, skill).coverage(
        random, 12, 100 if kind in ("tiles", "diagnoses") else 300
    )
    assert found["coverage"].min() >= 0.89
    assert found["coverage"].mean() >= 0.92


def test_far_from_the_ends_the_interval_of_a_mean_is_nearly_students_with_a_wider_far_side():
    found = np.array([47.0, 52, 46, 55, 49, 51, 58])
    tallies = simulated(np.random.default_rng(0), 7)
    tallies.counts["pixels"][:, 1] = np.column_stack([100 - found, found])
    mean, error = found.mean() / 100, stats.sem(found / 100)
    expected = mean, stats.t.ppf(0.025, 3, mean, error), stats.t.ppf(0.975, 6, mean, error)
    assert estimate(tallies, SCORER)["tpr"] == pytest.approx(expected, abs=5e-4)


def test_a_distances_interval_is_students_on_a_log_scale():
    low, high = np.exp(stats.t.interval(0.95, 11, np.log(4), 1.5 / 4))
    assert bounded_interval(4, 1.5**2, 11, metric_range("hd95"), int) == pytest.approx((4, low, high))
    assert bounded_interval(-3, 1.5**2, 11, metric_range("r2"), int) == pytest.approx((-3, 1 - high, 1 - low))


@pytest.mark.parametrize("name", ["dice", "auc", "aji"])
def test_repeats_leave_out_all_of_a_patient_at_once(name):
    first, second = (simulated(np.random.default_rng(seed), 9, folds) for seed, folds in ((1, 3), (2, 2)))
    tallies = Tallies.joined(
        [first, Tallies(second.patients, np.char.add("again", second.folds), second.counts)]
    )
    without = [value(rows(tallies, tallies.patients != patient), name) for patient in first.patients]
    result = estimate(tallies, SCORER)[name]
    size = result.value * (1 - result.value) / (8 * np.var(without))
    (low, _), (_, high) = (
        proportion_confint(
            result.value * size, size, 2 * stats.norm.sf(stats.t.ppf(0.975, freedom)), "wilson"
        )
        for freedom in (3, 8)
    )
    assert result[1:] == pytest.approx((low, high))


def test_auc_is_averaged_within_folds_so_calibration_does_not_matter():
    tallies = simulated(np.random.default_rng(0), 2, folds=2)
    tallies.counts["scores"][:] = 0
    for row, (negative, positive) in enumerate([(0, 1), (20, 21)]):
        tallies.counts["scores"][row, 0, [0, 1], [negative, positive]] = 10
    assert value(tallies, "auc") == 1


def test_a_class_that_one_patient_has_gets_no_interval():
    tallies = simulated(np.random.default_rng(0), 8)
    tallies.counts["pixels"][1:] = [[500, 0], [0, 0]]
    result = estimate(tallies, SCORER)["dice"]
    assert 0 < result.value < 1
    assert (result.low, result.high) == (None, None)


def test_tallies_survive_the_disk(tmp_path):
    tallies = simulated(np.random.default_rng(0), 5)
    tallies.save(tmp_path / "fold.npz")
    assert estimate(Tallies.load(tmp_path / "fold.npz"), SCORER) == estimate(tallies, SCORER)
    np.savez(tmp_path / "newer.npz", version=99)
    with pytest.raises(UserError, match="newer Lobule"):
        Tallies.load(tmp_path / "newer.npz")


CLASSIFIER = classification_scorer(["no", "yes"])


def test_a_perfect_score_of_twelve_patients_is_not_certain():
    true = np.repeat([0, 1], [100, 12])
    metrics = estimate(diagnosed(true, 0.1 + 0.8 * true), CLASSIFIER)
    exact = proportion_confint(12, 12, method="beta")[0]
    for name in ("recall/yes", "auc"):
        assert metrics[name] == pytest.approx((1, exact, 1), abs=0.03)
    assert metrics["recall/no"].low > 0.95


def test_a_model_that_always_says_no_is_not_certain_to_be_useless():
    metrics = estimate(diagnosed(np.repeat([0, 1], 12), np.full(24, 0.2)), CLASSIFIER)
    others = proportion_confint(0, 12, method="beta")[1]
    assert metrics["kappa"] == pytest.approx((0, -others, others), abs=0.03)


def test_a_sensitivity_of_nine_in_ten_is_covered_in_twelve_patients():
    true, covered = np.repeat([0, 1], 12), 0
    for found in range(13):
        risks = np.where(np.arange(24) >= 24 - found, 0.9, 0.1)
        _, low, high = estimate(diagnosed(true, risks), CLASSIFIER)["recall/yes"]
        covered += stats.binom.pmf(found, 12, 0.9) * (low <= 0.9 <= high)
    assert covered > 0.95


def test_a_tiny_fold_weighs_only_as_much_as_its_pairs():
    true, risks = np.tile([0, 1], 22), np.r_[np.tile([0.2, 0.8], 20), 0.8, 0.2, 0.8, 0.2]
    metrics = estimate(diagnosed(true, risks, np.repeat([0, 1], [40, 4])), CLASSIFIER)
    assert metrics["auc"].value == metrics["auc/yes"].value == pytest.approx(400 / 404)


def test_errors_of_calibration_do_not_cancel():
    random = np.random.default_rng(0)
    true, risks = (np.arange(1000) < 310).astype(int), random.uniform(0.45, 0.55, 1000)
    metrics = estimate(diagnosed(true, risks, patients=np.arange(1000) % 20), CLASSIFIER)
    assert metrics["calibration_error"].value == pytest.approx(0.19, abs=0.005)
    assert metrics["calibration_error"].low > 0.15


@pytest.mark.parametrize(("slope", "shift"), [(1, 0), (0.5, -1)])
def test_slope_intercept_and_brier_score_are_statsmodels_and_scikit_learns(slope, shift):
    random = np.random.default_rng(0)
    odds = random.normal(0, 1.5, 2000)
    true = (random.random(2000) < expit(slope * odds + shift)).astype(int)
    metrics = estimate(diagnosed(true, expit(odds), patients=np.arange(2000) % 20), CLASSIFIER)
    expected = {
        "calibration_slope": GLM(true, add_constant(odds), families.Binomial()).fit().params[1],
        "calibration_intercept/yes": GLM(true, np.ones(2000), families.Binomial(), offset=odds)
        .fit()
        .params[0],
        "brier": brier_score_loss(true, expit(odds)),
    }
    assert {name: metrics[name].value for name in expected} == pytest.approx(expected, abs=0.01)
    assert metrics["calibration_slope"].low < slope < metrics["calibration_slope"].high


def test_classes_that_a_threshold_parts_have_no_slope():
    true = np.tile([0, 1], 5)
    assert estimate(diagnosed(true, 0.3 + 0.4 * true), CLASSIFIER)["calibration_slope"].value is None

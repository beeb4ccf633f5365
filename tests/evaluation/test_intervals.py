import numpy as np
import pytest
from scipy import stats

from lobule import UserError
from lobule.evaluation import Tallies, estimate, values_by
from lobule.tasks.segmentation.scoring import segmentation_scorer
from tests.evaluation.simulation import simulated

SCORER = segmentation_scorer(["duct"])


def rows(tallies, kept):
    return Tallies(
        tallies.patients[kept], tallies.folds[kept], {k: v[kept] for k, v in tallies.counts.items()}
    )


def value(tallies, name):
    return values_by(tallies, SCORER, np.zeros(len(tallies.patients)))[name][0]


@pytest.mark.parametrize("patients", [11, 30, 80])
def test_intervals_cover_the_truth(patients):
    random = np.random.default_rng(patients)
    population = simulated(random, 100_000)
    trials = [estimate(simulated(random, patients), SCORER) for _ in range(1000)]
    for name in ("dice", "kappa", "auc", "f1"):
        truth = value(population, name)
        assert 0.92 <= np.mean([trial[name].low <= truth <= trial[name].high for trial in trials]) <= 0.97, (
            name
        )


def test_the_interval_of_a_mean_is_students():
    found = np.array([70.0, 82, 64, 91, 77, 85])
    tallies = simulated(np.random.default_rng(0), 6)
    tallies.counts["pixels"][:, 1] = np.column_stack([100 - found, found])
    expected = stats.ttest_1samp(found / 100, 0).confidence_interval()
    assert estimate(tallies, SCORER)["tpr"] == pytest.approx((found.mean() / 100, *expected))


@pytest.mark.parametrize("name", ["dice", "auc", "aji"])
def test_repeats_leave_out_all_of_a_patient_at_once(name):
    first, second = (simulated(np.random.default_rng(seed), 9, folds) for seed, folds in ((1, 3), (2, 2)))
    tallies = Tallies.joined(
        [first, Tallies(second.patients, np.char.add("again", second.folds), second.counts)]
    )
    without = [value(rows(tallies, tallies.patients != patient), name) for patient in first.patients]
    result = estimate(tallies, SCORER)[name]
    assert result.high - result.value == pytest.approx(stats.t.ppf(0.975, 8) * np.sqrt(8 * np.var(without)))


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

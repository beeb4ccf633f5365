import numpy as np
import pytest

from lobule.evaluation.chance import permutation_p


def share_significant(effect, site_effect, by_site):
    site = np.repeat([0, 1], 15)
    labels, found = (np.arange(30) % 15 < 4 + 7 * site).astype(int), []
    for seed in range(100):
        values = np.random.default_rng(seed).normal(size=30) + effect * labels + site_effect * site
        found.append(permutation_p(values.dot, labels, site * by_site, seed))
    return np.mean(np.array(found) < 0.05)


def test_noise_and_a_site_are_chance_and_an_effect_is_not():
    assert share_significant(0, 0, False) == pytest.approx(0.05, abs=0.04)
    assert share_significant(0, 3, True) < 0.1 < 0.7 < share_significant(0, 3, False)
    assert share_significant(1.5, 3, True) > 0.9

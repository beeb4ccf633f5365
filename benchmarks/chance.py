"""How often the analyses call a cross-validated AUC better than chance, on synthetic patients.

    python -m benchmarks.chance [COHORTS]

Each cohort has 24 patients from two sites. A quarter of one site's are positive, and three quarters of the other's.
Their features are noise, differ by site alone, or differ by label. Only the last should be found.
"""

import sys

import numpy as np
import pandas as pd

from lobule.analyses.inertia import detection
from lobule.analyses.morphometry import contrasts
from lobule.analyses.morphometry.features import FEATURES

SITE = np.repeat([0, 1], 12)
LABELS = (np.arange(24) % 12 < 3 + 6 * SITE).astype(int)
# The shift of the first three features, in standard deviations, and the share of COHORTS to simulate.
KINDS = {"noise": (0 * SITE, 1.0), "site alone": (3 * SITE, 0.5), "planted": (3 * LABELS, 0.1)}


def calls(seed: int, shift: np.ndarray) -> dict[str, bool]:
    """Whether each test finds something in one cohort."""
    features = np.random.default_rng(seed).normal(size=(len(LABELS), len(FEATURES)))
    features[:, :3] += shift[:, None]
    number, columns = np.arange(len(LABELS)), ["epithelium", "stroma"]
    patients = pd.DataFrame(features[:, :2], columns=columns).assign(
        patient_id=number.astype(str), fold=(number % 3).astype(str), cancer=LABELS > 0
    )
    found = detection.detect(patients, columns)
    assert found
    _, low, high = found.metrics["auc"]
    assert low is not None and high is not None
    return {
        "inertia: interval excludes 0.5": not low <= 0.5 <= high,
        "inertia: p_chance < 0.05": detection.chance_p(patients, columns, False, SITE) < 0.05,
        "morphometry: p_chance < 0.05": contrasts.chance_p(pd.DataFrame(features), LABELS, SITE, 5, 3, seed)
        < 0.05,
    }


if __name__ == "__main__":
    cohorts = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    for name, (shift, share) in KINDS.items():
        table = pd.DataFrame(calls(seed, shift) for seed in range(round(share * cohorts)))
        print(f"{name}, {len(table)} cohorts\n{table.mean().map('{:.1%}'.format).to_string()}\n", flush=True)

"""Whether a difference survives when every patient, or every group, is given the same weight."""

import numpy as np
import pandas as pd

from lobule.analyses.statistics.ranks import rank_test
from lobule.analyses.statistics.sample import Sample


def resampled_p(sample: Sample, draws: int, seed: int) -> pd.DataFrame:
    """A row per draw. `one_slide` takes a row of each patient; `size_matched` cuts groups to the smallest."""
    rng = np.random.default_rng(seed)
    means = [part for part in sample.by_group(sample.means) if len(part)]
    smallest = min(map(len, means), default=0)

    def one_slide() -> float:
        rows = sample.first_rows + rng.integers(sample.rows_of_patient)
        return rank_test(sample.by_group(sample.values[rows]))

    def size_matched() -> float:
        return rank_test([rng.choice(part, smallest, replace=False) for part in means])

    return pd.DataFrame({draw.__name__: [draw() for _ in range(draws)] for draw in (one_slide, size_matched)})

"""From per-patient tallies to metrics and their intervals."""

from lobule.evaluation.estimates import Estimate, estimate, values_by
from lobule.evaluation.tallies import Counts, Scorer, Tallies

__all__ = ["Counts", "Estimate", "Scorer", "Tallies", "estimate", "values_by"]

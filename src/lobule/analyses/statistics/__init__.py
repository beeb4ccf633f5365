"""Cohort statistics, with the patient as the unit. A library for the analyses, not an analysis."""

from lobule.analyses.statistics.comparison import (
    compare_groups,
    compare_paired,
    estimate_of,
    group_figure,
    group_names,
    mean_estimate,
    means_by_condition,
    paired_figure,
    patient_means,
    refuse_mixed_patients,
)
from lobule.analyses.statistics.significance import correlation, false_discovery, rank_test, signed_rank_test

__all__ = [
    "compare_groups",
    "compare_paired",
    "correlation",
    "estimate_of",
    "false_discovery",
    "group_figure",
    "group_names",
    "mean_estimate",
    "means_by_condition",
    "paired_figure",
    "patient_means",
    "rank_test",
    "refuse_mixed_patients",
    "signed_rank_test",
]

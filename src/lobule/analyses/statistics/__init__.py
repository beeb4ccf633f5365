"""Cohort statistics, with the patient as the unit. A library for the analyses, not an analysis."""

from lobule.analyses.statistics.comparison import (
    compare_groups,
    compare_within,
    correlation,
    estimate_of,
    false_discovery,
    group_figure,
    group_names,
    mean_estimate,
    paired_figure,
    patient_means,
    rank_test,
    refuse_mixed_patients,
    side_by_side,
    signed_rank_test,
)

__all__ = [
    "compare_groups",
    "compare_within",
    "correlation",
    "estimate_of",
    "false_discovery",
    "group_figure",
    "group_names",
    "mean_estimate",
    "paired_figure",
    "patient_means",
    "rank_test",
    "refuse_mixed_patients",
    "side_by_side",
    "signed_rank_test",
]

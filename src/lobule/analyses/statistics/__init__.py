"""Cohort statistics, with the patient as the unit. A library for the analyses, not an analysis."""

from lobule.analyses.statistics.comparison import compare_groups, patient_means
from lobule.analyses.statistics.estimates import estimate_of, mean_estimate
from lobule.analyses.statistics.figures import group_figure, paired_figure
from lobule.analyses.statistics.paired import compare_within, side_by_side
from lobule.analyses.statistics.ranks import correlation, false_discovery, rank_test, signed_rank_test
from lobule.analyses.statistics.sample import group_names, refuse_mixed_patients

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

"""The results that every analysis returns, and the ways in which it leaves out a slide or refuses a setting."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd

from lobule.errors import UserError
from lobule.evaluation import Estimate
from lobule.report.document import Section


class Exclude(Exception):
    """Raised to leave the current slide out of an analysis. The message goes to excluded.csv as the reason."""


class Excluded(NamedTuple):
    """A row of excluded.csv: what was left out, and why. `slide_id` is empty for a whole patient."""

    patient_id: str
    slide_id: str
    reason: str


@dataclass
class Findings:
    """The results of an analysis, which `lobule analyse` writes as tables, metrics.json and a report."""

    title: str
    synthetic: bool
    summary: str
    """The text that opens the report, and is printed. Its first paragraph is the finding, in one sentence."""
    metrics: dict[str, Estimate]
    patients: pd.DataFrame
    """A row per patient, with `patient_id` as its first column."""
    excluded: list[Excluded] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    files: dict[str, pd.DataFrame] = field(default_factory=dict)
    """Tables that are written as NAME.csv but not shown in the report."""
    warnings: list[str] = field(default_factory=list)
    titles: dict[str, str] = field(default_factory=dict)
    """The report's words for those columns of the tables whose names don't explain themselves."""


def require_within(settings: object, ranges: Mapping[str, tuple[float, float]]) -> None:
    """Raise `UserError` for the first setting outside its range, which is given as (lowest, highest)."""
    for key, (low, high) in ranges.items():
        if not low <= (value := getattr(settings, key)) <= high:
            raise UserError(f"{key}={value} is out of range. It must be from {low} to {high}.")

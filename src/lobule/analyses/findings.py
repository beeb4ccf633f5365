"""What an analysis hands back, and how it refuses a setting that is out of range."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd

from lobule.errors import UserError
from lobule.evaluation import Estimate
from lobule.report.document import Section

# What an analysis hands back.


class Exclude(Exception):
    """Raised for a slide that the method leaves out. The message is the reason."""


class Excluded(NamedTuple):
    """`slide_id` is empty for a whole patient."""

    patient_id: str
    slide_id: str
    reason: str


@dataclass
class Findings:
    title: str
    synthetic: bool
    summary: str
    """Opens the page, and is printed."""
    metrics: dict[str, Estimate]
    patients: pd.DataFrame
    """A row per patient, with `patient_id` as its first column."""
    excluded: list[Excluded] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    files: dict[str, pd.DataFrame] = field(default_factory=dict)
    """Tables that are written but not shown, by their files' stems."""


# Refusing a numeric setting that makes no sense.


def require_within(settings: object, ranges: Mapping[str, tuple[float, float]]) -> None:
    for key, (low, high) in ranges.items():
        if not low <= (value := getattr(settings, key)) <= high:
            raise UserError(f"{key}={value} is out of range. It must be from {low} to {high}.")

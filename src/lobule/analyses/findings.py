"""What an analysis hands back."""

from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd

from lobule.evaluation import Estimate
from lobule.report.document import Section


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

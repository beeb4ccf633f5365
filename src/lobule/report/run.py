"""The page of a cross-validated run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from lobule.cohort.manifest import Entry
from lobule.evaluation import Estimate
from lobule.report.curves import curves_svg
from lobule.report.page import data_url, write_page
from lobule.tasks import Task
from lobule.tasks.plan import Plan

MOST_PICTURES = 9


@dataclass(frozen=True)
class RunSummary:
    title: str
    synthetic: bool
    task: Task
    plan: Plan
    record: dict[str, Any]
    config: str
    metrics: dict[str, Estimate]
    by_fold: dict[str, dict[str, Estimate]]
    patients: pd.DataFrame
    curves: pd.DataFrame
    overlays: list[tuple[Entry, Path]]


def write_run_report(path: Path, run: RunSummary) -> None:
    patients = run.patients.sort_values(run.task.headline[0], kind="stable").to_dict("records")
    first_slide = {entry.patient_id: (entry, picture) for entry, picture in reversed(run.overlays)}
    worst = [first_slide[row["patient_id"]] for row in patients if row["patient_id"] in first_slide]
    write_page(
        path,
        "run.html",
        **vars(run) | {"patients": patients, "curves": data_url(curves_svg(run.curves), "svg+xml")},
        pictures=[
            (entry, data_url(picture.read_bytes(), "jpeg")) for entry, picture in worst[:MOST_PICTURES]
        ],
    )

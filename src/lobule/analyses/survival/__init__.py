"""Relate the columns of any table to the patients' time to an event."""

from dataclasses import dataclass, field
from typing import Any

from lobule.settings import AnalyseSettings, FileName
from lobule.settings.training import Sides


@dataclass(kw_only=True)
class SurvivalSettings(AnalyseSettings):
    """The settings of `analysis=survival`. docs/survival.md describes them."""

    table: FileName
    time: FileName
    event: FileName
    event_value: Any = None
    competing_value: Any = None
    group: FileName | None = None
    order: list[FileName] = field(default_factory=list)
    value: list[FileName] = field(default_factory=list)
    covariates: list[FileName] = field(default_factory=list)
    strata: list[FileName] = field(default_factory=list)
    horizon: float | None = None
    patient: FileName | None = None
    patients: FileName | None = None
    patient_column: str | None = None
    split: Sides = Sides.train
    same_patients: bool | None = None
    distinct_ids: bool = False


SETTINGS = SurvivalSettings
EXAMPLE = "table=patients.csv time=months event=recurrence group=grade covariates=[age]"
HELP = {
    "table=FILE": "CSV or xlsx, with a row per slide or per patient",
    "time=COLUMN": "the time to the event, or else to the last follow-up",
    "event=COLUMN": "which of the two it was",
    "event_value=VALUE": "the value that means the event, if that isn't plain; several as [A,B]",
    "competing_value=VALUE": "a value that means a competing event, such as death from another cause",
    "group=COLUMN": "groups to compare, by Kaplan-Meier curves and the log-rank test",
    "order=[A,B]": "the groups to compare, the reference first; by default all, sorted",
    "value=COLUMN": "a measurement to test in a Cox model; several as [A,B]",
    "covariates=[COLUMN]": "adjust the hazard ratios for these columns",
    "strata=[COLUMN]": "compare patients only within each level of these columns",
    "horizon=TIME": "the time at which to report each group's share of events",
    "patient=patient_id": "the column that names the patient",
    "patients=FILE": "a clinical table, for the columns that `table` lacks",
    "patient_column=COLUMN": "the column that names the patient in the clinical table",
    "split=train": "test or all to include the patients who are sealed for testing",
}

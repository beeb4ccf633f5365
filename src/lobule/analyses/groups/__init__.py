"""Compare groups of patients on the columns of any table."""

from dataclasses import dataclass, field

from lobule.settings import AnalyseSettings, FileName


@dataclass(kw_only=True)
class Design:
    """The settings of a comparison between groups, shared with the analyses that end in one."""

    order: list[FileName] = field(default_factory=list)
    strata: list[FileName] = field(default_factory=list)
    covariates: list[FileName] = field(default_factory=list)
    resamples: int = 100
    seed: int = 0


@dataclass(kw_only=True)
class GroupsSettings(Design, AnalyseSettings):
    """The settings of `analysis=groups`. docs/groups.md describes them."""

    table: FileName
    value: list[FileName]
    group: FileName
    patient: FileName | None = None
    patients: FileName | None = None
    patient_column: str | None = None
    paired: bool = False


SETTINGS = GroupsSettings
EXAMPLE = "table=slides.csv value=score group=diagnosis patient=case"
DESIGN_HELP = {
    "order=[A,B]": "the groups to compare, the reference first; by default all, sorted",
    "strata=[COLUMN]": "also compare within each level of these columns",
    "covariates=[COLUMN]": "also fit a logistic model with these columns",
    "resamples=100": "draws of one slide per patient, and of groups cut to one size",
}
HELP = {
    "table=FILE": "CSV or xlsx, with a row per slide or per patient",
    "value=COLUMN": "what to compare; several as [A,B]",
    "group=COLUMN": "each patient's group",
    "patient=patient_id": "the column that names the patient",
    "patients=FILE": "a clinical table, for the columns that `table` lacks",
    "patient_column=COLUMN": "the column that names the patient in the clinical table",
    "paired=false": "true where each patient has rows in both groups",
    **DESIGN_HELP,
}

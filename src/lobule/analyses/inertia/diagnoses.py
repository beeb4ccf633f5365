"""Each patient's diagnosis, and which diagnoses are cancer."""

import pandas as pd

from lobule.analyses.findings import Excluded
from lobule.analyses.inertia import InertiaSettings
from lobule.analyses.slides import OpenCohort
from lobule.cohort.identifiers import match_key, one_spelling
from lobule.errors import UserError, listed
from lobule.tables import is_missing

USUAL_POSITIVES, DEMO_POSITIVE = ("cancer", "malignant"), "adjacent"


def diagnoses(cohort: OpenCohort, settings: InertiaSettings) -> pd.Series:
    """Indexed by patient. Where others have a diagnosis, a patient with none or two is listed as left out."""
    given = _column(cohort, settings.group)
    given = one_spelling(given[~is_missing(given)])
    found = given.groupby(level=0).unique()
    for patient in dict.fromkeys(entry.patient_id for entry in cohort.entries) if len(found) else ():
        if len(names := found.get(patient, ())) != 1:
            problem = (
                f"slides differ in {settings.group} ({listed(names)})"
                if len(names)
                else f"no {settings.group}"
            )
            cohort.excluded.append(Excluded(patient, "", f"measured, but not compared: {problem}"))
    return given[given.groupby(level=0).transform("nunique") == 1].groupby(level=0).first()


def positives(groups: pd.Series, settings: InertiaSettings, synthetic: bool) -> list[str]:
    """As the cohort spells them."""
    known = {match_key(name): name for name in sorted(groups.unique())}
    if unknown := [name for name in settings.positive or () if match_key(name) not in known]:
        raise UserError(
            f"positive: no patient's {settings.group} is {listed(unknown)}. "
            f"Choose from: {listed(known.values()) or 'nothing, so set group=COLUMN'}."
        )
    wanted = settings.positive or [*USUAL_POSITIVES, *[DEMO_POSITIVE] * synthetic]
    return [name for key, name in known.items() if key in map(match_key, wanted)]


def _column(cohort: OpenCohort, name: str) -> pd.Series:
    patients = [entry.patient_id for entry in cohort.entries]
    rows = [{"label": entry.label, "site": entry.site, **entry.extra} for entry in cohort.entries]
    manifest = pd.DataFrame(rows, patients, columns=None if rows else ["label"])
    tables = [manifest] if cohort.clinical is None else [cohort.clinical.reindex(patients), manifest]
    columns = {column: table[column] for table in reversed(tables) for column in table}
    key = "_".join(match_key(name).split())
    if key not in columns:
        raise UserError(
            f"group: neither the manifest nor the patients' table has a column '{name}'. "
            f"Choose from: {listed(columns)}."
        )
    cells = columns[key].dropna()
    return cells.map(lambda cell: f"{cell:g}" if isinstance(cell, float) else cell).astype("str")

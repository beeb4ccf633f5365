"""Serial sections: a second manifest of the same patients, and its agreement with the H&E slides."""

from dataclasses import dataclass, field, replace

import pandas as pd
from matplotlib.axes import Axes

from lobule.analyses.ecology import EcologySettings
from lobule.analyses.findings import Excluded
from lobule.analyses.slides import OpenCohort, open_cohort
from lobule.analyses.statistics import correlation
from lobule.cohort.identifiers import match_key
from lobule.cohort.manifest import Entry
from lobule.errors import UserError
from lobule.evaluation import Estimate
from lobule.report.document import Section
from lobule.settings.kinds import Sides


@dataclass
class Part:
    """What a second manifest adds to the findings. `patients` is indexed by patient."""

    line: str
    metrics: dict[str, Estimate]
    patients: pd.DataFrame
    excluded: list[Excluded]
    sections: list[Section]
    files: dict[str, pd.DataFrame] = field(default_factory=dict)


@dataclass(frozen=True)
class Serial:
    cohort: OpenCohort
    sources: dict[str, Entry]
    """By slide id, the H&E slide that a section was cut beside, where that is known."""


def open_serial(manifest: str, main: OpenCohort, settings: EcologySettings) -> Serial:
    """Patients are spelt as in the main cohort, and those that it holds back are held back here."""
    on_test = settings.split == Sides.test
    cohort = open_cohort(
        replace(settings, cohort=manifest, patients=None, split=Sides.all if on_test else settings.split),
        is_second_manifest=True,
    )
    patients = {match_key(patient): rows for patient, rows in main.inventory.cohort.patients.items()}
    slides = {match_key(entry.slide_id): entry for entry in main.inventory.cohort.entries}
    withheld = {match_key(each.patient_id) for each in main.excluded if not each.slide_id}
    entries = []
    sources: dict[str, Entry] = {}
    for entry in cohort.entries:
        patient, named = match_key(entry.patient_id), entry.extra.get("section_of")
        if patient in withheld or (on_test and patient not in patients):
            continue
        own = patients.get(patient, ())
        only_slide = own[0] if len(own) == 1 and not named else None
        source = slides.get(match_key(named or entry.slide_id), only_slide)
        if source and source not in own:
            raise UserError(
                f"{manifest}, row {entry.row}: the H&E slide {source.slide_id} is patient {source.patient_id}'s, "
                f"not {entry.patient_id}'s. Correct patient_id or section_of."
            )
        entries.append(replace(entry, patient_id=own[0].patient_id) if own else entry)
        if source:
            sources[entry.slide_id] = source
    return Serial(replace(cohort, entries=entries), sources)


def concordance(axes: Axes, pairs: pd.DataFrame, title: str) -> dict[str, float]:
    """Plots two columns with a row per patient, and gives their rank correlation."""
    pairs = pairs.dropna()
    x, y = pairs.columns
    rho, p = correlation(pairs[x], pairs[y])
    axes.scatter(pairs[x], pairs[y], s=16)
    axes.set_title(title if pd.isna(rho) else f"{title}: rho = {rho:.2f}, p = {p:.2g}")
    axes.set_xlabel(x)
    axes.set_ylabel(y)
    return {"patients": len(pairs), "spearman": rho, "p": p}

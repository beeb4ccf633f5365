"""Serial sections: pairing them with their H&E slides, and checking ducts against those outlined on CK5."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import shapely
from matplotlib.axes import Axes

from lobule.analyses.ecology import EcologySettings
from lobule.analyses.ecology.habitat import ducts_in_extent
from lobule.analyses.findings import Exclude, Excluded
from lobule.analyses.slides import OpenCohort, labelled, open_cohort
from lobule.analyses.statistics import correlation, estimate_of, false_discovery
from lobule.cohort.cases import Case
from lobule.cohort.identifiers import match_key
from lobule.cohort.manifest import Entry
from lobule.errors import UserError
from lobule.evaluation import Estimate
from lobule.report.document import Section, new_figure
from lobule.report.tables import header_of
from lobule.settings.training import Sides

CK5_MEASURES = {"count": ("outlined_ducts", "ck5_ducts"), "area": ("outlined_ducts_mm2", "ck5_ducts_mm2")}


@dataclass
class SerialFindings:
    """What a manifest of serial sections adds to the findings. `patients` is indexed by patient."""

    line: str
    metrics: dict[str, Estimate]
    patients: pd.DataFrame
    excluded: list[Excluded]
    sections: list[Section]
    files: dict[str, pd.DataFrame] = field(default_factory=dict)


@dataclass(frozen=True)
class SerialSections:
    """A second manifest of the same patients, with the H&E slide that each section belongs to."""

    cohort: OpenCohort
    sources: dict[str, Entry]
    """By slide id, the H&E slide that a section was cut beside, where that is known."""


def open_serial(manifest: str, main: OpenCohort, settings: EcologySettings) -> SerialSections:
    """Open a manifest of serial sections, and pair each with an H&E slide of the `main` cohort.

    Patient ids are spelt as in the main cohort. Patients who are left out of it are left out here too.
    """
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
    return SerialSections(replace(cohort, entries=entries), sources)


def plot_correlation(axes: Axes, pairs: pd.DataFrame, title: str) -> dict[str, float]:
    """Draw a scatter plot of two columns with a row per patient, and return Spearman's correlation."""
    pairs = pairs.dropna()
    x, y = pairs.columns
    rho, p = correlation(pairs[x], pairs[y])
    axes.scatter(pairs[x], pairs[y], s=16)
    axes.set_title(title if pd.isna(rho) else f"{title}: rho = {rho:.2f}, p = {p:.2g}")
    axes.set_xlabel(header_of(x))
    axes.set_ylabel(header_of(y))
    return {"patients": len(pairs), "spearman": rho, "p": p}


def compare_with_ck5(
    serial: SerialSections, slides: pd.DataFrame, settings: EcologySettings
) -> SerialFindings:
    """Compare the count and area of ducts in the H&E table `slides` with those outlined on CK5 sections."""
    on_he = slides.set_index("slide_id")[[he for he, _ in CK5_MEASURES.values()]]

    def counted(case: Case) -> dict[str, object]:
        source = serial.sources.get(case.entry.slide_id)
        if source is None or source.slide_id not in on_he.index:
            raise Exclude("CK5 section without a measured H&E slide; name it in a column section_of")
        ducts = ducts_in_extent(case, labelled(case, settings, "areas", "duct"))["geometry"].to_numpy()
        area = shapely.area(ducts).sum() * (case.slide.require_mpp() / 1000) ** 2
        ids = {
            "patient_id": source.patient_id,
            "slide_id": case.entry.slide_id,
            "section_of": source.slide_id,
        }
        return {**ids, **on_he.loc[source.slide_id], "ck5_ducts": len(ducts), "ck5_ducts_mm2": area}

    sections = pd.DataFrame([row for _, row in serial.cohort.measure(counted)])
    if not sections["ck5_ducts"].any():
        raise UserError(
            f"{serial.cohort.inventory.cohort.path}: no shape is labelled duct. Rename yours, as in "
            "'classes={DCIS:duct}'."
        )
    patients = sections.groupby("patient_id").mean(numeric_only=True)
    (figure, panels), rows = new_figure(columns=2), []
    for axes, (name, (he, ck5)) in zip(panels, CK5_MEASURES.items(), strict=True):
        agreement = plot_correlation(axes, patients[[he, ck5]], f"Duct {name}")
        axes.axline((patients[he].mean(),) * 2, slope=1, color="grey", linewidth=0.8, linestyle=":")
        r2, mse = leave_one_out(patients[he].to_numpy(), patients[ck5].to_numpy())
        rows.append(
            {
                "measure": name,
                **agreement,
                "r2": r2,
                "mse": mse,
                "bias": (patients[he] - patients[ck5]).mean(),
            }
        )
    table = pd.DataFrame(rows)
    table.insert(4, "q", false_discovery(table["p"]))
    text = (
        "Each patient's mean over their pairs of sections. R² and the error are of a straight line from H&E to CK5, "
        "scored on each patient after fitting to the others. The bias is H&E minus CK5. The dotted line is equality."
    )
    return SerialFindings(
        f"CK5, {len(patients)} patients: Spearman's rho is {rows[0]['spearman']:.2f} for duct count and "
        f"{rows[1]['spearman']:.2f} for area.",
        {
            f"ck5_{name}/{row['measure']}": estimate_of(row[name])
            for row in table.to_dict("records")
            for name in ("spearman", "p", "r2", "mse")
        },
        patients[[ck5 for _, ck5 in CK5_MEASURES.values()]],
        serial.cohort.excluded,
        [Section("Ducts against CK5", text, {"ck5": table}, {"ck5": figure})],
        {"ck5_slides": sections},
    )


def leave_one_out(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """The leave-one-out R² and mean squared error of a straight line from x to y.

    Nothing is refitted: a point's left-out residual is its ordinary residual divided by (1 - leverage).
    """
    if len(x) < 3 or not np.ptp(x) or not np.ptp(y):
        return math.nan, math.nan
    dx, dy = x - x.mean(), y - y.mean()
    free = 1 - 1 / len(x) - dx**2 / (dx @ dx)
    if free.min() < 1e-9:  # without that patient the line has no slope
        return math.nan, math.nan
    mse = np.mean(((dy - dx * (dx @ dy) / (dx @ dx)) / free) ** 2)
    return 1 - mse / y.var(), mse

"""Running `analysis=grading`: agreement on lesions and on patients, with pictures of the worst disagreements."""

import cv2
import numpy as np
import pandas as pd
from shapely import Geometry

from lobule.analyses.agreement.readers import CASE, agreement_of, label_indices
from lobule.analyses.characteristics import characteristics_section, cohort_columns
from lobule.analyses.findings import Findings
from lobule.analyses.grading import GradingSettings
from lobule.analyses.grading.grades import (
    MODEL,
    NO_LESION,
    SlideGrades,
    grade_slide,
    open_sources,
    patient_reads,
)
from lobule.analyses.grading.lesion_table import lesion_section
from lobule.analyses.slides import OpenCohort
from lobule.analyses.statistics.confounding import confounding_warning
from lobule.annotations.classes import label_key
from lobule.annotations.geometry import PolygonPainter
from lobule.cohort.cases import Case
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Entry
from lobule.errors import UserError, listed
from lobule.frame import Box
from lobule.palette import colour_of
from lobule.report.document import Section

MOST_PICTURES, PICTURE_SIDE, PICTURE_MARGIN = 12, 512, 0.2


def run(settings: GradingSettings) -> Findings:
    """Compare the observers' grades with each other and with the model's."""
    order = list(settings.order)
    if not 2 <= len(order) == len(set(map(label_key, order))):
        raise UserError(f"order=[{listed(order)}] needs two or more grades, each once, from the lowest.")
    if label_key(NO_LESION) in map(label_key, order):
        raise UserError(
            f"order: '{NO_LESION}' can't be a grade, since it marks patients that a model missed. Rename it."
        )
    sources = open_sources(settings)
    cohort = sources.cohort
    graded = cohort.measure(lambda case: grade_slide(case, sources, settings))
    reads, lesions = _stacked(graded, "reads"), _stacked(graded, "lesions")
    percentiles = _percentiles(graded)
    has_model = bool(sources.predicted) or MODEL in set(reads["reader"])
    by_patient = patient_reads(reads, percentiles, order, has_model)
    levels = {"lesion": reads[reads["object_id"] != ""], "patient": by_patient}
    readers = sorted(by_patient["reader"].unique(), key=lambda name: (name == MODEL, name))

    findings = Findings(
        "DCIS grading", cohort.synthetic, _opening(reads, lesions, percentiles), {}, pd.DataFrame()
    )
    findings.excluded = cohort.excluded
    findings.titles = {"object_id": "Lesion", "iou": "Overlap (IoU)", "gap": "Grades apart"}
    findings.titles |= {f"p_{grade}": f"Probability of grade {grade}" for grade in order}
    if missed := (by_patient["label"] == NO_LESION).sum():
        findings.summary += (
            f" The model found no lesion in {missed} of the patients. "
            "That counts as one step below the lowest grade."
        )
    wide, sentences = {}, []
    for level, long in levels.items():
        wide[level] = (
            long.pivot(index=CASE, columns="reader", values="label").reindex(columns=readers).reset_index()
        )
        if long.duplicated(CASE).any():
            model = MODEL if (long["reader"] == MODEL).any() else None
            found = agreement_of(
                long,
                model=model,
                rule=settings.consensus,
                order=[NO_LESION, *order] if (long["label"] == NO_LESION).any() else order,
                source=sources.readers or "The grades",
            )
            wide[level] = wide[level].merge(found.consensus, on=CASE)
            findings.metrics |= {f"{level}_{name}": value for name, value in found.metrics.items()}
            findings.sections.append(found.section(f"{level.capitalize()} kappa"))
            sentences.append(found.finding("kappa_quadratic", f"{level}s' grades"))
    findings.summary = "\n\n".join([*sentences, findings.summary])

    lesions = wide["lesion"].merge(lesions, on=CASE)
    if levels["lesion"].duplicated(CASE).any():
        findings.sections.append(_disagreements(lesions, readers, order, cohort.inventory))
    listing = lesions.drop(columns=["geometry"] if lesions["iou"].notna().any() else ["geometry", "iou"])
    findings.sections.append(Section("Each lesion", tables={"lesions": listing}, folded=True))
    patients = wide["patient"].drop(columns=CASE[1:])
    patients["lesions"] = (
        patients["patient_id"].map(lesions["patient_id"].value_counts()).fillna(0).astype(int)
    )
    if MODEL in readers:
        patients["percentile"] = patients["patient_id"].map(percentiles)
        # As a number, for a regression or a survival analysis.
        patients["model_rank"] = label_indices(patients[MODEL], [NO_LESION, *order])
    findings.patients = patients
    _add_descriptions(findings, cohort, lesions, readers, order)
    return findings


def _add_descriptions(
    findings: Findings, cohort: OpenCohort, lesions: pd.DataFrame, readers: list[str], order: list[str]
) -> None:
    """Describe the patients and the lesions by the observers' consensus, or else by the only grades there are."""
    patients = findings.patients.set_index("patient_id")
    reference = "consensus" if "consensus" in patients else readers[0]
    grades = patients[reference].where(patients[reference].isin(order)).astype(pd.CategoricalDtype(order))
    grades = grades.rename(f"{reference} grade")
    findings.sections += [
        lesion_section(lesions, patients, reference, readers, order),
        characteristics_section(cohort, patients.index, grades),
    ]
    remedy = "A model can learn the grade from the stain, so test it on a site that it has not seen (split_by=site)."
    findings.warnings += [
        confounding_warning(name, "the patients' grades", remedy)
        for name in cohort_columns(cohort).batches().confounders(grades)
    ]


def _stacked(graded: list[tuple[Entry, SlideGrades]], part: str) -> pd.DataFrame:
    tables = (
        getattr(slide, part).assign(patient_id=e.patient_id, slide_id=e.slide_id) for e, slide in graded
    )
    return pd.concat(tables, ignore_index=True)


def _percentiles(graded: list[tuple[Entry, SlideGrades]]) -> pd.Series:
    by_patient = pd.Series(
        [slide.percentile for _, slide in graded], [e.patient_id for e, _ in graded]
    ).groupby(level=0)
    if len(mixed := by_patient.nunique().loc[lambda counts: counts > 1]):
        raise UserError(
            f"predictions: the slides of patient {listed(mixed.index)} differ in `percentile`. "
            "Give each patient one, or set percentile= for all."
        )
    return by_patient.first()


def _opening(reads: pd.DataFrame, lesions: pd.DataFrame, percentiles: pd.Series) -> str:
    readers = listed(sorted(reads["reader"].unique()))
    text = f"{len(lesions)} lesions of {len(percentiles)} patients, graded by {readers}."
    by_model, by_people = reads[reads["reader"] == MODEL], reads[reads["reader"] != MODEL]
    if len(by_people):
        text += " An observer's grade for a patient is their highest."
    if len(by_model):
        used = listed(f"{percentile:g}" for percentile in sorted(percentiles.unique()))
        text += f" The model's grade for a patient is that of the lesion at percentile {used}."
    if len(by_model) and (by_people["object_id"] != "").any():
        matched = lesions["iou"].notna().sum()
        text += (
            f" It graded {matched} of the observers' {len(lesions) - len(by_model) + matched} lesions, and "
            f"{len(by_model) - matched} others, which count for patients only."
        )
    return text


def _disagreements(
    lesions: pd.DataFrame, readers: list[str], order: list[str], inventory: Inventory
) -> Section:
    """A section on the lesions whose grades differ most.

    They are ranked by the gap between the highest and the lowest grade, and then by how evenly the readers divide.
    """
    indices = lesions[readers].astype("str").fillna("").apply(label_indices, labels=order).astype(float)
    ranked = lesions.assign(
        gap=indices.max(axis=1) - indices.min(axis=1), spread=indices.var(axis=1, ddof=0).round(9)
    )
    ranked = ranked[ranked["gap"] > 0].sort_values(["gap", "spread"], ascending=False, kind="stable")
    entries = {entry.slide_id: entry for entry in inventory.cohort.entries}
    pictures = []
    for _, lesion in ranked.head(MOST_PICTURES).iterrows():
        grades = ", ".join(f"{reader}: {grade}" for reader, grade in lesion[readers].dropna().items())
        picture = _lesion_picture(inventory.case(entries[lesion["slide_id"]]), lesion["geometry"])
        pictures.append((f"{lesion['slide_id']}, lesion {lesion['object_id']}. {grades}", picture))
    text = (
        f"Grades differ on {len(ranked)} of {len(lesions)} lesions, and on {(ranked['gap'] > 1).sum()} by two "
        "or more. Each picture is scaled to its lesion."
    )
    table = ranked[["patient_id", "slide_id", "object_id", *readers, "area_um2"]].assign(
        gap=ranked["gap"].astype(int)
    )
    return Section("The worst disagreements", text, {"disagreements": table}, pictures=pictures)


def _lesion_picture(case: Case, outline: Geometry) -> np.ndarray:
    box = Box.around(outline.bounds)
    side = round(max(box.width, box.height) * (1 + 2 * PICTURE_MARGIN))
    square = Box(box.x + (box.width - side) // 2, box.y + (box.height - side) // 2, side, side)
    picture, window = case.slide.thumbnail(PICTURE_SIDE, square)
    inside = (PolygonPainter(np.array([outline])).paint(window) > 0).view(np.uint8)
    picture[cv2.morphologyEx(inside, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0] = colour_of(0)
    return picture

"""`analysis=grading`."""

import pandas as pd

from lobule.analyses.agreement.readers import CASE, Agreement, agreement_of
from lobule.analyses.findings import Findings
from lobule.analyses.grading import GradingSettings
from lobule.analyses.grading.gallery import disagreements
from lobule.analyses.grading.patients import patient_reads
from lobule.analyses.grading.slide import Graded, grade_slide
from lobule.analyses.grading.sources import MODEL, open_sources
from lobule.annotations.labels import label_key
from lobule.cohort.manifest import Entry
from lobule.errors import UserError, listed
from lobule.report.document import Section


def run(settings: GradingSettings) -> Findings:
    order = list(settings.order)
    if not 2 <= len(order) == len(set(map(label_key, order))):
        raise UserError(f"order=[{listed(order)}] needs two or more grades, each once, from the lowest.")
    sources = open_sources(settings)
    cohort = sources.cohort
    graded = cohort.measure(lambda case: grade_slide(case, sources, settings))
    reads, lesions = _stacked(graded, "reads"), _stacked(graded, "lesions")
    percentiles = _percentiles(graded)
    levels = {"lesion": reads[reads["object_id"] != ""], "patient": patient_reads(reads, percentiles, order)}
    readers = sorted(reads["reader"].unique(), key=lambda name: (name == MODEL, name))

    findings = Findings(
        "DCIS grading", cohort.synthetic, _opening(reads, lesions, percentiles), {}, pd.DataFrame()
    )
    findings.excluded = cohort.excluded
    wide = {}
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
                order=order,
                source=sources.readers or "The grades",
            )
            wide[level] = wide[level].merge(found.consensus, on=CASE)
            findings.metrics |= {f"{level}_{name}": value for name, value in found.metrics.items()}
            findings.sections.append(found.section(f"{level.capitalize()} kappa"))
            findings.summary += f"\n\n{level.capitalize()}s, quadratic kappa: {_headline(found)}."

    lesions = wide["lesion"].merge(lesions, on=CASE)
    if levels["lesion"].duplicated(CASE).any():
        findings.sections.append(disagreements(lesions, readers, order, cohort.inventory))
    listing = lesions.drop(columns=["geometry"] if lesions["iou"].notna().any() else ["geometry", "iou"])
    findings.sections.append(Section("Lesions", tables={"lesions": listing}))
    patients = wide["patient"].drop(columns=CASE[1:])
    patients["lesions"] = (
        patients["patient_id"].map(lesions["patient_id"].value_counts()).fillna(0).astype(int)
    )
    if MODEL in readers:
        patients["percentile"] = patients["patient_id"].map(percentiles)
    findings.patients = patients
    return findings


def _stacked(graded: list[tuple[Entry, Graded]], part: str) -> pd.DataFrame:
    tables = (
        getattr(slide, part).assign(patient_id=e.patient_id, slide_id=e.slide_id) for e, slide in graded
    )
    return pd.concat(tables, ignore_index=True)


def _percentiles(graded: list[tuple[Entry, Graded]]) -> pd.Series:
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


def _headline(found: Agreement) -> str:
    names = {
        "between observers": "kappa_quadratic",
        "model with observers": "kappa_quadratic_model",
        "model with their consensus": f"kappa_quadratic/{MODEL}",
    }
    defined = {what: found.metrics[name] for what, name in names.items() if name in found.metrics}
    return (
        "; ".join(f"{what} {kappa.text}" for what, kappa in defined.items() if kappa.value is not None)
        or "undefined"
    )

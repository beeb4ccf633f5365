"""Running `analysis=ecology`: measuring the H&E slides, comparing groups, and adding any serial sections."""

import math
from dataclasses import replace

import pandas as pd
from matplotlib.figure import Figure

from lobule.analyses.characteristics import characteristics_section, cohort_columns
from lobule.analyses.ecology import EcologySettings, Partition
from lobule.analyses.ecology.colocalisation import count_matched, lymphocytes_per_region
from lobule.analyses.ecology.habitat import CLASSES
from lobule.analyses.ecology.ihc import COMPARED, measure_subsets
from lobule.analyses.ecology.measures import (
    Partitions,
    SlideMeasures,
    measure_cohort,
    measure_slide,
    partition_names,
)
from lobule.analyses.ecology.report import MAP_LEGEND, abundance_section, slide_maps
from lobule.analyses.ecology.serial import SerialFindings, SerialSections, compare_with_ck5, open_serial
from lobule.analyses.findings import Excluded, Findings
from lobule.analyses.groups.columns import PATIENT, Grouping, read_grouping
from lobule.analyses.groups.contrast import GroupComparison, contrast_groups
from lobule.analyses.slides import OpenCohort, open_cohort
from lobule.analyses.statistics import estimate_of, mean_estimate, patient_means, refuse_mixed_patients
from lobule.cohort.cases import Case
from lobule.cohort.identifiers import file_stem
from lobule.cohort.manifest import Entry
from lobule.errors import UserError
from lobule.report.document import Section
from lobule.report.glossary import counted

# The first gives the bare `p_patient`.
HEADLINES = ["proximity", "colocalisation", "colocalisation_matched", "lymphocyte_share"]
TITLES = {
    "proximity": "Lymphocyte proximity",
    "colocalisation": "Colocalisation",
    "colocalisation_matched": "Colocalisation, count-matched",
    "lymphocyte_share": "Lymphocyte share",
    **{f"colocalisation_{name}": f"Colocalisation ({name})" for name in Partition},
    "colocalisation_corrected": "Morisita's index",
    "colocalisation_authors_code": "Score of the authors' code",
    "in_situ": "in situ",
    "share": "Share of all cells",
    "share_of_lymphocytes": "Share of lymphocytes",
    "ratio": "Ratio",
    **{
        f"ihc_{name}": f"IHC {name.replace('_', ' ')}"
        for name in (*COMPARED, "proximity", "colocalisation", "ratio")
    },
    "r2": "R²",
    "mse": "Mean squared error",
}
MINIMUM_SETTINGS = {
    "min_cells": 1,
    "min_ducts": 0,
    "square_um": 10,
    "seeds": 2,
    "matched": 1,
    "maps": 0,
    "seed": 0,
}


def run(settings: EcologySettings) -> Findings:
    """Measure how lymphocytes and DCIS colocalise on each slide, and compare the groups of patients."""
    _check(settings)
    cohort = open_cohort(settings)
    grouping = _cohort_grouping(cohort, settings)
    ihc = _serial_sections(settings.ihc, "truth_ihc", cohort, settings)
    ck5 = _serial_sections(settings.ck5, "ck5", cohort, settings)
    mapped = _slides_to_map(cohort.entries, grouping, settings.maps)

    def measured(case: Case, partitions: Partitions) -> tuple[SlideMeasures, Figure | None]:
        return measure_slide(partitions), slide_maps(
            case, partitions
        ) if case.entry.slide_id in mapped else None

    outcomes, inferred = measure_cohort(cohort, settings, CLASSES, measured)
    results = [(entry, found) for entry, (found, _) in outcomes]
    maps = {f"map_{file_stem(entry.slide_id)}": figure for entry, (_, figure) in outcomes if figure}
    if settings.ducts and all(found.ducts.empty for _, found in results):
        raise UserError(
            f"{cohort.inventory.cohort.path}: no shape is labelled duct. Rename yours, as in "
            "'classes={DCIS:duct}', or set ducts=false to score all epithelial cells on squares."
        )
    slides, matched = _slide_table(results, cohort.excluded, settings)
    patients = patient_means(slides, list(results[0][1].row), PATIENT).set_index(PATIENT)
    metrics = {name: mean_estimate(patients[name], highest=1) for name in HEADLINES}
    metrics |= {"invasive_mm2": mean_estimate(patients["invasive_mm2"]), "matched": estimate_of(matched)}
    finding = (
        f"Lymphocytes' proximity to the epithelium is {metrics['proximity'].text} in "
        f"{counted(patients['proximity'].count(), 'patient')}, where chance gives 0.5."
        if patients["proximity"].count()
        else "No slide has enough ducts and lymphocytes for a score."
    )
    lines = [
        f"Of {len(slides)} measured slides from {len(patients)} patients, {slides['proximity'].count()} have a "
        f"score. The Morisita-Horn colocalisation is {metrics['colocalisation'].text}, and the lymphocyte share is "
        f"{metrics['lymphocyte_share'].text}."
    ]
    sections, warnings, excluded = [], [], list(cohort.excluded)
    if settings.ducts:
        how = "inferred from the cells" if inferred else "as drawn"
        if not inferred and not slides["invasive_mm2"].any():
            warnings.append("No shape is labelled invasive, so any invasive tissue is in the scores.")
        lines[0] += f" Invasive regions, {how}, take out {slides['invasive_mm2'].sum():.3g} mm² in all."
    if grouping and len(grouping.names) > 1:
        contrast = _compare(slides, patients, grouping, settings)
        patients.insert(0, "group", grouping.by_patient)
        slides.insert(2, "group", slides["slide_id"].map(grouping.groups))
        lines = [f"{finding} {lines[0]}", " ".join(contrast.lines)]
        finding = contrast.finding
        metrics |= contrast.metrics
        excluded += grouping.excluded
        sections += contrast.sections
        warnings += contrast.warnings
        if patients["group"].notna().any():
            sections.append(abundance_section(patients, patients["group"]))
    elif settings.group:
        lines.append(f"No groups are compared, since '{settings.group}' doesn't give two.")
    sections.append(
        characteristics_section(cohort, patients.index, grouping.by_patient if grouping else None)
    )
    if maps:
        sections.append(Section("Maps", MAP_LEGEND, figures=maps))

    parts: list[SerialFindings] = [measure_subsets(ihc, cohort, slides, settings)] if ihc else []
    parts += [compare_with_ck5(ck5, slides, settings)] if ck5 else []
    ducts = pd.concat({(entry.patient_id, entry.slide_id): found.ducts for entry, found in results})
    files = {"ducts": ducts.droplevel(-1).rename_axis([PATIENT, "slide_id"]).reset_index()}
    for part in parts:
        lines.append(part.line)
        metrics, excluded, files = metrics | part.metrics, excluded + part.excluded, files | part.files
        patients = patients.join(part.patients, how="outer")
        sections += part.sections
    text = (
        f"The count-matched score has lymphocytes thinned to {matched:.3g} for each region with epithelium."
    )
    shown = slides.assign(synthetic="true") if cohort.synthetic else slides
    sections.append(Section("Each slide", text, {"slides": shown}, folded=True))
    return Findings(
        "Immune ecology of DCIS",
        cohort.synthetic,
        "\n\n".join([finding, *lines]),
        metrics,
        patients.reset_index(),
        list(dict.fromkeys(excluded)),
        sections,
        files,
        warnings,
        TITLES,
    )


def _compare(
    slides: pd.DataFrame, patients: pd.DataFrame, grouping: Grouping, settings: EcologySettings
) -> GroupComparison:
    """Compare the groups. As in the paper, each score's logistic model is adjusted for the lymphocytes' abundance."""
    others = [name for name in partition_names(settings) if name != settings.headline_partition()]
    tested = slides.set_index("slide_id")[[*HEADLINES, *(f"colocalisation_{name}" for name in others)]]
    covariates = grouping.covariates.assign(lymphocyte_share=patients["lymphocyte_share"])
    contrast = contrast_groups(tested, replace(grouping, covariates=covariates), settings, TITLES)
    contrast.lines.append(
        "Report the test of proximity. The colocalisation scores are for comparison with the paper: they also "
        "differ between groups that only have different numbers of ducts."
    )
    return contrast


def _check(settings: EcologySettings) -> None:
    for name, least in MINIMUM_SETTINGS.items():
        if (value := getattr(settings, name)) is not None and not least <= value < math.inf:
            raise UserError(f"{name}={value} is out of range. Give a number of {least} or more.")
    if not settings.ducts and (settings.partition == Partition.ducts or settings.ck5):
        raise UserError("ducts=false goes with partition=squares or partition=seeded, and without ck5.")


def _serial_sections(
    manifest: str | None, demo: str, cohort: OpenCohort, settings: EcologySettings
) -> SerialSections | None:
    if manifest is None and cohort.is_demo and settings.ducts:
        from lobule.demo import ensure_manifest

        manifest = str(ensure_manifest(cohort.folder, demo))
    return open_serial(manifest, cohort, settings) if manifest else None


def _slides_to_map(entries: list[Entry], grouping: Grouping | None, count: int) -> set[str]:
    """The first slides of each group in turn."""
    slides = pd.Series([entry.slide_id for entry in entries])
    if grouping:
        turn = slides.groupby(grouping.groups.cat.codes.to_numpy()).cumcount()
        slides = slides[turn.sort_values(kind="stable").index]
    return set(slides.head(count))


def _slide_table(
    results: list[tuple[Entry, SlideMeasures]], excluded: list[Excluded], settings: EcologySettings
) -> tuple[pd.DataFrame, float]:
    """The table of slides, and the number of lymphocytes per region that its count-matched score uses."""
    rates = [
        rate for _, found in results if found.counts and (rate := lymphocytes_per_region(*found.counts)) >= 1
    ]
    matched, rows = settings.matched or min(rates, default=1.0), []
    for entry, found in results:
        row = {PATIENT: entry.patient_id, "slide_id": entry.slide_id, **found.row}
        if found.counts:
            row["colocalisation_matched"] = thinned = count_matched(*found.counts, matched, settings.seed)
            if math.isnan(thinned):
                reason = f"no count-matched score: under {matched:.3g} lymphocytes per region"
                excluded.append(Excluded(entry.patient_id, entry.slide_id, reason))
        else:
            excluded.append(
                Excluded(entry.patient_id, entry.slide_id, f"no colocalisation score: {found.unscored}")
            )
        if found.counts and math.isnan(found.row["proximity"]):
            reason = "no proximity score: no lymphocyte lies outside the epithelium"
            excluded.append(Excluded(entry.patient_id, entry.slide_id, reason))
        rows.append(row)
    return pd.DataFrame(rows), matched


def _cohort_grouping(cohort: OpenCohort, settings: EcologySettings) -> Grouping | None:
    """The group of each slide, by slide id, or None if there are no groups to compare.

    This is read before any slide is measured, so that a misspelt column costs no time.
    """
    if settings.group in (None, "none") or not cohort.entries:
        return None
    columns = cohort_columns(cohort)
    frame = columns.table.frame
    has_labels = "label" in frame or (cohort.clinical is not None and "label" in cohort.clinical)
    if settings.group == "label" and not has_labels:
        return None
    assert settings.group
    grouping = read_grouping(columns, frame.index.to_series(), settings.group, settings)
    group = str(grouping.groups.name)
    source = f"{columns.table.path} (group=none measures the slides without comparing them)"
    refuse_mixed_patients(frame[[PATIENT]].assign(**{group: grouping.groups}), group, PATIENT, source)
    return grouping

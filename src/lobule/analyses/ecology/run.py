"""Running `analysis=ecology`: measuring the H&E slides, comparing groups, and adding any serial sections."""

import math

import pandas as pd
from matplotlib.figure import Figure

from lobule.analyses.ecology import EcologySettings, Partition
from lobule.analyses.ecology.colocalisation import count_matched, lymphocytes_per_region
from lobule.analyses.ecology.habitat import CLASSES
from lobule.analyses.ecology.ihc import measure_subsets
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
from lobule.analyses.groups.columns import PATIENT, Columns, Grouping, read_grouping
from lobule.analyses.groups.contrast import contrast_groups
from lobule.analyses.slides import OpenCohort, open_cohort
from lobule.analyses.statistics import estimate_of, mean_estimate, patient_means, refuse_mixed_patients
from lobule.cohort.cases import Case
from lobule.cohort.identifiers import file_stem
from lobule.cohort.manifest import Entry
from lobule.errors import UserError
from lobule.report.document import Section
from lobule.tables import Table

# The first gives the bare `p_patient`.
HEADLINES = ["proximity", "colocalisation", "colocalisation_matched", "lymphocyte_share"]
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
    maps: dict[str, Figure] = {}

    def measured(case: Case, partitions: Partitions) -> SlideMeasures:
        if case.entry.slide_id in mapped:
            maps[f"map_{file_stem(case.entry.slide_id)}"] = slide_maps(case, partitions)
        return measure_slide(partitions)

    results, inferred = measure_cohort(cohort, settings, CLASSES, measured)
    if settings.ducts and all(found.ducts.empty for _, found in results):
        raise UserError(
            f"{cohort.inventory.cohort.path}: no shape is labelled duct. Rename yours, as in "
            "'classes={DCIS:duct}', or set ducts=false to score all epithelial cells on squares."
        )
    slides, matched = _slide_table(results, cohort.excluded, settings)
    patients = patient_means(slides, list(results[0][1].row), PATIENT).set_index(PATIENT)
    metrics = {name: mean_estimate(patients[name], highest=1) for name in HEADLINES}
    metrics |= {"invasive_mm2": mean_estimate(patients["invasive_mm2"]), "matched": estimate_of(matched)}
    lines = [
        f"{len(slides)} slides of {len(patients)} patients; {slides['proximity'].count()} have a score. Over "
        f"patients, lymphocytes' proximity to the epithelium is {metrics['proximity'].text}, where chance gives 0.5. "
        f"The Morisita-Horn colocalisation is {metrics['colocalisation'].text}, and the lymphocyte share is "
        f"{metrics['lymphocyte_share'].text}."
    ]
    if settings.ducts:
        how = "inferred from the cells" if inferred else "as drawn"
        if not inferred and not slides["invasive_mm2"].any():
            lines.append("Warning: no shape is labelled invasive, so any invasive tissue is in the scores.")
        lines.append(f"Invasive regions, {how}, take out {slides['invasive_mm2'].sum():.3g} mm² in all.")
    sections, excluded = [], list(cohort.excluded)
    if grouping and len(grouping.names) > 1:
        others = [name for name in partition_names(settings) if name != settings.headline_partition()]
        tested = slides.set_index("slide_id")[[*HEADLINES, *(f"colocalisation_{name}" for name in others)]]
        contrast = contrast_groups(tested, grouping, settings)
        contrast.lines.insert(
            1,
            "Report that test. The colocalisation scores below are for comparison with the paper: they also differ "
            "between groups that only have different numbers of ducts.",
        )
        patients.insert(0, "group", grouping.groups.groupby(grouping.patients).first())
        slides.insert(2, "group", slides["slide_id"].map(grouping.groups))
        lines += contrast.lines
        metrics |= contrast.metrics
        excluded += grouping.excluded
        sections += contrast.sections
        if patients["group"].notna().any():
            sections.append(abundance_section(patients, patients["group"]))
    elif settings.group:
        lines.append(f"No groups are compared, since '{settings.group}' doesn't give two.")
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
    text = f"colocalisation_matched has lymphocytes thinned to {matched:.3g} for each region with epithelium."
    shown = slides.assign(synthetic="true") if cohort.synthetic else slides
    sections.append(Section("Slides", text, {"slides": shown}))
    return Findings(
        "Immune ecology of DCIS",
        cohort.synthetic,
        "\n\n".join(lines),
        metrics,
        patients.reset_index(),
        list(dict.fromkeys(excluded)),
        sections,
        files,
    )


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
    rows = [
        {
            **entry.extra,
            PATIENT: entry.patient_id,
            "label": entry.label,
            "site": entry.site,
            "scanner": entry.extra.get("scanner") or cohort.inventory.case(entry).slide.scanner,
        }
        for entry in cohort.entries
    ]
    frame = pd.DataFrame(rows, [entry.slide_id for entry in cohort.entries]).dropna(axis="columns", how="all")
    frame = frame.astype("str").fillna("")
    has_labels = "label" in frame or (cohort.clinical is not None and "label" in cohort.clinical)
    if settings.group == "label" and not has_labels:
        return None
    assert settings.group
    path = cohort.inventory.cohort.path
    columns = Columns(Table(path, frame, {name: name for name in frame}), frame[PATIENT], cohort.clinical)
    grouping = read_grouping(columns, frame.index.to_series(), settings.group, settings)
    group = str(grouping.groups.name)
    source = f"{path} (group=none measures the slides without comparing them)"
    refuse_mixed_patients(frame[[PATIENT]].assign(**{group: grouping.groups}), group, PATIENT, source)
    return grouping

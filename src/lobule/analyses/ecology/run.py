"""`analysis=ecology`."""

import math

import pandas as pd
from matplotlib.figure import Figure

from lobule.analyses.ecology import EcologySettings, Partition
from lobule.analyses.ecology.ck5 import compare_with_ck5
from lobule.analyses.ecology.grouping import abundance_section, cohort_grouping
from lobule.analyses.ecology.ihc import measure_subsets
from lobule.analyses.ecology.maps import LEGEND, slide_maps
from lobule.analyses.ecology.measures import Measures, measure, partition_names
from lobule.analyses.ecology.overlap import count_matched, per_region
from lobule.analyses.ecology.partitions import Partitions
from lobule.analyses.ecology.serial import Part, Serial, open_serial
from lobule.analyses.ecology.shapes import CLASSES
from lobule.analyses.ecology.survey import survey
from lobule.analyses.findings import Excluded, Findings
from lobule.analyses.groups.columns import PATIENT, Grouping
from lobule.analyses.groups.contrast import contrast_groups
from lobule.analyses.slides import OpenCohort, open_cohort
from lobule.analyses.statistics import estimate_of, mean_estimate, patient_means
from lobule.cohort.cases import Case
from lobule.cohort.identifiers import file_stem
from lobule.cohort.manifest import Entry
from lobule.errors import UserError
from lobule.report.document import Section

HEADLINES = ["colocalisation", "colocalisation_matched", "lymphocyte_share"]
LEAST = {"min_cells": 1, "min_ducts": 0, "square_um": 10, "seeds": 2, "matched": 1, "maps": 0, "seed": 0}


def run(settings: EcologySettings) -> Findings:
    _check(settings)
    cohort = open_cohort(settings)
    grouping = cohort_grouping(cohort, settings)
    ihc = _serial(settings.ihc, "truth_ihc", cohort, settings)
    ck5 = _serial(settings.ck5, "ck5", cohort, settings)
    mapped = _slides_to_map(cohort.entries, grouping, settings.maps)
    maps: dict[str, Figure] = {}

    def measured(case: Case, partitions: Partitions) -> Measures:
        if case.entry.slide_id in mapped:
            maps[f"map_{file_stem(case.entry.slide_id)}"] = slide_maps(case, partitions)
        return measure(partitions)

    results, inferred = survey(cohort, settings, CLASSES, measured)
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
        f"{len(slides)} slides of {len(patients)} patients; {slides['colocalisation'].count()} have a score. Over "
        f"patients, colocalisation is {metrics['colocalisation'].text} and the lymphocyte share "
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
        sections.append(Section("Maps", LEGEND, figures=maps))

    parts: list[Part] = [measure_subsets(ihc, cohort, slides, settings)] if ihc else []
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
    for name, least in LEAST.items():
        if (value := getattr(settings, name)) is not None and not least <= value < math.inf:
            raise UserError(f"{name}={value} is out of range. Give a number of {least} or more.")
    if not settings.ducts and (settings.partition == Partition.ducts or settings.ck5):
        raise UserError("ducts=false goes with partition=squares or partition=seeded, and without ck5.")


def _serial(manifest: str | None, demo: str, cohort: OpenCohort, settings: EcologySettings) -> Serial | None:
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
    results: list[tuple[Entry, Measures]], excluded: list[Excluded], settings: EcologySettings
) -> tuple[pd.DataFrame, float]:
    """With the count-matched score, and the lymphocytes per region that it is matched to."""
    rates = [rate for _, found in results if found.counts and (rate := per_region(*found.counts)) >= 1]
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
        rows.append(row)
    return pd.DataFrame(rows), matched

"""Lymphocyte subsets, such as CD8 cells, measured on stained serial sections in each compartment."""

import math
from itertools import combinations

import numpy as np
import pandas as pd

from lobule.analyses.ecology import EcologySettings
from lobule.analyses.ecology.habitat import LYMPHOCYTE, POSITIVE, STAINED_CLASSES
from lobule.analyses.ecology.measures import (
    Partitions,
    Regions,
    colocalisation_score,
    measure_cohort,
    region_counts,
    slide_proximity,
    too_few_ducts,
)
from lobule.analyses.ecology.serial import SerialFindings, SerialSections, plot_correlation
from lobule.analyses.findings import Exclude, Excluded
from lobule.analyses.slides import OpenCohort
from lobule.analyses.statistics import (
    compare_paired,
    estimate_of,
    false_discovery,
    means_by_condition,
    paired_figure,
)
from lobule.analyses.statistics.significance import ALPHA
from lobule.annotations.classes import label_key
from lobule.cohort.cases import Case
from lobule.cohort.manifest import Entry
from lobule.errors import UserError, listed
from lobule.evaluation import Estimate
from lobule.evaluation.metrics import ratio
from lobule.report.document import Section, new_figure
from lobule.report.tables import header_of

COMPARTMENTS = ("in_situ", "invasive")
# Compartments are compared on squares, since an invasive one has no ducts to take regions from.
COMPARED = ("share", "share_of_lymphocytes", "colocalisation_squares")
MOST_STAINS = 8
SECTION_TEXT = (
    "A share is that of positive cells in the compartment. A ratio is of two stains' shares in one patient. "
    "Tests are Wilcoxon's signed-rank test within patients, corrected together for false discoveries. "
    "Compare stains by proximity, since chance alone gives a rarer stain a lower colocalisation."
)


def measure_subsets(
    serial: SerialSections, main: OpenCohort, slides: pd.DataFrame, settings: EcologySettings
) -> SerialFindings:
    """Measure the IHC sections, and compare stains and compartments within patients.

    Args:
        serial: The IHC sections.
        main: The cohort of H&E slides.
        slides: The H&E slides' measurements, with which the stains' shares are correlated.
        settings: The analysis's settings.
    """
    cohort = serial.cohort
    path = cohort.inventory.cohort.path
    if unstained := [entry.row for entry in cohort.entries if not _stain(entry)]:
        raise UserError(
            f"{path}, row {listed(unstained)}: no stain. Add a column `stain`, such as CD4, CD8 or FOXP3."
        )
    if len(stains := set(map(_stain, cohort.entries))) > MOST_STAINS:
        raise UserError(
            f"{path} has the stains {listed(sorted(stains))}. Analyse up to {MOST_STAINS} at once."
        )

    def outlined(case: Case) -> Case:
        if not settings.aligned:
            return case
        if (source := serial.sources.get(case.entry.slide_id)) is None or not source.annotations:
            raise Exclude("IHC section without an annotated H&E slide; name it in a column section_of")
        return main.inventory.case(source)

    rows = []
    for entry, (found, unscored) in measure_cohort(
        cohort, settings, STAINED_CLASSES, _compartments, outlined
    )[0]:
        source = serial.sources.get(entry.slide_id)
        ids = {
            "patient_id": entry.patient_id,
            "slide_id": entry.slide_id,
            "section_of": source and source.slide_id,
        }
        rows += [{**ids, "stain": _stain(entry), **row} for row in found]
        if unscored:
            cohort.excluded.append(
                Excluded(entry.patient_id, entry.slide_id, f"no in situ score: {unscored}")
            )
    sections = pd.DataFrame(rows).astype({"compartment": pd.CategoricalDtype(COMPARTMENTS)})
    if not sections["positive"].any():
        raise UserError(
            f"{path}: no cell is labelled positive. Rename yours, as in 'classes={{CD8:positive}}'."
        )
    stains_found, in_situ = sorted(sections["stain"].unique()), sections[sections["compartment"] == "in_situ"]
    means, ratios = _patient_means(sections, stains_found)

    between = compare_paired(in_situ, ["proximity", "colocalisation"], "stain", "patient_id")
    within = compare_paired(
        means, [*(f"{m}/{s}" for m in COMPARED for s in stains_found), *ratios], "compartment", "patient_id"
    )
    tests = pd.concat([between, within] if len(between) else [within], ignore_index=True)
    tests["q_patient"] = false_discovery(tests["p_patient"])
    metrics: dict[str, Estimate] = {}
    for row in tests.itertuples():
        name = f"{row.value}/{row.first} v {row.second}"
        metrics |= {f"ihc_p/{name}": estimate_of(row.p_patient), f"ihc_q/{name}": estimate_of(row.q_patient)}

    by_stain = {
        name: means_by_condition(in_situ, name, "stain", "patient_id")
        for name in ("proximity", "colocalisation")
    }
    figures = {"ihc_stains": paired_figure(by_stain, "score in situ")}
    for measure, names in [*((m, [f"{m}/{s}" for s in stains_found]) for m in COMPARED), ("ratio", ratios)]:
        panels = {
            name.partition("/")[2]: means_by_condition(means, name, "compartment", "patient_id")
            for name in names[:6]
        }
        if panels:
            figures[f"ihc_{measure}"] = paired_figure(panels, header_of(measure))
    agreement = _against_he(in_situ, slides)
    for row in agreement.tables["ihc_concordance"].itertuples():
        metrics[f"ihc_spearman/{row.stain}"] = estimate_of(row.spearman)

    patients = means.set_index(["patient_id", "compartment"]).unstack().dropna(axis="columns", how="all")
    patients.columns = [f"ihc_{name}/{compartment}" for name, compartment in patients.columns]
    return SerialFindings(
        f"IHC, {len(patients)} patients: {(tests['q_patient'] < ALPHA).sum()} of {tests['p_patient'].count()} "
        f"paired tests pass at a false-discovery rate of {ALPHA:.0%}.",
        metrics,
        patients,
        cohort.excluded,
        [Section("Lymphocyte subsets", SECTION_TEXT, {"ihc_tests": tests}, figures), agreement],
        {"ihc_slides": sections},
    )


def _stain(entry: Entry) -> str:
    return label_key(entry.extra.get("stain") or "").upper().removesuffix("+")


def _compartments(_: Case, partitions: Partitions) -> tuple[list[dict[str, object]], str | None]:
    """A section's row for each compartment, and the reason if it has too few ducts for a score."""
    habitat, settings = partitions.habitat, partitions.settings
    if settings.ducts and not len(habitat.centres):
        if settings.aligned:
            raise Exclude("IHC section with too few epithelial cells in every duct of its H&E slide")
        raise Exclude(
            "IHC section without ducts; outline them, or set aligned=true if it is registered to its H&E slide"
        )
    few_ducts, rows = too_few_ducts(habitat, settings), []
    for name, cells in zip(COMPARTMENTS, (habitat.in_situ, habitat.invasive), strict=True):
        positive, negative = ((cells.classes == kind).sum() for kind in (POSITIVE, LYMPHOCYTE))
        row: dict[str, object] = {
            "compartment": name,
            "area_mm2": float(habitat.mm2(cells.area)),
            "cells": len(cells.classes),
            "epithelial_cells": cells.tumour.sum(),
            "positive": positive,
            "share": float(ratio(positive, np.array(len(cells.classes)))),
            "share_of_lymphocytes": float(ratio(positive, positive + negative)),
            "proximity": math.nan,
            "colocalisation": math.nan,
            "colocalisation_squares": math.nan,
        }
        if name == "invasive" or not few_ducts:
            row["colocalisation_squares"] = colocalisation_score(
                region_counts(Regions(partitions, cells.xy).squares, cells, POSITIVE)
            )
        if name == "in_situ" and not few_ducts:
            row["proximity"] = slide_proximity(partitions, POSITIVE)
            row["colocalisation"] = colocalisation_score(
                region_counts(partitions.of_cells.headline, cells, POSITIVE)
            )
        rows.append(row)
    return rows, few_ducts


def _patient_means(sections: pd.DataFrame, stains: list[str]) -> tuple[pd.DataFrame, list[str]]:
    """A row per patient and compartment, with a column per measure and stain; and the names of the ratios."""
    grouped = sections.groupby(["patient_id", "compartment", "stain"], observed=True)
    means = grouped[[*COMPARED, "proximity", "colocalisation"]].mean().unstack()
    means.columns = [f"{measure}/{stain}" for measure, stain in means.columns]
    ratios = {
        f"ratio/{top}:{bottom}": means[f"share/{top}"] / means[f"share/{bottom}"].replace(0, np.nan)
        for top, bottom in combinations(stains, 2)
    }
    return means.assign(**ratios).reset_index(), list(ratios)


def _against_he(in_situ: pd.DataFrame, slides: pd.DataFrame) -> Section:
    by_slide = in_situ["section_of"].map(slides.set_index("slide_id")["lymphocyte_share"])
    by_patient = in_situ["patient_id"].map(slides.groupby("patient_id")["lymphocyte_share"].mean())
    on_he = by_slide.where(in_situ["section_of"].notna(), by_patient)
    pairs = in_situ.assign(he=on_he).dropna(subset=["he", "share"])
    stains = sorted(in_situ["stain"].unique())
    figure, rows = new_figure(columns=len(stains))[0], []
    for axes, stain in zip(figure.axes, stains, strict=True):
        means = pairs[pairs["stain"] == stain].groupby("patient_id")[["he", "share"]].mean()
        means.columns = ["lymphocyte share on H&E", f"{stain} share"]
        rows.append({"stain": stain, **plot_correlation(axes, means, stain)})
    table = pd.DataFrame(rows)
    tables = {"ihc_concordance": table.assign(q=false_discovery(table["p"]))}
    return Section(
        "IHC against H&E", "Patient means, outside invasive regions.", tables, {"ihc_concordance": figure}
    )

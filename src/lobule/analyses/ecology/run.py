"""`analysis=ecology`."""

import math

import numpy as np
import pandas as pd
import shapely
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

from lobule.analyses.ecology import EcologySettings, Partition
from lobule.analyses.ecology.habitat import CLASSES, COUNTED, EPITHELIAL, LYMPHOCYTE, STROMAL
from lobule.analyses.ecology.ihc import measure_subsets
from lobule.analyses.ecology.measures import (
    Measures,
    Partitions,
    count_matched,
    measure,
    partition_names,
    per_region,
    survey,
)
from lobule.analyses.ecology.serial import Part, Serial, compare_with_ck5, concordance, open_serial
from lobule.analyses.findings import Excluded, Findings
from lobule.analyses.groups.columns import PATIENT, Columns, Grouping, read_grouping
from lobule.analyses.groups.contrast import contrast_groups
from lobule.analyses.slides import OpenCohort, open_cohort
from lobule.analyses.statistics import (
    estimate_of,
    false_discovery,
    mean_estimate,
    patient_means,
    refuse_mixed_patients,
)
from lobule.cohort.cases import Case
from lobule.cohort.identifiers import file_stem
from lobule.cohort.manifest import Entry
from lobule.errors import UserError
from lobule.evaluation.metrics import ratio
from lobule.report.document import Section, new_figure
from lobule.tables import Table

# A slide's tessellation, its cells and its lymphocytes' density.

LEGEND = (
    "Left: the regions of the headline score (black), ducts that count (green), ducts that don't (grey), and "
    "invasive regions (red). Middle: the cells that count, on the seeded regions. In situ cells are green, other "
    "epithelial cells grey, stromal cells yellow and lymphocytes blue. Right: lymphocytes' density."
)
SMOOTHING_UM, MOST_DOTS = 30.0, 30_000


def slide_maps(case: Case, partitions: Partitions) -> Figure:
    habitat, window = partitions.habitat, partitions.window
    figure, (tessellation, dots, density) = new_figure(columns=3)
    mm = habitat.mpp / 1000
    left, top, right, bottom = np.array(window.corners) * mm
    extent = (left, right, bottom, top)

    tessellation.imshow(case.slide.read_window(window), extent=extent)
    tessellation.imshow(_borders(partitions, partitions.of_grid.headline), extent=extent)
    ducts, counted = habitat.ducts["geometry"].to_numpy(), (habitat.ducts["status"] == COUNTED).to_numpy()
    for outlines, colour in (
        (ducts[counted], "lime"),
        (ducts[~counted], "grey"),
        (habitat.invasive.area, "red"),
    ):
        rings = shapely.get_rings(shapely.get_parts(outlines))
        lines = [shapely.get_coordinates(ring) * mm for ring in rings]
        tessellation.add_collection(LineCollection(lines, colors=colour, linewidths=0.9, rasterized=True))

    dots.imshow(_borders(partitions, partitions.of_grid.seeded), extent=extent, zorder=2)
    _cells(dots, partitions, mm)
    shown = density.imshow(_density(partitions), extent=extent, cmap="viridis", vmin=0)
    figure.colorbar(shown, label="lymphocytes per mm²")
    tessellation.set_title(case.entry.slide_id[:40])
    for axes in (tessellation, dots, density):
        axes.set(xlim=(left, right), ylim=(bottom, top), xlabel="mm")
    return figure


def _borders(partitions: Partitions, regions: np.ndarray) -> np.ndarray:
    """RGBA, clear except where regions meet or end."""
    labels = np.full(partitions.mask.shape, -1)
    labels[partitions.mask] = regions
    picture = np.zeros((*labels.shape, 4), np.uint8)
    picture[:-1, :-1, 3] = 255 * (
        (labels[:-1, :-1] != labels[1:, :-1]) | (labels[:-1, :-1] != labels[:-1, 1:])
    )
    return picture


def _cells(axes: Axes, partitions: Partitions, mm: float) -> None:
    cells = partitions.habitat.in_situ
    step = len(cells.classes) // MOST_DOTS + 1
    kinds = {
        "goldenrod": cells.classes == STROMAL,
        "grey": (cells.classes == EPITHELIAL) & ~cells.tumour,
        "forestgreen": cells.tumour,
        "blue": cells.classes == LYMPHOCYTE,
    }
    for colour, rows in kinds.items():
        x, y = (cells.xy[rows][::step] * mm).T
        axes.scatter(x, y, s=1.5, c=colour, linewidths=0, rasterized=True)


def _density(partitions: Partitions) -> np.ndarray:
    """Per area of analysed tissue, so that its edges don't look empty."""
    cells, window, mask = partitions.habitat.in_situ, partitions.window, partitions.mask
    columns, rows = ((cells.xy[cells.classes == LYMPHOCYTE] - window[:2]) / window.downsample).T
    counts = np.histogram2d(rows, columns, mask.shape, ((0, window.height), (0, window.width)))[0]
    step_um = window.downsample * partitions.habitat.mpp
    smooth, covered = (
        gaussian_filter(layer, max(SMOOTHING_UM / step_um, 3), mode="constant")
        for layer in (counts, mask * 1.0)
    )
    return np.where(mask, ratio(smooth, covered * (step_um / 1000) ** 2), np.nan)


# `analysis=ecology`.

# The cohort's groups, from its manifest or its clinical table.

MOST_PANELS = 4


def cohort_grouping(cohort: OpenCohort, settings: EcologySettings) -> Grouping | None:
    """Indexed by slide id. Made before any slide is measured, so that a misspelt column costs no time."""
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


def abundance_section(patients: pd.DataFrame, groups: pd.Series) -> Section:
    """The paper's check that the score is more than lymphocytes' abundance. Both have a row per patient."""
    parts = list(patients[["lymphocyte_share", "colocalisation"]].groupby(groups, observed=True))
    columns = min(len(parts), MOST_PANELS)
    figure = new_figure(columns, -(-len(parts) // columns))[0]
    table = pd.DataFrame(
        {"group": name, **concordance(axes, part, str(name))}
        for axes, (name, part) in zip(figure.axes, parts, strict=False)
    )
    for axes in figure.axes[len(parts) :]:
        axes.remove()
    return Section(
        "Colocalisation against abundance",
        "Spearman's correlation over patients, within each group.",
        {"abundance": table.assign(q=false_discovery(table["p"]))},
        {"abundance": figure},
    )


# `analysis=ecology`.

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

"""The figures of an involution report: lobules with their tissue classes, correlations and associations."""

from itertools import product

import numpy as np
import pandas as pd
import shapely
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from skimage.segmentation import find_boundaries

from lobule.analyses.involution import InvolutionSettings
from lobule.analyses.involution.lobules import tissues_of
from lobule.analyses.involution.measures import (
    EPITHELIUM,
    EXTRALOBULAR,
    FAT,
    LUMEN,
    MEASURE_TITLES,
    STROMA,
    VESSEL,
    Tissues,
)
from lobule.analyses.slides import OpenCohort
from lobule.analyses.statistics.significance import ALPHA
from lobule.annotations.geometry import PolygonPainter, moved
from lobule.frame import Box
from lobule.report.document import Section, new_figure
from lobule.slides import Slide

LOBULES_SHOWN = 6
# The heat map's colour is at its darkest from this value of -log10 p.
DARKEST_LOG_P = 4
PICTURE_SIDE, MARGIN_UM = 420, 25
# As in de Bel et al., figure 1.
COLOURS = {
    EPITHELIUM: (255, 225, 0),
    STROMA: (0, 190, 70),
    EXTRALOBULAR: (60, 130, 255),
    LUMEN: (130, 0, 200),
    FAT: (255, 130, 0),
    VESSEL: (255, 60, 170),
}
LEGEND = (
    "Yellow: epithelium. Purple: lumen. Green: intralobular stroma. Blue: extralobular stroma. "
    "Orange: fat. Pink: small vessel. Black: the lobule's outline."
)


def gallery_section(lobules: pd.DataFrame, cohort: OpenCohort, settings: InvolutionSettings) -> Section:
    """Pictures of a few lobules, from the one with the most acini to the one with the fewest."""
    ranked = lobules.sort_values("acini_count", ascending=False, kind="stable")
    shown = ranked.iloc[np.unique(np.linspace(0, len(ranked) - 1, LOBULES_SHOWN).round().astype(int))]
    entries, pictures = {entry.slide_id: entry for entry in cohort.entries}, []
    for row in shown.to_dict("records"):
        case = cohort.inventory.case(entries[row["slide_id"]])
        caption = f"{row['slide_id']}, {row['object_id']}: {row['acini_count']} acini"
        caption += "" if pd.isna(row.get("level")) else f", level {row['level']}"
        pictures.append((caption, _draw_lobule(case.slide, tissues_of(case, settings), row["outline"])))
    return Section("Lobules", f"At even steps from the most acini to the fewest. {LEGEND}", pictures=pictures)


def correlations_section(scores: pd.DataFrame) -> Section:
    """The correlations between the measures' scores, over patients."""
    table = scores.corr()
    return Section(
        "How the measures go together",
        "Each patient's mean of each measure is turned into a van der Waerden score, the normal quantile of its "
        "rank. A dot is a patient.",
        tables={"correlations": table.rename_axis("measure").reset_index()},
        figures={"correlations": _scatter_matrix(scores, table)},
    )


def _scatter_matrix(scores: pd.DataFrame, correlations: pd.DataFrame) -> Figure:
    """A matrix with scatter plots of the scores below its diagonal, and their correlations above it.

    It is drawn on a single axes, which is far quicker than 81 of them.
    """
    figure, axes = new_figure()
    figure.set_size_inches(9, 8)
    size, values = scores.shape[1], correlations.to_numpy()
    above = np.where(np.triu(np.ones((size, size)), 1) > 0, values, np.nan)
    image = axes.imshow(above, cmap="RdBu_r", vmin=-1, vmax=1)
    placed = (0.42 * scores / scores.abs().max().replace(0, 1)).to_numpy()
    for row, column in product(range(size), repeat=2):
        if row > column:
            axes.plot(column + placed[:, column], row - placed[:, row], ".", color="C0", markersize=2.5)
        elif np.isfinite(above[row, column]):
            colour = "white" if abs(values[row, column]) > 0.6 else "black"
            axes.text(column, row, f"{values[row, column]:.2f}", ha="center", va="center", color=colour)
    names = [MEASURE_TITLES[name] for name in scores]
    _label_cells(axes, names, names)
    figure.colorbar(image, label="Correlation of van der Waerden scores", shrink=0.6)
    return figure


def heat_map(table: pd.DataFrame) -> Figure:
    """A heat map of the associations, from a table with a slope, p and q for each variable and measure."""
    rows = table.drop_duplicates("variable")
    slope, p, q = (table[name].to_numpy().reshape(len(rows), -1) for name in ("slope", "p", "q"))
    strength = -np.log10(p.clip(10.0**-DARKEST_LOG_P))
    figure, axes = new_figure()
    figure.set_size_inches(10, 2 + 0.45 * len(rows))
    axes.imshow(
        np.where(np.isnan(slope), strength, np.nan), "Greys", vmin=0, vmax=DARKEST_LOG_P, aspect="auto"
    )
    image = axes.imshow(
        np.sign(slope) * strength, "RdBu_r", vmin=-DARKEST_LOG_P, vmax=DARKEST_LOG_P, aspect="auto"
    )
    for row, column in zip(*np.nonzero(np.isfinite(p)), strict=True):
        text = "<0.001" if p[row, column] < 0.001 else f"{p[row, column]:.3f}"
        colour = "white" if strength[row, column] > 0.6 * DARKEST_LOG_P else "black"
        text += "*" if q[row, column] < ALPHA else ""
        axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)
    names = [
        variable if contrast == "per unit" else f"{variable}: {contrast}"
        for variable, contrast in zip(rows["variable"], rows["contrast"], strict=True)
    ]
    _label_cells(axes, [MEASURE_TITLES[name] for name in table["measure"].unique()], names)
    figure.colorbar(image, label="Direction × -log10 p")
    return figure


def measures_against(table: pd.DataFrame, measures: list[str], column: str, label: str) -> Figure:
    """A scatter plot of each measure against `column`, with a dot per row of the table."""
    figure, panels = new_figure(3, -(-len(measures) // 3))
    figure.set_size_inches(10, 2.5 * len(figure.axes) / 3)
    for axes, measure in zip(panels.flat, measures, strict=False):
        axes.plot(table[column], table[measure], "o", alpha=0.5, markersize=4)
        axes.set_ylabel(MEASURE_TITLES[measure] + (" (µm²)" if measure.endswith("_um2") else ""))
        axes.set_xlabel(label)
    for axes in panels.flat[len(measures) :]:
        axes.set_axis_off()
    return figure


def _label_cells(axes: Axes, columns: list[str], rows: list[str]) -> None:
    axes.set_xticks(range(len(columns)), columns, rotation=35, ha="right")
    axes.set_yticks(range(len(rows)), rows)
    axes.hlines(np.arange(len(rows) + 1) - 0.5, -0.5, len(columns) - 0.5, "0.85", linewidth=0.8)
    axes.vlines(np.arange(len(columns) + 1) - 0.5, -0.5, len(rows) - 0.5, "0.85", linewidth=0.8)
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


def _draw_lobule(slide: Slide, tissues: Tissues, outline: shapely.Geometry) -> np.ndarray:
    """A picture of a lobule beside the same picture tinted by tissue class. `outline` is in level-0 pixels."""
    mpp = slide.require_mpp()
    frame = shapely.buffer(shapely.envelope(outline), MARGIN_UM / mpp)
    plain, window = slide.thumbnail(PICTURE_SIDE, Box.around(frame.bounds))
    near = tissues.near(moved(frame, 0, mpp))[::-1]
    painted = PolygonPainter(moved(tissues.polygons[near], 0, 1 / mpp)).paint(window)
    colours = np.array([(0, 0, 0), *(COLOURS[label] for label in tissues.labels[near])])
    tinted = np.where(painted[..., None] > 0, 0.5 * plain + 0.5 * colours[painted], plain).astype(np.uint8)
    tinted[find_boundaries(PolygonPainter(np.array([outline])).paint(window))] = 0
    return np.hstack([plain, tinted])

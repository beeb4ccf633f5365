"""The figures of an ecology report: maps of slides, and colocalisation against the abundance of lymphocytes."""

import numpy as np
import pandas as pd
import shapely
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

from lobule.analyses.ecology.habitat import COUNTED, EPITHELIAL, LYMPHOCYTE, STROMAL
from lobule.analyses.ecology.measures import Partitions
from lobule.analyses.ecology.serial import plot_correlation
from lobule.analyses.statistics import false_discovery
from lobule.cohort.cases import Case
from lobule.evaluation.metrics import ratio
from lobule.report.document import Section, new_figure

MAP_LEGEND = (
    "Left: the regions of the colocalisation score (black), ducts that count (green), ducts that don't (grey), and "
    "invasive regions (red). Middle: the cells that count, on the seeded regions. In situ cells are green, other "
    "epithelial cells grey, stromal cells yellow and lymphocytes blue. Right: lymphocytes' density."
)
SMOOTHING_UM, MOST_DOTS = 30.0, 30_000
MOST_PANELS = 4


def slide_maps(case: Case, partitions: Partitions) -> Figure:
    """Three maps of a slide: its regions and outlines, its cells, and the density of its lymphocytes."""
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
    _draw_cells(dots, partitions, mm)
    shown = density.imshow(_density(partitions), extent=extent, cmap="viridis", vmin=0)
    figure.colorbar(shown, label="lymphocytes per mm²")
    tessellation.set_title(case.entry.slide_id[:40])
    for axes in (tessellation, dots, density):
        axes.set(xlim=(left, right), ylim=(bottom, top), xlabel="mm")
    return figure


def _borders(partitions: Partitions, regions: np.ndarray) -> np.ndarray:
    """An RGBA image that is black where regions meet or end, and transparent elsewhere."""
    labels = np.full(partitions.mask.shape, -1)
    labels[partitions.mask] = regions
    picture = np.zeros((*labels.shape, 4), np.uint8)
    picture[:-1, :-1, 3] = 255 * (
        (labels[:-1, :-1] != labels[1:, :-1]) | (labels[:-1, :-1] != labels[:-1, 1:])
    )
    return picture


def _draw_cells(axes: Axes, partitions: Partitions, mm: float) -> None:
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
    """Smoothed lymphocytes per mm² of analysed tissue, so that the tissue's edges don't look empty."""
    cells, window, mask = partitions.habitat.in_situ, partitions.window, partitions.mask
    columns, rows = ((cells.xy[cells.classes == LYMPHOCYTE] - window[:2]) / window.downsample).T
    counts = np.histogram2d(rows, columns, mask.shape, ((0, window.height), (0, window.width)))[0]
    step_um = window.downsample * partitions.habitat.mpp
    smooth, covered = (
        gaussian_filter(layer, max(SMOOTHING_UM / step_um, 3), mode="constant")
        for layer in (counts, mask * 1.0)
    )
    return np.where(mask, ratio(smooth, covered * (step_um / 1000) ** 2), np.nan)


def abundance_section(patients: pd.DataFrame, groups: pd.Series) -> Section:
    """The paper's check that colocalisation isn't just the abundance of lymphocytes.

    `patients` and `groups` both have a row per patient.
    """
    parts = list(patients[["lymphocyte_share", "colocalisation"]].groupby(groups, observed=True))
    columns = min(len(parts), MOST_PANELS)
    figure = new_figure(columns, -(-len(parts) // columns))[0]
    table = pd.DataFrame(
        {"group": name, **plot_correlation(axes, part, str(name))}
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

"""The figures of an involution study."""

from itertools import product

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lobule.analyses.involution.measures import TITLES
from lobule.analyses.statistics.ranks import LEVEL
from lobule.report.figures import new_figure

# Of -log10 p: the colour is at its darkest from here.
DARKEST = 4


def scatter_matrix(scores: pd.DataFrame, correlations: pd.DataFrame) -> Figure:
    """Patients' scores below the diagonal and their correlations above it. One axes is far quicker than 81."""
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
    names = [TITLES[name] for name in scores]
    _label_cells(axes, names, names)
    figure.colorbar(image, label="Correlation of van der Waerden scores", shrink=0.6)
    return figure


def heat_map(table: pd.DataFrame, age: str | None) -> Figure:
    """p values, adjusted for age in every row but its own."""
    shown = table[["slope", "p", "q"]].copy()
    if age:
        others = table["variable"] != age
        shown[others] = table.loc[others, [f"{name}_adjusted" for name in shown]].to_numpy()
    rows = table.drop_duplicates("variable")
    slope, p, q = (shown[name].to_numpy().reshape(len(rows), -1) for name in shown)
    strength = -np.log10(p.clip(10.0**-DARKEST))
    figure, axes = new_figure()
    figure.set_size_inches(10, 2 + 0.45 * len(rows))
    axes.imshow(np.where(np.isnan(slope), strength, np.nan), "Greys", vmin=0, vmax=DARKEST, aspect="auto")
    image = axes.imshow(np.sign(slope) * strength, "RdBu_r", vmin=-DARKEST, vmax=DARKEST, aspect="auto")
    for row, column in zip(*np.nonzero(np.isfinite(p)), strict=True):
        text = "<0.001" if p[row, column] < 0.001 else f"{p[row, column]:.3f}"
        colour = "white" if strength[row, column] > 0.6 * DARKEST else "black"
        text += "*" * bool(q[row, column] < LEVEL)
        axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)
    names = [
        variable if contrast == "per unit" else f"{variable}: {contrast}"
        for variable, contrast in zip(rows["variable"], rows["contrast"], strict=True)
    ]
    _label_cells(axes, [TITLES[name] for name in table["measure"].unique()], names)
    figure.colorbar(image, label="Direction × -log10 p")
    return figure


def measures_against(table: pd.DataFrame, measures: list[str], column: str, label: str) -> Figure:
    """A panel per measure, and a dot per row."""
    figure, panels = new_figure(3, -(-len(measures) // 3))
    figure.set_size_inches(10, 2.5 * len(figure.axes) / 3)
    for axes, measure in zip(panels.flat, measures, strict=False):
        axes.plot(table[column], table[measure], "o", alpha=0.5, markersize=4)
        axes.set_ylabel(TITLES[measure] + " (µm²)" * measure.endswith("_um2"))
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

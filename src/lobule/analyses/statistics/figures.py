"""Box plots that show every patient."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lobule.analyses.statistics.ranks import rank_test
from lobule.analyses.statistics.sample import Sample
from lobule.report.figures import new_figure

MOST_LINES = 1000
JITTER = 0.15


def group_figure(table: pd.DataFrame, value: str, group: str, patient: str) -> Figure:
    """Patient means by group, and beside them the rows where a patient has several."""
    sample = Sample.of(table, value, group, patient)
    panels = {"Patients": sample.by_group(sample.means)}
    if len(sample.values) > len(sample.means):
        panels["Slides"] = sample.rows_by_group()
    figure, _ = new_figure(columns=len(panels))
    rng = np.random.default_rng(0)
    for axes, (unit, parts) in zip(figure.axes, panels.items(), strict=True):
        _boxes(axes, parts, sample.names)
        for position, part in enumerate(parts):
            spread = position + rng.uniform(-JITTER, JITTER, len(part))
            axes.scatter(spread, part, s=14, alpha=0.7, zorder=3)
        p = rank_test(parts)
        axes.set_title(unit if np.isnan(p) else f"{unit}, p = {p:.2g}")
        axes.set_ylabel(value)
    return figure


def paired_figure(panels: dict[str, pd.DataFrame], measure: str) -> Figure:
    """A panel for each table of a row per patient and a column per condition. Lines join a patient's values."""
    figure, _ = new_figure(columns=len(panels))
    for axes, (title, wide) in zip(figure.axes, panels.items(), strict=True):
        values = wide.to_numpy(float)
        _boxes(axes, [column[np.isfinite(column)] for column in values.T], list(wide.columns))
        shown = values[:: len(values) // MOST_LINES + 1]
        axes.plot(shown.T, marker="o", markersize=3, color="C0", alpha=0.4, linewidth=0.8)
        axes.set_title(title)
        axes.set_ylabel(measure)
    return figure


def _boxes(axes: Axes, parts: Sequence[np.ndarray], names: Sequence[object]) -> None:
    if parts:
        axes.boxplot(
            parts, positions=range(len(parts)), widths=0.5, showfliers=False, medianprops={"color": "k"}
        )
    labels = [f"{name}\nn = {len(part)}" for name, part in zip(names, parts, strict=True)]
    axes.set_xticks(range(len(parts)), labels, rotation=90 if len(parts) > 6 else 0)

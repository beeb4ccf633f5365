"""Confusion matrices side by side."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from lobule.report.figures import new_figure

MOST_LABELS_WITH_COUNTS = 8
INCHES = 2.8


def confusion_figure(matrices: np.ndarray, pairs: Sequence[tuple[str, str]], labels: Sequence[str]) -> Figure:
    """The first of each pair gives the rows."""
    columns = len(pairs) if len(pairs) <= 4 else 3 if len(pairs) <= 9 else 4
    rows = math.ceil(len(pairs) / columns)
    figure, _ = new_figure(columns, rows)
    figure.set_size_inches(INCHES * columns, INCHES * rows)
    for unused in figure.axes[len(pairs) :]:
        unused.remove()
    for axes, matrix, (first, second) in zip(figure.axes, matrices, pairs, strict=True):
        axes.pcolormesh(matrix, cmap="Blues", vmin=0, vmax=max(matrix.max(), 1))
        middles = np.arange(len(labels)) + 0.5
        axes.set_xticks(middles, labels, rotation=90 if max(map(len, labels)) > 3 else 0)
        axes.set_yticks(middles, labels)
        axes.set_xlabel(second)
        axes.set_ylabel(first)
        axes.set(ylim=(len(labels), 0), aspect="equal")
        if len(labels) <= MOST_LABELS_WITH_COUNTS:
            for (row, column), count in np.ndenumerate(matrix):
                ink = "white" if count > matrix.max() * 0.6 else "black"
                axes.text(column + 0.5, row + 0.5, f"{count:.0f}", ha="center", va="center", color=ink)
    return figure

"""Estimates and their intervals, one to a line."""

from collections.abc import Sequence
from textwrap import shorten

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lobule.report.figures import new_figure

LONGEST_LABEL = 60


def forest(labels: Sequence[str], estimates: pd.DataFrame, reference: float | None, measure: str) -> Figure:
    """`estimates` has `value`, `low` and `high`. The dotted line is at `reference`."""
    figure, axes = new_figure()
    figure.set_size_inches(7.5, 0.9 + 0.26 * len(labels))
    value, low, high = estimates[["value", "low", "high"]].to_numpy(float).T
    places = np.arange(len(labels))
    axes.hlines(places, low, high)
    axes.plot(value, places, "o")
    if reference is not None:
        axes.axvline(reference, linestyle=":", color="grey")
    axes.set_yticks(places, [shorten(label, LONGEST_LABEL, placeholder="…") for label in labels])
    axes.set(xlabel=f"{measure}, with 95% interval", ylim=(len(labels) - 0.5, -0.5))
    return figure

"""What was mistaken for what, at the threshold that the model uses."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from lobule.evaluation import Counts
from lobule.evaluation.ratios import ratio
from lobule.report.plots import MOST_CLASSES_NAMED, SIZE, Plot, new_plot

OUTCOMES = {"found": "#1a9850", "missed": "#d01c8b", "false": "#e6b800"}
DARK = 0.6


def error_plots(totals: Counts, classes: Sequence[str]) -> Iterator[Plot]:
    if "pixels" in totals:
        names = ["background", *classes]
        yield _confusion("confusion", totals["pixels"] + totals["one_sided_pixels"], names, names, "area")
    if "confusion" in totals:
        matrix, called = totals["confusion"], classes
        if np.any(totals.get("unpredicted", 0)):
            matrix, called = np.column_stack([matrix, totals["unpredicted"]]), [*classes, "nothing"]
        yield _confusion("confusion", matrix, classes, called, "count")
    if "patient_confusion" in totals:
        plot = _confusion("patient_confusion", totals["patient_confusion"], classes, classes, "count")
        yield plot._replace(explanation="A patient's annotated grade is that of their highest lesion.")
    if "points" in totals:
        found, false, missed = totals["points"][1:, :3].T
        yield _outcomes(classes, found, missed, false)
    if "boxes" in totals:
        found, false, annotated = totals["boxes"][1:, :3].T
        yield _outcomes(classes, found, annotated - found, false)


def _confusion(name: str, matrix: np.ndarray, true: Sequence[str], called: Sequence[str], unit: str) -> Plot:
    shares, rows, columns = ratio(matrix, matrix.sum(axis=1, keepdims=True)), *map(np.arange, matrix.shape)
    figure, axes = new_plot(title=name.replace("_", " ").capitalize(), xlabel="Predicted", ylabel="Annotated")
    figure.set_size_inches(np.add(SIZE, 0.5 * np.clip(len(called) - 3, 0, MOST_CLASSES_NAMED)))
    axes.pcolormesh(columns, rows, shares, cmap="Blues", vmin=0, vmax=1)
    axes.invert_yaxis()
    axes.set_xticks(columns, called, rotation=30, ha="right", rotation_mode="anchor")
    axes.set_yticks(rows, true)
    for (row, column), share in np.ndenumerate(shares):
        if np.isfinite(share) and len(true) <= MOST_CLASSES_NAMED:
            text = f"{share:.0%}" + f"\n{matrix[row, column]:,.0f}" * (unit == "count")
            axes.text(column, row, text, ha="center", va="center", color="white" if share > DARK else "black")
    table = pd.DataFrame(
        [(true[cell[0]], called[cell[1]], matrix[cell], shares[cell]) for cell in np.ndindex(matrix.shape)],
        columns=["annotated", "predicted", unit, "share"],
    )
    explanation = f"Each row of the confusion plot shows what one annotated class was called, by {unit}."
    return Plot(name, explanation, figure, table)


def _outcomes(classes: Sequence[str], *counts: np.ndarray) -> Plot:
    figure, axes = new_plot(title="Found, missed and false", xlabel="Count")
    figure.set_size_inches(SIZE[0], max(SIZE[1], 0.6 * len(classes)))
    places = np.arange(len(classes))
    for offset, (name, colour), count in zip((-0.27, 0, 0.27), OUTCOMES.items(), counts, strict=True):
        axes.bar_label(
            axes.barh(places + offset, count, 0.25, color=colour, label=name), fmt="{:,.0f}", padding=3
        )
    axes.set_yticks(places, classes)
    axes.invert_yaxis()
    figure.legend(frameon=False, fontsize="small", loc="outside lower center", ncols=len(OUTCOMES))
    return Plot(
        "outcomes",
        "An object that is given the wrong class is missed in its own class, and false in the other.",
        figure,
        pd.DataFrame({"class": classes, **dict(zip(OUTCOMES, counts, strict=True))}),
    )

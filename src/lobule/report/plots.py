"""ROC, calibration and confusion plots, each from the tallies that a task happens to keep."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lobule.evaluation import Tallies
from lobule.evaluation.ratios import ratio
from lobule.report.figures import new_figure

SIZE = (3.7, 3.5)
CALIBRATION_BINS, MOST_CLASSES_NAMED = 10, 10
# Closer near 0, where a good model's curve bends.
FALSE_RATES = np.linspace(0, 1, 101) ** 2


class Plot(NamedTuple):
    name: str
    explanation: str
    figure: Figure
    table: pd.DataFrame


def score_plots(tallies: Tallies, classes: Sequence[str]) -> Iterator[Plot]:
    totals = {name: count.sum(axis=0) for name, count in tallies.counts.items()}
    if "scores" in totals and len(roc := roc_table(tallies, classes)):
        yield _roc(roc)
    if "calibration" in totals:
        if totals["calibration"].any():
            yield _calibration(_calibration_rows("the class chosen", *totals["calibration"].T), "Confidence")
    elif "pixels" in totals and totals["scores"][:, 0].any():
        yield _calibration(_pixel_calibration(totals["scores"], classes), "Predicted probability")
    if "pixels" in totals:
        yield _confusion(totals["pixels"] + totals["one_sided_pixels"], ["background", *classes], "area")
    elif "confusion" in totals:
        yield _confusion(totals["confusion"], classes, "count")


def roc_table(tallies: Tallies, classes: Sequence[str]) -> pd.DataFrame:
    """The mean of the folds' curves, so that the area under it is the AUC that is reported."""
    scores = tallies.counts["scores"]
    folds = np.stack([scores[tallies.folds == fold].sum(axis=0) for fold in np.unique(tallies.folds)])
    # Of two classes that exclude each other, either's curve is the other's mirrored.
    first = int("confusion" in tallies.counts and len(classes) == 2)
    rows = []
    for index in range(first, len(classes)):
        curves = []
        for histograms in folds[:, index]:
            if histograms.any(axis=1).all():
                above = np.cumsum(np.pad(histograms[:, ::-1], ((0, 0), (1, 0))), axis=1)
                curves.append(np.interp(FALSE_RATES, *(above / above[:, -1:])))
        if curves:
            rows += [(classes[index], 0.0, 0.0)]
            rows += [
                (classes[index], *point) for point in zip(FALSE_RATES, np.mean(curves, axis=0), strict=True)
            ]
    return pd.DataFrame(rows, columns=["class", "false_positive_rate", "sensitivity"])


def curves_by_class(table: pd.DataFrame, x: str, y: str, **style: Any) -> tuple[Figure, Any]:
    figure, axes = new_figure()
    figure.set_size_inches(SIZE)
    lines = {
        name: axes.plot(rows[x], rows[y], clip_on=False, **style)[0]
        for name, rows in table.groupby("class", sort=False)
    }
    if len(lines) <= MOST_CLASSES_NAMED:
        axes.legend(lines.values(), lines.keys(), frameon=False, fontsize="small").set_in_layout(False)
    return figure, axes


def _roc(table: pd.DataFrame) -> Plot:
    figure, axes = curves_by_class(table, "false_positive_rate", "sensitivity")
    _unit_square(axes, title="ROC", xlabel="1 - specificity", ylabel="Sensitivity")
    explanation = "The ROC curve shows what other thresholds would give; the nearer the top left, the better."
    return Plot("roc", explanation, figure, table)


def _pixel_calibration(scores: np.ndarray, classes: Sequence[str]) -> pd.DataFrame:
    levels = np.linspace(0, 1, scores.shape[-1])
    bins = np.eye(CALIBRATION_BINS)[(levels * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)]
    return pd.concat(
        _calibration_rows(name, (others + own) @ bins, own @ bins, (others + own) * levels @ bins)
        for name, (others, own) in zip(classes, scores, strict=True)
    )


def _calibration_rows(name: str, amount: np.ndarray, right: np.ndarray, stated: np.ndarray) -> pd.DataFrame:
    columns = {"stated": ratio(stated, amount), "observed": ratio(right, amount), "amount": amount}
    return pd.DataFrame({"class": name, **columns}).dropna()


def _calibration(table: pd.DataFrame, stated: str) -> Plot:
    figure, axes = curves_by_class(table, "stated", "observed", marker="o", markersize=4)
    _unit_square(axes, title="Calibration", xlabel=stated, ylabel="Share that is right")
    explanation = (
        "Where calibration follows the dotted line, the model's probabilities can be taken at their word."
    )
    return Plot("calibration", explanation, figure, table)


def _confusion(matrix: np.ndarray, names: Sequence[str], unit: str) -> Plot:
    shares, places = ratio(matrix, matrix.sum(axis=1, keepdims=True)), np.arange(len(names))
    figure, axes = new_figure()
    figure.set_size_inches(np.add(SIZE, 0.5 * np.clip(len(names) - 3, 0, MOST_CLASSES_NAMED)))
    axes.pcolormesh(places, places, shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(title="Confusion", xlabel="Predicted", ylabel="Annotated", ylim=(len(names) - 0.5, -0.5))
    axes.set_xticks(places, names, rotation=30, ha="right", rotation_mode="anchor")
    axes.set_yticks(places, names)
    cells = [(true, predicted) for true in places for predicted in places]
    for true, predicted in cells if len(names) <= MOST_CLASSES_NAMED else ():
        if np.isfinite(share := shares[true, predicted]):
            text = f"{share:.0%}" + f"\n{matrix[true, predicted]:,.0f}" * (unit == "count")
            axes.text(
                predicted, true, text, ha="center", va="center", color="white" if share > 0.6 else "black"
            )
    table = pd.DataFrame(
        [(names[cell[0]], names[cell[1]], matrix[cell], shares[cell]) for cell in cells],
        columns=["annotated", "predicted", unit, "share"],
    )
    explanation = f"Each row of the confusion plot shows what one annotated class was called, by {unit}."
    return Plot("confusion", explanation, figure, table)


def _unit_square(axes: Any, **labels: str) -> None:
    axes.plot([0, 1], [0, 1], ":", color="grey", linewidth=1)
    axes.set(xlim=(0, 1), ylim=(0, 1), **labels)

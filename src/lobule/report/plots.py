"""The plots of a model's scores, errors and training."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from textwrap import shorten
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lobule.evaluation import Counts, Scorer, Tallies, estimate
from lobule.evaluation.calibration import RISKS, calibration_bins, predicted_risks
from lobule.evaluation.metrics import comparable_pairs, ratio
from lobule.evaluation.objects import FROC_THRESHOLDS, froc_curve
from lobule.report.document import new_figure

SIZE = (3.7, 3.5)
MOST_CLASSES_NAMED = 10


class Plot(NamedTuple):
    """A figure with its numbers, and a sentence on how to read it. `name` is the stem of their files."""

    name: str
    explanation: str
    figure: Figure
    table: pd.DataFrame


def new_plot(**labels: Any) -> tuple[Figure, Any]:
    """A figure small enough for three to fit side by side, and its axes."""
    figure, axes = new_figure()
    figure.set_size_inches(SIZE)
    axes.set(**labels)
    return figure, axes


def class_curves(
    table: pd.DataFrame, x: str, y: str, diagonal: bool, marker: str = "", **labels: Any
) -> Figure:
    """A curve for each `class`, in the unit square."""
    figure, axes = new_plot(xlim=(0, 1), ylim=(0, 1), **labels)
    lines = {
        name: axes.plot(rows[x], rows[y], clip_on=False, marker=marker)[0]
        for name, rows in table.groupby("class", sort=False)
    }
    if len(lines) <= MOST_CLASSES_NAMED:
        axes.legend(lines.values(), lines.keys(), frameon=False, fontsize="small").set_in_layout(False)
    if diagonal:
        axes.plot([0, 1], [0, 1], ":", color="grey", linewidth=1)
    return figure


# What was mistaken for what, at the threshold that the model uses.

OUTCOMES = {"found": "#1a9850", "missed": "#d01c8b", "false": "#e6b800"}
DARK = 0.6


def error_plots(totals: Counts, classes: Sequence[str]) -> Iterator[Plot]:
    """What was mistaken for what, at the model's own threshold, as far as the tallies tell."""
    if "pixels" in totals:
        names = ["background", *classes]
        yield _confusion("confusion", totals["pixels"] + totals["one_sided_pixels"], names, names, "area")
    if "confusion" in totals:
        matrix, called = totals["confusion"], classes
        if np.any(totals.get("unpredicted", 0)):
            matrix, called = np.column_stack([matrix, totals["unpredicted"]]), [*classes, "nothing"]
        yield _confusion("confusion", matrix, classes, called, "count")
    if "patient_confusion" in totals:
        matrix, called = totals["patient_confusion"], classes
        if np.any(totals.get("patient_unpredicted", 0)):
            matrix, called = np.column_stack([matrix, totals["patient_unpredicted"]]), [*classes, "no lesion"]
        plot = _confusion("patient_confusion", matrix, classes, called, "count")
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
            text = f"{share:.0%}\n{matrix[row, column]:,.0f}" if unit == "count" else f"{share:.0%}"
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


# What other thresholds would give, and whether scores are probabilities. A task gets those that its tallies allow.

# Closer near 0, where a good model's curve bends.
FALSE_RATES = np.linspace(0, 1, 101) ** 2
FEWEST_IN_POINT = 15


def score_plots(tallies: Tallies, totals: Counts, classes: Sequence[str]) -> Iterator[Plot]:
    """What other thresholds would give, and whether scores are probabilities, as far as the tallies tell."""
    if "scores" in totals and len(roc := _roc_table(tallies, classes)):
        yield _roc(roc)
    if "froc" in totals and np.isfinite(froc_curve(totals)).all():
        yield _froc(totals)
    if "ranked" in totals and totals["ranked"].any():
        yield _precision_recall(totals, classes)
        yield _calibration(tallies, tallies.counts["ranked"][:, 1:, :, ::-1], classes, "Score")
    if "confusion" in totals and np.any(totals.get("scores", 0)):
        # Of two classes, either's curve is the other's turned over.
        first = int(len(classes) == 2)
        risks = predicted_risks(tallies.counts)[:, first:]
        yield _calibration(tallies, risks, classes[first:], "Predicted probability", RISKS)
    if "pixels" in totals and totals["scores"][:, 0].any():
        yield _calibration(tallies, tallies.counts["scores"], classes, "Predicted probability")


def _roc_table(tallies: Tallies, classes: Sequence[str]) -> pd.DataFrame:
    """The folds' curves, averaged by their comparable pairs, so that the area under it is the AUC that is reported."""
    scores = tallies.counts["scores"]
    folds = np.stack([scores[tallies.folds == fold].sum(axis=0) for fold in np.unique(tallies.folds)])
    # Of two classes that exclude each other, either's curve is the other's mirrored.
    first = int("confusion" in tallies.counts and len(classes) == 2)
    rows = []
    for index in range(first, len(classes)):
        curves, pairs = [], comparable_pairs(folds[:, index].astype(float))
        for histograms in folds[pairs > 0, index]:
            above = np.cumsum(np.pad(histograms[:, ::-1], ((0, 0), (1, 0))), axis=1)
            curves.append(np.interp(FALSE_RATES, *(above / above[:, -1:])))
        if curves:
            points = [(0.0, 0.0), *zip(FALSE_RATES, np.average(curves, 0, pairs[pairs > 0]), strict=True)]
            rows += [(classes[index], *point) for point in points]
    return pd.DataFrame(rows, columns=["class", "false_positive_rate", "sensitivity"])


def _roc(table: pd.DataFrame) -> Plot:
    labels = {"title": "ROC", "xlabel": "1 - specificity", "ylabel": "Sensitivity"}
    return Plot(
        "roc",
        "The ROC curve shows what other thresholds would give; the nearer the top left, the better.",
        class_curves(table, "false_positive_rate", "sensitivity", True, **labels),
        table,
    )


def _froc(totals: Counts) -> Plot:
    false, sensitivity = froc_curve(totals)
    figure, axes = new_plot(
        title="Free-response ROC", xlabel="False detections per mm²", ylabel="Sensitivity"
    )
    axes.plot(false, sensitivity, marker=".", clip_on=False)
    matches, _, misses, area = totals["froc"][0]
    found, wrong = totals["points" if "points" in totals else "boxes"][0, :2]
    axes.plot(wrong / area, found / (matches + misses), "o", color="black", clip_on=False)
    axes.set(xlim=(0, None), ylim=(0, 1))
    return Plot(
        "froc",
        "The free-response ROC curve shows what other thresholds would give, ignoring class. Its black dot is the "
        "operating point, at which the results above were scored.",
        figure,
        pd.DataFrame({"threshold": FROC_THRESHOLDS, "false_per_mm2": false, "sensitivity": sensitivity}),
    )


def _precision_recall(totals: Counts, classes: Sequence[str]) -> Plot:
    tables = []
    for name, histograms, annotated in zip(
        classes, totals["ranked"][1:], totals["boxes"][1:, 2], strict=True
    ):
        false, right = histograms.cumsum(axis=1)[:, histograms.any(axis=0)]
        columns = {"sensitivity": ratio(right, annotated), "precision": ratio(right, right + false)}
        tables.append(pd.DataFrame({"class": name, **columns}))
    table = pd.concat(tables)
    labels = {"title": "Precision and sensitivity", "xlabel": "Sensitivity", "ylabel": "Precision"}
    return Plot(
        "precision_recall",
        "Precision against sensitivity is better the nearer it is to the top right.",
        class_curves(table, "sensitivity", "precision", False, **labels),
        table,
    )


def _calibration(
    tallies: Tallies,
    histograms: np.ndarray,
    classes: Sequence[str],
    stated: str,
    scores: np.ndarray | None = None,
) -> Plot:
    """`histograms` is (row of the tallies, class, wrong or right, bin). The bins' `scores` are even unless given."""
    scores = np.linspace(0, 1, histograms.shape[-1]) if scores is None else scores
    rows = [
        (name, *point)
        for index, name in enumerate(classes)
        for point in _calibration_points(tallies, np.stack(calibration_bins(histograms[:, index], scores)))
    ]
    table = pd.DataFrame(rows, columns=["class", "stated", "observed", "amount", "low", "high"])
    labels = {"title": "Calibration", "xlabel": stated, "ylabel": "Share that is of the class"}
    figure = class_curves(table, "stated", "observed", True, "o", **labels)
    for line, (_, points) in zip(figure.axes[0].lines, table.groupby("class", sort=False), strict=False):
        limits = points[["stated", "low", "high"]].to_numpy(float).T
        figure.axes[0].vlines(*limits, color=line.get_color(), alpha=0.4)
    return Plot(
        "calibration",
        "Where calibration follows the dotted line, the scores can be read as probabilities. Its points are tenths "
        f"of the score, merged where they have under {FEWEST_IN_POINT} cases, with 95% intervals over patients.",
        figure,
        table,
    )


def _calibration_points(tallies: Tallies, tenths: np.ndarray) -> list[tuple[float | None, ...]]:
    """`tenths` is (cases, positives or summed score; row of the tallies; tenth of the score)."""
    repeats = len(tallies.patients) / len(set(tallies.patients))
    groups = [tenth for tenth in np.moveaxis(tenths, -1, 0) if tenth[0].any()]
    while len(groups) > 2:
        cases, _, summed = np.sum(groups, axis=-1).T
        smallest = int(cases.argmin())
        if cases[smallest] >= FEWEST_IN_POINT * repeats:
            break
        gaps = np.pad(np.diff(summed / cases), 1, constant_values=np.inf)
        first = smallest - int(gaps[smallest] < gaps[smallest + 1])
        groups[first : first + 2] = [groups[first] + groups[first + 1]]
    scorer = Scorer(lambda counts: {"share": ratio(counts["positives"], counts["cases"])})
    points: list[tuple[float | None, ...]] = []
    for cases, positives, summed in groups:
        counts = {"cases": cases, "positives": positives}
        observed, low, high = estimate(replace(tallies, counts=counts), scorer)["share"]
        points.append((summed.sum() / cases.sum(), observed, cases.sum(), low, high))
    return points


LONGEST_LABEL = 60


def forest(labels: Sequence[str], estimates: pd.DataFrame, reference: float | None, measure: str) -> Figure:
    """A forest plot of `estimates`, which has `value`, `low` and `high`. The dotted line is at `reference`."""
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


MOST_FOLDS_NAMED = 10


def curves_figure(curves: pd.DataFrame) -> Figure:
    """Each fold's training loss and validation score, step by step."""
    columns = [column for column in curves if column == "loss" or column.startswith("val_")]
    figure, _ = new_figure(len(columns))
    for axes, column in zip(figure.axes, columns, strict=True):
        for fold, rows in curves.groupby("fold", sort=False):
            axes.plot(rows["step"], rows[column], marker=".", label=fold)
        axes.set(
            xlabel="step", ylabel="training loss" if column == "loss" else f"{column[4:]}, patients set aside"
        )
    if curves["fold"].nunique() <= MOST_FOLDS_NAMED:
        figure.axes[0].legend(frameon=False)
    return figure

"""What other thresholds would give, and whether scores are probabilities. A task gets those that its tallies allow."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from lobule.evaluation import Counts, Tallies
from lobule.evaluation.ratios import ratio
from lobule.report.plots import Plot, class_curves, new_plot
from lobule.tasks.points.scoring import FROC_THRESHOLDS, froc_curve

CALIBRATION_BINS = 10
# Closer near 0, where a good model's curve bends.
FALSE_RATES = np.linspace(0, 1, 101) ** 2


def score_plots(tallies: Tallies, totals: Counts, classes: Sequence[str]) -> Iterator[Plot]:
    if "scores" in totals and len(roc := _roc_table(tallies, classes)):
        yield _roc(roc)
    if "froc" in totals and np.isfinite(froc_curve(totals)).all():
        yield _froc(totals)
    if "ranked" in totals and totals["ranked"].any():
        yield _precision_recall(totals, classes)
        yield _calibration(_binned(totals["ranked"][1:, :, ::-1], classes), "Score")
    if "calibration" in totals and totals["calibration"].any():
        yield _calibration(_calibration_rows("the class chosen", *totals["calibration"].T), "Confidence")
    if "pixels" in totals and totals["scores"][:, 0].any():
        yield _calibration(_binned(totals["scores"], classes), "Predicted probability")


def _roc_table(tallies: Tallies, classes: Sequence[str]) -> pd.DataFrame:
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
            points = [(0.0, 0.0), *zip(FALSE_RATES, np.mean(curves, axis=0), strict=True)]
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
    figure, axes = new_plot(title="Free-response ROC", xlabel="False cells per mm²", ylabel="Sensitivity")
    axes.plot(false, sensitivity, marker=".", clip_on=False)
    axes.set(xlim=(0, None), ylim=(0, 1))
    return Plot(
        "froc",
        "The free-response ROC curve shows what stricter thresholds would give, whatever a cell's class.",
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
        "The first curve shows what other thresholds would give; the nearer the top right, the better.",
        class_curves(table, "sensitivity", "precision", False, **labels),
        table,
    )


def _binned(histograms: np.ndarray, classes: Sequence[str]) -> pd.DataFrame:
    """`histograms` is (class, wrong or right, evenly spaced scores from 0 to 1)."""
    levels = np.linspace(0, 1, histograms.shape[-1])
    bins = np.eye(CALIBRATION_BINS)[(levels * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)]
    return pd.concat(
        _calibration_rows(name, (wrong + right) @ bins, right @ bins, (wrong + right) * levels @ bins)
        for name, (wrong, right) in zip(classes, histograms, strict=True)
    )


def _calibration_rows(name: str, amount: np.ndarray, right: np.ndarray, stated: np.ndarray) -> pd.DataFrame:
    columns = {"stated": ratio(stated, amount), "observed": ratio(right, amount), "amount": amount}
    return pd.DataFrame({"class": name, **columns}).dropna()


def _calibration(table: pd.DataFrame, stated: str) -> Plot:
    labels = {"title": "Calibration", "xlabel": stated, "ylabel": "Share that is right"}
    return Plot(
        "calibration",
        "Where calibration follows the dotted line, the model's scores can be read as probabilities.",
        class_curves(table, "stated", "observed", True, ".", **labels),
        table,
    )

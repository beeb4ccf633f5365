"""Training curves."""

import pandas as pd
from matplotlib.figure import Figure

from lobule.report.figures import new_figure

MOST_FOLDS_NAMED = 10


def curves_figure(curves: pd.DataFrame) -> Figure:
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

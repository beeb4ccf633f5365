"""Training curves."""

import io

import pandas as pd
from matplotlib.figure import Figure

MOST_FOLDS_NAMED = 10


def curves_svg(curves: pd.DataFrame) -> bytes:
    columns = [column for column in curves if column == "loss" or column.startswith("val_")]
    figure = Figure(figsize=(5 * len(columns), 3), layout="constrained")
    for axes, column in zip(figure.subplots(1, len(columns), squeeze=False)[0], columns, strict=True):
        for fold, rows in curves.groupby("fold", sort=False):
            axes.plot(rows["step"], rows[column], marker=".", label=fold)
        axes.set(
            xlabel="step", ylabel="training loss" if column == "loss" else f"{column[4:]}, patients set aside"
        )
        axes.spines[["top", "right"]].set_visible(False)
    if curves["fold"].nunique() <= MOST_FOLDS_NAMED:
        figure.axes[0].legend(frameon=False)
    drawn = io.BytesIO()
    figure.savefig(drawn, format="svg", metadata={"Date": None})
    return drawn.getvalue()

"""The study's charts."""

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure

from lobule.analyses.morphometry.consensus import Consensus
from lobule.analyses.morphometry.contrasts import Contrast
from lobule.report.figures import new_figure

FEATURES_SHOWN = 8
GROUP_COLOURS = {"low": "C0", "intermediate": "C1", "high": "C3", "no": "C0", "yes": "C3"}


def auc_figure(contrasts: dict[str, Contrast]) -> Figure:
    figure, axes = new_figure(columns=2)
    for row, contrast in enumerate(contrasts.values()):
        aucs, nested = contrast.pairs["auc"], contrast.nested
        marks = [
            axes[0].scatter(aucs, np.full(len(aucs), row - 0.2), s=14, color="0.6"),
            axes[0].scatter(aucs.max(), row - 0.2, s=50, facecolors="none", edgecolors="C3"),
            axes[0].scatter(nested.value, row + 0.1, color="C0"),
        ]
        if nested.low is not None:
            axes[0].plot([nested.low, nested.high], [row + 0.1] * 2, color="C0")
    distances = [
        each.splits.drop_duplicates(["split", "ranker"])["bhattacharyya"].dropna()
        for each in contrasts.values()
    ]
    axes[1].boxplot(distances, positions=range(len(contrasts)), orientation="horizontal", showfliers=False)
    for each, names in zip(axes, (map(spoken, contrasts), [""] * len(contrasts)), strict=True):
        each.set_yticks(range(len(contrasts)), list(names))
        each.set_ylim(len(contrasts) - 0.5, -0.5)
    axes[0].axvline(0.5, color="0.6", linestyle=":")
    axes[0].set(xlim=(-0.02, 1.02), xlabel="AUC")
    axes[1].set_xlabel("Bhattacharyya distance in the test patients")
    names = ["each of the twelve", "their best (optimistic)", "nested, with 95% interval"]
    figure.legend(marks, names, loc="outside upper center", ncols=3, frameon=False)
    return figure


def chosen_figure(name: str, contrast: Contrast) -> Figure:
    figure, axes = new_figure()
    figure.set_figwidth(6.4)
    shown = contrast.chosen.loc[contrast.favourites.index[:FEATURES_SHOWN]]
    left = np.zeros(len(shown))
    for ranker, shares in (shown / shown.shape[1]).items():
        axes.barh(shown.index, shares, left=left, label=ranker)
        left += shares.to_numpy()
    axes.invert_yaxis()
    axes.set(xlabel="Share of rankings that kept it", title=spoken(name))
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def consensus_figure(title: str, found: Consensus, groups: pd.Series) -> Figure:
    """`groups` is categorical, and has the patients whose group is known."""
    figure, (plane, matrix) = new_figure(columns=2)
    known = groups.astype(object).reindex(found.cluster.index).fillna("unknown")
    points = np.pad(found.components, ((0, 0), (0, 1)))
    for group in [*groups.cat.categories, "unknown"]:
        for cluster, marker in ((1, "o"), (2, "^")):
            if (members := ((known == group) & (found.cluster == cluster)).to_numpy()).any():
                colour, label = GROUP_COLOURS.get(group, "0.6"), f"{group}, cluster {cluster}"
                plane.scatter(*points[members, :2].T, color=colour, marker=marker, label=label)
    plane.set(xlabel="Component 1", ylabel="Component 2", title=title)
    figure.legend(loc="outside left center", fontsize="small", frameon=False)
    shown = matrix.imshow(found.matrix[np.ix_(found.order, found.order)], vmin=0, vmax=1, cmap="Blues")
    colours = [GROUP_COLOURS.get(group, "0.6") for group in known.iloc[found.order]]
    end, top = len(known) - 0.5, -0.5 - 0.05 * len(known)
    matrix.imshow(to_rgba_array(colours)[None], extent=(-0.5, end, -0.5, top), interpolation="nearest")
    matrix.set(xticks=[], yticks=[], xlabel="Patients", ylim=(end, top))
    figure.colorbar(shown, label="Share of runs together")
    return figure


def spoken(contrast: str) -> str:
    return contrast.replace("_", " ")

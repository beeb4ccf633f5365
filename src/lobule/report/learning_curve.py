"""Would more patients help? The learning curve of runs that differ only in `train_fraction` and their seed."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import pandas as pd

from lobule.evaluation import estimate
from lobule.evaluation.compared_runs import (
    Contender,
    ScoredRun,
    recipe_names,
    recipe_of,
)
from lobule.evaluation.comparison import FEWEST_SEEDS
from lobule.evaluation.estimates import is_better_lower
from lobule.report.document import Section, new_figure
from lobule.report.glossary import Glossary

FRACTION = "train_fraction"


def learning_curves(
    runs: Sequence[ScoredRun], pairs: Sequence[tuple[Contender, Contender]], differences: pd.DataFrame
) -> pd.DataFrame:
    """A row for each recipe and fraction: the metric, and its paired change from the fraction before.

    With several seeds, the value and its limits are means over them. A recipe with one fraction has no rows.

    Args:
        differences: The comparison's main metric, with a row for each of `pairs`.
    """
    metric, by_recipe, changes = differences["metric"].iloc[0], defaultdict(list), {}
    for (first, second), (change, low, high) in zip(
        pairs, differences[["difference", "low", "high"]].to_numpy().tolist(), strict=True
    ):
        changes[first.runs[0].name, second.runs[0].name] = change, low, high
        changes[second.runs[0].name, first.runs[0].name] = -change, -high, -low
    for run in runs:
        if run.training_patients:
            whole = replace(run, settings=run.settings | {FRACTION: 1.0})
            by_recipe[recipe_of(whole)].append((whole, run))
    names = recipe_names([[whole for whole, _ in own] for own in by_recipe.values()])
    rows = [
        {"recipe": name, "metric": metric} | point
        for name, own in zip(names, by_recipe.values(), strict=True)
        for point in _points([run for _, run in own], metric, changes)
    ]
    return pd.DataFrame(rows)


def _points(
    runs: list[ScoredRun], metric: str, changes: Mapping[tuple[str, str], tuple[float, ...]]
) -> Iterator[dict[str, Any]]:
    fractions = sorted({run.settings[FRACTION] for run in runs})
    before: list[ScoredRun] = []
    for fraction in fractions if len(fractions) > 1 else ():
        seeds = [run for run in runs if run.settings[FRACTION] == fraction]
        estimates = pd.DataFrame([estimate(run.tallies, run.scorer)[metric] for run in seeds], dtype=float)
        point = {FRACTION: fraction, "patients": fmean(run.training_patients or 0 for run in seeds)}
        point |= {"seeds": len(seeds), **estimates.mean().to_dict()}
        if before:
            change, low, high = changes[before[0].name, seeds[0].name]
            point |= {"change": change, "change_low": low, "change_high": high}
            point["verdict"] = (
                "better" if (high < 0 if is_better_lower(metric) else low > 0) else "no clear gain"
            )
        before = seeds
        yield point


def curve_findings(curves: pd.DataFrame, words: Glossary) -> Iterator[str]:
    """A sentence for each recipe, which says whether its largest training set beat the next largest."""
    for recipe, points in curves.groupby("recipe", sort=False) if len(curves) else ():
        before, last = points.iloc[-2], points.iloc[-1]
        limits = (
            f" ({last['change_low']:+.3f} to {last['change_high']:+.3f})"
            if pd.notna(last["change_low"])
            else ""
        )
        meaning = (
            "so more patients may well help" if last["verdict"] == "better" else "which is no clear gain"
        )
        yield (
            f"From {before['patients']:.0f} to {last['patients']:.0f} training patients, "
            f"{words.title(last['metric'])} of {recipe} changed by {last['change']:+.3f}{limits}, {meaning}."
        )


def curve_section(curves: pd.DataFrame, words: Glossary) -> Section:
    """The curves as a figure and a table."""
    figure, axes = new_figure()
    for recipe, points in curves.groupby("recipe", sort=False):
        (line,) = axes.plot(points["patients"], points["value"], marker="o", label=recipe)
        axes.fill_between(
            points["patients"], points["low"], points["high"], color=line.get_color(), alpha=0.15
        )
    axes.set(
        xlabel="training patients per fold", ylabel=words.title(curves["metric"].iloc[0]), xlim=(0, None)
    )
    axes.legend(frameon=False)
    return Section(
        "Would more patients help?",
        "Every point scores the same held-out patients, and a smaller training set is part of each larger one. The "
        "band is the 95% interval over those patients. A change is paired, and is from the row above. With under "
        f"{FEWEST_SEEDS} seeds it is that of the first seed, and depends on which patients were drawn. A curve that "
        "has flattened says nothing of patients from other hospitals.",
        {"learning_curve": curves},
        {"learning_curve": figure},
        shown={"learning_curve": curves.drop(columns="metric")},
    )

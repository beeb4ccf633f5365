"""A comparison's numbers."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from lobule.evaluation.comparison import LEVEL, compare_models, compare_recipes, holm
from lobule.evaluation.comparison_runs import Contender
from lobule.evaluation.estimates import is_better_lower, values_by

MODELS, RECIPES = "fitted models", "recipes"
WITHIN_NOISE, UNDEFINED = "within noise", "undefined"
FIRST_BETTER, SECOND_BETTER = "first is better", "second is better"
COLUMNS = [
    "first",
    "second",
    "about",
    "metric",
    "first_value",
    "second_value",
    "difference",
    "low",
    "high",
    "p",
]


def comparison_table(pairs: Sequence[tuple[Contender, Contender]], metrics: Sequence[str]) -> pd.DataFrame:
    """The first of `metrics` is the main one. Holm's correction treats it as one family, and the rest as another."""
    rows = []
    for first, second in pairs:
        scorer = first.runs[0].scorer
        before, after = ([run.tallies for run in side.runs] for side in (first, second))
        if len(before) > 1:
            about, differences = RECIPES, compare_recipes(before, after, scorer)
        else:
            about, differences = MODELS, compare_models(before[0], after[0], scorer)
        for metric in metrics:
            one, other, change, p = differences[metric]
            rows.append((first.name, second.name, about, metric, one, other, *change, p))
    table = pd.DataFrame(rows, columns=COLUMNS).astype(dict.fromkeys(COLUMNS[4:], float))
    table["main"] = table["metric"] == metrics[0]
    table.insert(len(COLUMNS), "p_holm", table.groupby("main")["p"].transform(lambda p: holm(p.to_numpy())))
    table["verdict"] = list(map(_verdict, table["metric"], table["difference"], table["p_holm"]))
    return table.sort_values("main", ascending=False, kind="stable", ignore_index=True)


def patient_table(pairs: Sequence[tuple[Contender, Contender]], metric: str) -> pd.DataFrame:
    """Each patient's value on each side, as a mean over seeds. Within a pair the largest differences come first."""
    tables = []
    for first, second in pairs:
        one, other = (
            pd.DataFrame(
                [values_by(run.tallies, run.scorer, run.tallies.patients)[metric] for run in side.runs]
            ).mean()
            for side in (first, second)
        )
        table = pd.DataFrame(
            {
                "patient_id": np.unique(first.runs[0].tallies.patients),
                "first": first.name,
                "second": second.name,
                "metric": metric,
                "first_value": one,
                "second_value": other,
                "difference": other - one,
            }
        )
        tables.append(table.sort_values("difference", key=abs, ascending=False, kind="stable"))
    return pd.concat(tables, ignore_index=True)


def _verdict(metric: str, difference: float, p: float) -> str:
    if math.isnan(p):
        return UNDEFINED
    if p > LEVEL:
        return WITHIN_NOISE
    return FIRST_BETTER if (difference > 0) == is_better_lower(metric) else SECOND_BETTER

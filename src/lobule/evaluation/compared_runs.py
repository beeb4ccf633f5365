"""Which runs are compared on which patients, and the tables of their differences."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lobule.cohort.identifiers import match_key
from lobule.errors import UserError, listed
from lobule.evaluation.comparison import FEWEST_SEEDS, LEVEL, compare_models, compare_recipes, holm
from lobule.evaluation.estimates import is_better_lower, values_by
from lobule.evaluation.tallies import Scorer, Tallies, Truths
from lobule.files import digest

LONGEST_NAME = 40


@dataclass(frozen=True)
class ScoredRun:
    """A finished run or evaluation, as far as a comparison needs it."""

    name: str
    source: str
    """As the user gave it."""
    settings: dict[str, Any]
    """By dotted keys, those that decide the result, with `seed`, `data_hash` and `split_hash`."""
    scoring: dict[str, Any]
    """What must be the same in two runs for their tallies to mean the same."""
    scorer: Scorer
    headline: tuple[str, ...]
    tallies: Tallies
    truths: Truths | None
    """Older runs have only their `data_hash`."""
    synthetic: bool
    overlays: Mapping[str, Path]
    """By `match_key`, a picture of each patient who has one."""
    legend: str
    training_patients: float | None = None
    """The mean number for a fold, if it was recorded."""


class Contender(NamedTuple):
    """One run's fitted models, or a recipe with a run for each seed."""

    name: str
    runs: tuple[ScoredRun, ...]


def on_shared_patients(runs: Sequence[ScoredRun]) -> tuple[list[ScoredRun], dict[str, str]]:
    """The runs, cut to the patients whom all scored against the same truth; and why each other is left out."""
    _require_one_scoring(runs)
    runs = [replace(run, tallies=run.tallies.completed(run.scorer)) for run in runs]
    recorded = all(run.truths for run in runs)
    truths = [
        {
            match_key(patient): run.truths.patients[patient]
            if recorded and run.truths
            else run.settings["data_hash"]
            for patient in run.tallies.patients.tolist()
        }
        for run in runs
    ]
    spelling = {match_key(name): name for run in reversed(runs) for name in run.tallies.patients.tolist()}
    left_out = {}
    for key, patient in sorted(spelling.items()):
        if lacking := [run.name for run, truth in zip(runs, truths, strict=True) if key not in truth]:
            left_out[patient] = f"not scored by {listed(lacking, 3)}"
        elif len({truth[key] for truth in truths}) > 1:
            left_out[patient] = "scored against different annotations"
    shared = set(spelling.values()) - left_out.keys()
    if len(shared) < 2:
        reasons = listed(f"{number} {reason}" for reason, number in Counter(left_out.values()).items())
        remedy = "Train or evaluate them on the same cohort and annotations."
        if older := [run.source for run in runs if not run.truths]:
            remedy += (
                f" Or train {listed(older)} again with this Lobule, which records each patient's annotations."
            )
        raise UserError(
            f"runs: a comparison needs two patients in common, and these have {len(shared)} "
            f"({reasons or 'in all'}). {remedy}"
        )
    kept = set.intersection(*(set(run.tallies.counts) for run in runs))

    def cut(tallies: Tallies) -> Tallies:
        spelt = np.array([spelling[match_key(name)] for name in tallies.patients.tolist()])
        return Tallies(spelt, tallies.folds, {name: tallies.counts[name] for name in kept}).only(shared)

    return [replace(run, tallies=cut(run.tallies)) for run in runs], left_out


def pairs_of(runs: Sequence[ScoredRun]) -> list[tuple[Contender, Contender]]:
    """Two recipes meet as recipes if both have enough seeds, and otherwise run by run."""
    by_recipe = defaultdict(list)
    for run in runs:
        by_recipe[recipe_of(run)].append(run)
    # The same seed twice is a copy, or changed code: either way it doesn't measure the recipe's noise.
    recipes = []
    for group in by_recipe.values():
        seeds_differ = len({run.settings["seed"] for run in group}) == len(group)
        recipes += [group] if seeds_differ else [[run] for run in group]
    if len(recipes) == 1:
        recipes = [[run] for run in runs]
    pairs = []
    for first, second in combinations(map(Contender, recipe_names(recipes), map(tuple, recipes)), 2):
        if min(len(first.runs), len(second.runs)) >= FEWEST_SEEDS:
            pairs.append((first, second))
        else:
            pairs += [(_alone(one), _alone(other)) for one, other in product(first.runs, second.runs)]
    return pairs


def recipe_of(run: ScoredRun) -> str:
    """A fingerprint of a run's settings and data, without its seed."""
    return digest(run.settings | {"seed": None})


def differing(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys whose values are not the same in all these settings."""
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]


def _alone(run: ScoredRun) -> Contender:
    return Contender(run.name, (run,))


def recipe_names(recipes: list[list[ScoredRun]]) -> list[str]:
    """The model, with what sets the recipe apart from others of that model if that is short."""
    names = []
    for first, *_ in recipes:
        model = first.settings["model.name"]
        alike = [other.settings for other, *_ in recipes if other.settings["model.name"] == model]
        name = " ".join(
            [model, *(f"{key}={first.settings.get(key)}" for key in differing(alike) if key != "seed")]
        )
        names.append(name if len(name) <= LONGEST_NAME else f"{model} as in {first.name}")
    return names


def _require_one_scoring(runs: Sequence[ScoredRun]) -> None:
    first = runs[0]
    for run in runs[1:]:
        if keys := differing([first.scoring, run.scoring]):
            key = keys[0]
            raise UserError(
                f"runs: {first.source} and {run.source} weren't scored alike: they differ in {key} "
                f"({first.scoring.get(key)} and {run.scoring.get(key)}). Train or evaluate them with the same."
            )


# A comparison's numbers.

MODELS, RECIPES = "fitted models", "recipes"
WITHIN_NOISE, TOO_FEW, UNDEFINED = "within noise", "too few patients", "undefined"
FIRST_BETTER, SECOND_BETTER, DIFFER = "first is better", "second is better", "differ"
# These are best at some value in the middle.
UNDIRECTED = ("bias_", "lower_limit_", "upper_limit_", "calibration_slope", "calibration_intercept")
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
    rows, informative = [], []
    for first, second in pairs:
        scorer = first.runs[0].scorer
        before, after = ([run.tallies for run in side.runs] for side in (first, second))
        if len(before) > 1:
            about, differences = RECIPES, compare_recipes(before, after, scorer)
        else:
            about, differences = MODELS, compare_models(before[0], after[0], scorer)
        for metric in metrics:
            one, other, change, p, patients = differences[metric]
            informative.append(patients)
            rows.append((first.name, second.name, about, metric, one, other, *change, p))
    table = pd.DataFrame(rows, columns=COLUMNS).astype(dict.fromkeys(COLUMNS[4:], float))
    table["main"] = table["metric"] == metrics[0]
    table.insert(len(COLUMNS), "p_holm", table.groupby("main")["p"].transform(lambda p: holm(p.to_numpy())))
    table["verdict"] = list(map(_verdict, table["metric"], table["difference"], table["p_holm"]))
    # A permutation of n patients has no p-value below 2 ** (1 - n), however large the difference, and Holm's
    # correction multiplies the smallest by the number of tests. Patients who don't define a metric don't count.
    tests = table.groupby("main")["p"].transform("count")
    hopeless = (table["about"] == MODELS) & (2.0 ** (1 - np.array(informative)) * tests > LEVEL)
    table.loc[hopeless & (table["verdict"] == WITHIN_NOISE), "verdict"] = TOO_FEW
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
    if metric.startswith(UNDIRECTED):
        return DIFFER
    return FIRST_BETTER if (difference > 0) == is_better_lower(metric) else SECOND_BETTER

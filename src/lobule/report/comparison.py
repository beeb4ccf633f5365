"""The page of a comparison."""

import shlex
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from lobule.cohort.identifiers import match_key
from lobule.errors import listed
from lobule.evaluation.compared_runs import (
    DIFFER,
    FIRST_BETTER,
    MODELS,
    RECIPES,
    SECOND_BETTER,
    TOO_FEW,
    UNDEFINED,
    Contender,
    ScoredRun,
    differing,
    recipe_of,
)
from lobule.evaluation.comparison import FEWEST_SEEDS, LEVEL
from lobule.report.document import Section
from lobule.report.glossary import Glossary, counted, optimism, too_few
from lobule.report.learning_curve import curve_findings, curve_section, learning_curves
from lobule.report.plots import forest


@dataclass(frozen=True)
class Comparison:
    """Everything that a comparison found."""

    runs: list[ScoredRun]
    pairs: list[tuple[Contender, Contender]]
    table: pd.DataFrame
    patients: pd.DataFrame
    left_out: dict[str, str]

    @property
    def words(self) -> Glossary:
        return Glossary(self.runs[0].tallies.counts)

    @property
    def main(self) -> pd.DataFrame:
        return self.table[self.table["main"]]

    @cached_property
    def curves(self) -> pd.DataFrame:
        return learning_curves(self.runs, self.pairs, self.main)


# A comparison in words.

MOST_PAIRS_TOLD = 10
METHODS = {
    MODELS: "For fitted models, the 95% interval of a difference is from a paired jackknife over patients, with "
    "Student's t, and the two-sided p-value from permuting each patient's results between the two models.",
    RECIPES: "For recipes, each metric was averaged over seeds. The variance between seeds was added to that from a "
    "paired jackknife over patients, with their interaction counted once, and the 95% interval and two-sided "
    "p-value are from Student's t with Satterthwaite's degrees of freedom.",
}


def comparison_warnings(comparison: Comparison) -> list[str]:
    """A warning for each run whose settings were tuned on the patients that it scores."""
    return [
        optimism(run.name, run.truths.tuned_on)
        for run in comparison.runs
        if run.truths and run.truths.tuned_on
    ]


def comparison_summary(comparison: Comparison) -> str:
    """The page's opening: the finding, the figures of each pair, and how far they hold."""
    rows, kinds = comparison.main.to_dict("records"), set(comparison.table["about"])
    paragraphs = [_sentence(row, comparison.words) for row in rows[:MOST_PAIRS_TOLD]]
    paired, unpaired = comparison.patients["patient_id"].nunique(), len(comparison.left_out)
    others = f", and {unpaired} more could not be" if unpaired else ""
    scope = [f"The runs are paired on {paired} patients{others}."]
    if len(rows) > MOST_PAIRS_TOLD:
        scope.append(f"comparison.csv has all {len(rows)} pairs.")
    if TOO_FEW in set(comparison.main["verdict"]):
        scope.append("Too few of them bear on the result for a permutation test to find any difference.")
    if RECIPES in kinds:
        scope.append(
            "What is said of recipes allows for the spread between training seeds as well as between patients."
        )
    if len(set(map(recipe_of, comparison.runs))) == 1:
        scope.append("They are of one recipe, so a difference between them is training noise.")
    elif MODELS in kinds:
        scope.append(
            "What is said of fitted models holds only for them: trained again, they could change places. "
            f"To compare recipes, give {FEWEST_SEEDS} or more seeds of each (lobule train -m seed=0,1,2)."
        )
    findings = [
        *curve_findings(comparison.curves, comparison.words),
        _finding(rows, comparison.words, paired),
    ]
    return "\n\n".join([*findings, *paragraphs, " ".join(scope)])


def comparison_methods(comparison: Comparison) -> str:
    """How the runs were compared, as a paper would say it."""
    kinds = set(comparison.table["about"])
    sentences = [
        "Runs were compared on their predictions for the patients whom all had scored.",
        *(text for kind, text in METHODS.items() if kind in kinds),
        "Holm's correction was applied over all pairs for the main metric, and over all pairs and metrics for the "
        "others. Intervals are not corrected.",
    ]
    return " ".join(sentences)


def _finding(rows: list[dict[Any, Any]], words: Glossary, patients: int) -> str:
    """`rows` has the main metric of each pair."""
    verdicts, title = Counter(row["verdict"] for row in rows), words.title(rows[0]["metric"])
    among = counted(patients, "patient")
    differ = verdicts[FIRST_BETTER] + verdicts[SECOND_BETTER] + verdicts[DIFFER]
    first, second = rows[0]["first"], rows[0]["second"]
    runs = f"{first} and {second}" if len(rows) == 1 else "these runs"
    if verdicts[TOO_FEW] + verdicts[UNDEFINED] == len(rows):
        return too_few(patients, f"whether {runs} differ in {title}")
    if not differ:
        return f"On {among}, the difference in {title} between {runs} could be noise."
    if len(rows) > 1:
        return f"On {among}, {title} differs by more than noise in {differ} of the {len(rows)} pairs."
    if verdicts[DIFFER]:
        return f"On {among}, {runs} differ in {title}."
    better, worse = (first, second) if verdicts[FIRST_BETTER] else (second, first)
    return f"On {among}, {better} is better than {worse} in {title}."


def _sentence(row: dict[Any, Any], words: Glossary) -> str:
    first, second, title = row["first"], row["second"], words.title(row["metric"])
    if row["verdict"] == UNDEFINED:
        return f"{first} and {second} can't be compared in {title}: too few patients define it."
    verdict = {
        FIRST_BETTER: f"{first} is better",
        SECOND_BETTER: f"{second} is better",
        DIFFER: "they differ",
    }
    interval = "" if np.isnan(row["low"]) else f"95% interval {row['low']:+.3f} to {row['high']:+.3f}; "
    return (
        f"As {row['about']}, {title} is {row['first_value']:.3f} for {first} and {row['second_value']:.3f} for "
        f"{second}, a change of {row['difference']:+.3f} ({interval}corrected p = {row['p_holm']:.2g}): "
        f"{verdict.get(row['verdict'], row['verdict'])}."
    )


# A comparison in tables, figures and pictures.

MOST_PATIENTS_SHOWN, MOST_PATIENTS_PICTURED = 5, 4


def comparison_sections(comparison: Comparison) -> list[Section]:
    """The page's tables, figures and pictures."""
    sources = ",".join(run.source for run in comparison.runs)
    command = ["lobule", "compare", f"runs=[{sources}]", f"metric={comparison.main['metric'].iloc[0]}"]
    return [
        *([curve_section(comparison.curves, comparison.words)] if len(comparison.curves) else []),
        _differences(comparison),
        _patients(comparison),
        _settings(comparison.runs),
        _left_out(comparison.left_out),
        Section("Methods", comparison_methods(comparison)),
        Section("How to reproduce it", code=shlex.join(command)),
        Section(
            "Each patient", shown={"patients": _readable(comparison.patients, comparison.words)}, folded=True
        ),
    ]


def _settings(runs: list[ScoredRun]) -> Section:
    # Nothing is known of how another tool's predictions were made.
    tools = [run.name for run in runs if not run.settings["split_hash"]]
    runs = [run for run in runs if run.name not in tools]
    keys = differing([run.settings for run in runs])
    table = pd.DataFrame(
        [(key, *(str(run.settings.get(key, "")) for run in runs)) for key in keys],
        columns=["setting", *(run.name for run in runs)],
    )
    text = "" if keys or tools else "None."
    if "split_hash" in keys:
        text = "The runs have different folds, so patients were predicted by models with different training sets."
    if tools:
        text += f" The settings behind {listed(tools)} are not known."
    return Section(
        "Settings that differ", text, {"settings": table}, headers={run.name: run.name for run in runs}
    )


def _left_out(reasons: dict[str, str]) -> Section:
    text = "Only patients whom every run scored against the same annotations are paired."
    if not reasons:
        text += " Here that is all of them."
    table = pd.DataFrame(reasons.items(), columns=["patient_id", "reason"])
    return Section("Patients left out", text, {"excluded": table})


def _differences(comparison: Comparison) -> Section:
    table, main, words = comparison.table, comparison.main, comparison.words
    title = words.title(main["metric"].iloc[0])
    rows = [
        (
            words.title(row["metric"]),
            row["verdict"],
            _values(row),
            _change(row),
            "" if np.isnan(row["p_holm"]) else f"{row['p_holm']:.2g}",
        )
        for row in table.to_dict("records")
    ]
    shown = pd.DataFrame(
        rows, columns=["Metric", "Verdict", "Values", "Change (95% interval)", "Corrected p"]
    )
    drawn = main.rename(columns={"difference": "value"})
    return Section(
        "Differences",
        f"A change is the second less the first. {title} is the main metric, and the others are supporting evidence. "
        f"A verdict needs a corrected p of {LEVEL} or less. Within noise doesn't mean equal: the interval shows "
        "how large a difference could still be there.",
        {"comparison": table},
        {"differences": forest(_pairs(main), drawn, 0, f"Change in {title}")},
        shown={"comparison": _with_pairs(shown, table)},
    )


def _patients(comparison: Comparison) -> Section:
    table, title = comparison.patients, comparison.words.title(comparison.patients["metric"].iloc[0])
    top = (
        table[table["difference"].abs() > 0]
        .groupby(["first", "second"], sort=False)
        .head(MOST_PATIENTS_SHOWN)
    )
    first, second = comparison.pairs[0]
    pictures: list[tuple[str, np.ndarray]] = []
    for patient in top["patient_id"][(top["first"] == first.name) & (top["second"] == second.name)]:
        paths = [side.runs[0].overlays.get(match_key(patient)) for side in (first, second)]
        if paths[0] and paths[1] and len(pictures) < MOST_PATIENTS_PICTURED:
            left, right = (np.array(Image.open(path)) for path in (paths[0], paths[1]))
            if left.shape == right.shape:
                sides = f"{first.runs[0].name} on the left, {second.runs[0].name} on the right"
                caption = f"Patient {patient}, image {paths[0].stem}: {sides}."
                pictures.append((caption, np.hstack([left, np.full_like(left[:, :8], 255), right])))
    legend = comparison.runs[0].legend if pictures else ""
    if top.empty:
        legend = (
            f"No patient's own {title} differs."
            if table["difference"].notna().any()
            else f"{title} needs several patients."
        )
    return Section(
        "Patients on whom they differ most",
        legend,
        {"patients": table},
        pictures=pictures,
        shown={"patients": _readable(top, comparison.words)},
    )


def _readable(patients: pd.DataFrame, words: Glossary) -> pd.DataFrame:
    rows = [
        (row["patient_id"], _values(row), _signed(row["difference"])) for row in patients.to_dict("records")
    ]
    title = "".join(map(words.title, patients["metric"].unique()))
    return _with_pairs(pd.DataFrame(rows, columns=["Patient", title, "Change"]), patients)


def _pairs(table: pd.DataFrame) -> list[str]:
    return [f"{first} → {second}" for first, second in table[["first", "second"]].to_numpy()]


def _with_pairs(shown: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Where there is only one pair, the title has named it."""
    if len(set(pairs := _pairs(table))) > 1:
        shown.insert(0, "First → second", pairs)
    return shown


def _values(row: dict[Any, Any]) -> str:
    return f"{row['first_value']:.3f} → {row['second_value']:.3f}".replace("nan", "undefined")


def _change(row: dict[Any, Any]) -> str:
    interval = "" if np.isnan(row["low"]) else f" ({row['low']:+.3f} to {row['high']:+.3f})"
    return _signed(row["difference"]) + interval


def _signed(change: float) -> str:
    return "" if np.isnan(change) else f"{change:+.3f}"

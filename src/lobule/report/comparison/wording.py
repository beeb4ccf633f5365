"""A comparison in words."""

from typing import Any

import numpy as np

from lobule.evaluation.comparison import FEWEST_SEEDS, LEVEL
from lobule.evaluation.comparison_runs import recipe_of
from lobule.evaluation.comparison_tables import FIRST_BETTER, MODELS, RECIPES, UNDEFINED, WITHIN_NOISE
from lobule.report.comparison.outcome import Comparison
from lobule.report.glossary import Glossary, optimism

MOST_PAIRS_TOLD = 10
METHODS = {
    MODELS: "For fitted models, the 95% interval of a difference is from a paired jackknife over patients, with "
    "Student's t, and the two-sided p-value from permuting each patient's results between the two models.",
    RECIPES: "For recipes, each metric was averaged over seeds. The variance between seeds was added to that from a "
    "paired jackknife over patients, with their interaction counted once, and the 95% interval and two-sided "
    "p-value are from Student's t with Satterthwaite's degrees of freedom.",
}


def comparison_warnings(comparison: Comparison) -> list[str]:
    return [
        optimism(run.name, run.truths.tuned_on)
        for run in comparison.runs
        if run.truths and run.truths.tuned_on
    ]


def comparison_summary(comparison: Comparison) -> str:
    rows, kinds = comparison.main.to_dict("records"), set(comparison.table["about"])
    paragraphs = [_sentence(row, comparison.words) for row in rows[:MOST_PAIRS_TOLD]]
    paired, unpaired = comparison.patients["patient_id"].nunique(), len(comparison.left_out)
    others = f", and {unpaired} more could not be" if unpaired else ""
    scope = [f"The runs are paired on {paired} patients{others}."]
    if len(rows) > MOST_PAIRS_TOLD:
        scope.append(f"comparison.csv has all {len(rows)} pairs.")
    if MODELS in kinds and 2 ** (1 - paired) > LEVEL:
        scope.append("That is too few for a permutation test to find any difference.")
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
    return "\n\n".join([*paragraphs, " ".join(scope)])


def comparison_methods(comparison: Comparison) -> str:
    kinds = set(comparison.table["about"])
    sentences = [
        "Runs were compared on the out-of-fold predictions of the patients whom all had scored.",
        *(text for kind, text in METHODS.items() if kind in kinds),
        "Holm's correction was applied over all pairs for the main metric, and over all pairs and metrics for the "
        "others. Intervals are not corrected.",
    ]
    return " ".join(sentences)


def _sentence(row: dict[Any, Any], words: Glossary) -> str:
    first, second, title = row["first"], row["second"], words.title(row["metric"])
    scope = "As recipes" if row["about"] == RECIPES else "As fitted models"
    if row["verdict"] == UNDEFINED:
        return f"{first} and {second} can't be compared in {title}: too few patients define it."
    if row["verdict"] == WITHIN_NOISE:
        finding = f"the difference between {first} and {second} is within noise"
    else:
        better, worse = (first, second) if row["verdict"] == FIRST_BETTER else (second, first)
        finding = f"{better} is better than {worse} in the main metric"
    interval = "" if np.isnan(row["low"]) else f"95% interval {row['low']:+.3f} to {row['high']:+.3f}; "
    return (
        f"{scope}, {finding}. {title} is {row['first_value']:.3f} for {first} and {row['second_value']:.3f} for "
        f"{second}, a change of {row['difference']:+.3f} ({interval}corrected p = {row['p_holm']:.2g})."
    )

"""Metrics in a pathologist's words."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from lobule.evaluation import Estimate

# With fewer, no rank or permutation test of pairs can reach p < 0.05.
FEWEST_PATIENTS = 6


class Term(NamedTuple):
    """What a page calls a metric, and how it explains it.

    Attributes:
        scale: Completes "..., where" in a page's finding.
        chance: The value that guessing gets, if there is one.
    """

    title: str
    meaning: str = ""
    scale: str = ""
    chance: float | None = None


METRICS = {
    "dice": Term(
        "Dice",
        "Overlap of the predicted and the annotated area; 1 is identical.",
        "1 is a perfect overlap with the annotations",
    ),
    "iou": Term("IoU", "The area that both mark, as a share of the area that either marks."),
    "ppv": Term("Positive predictive value", "The share of the predicted area that is right."),
    "tpr": Term("Sensitivity", "The share of the annotated area that was found."),
    "kappa": Term(
        "Kappa", "Agreement with the annotations beyond chance; 0 is chance and 1 is perfect.", chance=0
    ),
    "kappa_linear": Term(
        "Linear kappa", "Kappa in which two grades off counts twice as much as one.", chance=0
    ),
    "kappa_quadratic": Term(
        "Quadratic kappa", "Kappa in which two grades off counts four times as much as one.", chance=0
    ),
    "kappa_quadratic_patient": Term(
        "Quadratic kappa of patients", "Quadratic kappa on one grade for each patient.", chance=0
    ),
    "ap": Term("Average precision", "Precision averaged over all thresholds; 1 is perfect.", "1 is perfect"),
    "froc": Term("FROC score", "Sensitivity averaged over several rates of false cells."),
    "auc": Term(
        "AUC", "How often a positive gets a higher score than a negative; 0.5 is chance.", chance=0.5
    ),
    "f1": Term(
        "Detection F1",
        "Balances missed against false objects, whatever their class; 1 is none of either.",
        "1 means that nothing was missed or falsely found",
    ),
    "f1_macro": Term("Mean F1 of the classes", "Objects must be both found and given the right class."),
    "aji": Term("Aggregated Jaccard index", "Overlap object by object, so that merging neighbours costs."),
    "pq": Term("Panoptic quality", "Detection F1, times the overlap of the objects that were found."),
    "dice_weighted": Term("Weighted Dice", "The classes' Dice, weighted by their annotated areas."),
    "dice_per_slide": Term("Mean Dice of the images"),
    "surface_dice": Term("Surface Dice", "The share of the boundaries that lies within 2 µm of the other's."),
    "surface_dice_wide": Term("Wide surface Dice", "The same within 10 µm."),
    "hd95": Term("HD95", "The distance within which 95% of each boundary lies; lower is better."),
    "split_rate": Term("Share split", "Of the annotated objects, those predicted in several pieces."),
    "merge_rate": Term("Share merged", "Of the annotated objects, those predicted as one with another."),
    "precision": Term("Precision", "The share of predictions that are right."),
    "recall": Term("Sensitivity", "The share of what was annotated that was found."),
    "count_error": Term("Count error", "How far an image's count is off, as a share of it; lower is better."),
    "accuracy": Term("Accuracy", "The share given the right class.", "1 means that every case is right"),
    "balanced_accuracy": Term("Balanced accuracy", "Each class's sensitivity, averaged."),
    "calibration_error": Term(
        "Calibration error",
        "The gap between a class's predicted probability and how often it occurs; lower is better.",
    ),
    "brier": Term("Brier score", "The mean squared error of the probabilities; lower is better."),
    "calibration_slope": Term(
        "Calibration slope", "1 is ideal; below it, the probabilities are too extreme."
    ),
    "c_index": Term(
        "C-index",
        "How often the patient with the higher risk has the event first; 0.5 is chance.",
        chance=0.5,
    ),
    "r2": Term("R²", "The share of the variance that is explained; 0 is no better than the mean.", chance=0),
    "correlation": Term("Correlation", "Pearson's, between the predicted and the true values.", chance=0),
    "mae": Term("Mean absolute error", "In the target's units; lower is better."),
    "rmse": Term("Root mean squared error", "The same, with large errors counting for more."),
}
OF_TIMES = {
    name: METRICS[name]._replace(title=f"{METRICS[name].title} at the horizon")
    for name in ("auc", "brier", "calibration_slope")
}
OF_CLASSES = {
    "f1": Term(
        "F1",
        "Balances precision against sensitivity, averaged over the classes; 1 is perfect.",
        "1 is perfect",
    )
}


class Glossary:
    """The titles and meanings of the metrics, for a task whose tallies have these names."""

    def __init__(self, tally_names: Collection[str]) -> None:
        self.classifies = "confusion" in tally_names
        self.regresses = "errors" in tally_names
        self.entries = METRICS | (
            OF_CLASSES if self.classifies else OF_TIMES if "time" in tally_names else {}
        )

    def term(self, name: str) -> Term:
        return self.entries.get(name, Term(name.replace("_", " ")))

    def title(self, metric: str) -> str:
        name, _, label = metric.partition("/")
        title = self.term(name).title
        return f"{title.removeprefix('Detection ')} of {label}" if label else title

    def meaning(self, metric: str) -> str:
        return self.term(metric).meaning

    def of_one_patient(self, headline: Sequence[str]) -> str:
        """The metric that ranks patients. AUC and kappa need several classes, and a patient may have one."""
        return "accuracy" if self.classifies else "mae" if self.regresses else headline[0]


def main_metric(headline: Sequence[str], metrics: dict[str, Estimate]) -> str:
    """The first of the headline metrics that is defined. Folds of one patient, for one, have no AUC."""
    return next((name for name in headline if metrics[name].value is not None), headline[0])


def counted(number: int, noun: str) -> str:
    """A number with its noun, as in `1 patient` or `2,000 patients`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def with_interval(found: Estimate, decimals: int = 2) -> str:
    """A value as a sentence gives it: `0.81 (95% interval 0.78 to 0.84)`."""
    if found.value is None:
        return "undefined"
    limits = (
        "" if found.low is None else f" (95% interval {found.low:.{decimals}f} to {found.high:.{decimals}f})"
    )
    return f"{found.value:.{decimals}f}{limits}"


def too_few(patients: int, question: str, noun: str = "patient") -> str:
    """The finding of a page that can't answer its question: "3 patients are too few to tell whether ..."."""
    return f"{counted(patients, noun)} {'is' if patients == 1 else 'are'} too few to tell {question}."


def optimism(run: str, patients: int) -> str:
    """The warning on a run whose settings were tuned on the patients that it scores."""
    return (
        f"Optimistic: the settings of {run} were tuned on {counted(patients, 'patient')} whom it also scores. "
        "Nested cross-validation or the sealed test set gives an honest figure."
    )

"""Metrics in a pathologist's words."""

from collections.abc import Collection, Sequence

from lobule.evaluation import Estimate

Entry = tuple[str, str]

EVERYWHERE: dict[str, Entry] = {
    "dice": ("Dice", "Overlap of the predicted and the annotated area; 1 is identical."),
    "iou": ("IoU", "The area that both mark, as a share of the area that either marks."),
    "ppv": ("Positive predictive value", "The share of the predicted area that is right."),
    "tpr": ("Sensitivity", "The share of the annotated area that was found."),
    "kappa": ("Kappa", "Agreement with the annotations beyond chance; 0 is chance and 1 is perfect."),
    "kappa_linear": ("Linear kappa", "Kappa in which two grades off counts twice as much as one."),
    "kappa_quadratic": ("Quadratic kappa", "Kappa in which two grades off counts four times as much as one."),
    "kappa_quadratic_patient": (
        "Quadratic kappa of patients",
        "Quadratic kappa on one grade for each patient.",
    ),
    "ap": ("Average precision", "Precision averaged over all thresholds; 1 is perfect."),
    "froc": ("FROC score", "Sensitivity averaged over several rates of false cells."),
    "auc": ("AUC", "How often a positive gets a higher score than a negative; 0.5 is chance."),
    "f1": (
        "Detection F1",
        "Balances missed against false objects, whatever their class; 1 is none of either.",
    ),
    "f1_macro": ("Mean F1 of the classes", "Objects must be both found and given the right class."),
    "aji": ("Aggregated Jaccard index", "Overlap object by object, so that merging neighbours costs."),
    "pq": ("Panoptic quality", "Detection F1, times the overlap of the objects that were found."),
    "precision": ("Precision", "The share of predictions that are right."),
    "recall": ("Sensitivity", "The share of what was annotated that was found."),
    "count_error": ("Count error", "How far an image's count is off, as a share of it; lower is better."),
    "accuracy": ("Accuracy", "The share given the right class."),
    "balanced_accuracy": ("Balanced accuracy", "Each class's sensitivity, averaged."),
    "calibration_error": (
        "Calibration error",
        "The gap between a class's predicted probability and how often it occurs; lower is better.",
    ),
    "brier": ("Brier score", "The mean squared error of the probabilities; lower is better."),
    "calibration_slope": ("Calibration slope", "1 is ideal; below it, the probabilities are too extreme."),
}
OF_CLASSES: dict[str, Entry] = {
    "f1": ("F1", "Balances precision against sensitivity, averaged over the classes; 1 is perfect.")
}


class Glossary:
    """The titles and meanings of the metrics, for a task whose tallies have these names."""

    def __init__(self, tally_names: Collection[str]) -> None:
        self.classifies = "confusion" in tally_names
        self.entries = EVERYWHERE | (OF_CLASSES if self.classifies else {})

    def title(self, metric: str) -> str:
        name, _, label = metric.partition("/")
        title = self.entries.get(name, (name.replace("_", " "), ""))[0]
        return f"{title.removeprefix('Detection ')} of {label}" if label else title

    def meaning(self, metric: str) -> str:
        return self.entries.get(metric, ("", ""))[1]

    def of_one_patient(self, headline: Sequence[str]) -> str:
        """The metric that ranks patients. AUC and kappa need several classes, and a patient may have one."""
        return "accuracy" if self.classifies else headline[0]


def main_metric(headline: Sequence[str], metrics: dict[str, Estimate]) -> str:
    """The first of the headline metrics that is defined. Folds of one patient, for one, have no AUC."""
    return next((name for name in headline if metrics[name].value is not None), headline[0])


def counted(number: int, noun: str) -> str:
    """A number with its noun, as in `1 patient` or `2,000 patients`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def optimism(run: str, patients: int) -> str:
    """The warning on a run whose settings were tuned on the patients that it scores."""
    return (
        f"Optimistic: the settings of {run} were tuned on {counted(patients, 'patient')} whom it also scores. "
        "Nested cross-validation or the sealed test set gives an honest figure."
    )

"""Which metric a search optimises."""

from lobule.console import say
from lobule.errors import UserError, listed
from lobule.settings.tuning import TuneSettings
from lobule.training.learner import Learner

NO_AUC = "AUC is computed within folds, and no fold holds out more than one class"


def chosen_metric(learner: Learner, settings: TuneSettings) -> str:
    headline = learner.headline
    metric = settings.metric or headline[0]
    name, _, label = metric.partition("/")
    of_classes = {*headline, *(each.removesuffix("_macro") for each in headline), "precision", "recall"}
    if metric not in headline and not (name in of_classes and label in learner.classes):
        raise UserError(
            f"metric: there is no '{metric}'. Choose from {listed(headline)}, or a class's, as NAME/CLASS."
        )
    # Only a classifier's main metric is AUC. A segmentation's ranks pixels against the background.
    if name != "auc" or headline[0] != "auc" or _has_mixed_fold(learner):
        return metric
    if not settings.metric:
        say(f"Metric   {headline[1]}, since {NO_AUC}")
        return headline[1]
    # A nested search deals folds of its own.
    if not settings.nested:
        raise UserError(
            f"metric={metric}: {NO_AUC}. Choose from {listed(headline[1:])}, or use larger folds."
        )
    return metric


def _has_mixed_fold(learner: Learner) -> bool:
    return any(learner.count_classes(fold.held_out) > 1 for fold in learner.folds)

"""What the classification of images, tiles and cells has in common."""

from typing import TYPE_CHECKING

from lobule.annotations import ClassMap
from lobule.errors import UserError
from lobule.evaluation import Scorer
from lobule.settings import LossSettings
from lobule.tasks.base import Monitor, PatchTask, Thresholds
from lobule.tasks.classification.scoring import classification_scorer
from lobule.tasks.plan import Plan

if TYPE_CHECKING:
    from torch import nn


class Classification(PatchTask):
    """Gives a patch the likeliest class. The network has one logit for each."""

    headline: tuple[str, ...] = ("auc", "f1", "balanced_accuracy", "accuracy", "kappa", "calibration_error")
    # The network sees its classes equally often, and their real shares turn its scores into probabilities.
    share_power = 1.0

    def outputs(self, plan: Plan) -> int:
        if len(names := plan.class_map.names) < 2:
            raise UserError(
                f"{plan.task} needs two classes or more, and the {self.label_kind} have only '{names[0]}'. "
                "Check `classes`, give `readers`, or take other labels with labels=images, areas or points."
            )
        return len(names)

    def loss(self, plan: Plan, settings: LossSettings) -> "nn.Module":
        from lobule.tasks.classification.training import ClassLoss

        return ClassLoss(len(plan.class_map.names), settings.function)

    def thresholds(self, chosen: float | None) -> Thresholds:
        if chosen is not None:
            raise UserError("threshold: the likeliest class is always taken. Leave `threshold` out.")
        return {}

    def monitor(self, plan: Plan, fixed: Thresholds | None) -> Monitor:
        from lobule.tasks.classification.training import AucMonitor

        return AucMonitor(plan.class_map.names)

    def columns(self, thresholds: Thresholds) -> dict[str, object]:
        return {name: f"{threshold:.9g}" for name, threshold in thresholds.items()}

    def scorer(self, class_map: ClassMap) -> Scorer:
        return classification_scorer(class_map.names)

"""What classification is, whatever is classified."""

from typing import TYPE_CHECKING

from lobule.annotations import ClassMap
from lobule.errors import UserError
from lobule.evaluation import Scorer
from lobule.settings import LossSettings
from lobule.tasks.base import Monitor, Thresholds
from lobule.tasks.classification.scoring import classification_scorer
from lobule.tasks.plan import Plan

if TYPE_CHECKING:
    from torch import Tensor, nn


class Classification:
    headline: tuple[str, ...] = ("auc", "f1", "balanced_accuracy", "accuracy", "kappa", "calibration_error")
    averages = True

    def outputs(self, plan: Plan) -> int:
        if len(names := plan.class_map.names) < 2:
            raise UserError(
                f"{plan.task} needs two classes or more, and the {plan.labels or 'images'} have only '{names[0]}'. "
                "Check `classes`, give `readers`, or take other labels with labels=images, areas or points."
            )
        return len(names)

    def loss(self, plan: Plan, settings: LossSettings) -> "nn.Module":
        from lobule.tasks.classification.training import ClassLoss

        return ClassLoss()

    def scores(self, logits: "Tensor", plan: Plan) -> "Tensor":
        return logits.softmax(1)

    def thresholds(self, chosen: float | None) -> Thresholds:
        if chosen is not None:
            raise UserError("threshold: the likeliest class is always taken. Leave `threshold` out.")
        return {}

    def monitor(self, plan: Plan, fixed: Thresholds | None) -> Monitor:
        from lobule.tasks.classification.training import AucMonitor

        return AucMonitor(plan.class_map.names)

    def scorer(self, class_map: ClassMap) -> Scorer:
        return classification_scorer(class_map.names)

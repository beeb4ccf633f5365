"""A task of one's own: flag the images of the second of two classes, at a chosen cost for each one that is missed."""

from dataclasses import dataclass, replace

import numpy as np
from torch import nn
from torch.nn import functional

from lobule.evaluation import Scorer
from lobule.evaluation.metrics import ratio
from lobule.tasks.base import ImageTask
from lobule.tasks.classification.images import ImageTargets, class_of
from lobule.tasks.spec import TaskSpec


@dataclass
class Options:
    miss_cost: float = 1.0


class ScreeningLoss(nn.Module):
    def __init__(self, miss_cost):
        super().__init__()
        self.miss_cost = miss_cost

    def forward(self, outputs, targets, epoch):
        true = targets[:, 0, 0, 0].long() - 1
        each = functional.cross_entropy(outputs[0].float(), true, reduction="none")
        return (each * (1 + (self.miss_cost - 1) * true)).mean()


class Screening(ImageTask):
    spec = TaskSpec("images", options=Options)
    headline = ("agreement", "flagged")
    aim = "screen images as"

    def labels(self, case, plan):
        return ImageTargets(class_of(case.entry, plan.class_map))

    def loss(self, plan, settings):
        return ScreeningLoss(plan.options["miss_cost"])

    def with_prediction(self, entry, scores, plan, thresholds):
        return replace(entry, label=plan.class_map.names[int(scores[1] > 0.5)])

    def tally(self, truth, prediction, class_map, scoring):
        true, found = (class_of(case.entry, class_map) for case in (truth, prediction))
        return {"screened": np.array([true == found, found == 2, 1.0]) * (true is not None)}

    def scorer(self, class_map):
        def pooled(counts):
            right, flagged, images = np.moveaxis(counts["screened"], -1, 0)
            return {"agreement": ratio(right, images), "flagged": ratio(flagged, images)}

        return Scorer(pooled)


TASKS = [Screening()]

"""The grading task, for lesions and for whole images."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case
from lobule.data.store import CHUNK, PatientTiles
from lobule.data.tiling import Labels, Scale
from lobule.errors import UserError, listed
from lobule.evaluation import Counts, Scorer, Tallies
from lobule.evaluation.metrics import PERCENTILE, PRESET_PERCENTILE, grade_number, grade_numbers
from lobule.settings import LossSettings, Settings
from lobule.slides import Slide
from lobule.tasks.base import Judged, Monitor, ObjectTask, Scoring, Thresholds
from lobule.tasks.classification.base import Classification
from lobule.tasks.classification.images import ImageClassification, ImageTargets, class_of, compared_classes
from lobule.tasks.classification.scoring import probability_columns
from lobule.tasks.grading import OF_IMAGES, OF_LESIONS
from lobule.tasks.grading.scoring import (
    AGREEMENT,
    AGREEMENT_LEVELS,
    LEGEND,
    LesionTargets,
    agreement_level,
    best_percentile,
    compare_lesions,
    crop_centres,
    draw_lesions,
    grade_counts,
    grading_scorer,
    judge_lesions,
)
from lobule.tasks.plan import Plan

if TYPE_CHECKING:
    from torch import Tensor, nn


class Grading(Classification):
    """Gives ordered grades. The network has a logit for each, then three for how many of the readers would agree."""

    headline: tuple[str, ...] = (
        "kappa_quadratic",
        "kappa_linear",
        "kappa",
        "accuracy",
        "kappa_quadratic_patient",
    )
    aim, conjunction = "assign the grades", "and"
    share_power = 0.0
    tunes_on_slides = True

    def class_map(self, labels: Iterable[str], classes: Any) -> ClassMap:
        """The grades from the lowest: by the numbers in their names, or else in the order that the user gave."""
        class_map = super().class_map(labels, classes)
        if len(class_map.names) < 2:
            return class_map
        ranks = {name: grade_number(name) for name in class_map.names}
        known = {name: rank for name, rank in ranks.items() if rank is not None}
        if len(set(known.values())) == len(ranks):
            if classes is None and max(known.values()) < 20:
                # Grade 3 is two steps from grade 1, even if no lesion has grade 2.
                spelt = {rank: name for name, rank in known.items()}
                return ClassMap.build(
                    [spelt.get(rank, str(rank)) for rank in range(min(spelt), max(spelt) + 1)]
                )
            return ClassMap(tuple(sorted(known, key=known.__getitem__)), class_map.targets)
        if classes is None:
            raise UserError(
                f"The grades' order can't be told from their labels: {listed(class_map.names)}. List them from the "
                "lowest, and leave others out, as in 'classes={mild:mild,severe:severe,ungradable:ignore}'."
            )
        return class_map

    def outputs(self, plan: Plan) -> int:
        return super().outputs(plan) + AGREEMENT_LEVELS

    def loss(self, plan: Plan, settings: LossSettings) -> "nn.Module":
        from lobule.tasks.grading.training import GradeLoss

        return GradeLoss(settings.agreement)

    def scores(self, logits: "Tensor", plan: Plan) -> "Tensor":
        import torch

        return torch.cat(
            [logits[:, :-AGREEMENT_LEVELS].softmax(1), logits[:, -AGREEMENT_LEVELS:].softmax(1)], 1
        )

    def thresholds(self, chosen: float | None) -> Thresholds:
        """`threshold` is the percentile, as a share."""
        return {PERCENTILE: PRESET_PERCENTILE if chosen is None else 100 * chosen}

    def monitor(self, plan: Plan, fixed: Thresholds | None) -> Monitor:
        from lobule.tasks.grading.training import KappaMonitor

        return KappaMonitor(len(plan.class_map.names), fixed or self.thresholds(None))

    def best_thresholds(self, tallies: Tallies) -> Thresholds:
        return {PERCENTILE: best_percentile(tallies)}

    def loss_terms(self, plan: Plan, settings: LossSettings) -> dict[str, float]:
        return {"a term for the readers' agreement": settings.agreement if plan.options.get(AGREEMENT) else 0}

    def threshold_sentence(self, threshold: float) -> str:
        return f"A patient's grade was percentile {100 * threshold:g} of their lesions' grades."

    def scorer(self, class_map: ClassMap) -> Scorer:
        return grading_scorer(class_map.names)


class LesionGrading(Grading, ObjectTask):
    """Grades each outlined lesion, by the votes of several crops of it at 10x."""

    spec = OF_LESIONS
    legend = LEGEND
    needs_microns = True
    usual_mpp, usual_patch = 1.0, 192

    def plan_options(self, settings: Settings, class_map: ClassMap, scale: Scale) -> dict[str, Any]:
        learnt = bool(settings.loss.agreement and (settings.readers or settings.data.readers))
        return {"margin_um": settings.margin_um, "crops": settings.crops, AGREEMENT: learnt}

    def labels(self, case: Case, plan: Plan) -> Labels:
        return LesionTargets(case, plan)

    def covered_pixels(self, plan: Plan, tiles: PatientTiles) -> int:
        # Only the middle of a lesion is labelled.
        return int(tiles.class_pixels.any(axis=1).sum()) * CHUNK**2

    def centres(self, geometries: np.ndarray, plan: Plan, slide: Slide) -> np.ndarray:
        return crop_centres(geometries, plan, slide)

    def classified(self, shapes: pd.DataFrame, scores: np.ndarray, plan: Plan, chained: bool) -> pd.DataFrame:
        """The median of the crops' grades, rounded up. A duct that a model found stays a duct."""
        names = plan.class_map.names
        grades = np.ceil(np.median(scores[..., : len(names)].argmax(axis=2), axis=1)).astype(int)
        mean = scores.mean(axis=1)
        numbers = np.array(grade_numbers(names))
        columns = {
            "grade": numbers[grades].astype(float),
            **probability_columns(mean[:, : len(names)], names),
        }
        if plan.options[AGREEMENT]:
            levels = mean[:, len(names) : len(names) + AGREEMENT_LEVELS]
            columns["expected_agreement"] = (
                levels @ np.arange(1, AGREEMENT_LEVELS + 1) / AGREEMENT_LEVELS
            ).round(4)
        labels = shapes["label"] if chained else pd.array(np.array(names)[grades], "str")
        return shapes.assign(label=labels, **columns)

    def tally(self, truth: Case, prediction: Case, class_map: ClassMap, scoring: Scoring) -> Counts:
        lesions, found, partner = compare_lesions(truth, prediction, class_map)
        true = lesions["class_index"].to_numpy() - 1
        return grade_counts(
            true, np.append(found, -1)[partner], found, prediction.entry, len(class_map.names)
        )

    def overlay(self, truth: Case, prediction: Case, class_map: ClassMap) -> np.ndarray:
        return draw_lesions(truth, *compare_lesions(truth, prediction, class_map), class_map)

    def judged_shapes(self, truth: Case, prediction: Case, class_map: ClassMap, scoring: Scoring) -> Judged:
        return judge_lesions(*compare_lesions(truth, prediction, class_map))


class ImageGrading(Grading, ImageClassification):
    """Grades whole images, each as one lesion."""

    spec = OF_IMAGES

    def labels(self, case: Case, plan: Plan) -> Labels:
        level = agreement_level(np.array([case.entry.extra.get(AGREEMENT, np.nan)], float))
        return ImageTargets(class_of(case.entry, plan.class_map), (int(level[0]),))

    def tally(self, truth: Case, prediction: Case, class_map: ClassMap, scoring: Scoring) -> Counts:
        true, predicted = compared_classes(truth.entry, prediction.entry, class_map)
        return grade_counts(true, predicted, predicted, prediction.entry, len(class_map.names))


TASKS = (LesionGrading(), ImageGrading())

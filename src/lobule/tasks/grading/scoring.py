"""A slide's graded lesions, and how predicted grades compare with true ones."""

from collections.abc import Sequence

import cv2
import numpy as np
import pandas as pd
import shapely
from scipy.stats import qmc

from lobule.annotations import IGNORE, ClassMap, classified
from lobule.annotations.table import of_kind
from lobule.cohort.cases import Case
from lobule.cohort.manifest import Entry
from lobule.errors import UserError, listed
from lobule.evaluation import Counts, Scorer, Tallies
from lobule.evaluation.metrics import (
    PERCENTILE,
    grade_at,
    grade_numbers,
    kappa,
    match_lesions,
    per_class,
    ratio,
    read_percentile,
)
from lobule.evaluation.readers import WEIGHTINGS
from lobule.evaluation.tallies import Metrics
from lobule.frame import Window
from lobule.palette import FALSE, RIGHT, WRONG, Verdict
from lobule.slides import Slide
from lobule.tasks.base import Judged
from lobule.tasks.plan import Plan

# The share of a case's readers who gave its consensus. With three readers, its thirds are their number.
AGREEMENT, AGREEMENT_LEVELS = "reader_agreement", 3
# Crops of a lesion that fits in one still vary by this share of their side.
LEAST_PLAY = 1 / 8

# By their distance from the preset, which settles ties.
PERCENTILES = (80.0, 90.0, 70.0, 100.0, 60.0, 50.0)

SIDE = 768
VERDICTS = (
    Verdict("right", RIGHT),
    Verdict("one step off", FALSE),
    Verdict("further off, or not graded", WRONG),
)
LEGEND = (
    "Each lesion shows its true grade, then the predicted one. "
    "Green is right, yellow one step off, and magenta further off or not graded."
)


def graded_lesions(case: Case, class_map: ClassMap) -> pd.DataFrame:
    """A slide's outlines that have a grade. A grade speaks for its own outline, so no region of interest is needed."""
    shapes = case.own(classified(case.annotations.shapes, class_map, "areas", case.annotations.title))
    return shapes[(shapes["class_index"] > 0) & (shapes["class_index"] != IGNORE)].reset_index(drop=True)


def agreement_level(shares: np.ndarray) -> np.ndarray:
    """The share of agreeing readers as a level from 1 to `AGREEMENT_LEVELS`; 0 where it isn't known."""
    return np.ceil(np.nan_to_num(shares) * AGREEMENT_LEVELS - 1e-3).clip(0, AGREEMENT_LEVELS).astype(np.uint8)


def centre_boxes(geometries: np.ndarray, plan: Plan, slide: Slide) -> np.ndarray:
    """Corners of the boxes in which a crop's centre keeps it within its lesion's box and margin."""
    bounds, side = shapely.bounds(geometries), plan.patch * plan.scale.downsample(slide)
    middles, sizes = (bounds[:, :2] + bounds[:, 2:]) / 2, bounds[:, 2:] - bounds[:, :2]
    # However wide the margin, a crop's centre stays over the lesion's box, or it might show only a neighbour.
    play = np.minimum(sizes + 2 * plan.options["margin_um"] / slide.require_mpp() - side, sizes)
    play = np.maximum(play, LEAST_PLAY * side)
    return np.hstack([middles - play / 2, middles + play / 2])


def crop_centres(geometries: np.ndarray, plan: Plan, slide: Slide) -> np.ndarray:
    """The centres (lesion, crop, 2) of the crops that vote on each lesion.

    They are evenly scattered and always the same, so that a lesion's grade doesn't depend on a random draw.
    """
    boxes = centre_boxes(geometries, plan, slide)[:, None]
    spread = (qmc.Halton(2, scramble=False).random(int(plan.options["crops"])) + 0.5) % 1
    return boxes[..., :2] + spread * (boxes[..., 2:] - boxes[..., :2])


class LesionTargets:
    """Targets with a lesion's grade and level of agreement wherever a crop of it may be centred."""

    def __init__(self, case: Case, plan: Plan) -> None:
        lesions = graded_lesions(case, plan.class_map)
        shares = lesions[AGREEMENT].to_numpy(float) if AGREEMENT in lesions else np.zeros(len(lesions))
        self.notes: list[str] = []
        self._values = np.column_stack([lesions["class_index"], agreement_level(shares)])
        self._boxes = centre_boxes(lesions["geometry"].to_numpy(), plan, case.slide)
        self._index, self._reach = shapely.STRtree(shapely.box(*self._boxes.T)), plan.patch

    def touches(self, window: Window) -> bool:
        return bool(self.classes_in(window))

    def classes_in(self, window: Window) -> set[int]:
        return set(
            self._values[self._index.query(shapely.box(*window.padded(self._reach).corners)), 0].tolist()
        )

    def targets(self, grid: Window, column: int, row: int, width: int, height: int) -> np.ndarray:
        window = grid.part(column, row, width, height)
        targets = np.full((height, width, 2), (IGNORE, 0), np.uint8)
        near = np.sort(self._index.query(shapely.box(*window.corners)))
        boxes = (
            ((self._boxes[near] - [window.x, window.y] * 2) / window.downsample)
            .round()
            .clip(min=0)
            .astype(int)
        )
        for lesion in np.argsort(-(boxes[:, 2:] - boxes[:, :2]).prod(axis=1), kind="stable"):
            left, top, right, bottom = boxes[lesion]
            targets[top:bottom, left:right] = self._values[near[lesion]]
        return targets


def compare_lesions(
    truth: Case, prediction: Case, class_map: ClassMap
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """The true lesions, the predicted grades from 0, and for each true lesion its prediction or -1."""
    lesions, found = graded_lesions(truth, class_map), _predicted(prediction, class_map)
    partner, pairs = np.full(len(lesions), -1), match_lesions(lesions, found)
    partner[pairs["drawn"]] = pairs["predicted"]
    # The grades of outlines that nobody graded, such as normal ducts, are not the patient's.
    areas, grades = of_kind(truth.annotations.shapes, "areas"), found["index"].to_numpy(copy=True)
    ungraded = match_lesions(areas[~areas["id"].isin(lesions["id"])], found)["predicted"]
    grades[np.setdiff1d(ungraded, partner)] = -1
    return lesions, grades, partner


def _predicted(prediction: Case, class_map: ClassMap) -> pd.DataFrame:
    """A grade is a shape's label, or else its `grade` measurement."""
    areas, names = prediction.own(of_kind(prediction.annotations.shapes, "areas")), class_map.names
    indices = np.array([class_map.index(label) or 0 for label in areas["label"]], int)
    measured = areas["grade"].to_numpy(float) if "grade" in areas else np.full(len(areas), np.nan)
    for index, number in enumerate(grade_numbers(names), 1):
        indices[(indices == 0) & (measured == number)] = index
    graded = (indices > 0) & (indices != IGNORE)
    if not graded.any() and (unknown := class_map.unknown(areas["label"])):
        raise UserError(
            f"{prediction.annotations.title}: the labels {listed(unknown)} are none of the grades ({listed(names)}). "
            "Map them in `classes`."
        )
    return areas.assign(index=indices - 1)[graded]


def grade_counts(true: np.ndarray, predicted: np.ndarray, every: np.ndarray, row: Entry, size: int) -> Counts:
    """One image's tallies of grades, which count from 0; -1 is no grade.

    Args:
        predicted: The prediction for each of the `true` grades.
        every: All the predicted grades, from which the patient's is taken.
        row: The predictions' row of the manifest, which states the percentile.
        size: The number of grades.
    """
    confusion = np.zeros((size, size))
    np.add.at(confusion, (true[predicted >= 0], predicted[predicted >= 0]), 1)
    percentile = read_percentile(row.extra.get(PERCENTILE))
    grades = [np.bincount(part, minlength=size) for part in (true, every[every >= 0])]
    return {
        "confusion": confusion,
        "grades": np.array(grades, float),
        PERCENTILE: np.array([percentile, 1.0]),
    }


def patient_confusion(grades: np.ndarray, percentile: float) -> np.ndarray:
    """One patient's confusion matrix: their highest true grade against this percentile of the predicted ones.

    Row and column 0 are "no lesion", one step below the lowest grade. Leaving out a patient in whom nothing was found
    would hide the worst miss.
    """
    confusion = np.zeros((grades.shape[1] + 1,) * 2)
    true, predicted = grades
    if true.any():
        confusion[grade_at(true, 100) + 1, grade_at(predicted, percentile) + 1 if predicted.any() else 0] = 1
    return confusion


def best_percentile(tallies: Tallies) -> float:
    """The percentile that grades patients with the least squared error. Kappa is undefined if all have one grade."""
    steps = np.arange(tallies.counts["grades"].shape[-1] + 1)
    cost = np.subtract.outer(steps, steps) ** 2
    return min(
        PERCENTILES,
        key=lambda p: sum((patient_confusion(each, p) * cost).sum() for each in tallies.counts["grades"]),
    )


def grading_scorer(grades: Sequence[str]) -> Scorer:
    """Kappa and accuracy of lesions and of patients, from `grade_counts`."""

    def per_patient(counts: Counts) -> Counts:
        total, slides = counts[PERCENTILE]
        confusion = patient_confusion(counts["grades"], total / slides)
        return counts | {"patient_confusion": confusion[1:, 1:], "patient_unpredicted": confusion[1:, 0]}

    def pooled(counts: Counts) -> Metrics:
        metrics: Metrics = {}
        lesions = counts["confusion"]
        patients = np.pad(counts["patient_confusion"], ((0, 0), (1, 0), (1, 0)))
        patients[:, 1:, 0] = counts.get("patient_unpredicted", 0)
        for suffix, confusion in (("", lesions), ("_patient", patients)):
            metrics |= {name + suffix: kappa(confusion, power) for name, power in WEIGHTINGS.items()}
            metrics["accuracy" + suffix] = ratio(
                np.trace(confusion, axis1=-2, axis2=-1), confusion.sum(axis=(-2, -1))
            )
        metrics["graded"] = ratio(lesions.sum(axis=(-2, -1)), counts["grades"][..., 0, :].sum(axis=-1))
        return metrics | per_class(
            "recall", ratio(lesions.diagonal(axis1=-2, axis2=-1), lesions.sum(axis=-1)), grades
        )

    return Scorer(pooled, per_patient=per_patient, patient_means=("accuracy",))


def _steps_off(lesions: pd.DataFrame, grades: np.ndarray, partner: np.ndarray) -> np.ndarray:
    """Each true lesion's place in `VERDICTS`."""
    predicted = np.append(grades, -1)[partner]
    return np.where(predicted < 0, 2, np.abs(lesions["class_index"].to_numpy() - 1 - predicted).clip(max=2))


def judge_lesions(lesions: pd.DataFrame, grades: np.ndarray, partner: np.ndarray) -> Judged:
    """The true lesions by how far off their predicted grades are, from what `compare_lesions` gives."""
    steps = _steps_off(lesions, grades, partner)
    return {verdict: lesions["geometry"].to_numpy()[steps == step] for step, verdict in enumerate(VERDICTS)}


def draw_lesions(
    case: Case, lesions: pd.DataFrame, grades: np.ndarray, partner: np.ndarray, class_map: ClassMap
) -> np.ndarray:
    """A picture of each lesion's true and predicted grade, as `compare_lesions` gives them."""
    picture, window = case.slide.thumbnail(SIDE, case.extent)
    boxes = (shapely.bounds(lesions["geometry"].to_numpy()) - [window.x, window.y] * 2) / window.downsample
    names = (*class_map.names, "none")
    called, steps = np.append(grades, -1)[partner], _steps_off(lesions, grades, partner)
    for box, true, predicted, step in zip(
        boxes.astype(int).tolist(), lesions["class_index"] - 1, called, steps, strict=True
    ):
        colour = VERDICTS[step].colour
        cv2.rectangle(picture, box[:2], box[2:], colour, 2)
        text, corner = f"{names[true]} > {names[predicted]}", (box[0] + 4, box[1] + 16)
        (width, _), _ = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, 0.5, 1)
        cv2.rectangle(picture, box[:2], (corner[0] + width + 4, corner[1] + 5), colour, cv2.FILLED)
        cv2.putText(picture, text, corner, cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0, 0, 0), 1, cv2.LINE_AA)
    return picture

"""Pictures of the worst image of each of the worst patients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.manifest import Entry
from lobule.evaluation import Tallies
from lobule.evaluation.estimates import is_better_lower, metric_range, values_by
from lobule.evaluation.pairing import Pair
from lobule.jobs.running import process_map
from lobule.report.document import Section
from lobule.report.glossary import counted
from lobule.report.results import Results
from lobule.tasks.base import PixelTask, Scoring

MOST_PICTURES = 6


def worst_cases(
    results: Results, pairs: Sequence[Pair], task: PixelTask, class_map: ClassMap, scoring: Scoring
) -> Section:
    """Tallies are kept by patient, so these few patients' images are scored again, one by one."""
    metric = results.patient_metric
    title = results.words.title(metric)
    finder = _WorstImage(task, class_map, scoring, results.inventory.reading, metric, title)
    patients = [
        (value, [pair for pair in pairs if pair[0].patient_id == patient])
        for patient, value in results.worst_first[["patient_id", metric]].to_numpy()[:MOST_PICTURES]
    ]
    return Section(
        "Worst cases",
        f"The worst image of each of the {counted(len(patients), 'patient')} with the worst {title}. {task.legend} "
        "To zoom in on one, run `lobule view run=DIR slide=IMAGE`, where DIR is this report's folder.",
        pictures=process_map(finder.picture, patients, "Drawing the worst cases"),
    )


@dataclass(frozen=True)
class _WorstImage:
    """Finds and draws a patient's worst image by `metric`, in whichever process it is sent to."""

    task: PixelTask
    class_map: ClassMap
    scoring: Scoring
    reading: ReadOptions
    metric: str
    title: str

    def picture(self, patient: tuple[float, list[Pair]]) -> tuple[str, np.ndarray]:
        """The caption and the picture, from the patient's value and their images."""
        overall, pairs = patient
        (entry, predicted), value = self._worst(overall, pairs)
        caption = f"Patient {entry.patient_id}: {self.title} {_text(overall)}. Image {entry.slide_id}"
        if len(pairs) > 1:
            caption += f", the worst of {len(pairs):,},"
        if mistake := self.task.mistake(entry, predicted.label or "", self.class_map):
            caption += f" {mistake}"
        elif len(pairs) > 1:
            caption += f" has {_text(value)}"
        return f"{caption}.", self.task.overlay(*self._cases(entry, predicted), self.class_map)

    def _worst(self, overall: float, pairs: list[Pair]) -> tuple[Pair, float]:
        sign = -1 if is_better_lower(self.metric) else 1
        worst_possible, perfect = metric_range(self.metric)[::sign]
        if len(pairs) == 1 or overall == perfect:
            return pairs[0], overall
        worst, lowest, scorer = pairs[0], math.nan, self.task.scorer(self.class_map)
        for pair in pairs:
            counts = self.task.tally(*self._cases(*pair), self.class_map, self.scoring)
            alone = Tallies.of_fold("", [("", counts)], scorer)
            value = values_by(alone, scorer, alone.patients)[self.metric][0]
            if math.isnan(lowest) or sign * value < sign * lowest:
                worst, lowest = pair, value
            # A patient may have thousands of tiles.
            if lowest == worst_possible:
                break
        return worst, lowest

    def _cases(self, *pair: Entry) -> tuple[Case, Case]:
        truth, prediction = (Case(entry, self.reading) for entry in pair)
        return truth, prediction


def _text(value: float) -> str:
    return "undefined" if math.isnan(value) else f"{value:.2f}"

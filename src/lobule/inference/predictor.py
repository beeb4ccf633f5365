"""One or more folds of a run, and their flipped views, as a single model."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean

import numpy as np

from lobule.errors import UserError
from lobule.inference.card import ModelCard
from lobule.inference.runtimes import Runtime
from lobule.tasks.base import PatchTask

VIEWS = ((1, 1), (-1, 1), (1, -1), (-1, -1))


class Predictor:
    def __init__(self, members: Sequence[tuple[ModelCard, Runtime]], flips: bool | None = None) -> None:
        card = members[0][0]
        self.name, self.plan, self.task, self.icc = card.settings.name, card.plan, card.task, card.icc
        self.thresholds = {key: fmean(each.thresholds[key] for each, _ in members) for key in card.thresholds}
        self.runtimes = [partial(_finite_scores, self.name, runtime) for _, runtime in members]
        flipped = self.task.averages and (card.settings.flips if flips is None else flips)
        self.views = VIEWS if flipped else VIEWS[:1]

    @property
    def opinions(self) -> int:
        return len(self.runtimes) * len(self.views)

    def scores(self, pixels: np.ndarray, uncertainty: bool = False) -> np.ndarray:
        """The mean (image, channel, ...). `uncertainty` adds a channel: the largest deviation of a class's score."""
        if self.opinions == 1 and not uncertainty:
            return self.runtimes[0](np.ascontiguousarray(pixels))
        classes = len(self.plan.class_map.names)
        total, squares = np.zeros(1, np.float32), np.zeros(1, np.float32)
        for scores in self._opinions(pixels):
            total = total + scores
            squares = squares + scores[:, :classes] ** 2 if uncertainty else squares
        mean = total / self.opinions
        if not uncertainty:
            return mean
        variance = (squares / self.opinions - mean[:, :classes] ** 2).max(axis=1, keepdims=True)
        return np.concatenate([mean, np.sqrt(variance.clip(min=0))], axis=1)

    def _opinions(self, pixels: np.ndarray) -> Iterator[np.ndarray]:
        views = [pixels[:, ::down, ::across] for down, across in self.views]
        for runtime in self.runtimes:
            if isinstance(self.task, PatchTask):
                yield from np.split(runtime(np.concatenate(views)), len(views))
                continue
            for view, (down, across) in zip(views, self.views, strict=True):
                yield runtime(np.ascontiguousarray(view))[..., ::down, ::across]


def _finite_scores(name: str, runtime: Runtime, pixels: np.ndarray) -> np.ndarray:
    """NaN passes no threshold, so it would otherwise be taken for background."""
    scores = runtime(pixels)
    if not np.isfinite(scores.sum()):
        raise UserError(
            f"{name} gave scores that are not finite. On a GPU without bfloat16 its numbers may have overflowed: "
            "predict with device=cpu. Otherwise its training diverged: train it with a lower `lr`."
        )
    return scores

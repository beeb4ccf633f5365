"""How long training lasts, and the learning rate along the way."""

import math
from dataclasses import dataclass

from lobule.settings import Settings

FEWEST_STEPS, FEWEST_PATCHES = 500, 5600
# The papers' per-epoch rules (decay of the rate and of auxiliary losses) count tenths of a run.
EPOCHS = 10
LONGEST_ROUND = 250
WARM_UP = 0.05


@dataclass(frozen=True)
class Schedule:
    """A fold's number of steps, divided into rounds and epochs, and its learning rate at each."""

    steps: int
    lr_decay: float | None

    @classmethod
    def of(cls, settings: Settings, reviewed_pixels: float, patch: int) -> "Schedule":
        """The user's `steps`, or else enough for `passes` over the reviewed pixels, within limits."""
        suited = round(settings.passes * reviewed_pixels / (settings.batch_size * patch**2), -2)
        return cls.near(settings, max(suited, FEWEST_STEPS, FEWEST_PATCHES // max(8, settings.batch_size)))

    @classmethod
    def near(cls, settings: Settings, suited: float) -> "Schedule":
        """The user's `steps`, or else those that suit the data, up to `most_steps`."""
        return cls(settings.steps or int(min(suited, settings.most_steps or math.inf)), settings.lr_decay)

    @property
    def round_steps(self) -> int:
        """Steps between one validation and checkpoint and the next."""
        return min(math.ceil(self.steps / EPOCHS), LONGEST_ROUND)

    def epoch(self, step: int) -> int:
        """The tenth of the run, from 1, that a step is in."""
        return 1 + EPOCHS * step // self.steps

    def rate(self, step: int) -> float:
        """The learning rate at a step, as a share of `lr`."""
        if self.lr_decay is not None:
            return self.lr_decay ** (self.epoch(step) - 1)
        return min(1, (step + 1) / (WARM_UP * self.steps)) * (1 + math.cos(math.pi * step / self.steps)) / 2

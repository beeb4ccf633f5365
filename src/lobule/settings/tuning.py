"""The settings of `lobule tune`, and the ranges that it searches."""

import math
import re
from dataclasses import dataclass, field, fields
from typing import Any

from lobule.errors import UserError, listed
from lobule.settings.training import FileName, Settings

USUAL_TRIALS, MOST_TRIALS = 30, 5000
# The others change the tiles, which trials share, or what a score means.
SEARCHABLE = (
    *(
        "lr",
        "lr_decay",
        "weight_decay",
        "optimizer",
        "momentum",
        "batch_size",
        "steps",
        "passes",
        "threshold",
    ),
    *("loss.dice", "loss.boundary", "loss.boundary_weight", "loss.hausdorff", "model.flips"),
    *("model.standardise", "augment.*", "loss.function.*", "model.network.*"),
)
NUMBER = r"(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)"
FORMS = "`0 to 0.5`, `0.001 to 0.1 log`, `within 10x`, a list of choices, or null"


@dataclass
class TuneSettings(Settings):
    """The settings of `lobule tune`: those of training, with the search's space and limits."""

    search: dict[str, Any] = field(default_factory=dict)
    trials: int | None = None
    minutes: float | None = None
    # Taken as typed, since they may hold a class's name and a password.
    metric: FileName | None = None
    storage: FileName | None = None
    prune: bool = True
    nested: bool = False

    def __post_init__(self) -> None:
        if self.trials is None and self.minutes is None:
            self.trials = USUAL_TRIALS
        if self.trials is not None and not 1 <= self.trials <= MOST_TRIALS:
            raise UserError(f"trials={self.trials} is out of range. It must be from 1 to {MOST_TRIALS}.")
        if self.minutes is not None and not 0 < self.minutes < math.inf:
            raise UserError(f"minutes={self.minutes} is out of range. It must be above 0.")

    @property
    def training(self) -> Settings:
        """These settings without those of the search."""
        return Settings(**{each.name: getattr(self, each.name) for each in fields(Settings)})


@dataclass(frozen=True)
class Range:
    """The values searched for one setting: `choices`, or numbers from `low` to `high`, whole if both ends are."""

    low: Any = 0
    high: Any = 0
    log: bool = False
    choices: tuple[Any, ...] = ()

    @classmethod
    def parse(cls, key: str, given: Any, default: Any) -> "Range":
        """Read a range in one of the `FORMS`, for the setting `key` with this default."""
        if not any(re.fullmatch(pattern.replace("*", ".+"), key) for pattern in SEARCHABLE):
            raise UserError(
                f"search.{key}: only these can be searched: {listed(SEARCHABLE, 20)}. "
                "Try others with `lobule train -m`."
            )
        if isinstance(given, list) and given and not any(isinstance(each, list | dict) for each in given):
            return cls(choices=tuple(given))
        if found := re.fullmatch(rf"{NUMBER} to {NUMBER}( log)?", str(given).strip()):
            whole = not isinstance(default, float) and all(
                end.lstrip("-").isdecimal() for end in found.group(1, 2)
            )
            low, high = map(int if whole else float, found.group(1, 2))
            parsed = cls(low, high, bool(found[3]))
        elif (found := re.fullmatch(rf"within {NUMBER}x", str(given).strip())) and float(found[1]) > 1:
            if type(default) not in (int, float):
                raise UserError(f"search.{key}: `{given}` needs a number as the default. Write `A to B`.")
            ends = default / float(found[1]), default * float(found[1])
            low, high = (math.ceil(end) if type(default) is int else float(f"{end:.6g}") for end in ends)
            parsed = cls(low, high, True)
        else:
            raise UserError(f"search.{key}: can't read '{given}'. Write {FORMS}.")
        if low >= high or (parsed.log and low <= 0):
            raise UserError(f"search.{key}: {parsed} must rise, and on a log scale start above 0.")
        return parsed

    @property
    def ends(self) -> tuple[Any, ...]:
        """The values that are checked before a search starts: every choice, or both limits."""
        return self.choices or (self.low, self.high)

    def __contains__(self, value: Any) -> bool:
        if self.choices:
            return value in self.choices
        return type(value) in (int, type(self.low)) and self.low <= value <= self.high

    def __str__(self) -> str:
        return listed(self.choices) or f"{self.low:g} to {self.high:g}{' log' if self.log else ''}"

"""The ranges of the settings, which their types alone don't express, and the search space of `tune`."""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser

from lobule.errors import UserError
from lobule.settings import Settings
from lobule.settings.tuning import TuneSettings
from lobule.settings_text import flattened
from lobule.tasks import task_specs

SEARCH_PREFIX = "search."


class Limit(NamedTuple):
    """The values that a setting may take. `wording` completes the sentence "It must be ..."."""

    allows: Callable[[Any], bool]
    wording: str


def _between(low: float, high: float) -> Limit:
    return Limit(lambda value: low <= value <= high, f"from {low:g} to {high:g}")


def _per_channel(each: Limit) -> Limit:
    """Three numbers, or an empty list, which leaves the choice to the network."""
    return Limit(
        lambda values: len(values) in (0, 3) and all(map(each.allows, values)),
        f"three numbers, for red, green and blue, each {each.wording}; divide those of 8-bit pixels by 255",
    )


POSITIVE = Limit(lambda value: 0 < value < math.inf, "above 0")
LIMITS = {
    **dict.fromkeys(("steps", "passes", "most_steps", "batch_size", "lr", "lr_decay"), POSITIVE),
    **dict.fromkeys(("tile_budget", "mpp", "match_um", "border.um", "horizon", "region_um"), POSITIVE),
    "permutations": _between(0, 100_000),
    **dict.fromkeys(("loss.dice", "loss.hausdorff", "loss.agreement"), _between(0, 1000)),
    **dict.fromkeys(("loss.boundary_weight", "weight_decay", "margin_um"), _between(0, 1000)),
    **dict.fromkeys(("augment.scale", "augment.stain", "augment.noise"), _between(0, 1)),
    **dict.fromkeys(("augment.colour", "augment.jpeg"), _between(0, 1)),
    "augment.rotation": _between(0, 180),
    "augment.distortion": _between(0, 0.3),
    "augment.blur": _between(0, 10),
    "set_aside": _between(0, 0.5),
    "checkpoint_minutes": _between(0, 10_000),
    "momentum": _between(0, 1),
    "largest_tile": _between(1, 8),
    "crops": _between(1, 100),
    "seed": _between(0, 2**32 - 1),
    "workers": _between(0, 256),
    "folds": _between(2, 1000),
    "repeats": _between(1, 100),
    "test_fraction": _between(0, 0.9),
    "train_fraction": Limit(lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "threshold": Limit(lambda value: 0 < value < 1, "between 0 and 1"),
    "model.mean": _per_channel(_between(0, 1)),
    "model.std": _per_channel(Limit(lambda value: 0 < value <= 1, "above 0 and at most 1")),
    "scale": Limit(
        lambda scale: scale == "pixels" or (type(scale) in (int, float) and 0.05 <= scale <= 256),
        "microns per pixel from 0.05 to 256, or `pixels`",
    ),
    "classes": Limit(
        lambda classes: isinstance(classes, list | dict),
        "a list of classes, or a map from labels to classes",
    ),
}


def check_limits(settings: Any) -> None:
    """Raise `UserError` for the first setting that is out of range."""
    given = flattened(asdict(settings))
    limits = dict(LIMITS)
    if isinstance(settings, Settings):
        spec = task_specs(settings.model.task)[0]
        spec.read_options(settings.task_options)
        sides = spec.patch_sides
        limits["patch"] = Limit(
            sides.__contains__, f"a multiple of {sides.step} from {sides[0]} to {sides[-1]}"
        )
    for key, value in given.items():
        if value is not None and key in limits and not limits[key].allows(value):
            raise UserError(f"{key}={value} is out of range. It must be {limits[key].wording}.")


def is_search_range(override: str) -> bool:
    """Whether the override gives `tune` a range to search, as `search.lr=...` does."""
    return override.lstrip("+").startswith(SEARCH_PREFIX)


def apply_search_ranges(settings: TuneSettings, overrides: list[str]) -> None:
    """Bring `settings.search` in line with the command line, and check that both ends of each range are allowed.

    A setting that is fixed on the command line is not searched, unless a range is given there too.
    """
    # Slow to import, and no other command needs it.
    from lobule.training.tuning.search import space_of, with_values

    parsed = OverridesParser.create().parse_overrides(overrides)
    given = flattened({override.key_or_group: override.value() for override in parsed})
    space = {key: span for key, span in flattened(settings.search).items() if key not in given}
    space |= {key.removeprefix(SEARCH_PREFIX): span for key, span in given.items() if is_search_range(key)}
    settings.search = {key: span for key, span in space.items() if span is not None}
    for key, span in space_of(settings).items():
        for end in span.ends:
            check_limits(with_values(settings.training, {key: end}))

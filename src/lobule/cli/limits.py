"""The ranges that types alone don't express."""

import math
from collections.abc import Callable
from typing import Any

from lobule.errors import UserError
from lobule.settings import PATCH_MULTIPLE
from lobule.settings_text import flattened, plain

Rule = tuple[Callable[[Any], bool], str]


def between(low: float, high: float) -> Rule:
    return lambda value: low <= value <= high, f"from {low:g} to {high:g}"


def per_channel(rule: Rule) -> Rule:
    """An empty list leaves the choice to the network."""
    wording = f"three numbers, for red, green and blue, each {rule[1]}; divide those of 8-bit pixels by 255"
    return lambda values: len(values) in (0, 3) and all(map(rule[0], values)), wording


POSITIVE: Rule = (lambda value: 0 < value < math.inf, "above 0")
SHARE: Rule = (lambda value: 0 < value < 1, "between 0 and 1")
WHOLE_PATCH: Rule = (lambda side: 32 <= side <= 1024 and not side % 16, "a multiple of 16 from 32 to 1024")
RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ("steps", "passes", "batch_size", "lr", "lr_decay", "tile_budget", "mpp", "match_um", "border.um"),
        POSITIVE,
    ),
    **dict.fromkeys(
        (
            "weight_decay",
            "loss.dice",
            "loss.hausdorff",
            "loss.agreement",
            "margin_um",
            "loss.boundary_weight",
        ),
        between(0, 1000),
    ),
    **dict.fromkeys(("augment.scale", "augment.stain", "augment.noise"), between(0, 1)),
    "augment.rotation": between(0, 180),
    "augment.distortion": between(0, 0.3),
    "augment.blur": between(0, 10),
    "set_aside": between(0, 0.5),
    "checkpoint_minutes": between(0, 10_000),
    "momentum": between(0, 1),
    "largest_tile": between(1, 8),
    "crops": between(1, 100),
    "seed": between(0, 2**32 - 1),
    "workers": between(0, 256),
    "folds": between(2, 1000),
    "repeats": between(1, 100),
    "test_fraction": between(0, 0.9),
    "threshold": SHARE,
    "model.mean": per_channel(between(0, 1)),
    "model.std": per_channel((lambda value: 0 < value <= 1, "above 0 and at most 1")),
    "patch": (
        lambda side: 64 <= side <= 4096 and not side % PATCH_MULTIPLE,
        f"a multiple of {PATCH_MULTIPLE} from 64 to 4096",
    ),
    "scale": (
        lambda scale: scale == "pixels" or (type(scale) in (int, float) and 0.05 <= scale <= 256),
        "microns per pixel from 0.05 to 256, or `pixels`",
    ),
    "classes": (
        lambda classes: isinstance(classes, list | dict),
        "a list of classes, or a map from labels to classes",
    ),
}


def check_limits(settings: Any) -> None:
    given = flattened(plain(settings))
    rules = RULES | (
        {"patch": WHOLE_PATCH} if given.get("model.task") in ("classification", "grading") else {}
    )
    for key, value in given.items():
        if value is not None and key in rules and not rules[key][0](value):
            raise UserError(f"{key}={value} is out of range. It must be {rules[key][1]}.")

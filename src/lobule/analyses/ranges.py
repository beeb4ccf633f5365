"""Refusing a numeric setting that makes no sense."""

from collections.abc import Mapping

from lobule.errors import UserError


def require_within(settings: object, ranges: Mapping[str, tuple[float, float]]) -> None:
    for key, (low, high) in ranges.items():
        if not low <= (value := getattr(settings, key)) <= high:
            raise UserError(f"{key}={value} is out of range. It must be from {low} to {high}.")

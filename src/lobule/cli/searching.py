"""The part of `tune`'s command line that shapes its search space."""

from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from lobule.cli.limits import check_limits
from lobule.cli.overrides import quoted
from lobule.settings.tuning import TuneSettings
from lobule.settings_text import flattened
from lobule.training.tuning.space import space_of, with_values

PREFIX = "search."


def is_range(override: str) -> bool:
    return override.lstrip("+").startswith(PREFIX)


def shipped_space(model: Any) -> list[str]:
    """A tabular model has none of the networks' settings."""
    general = ["search=general"] * (model.task != "tabular")
    return [*general, f"search/task={quoted(model.task)}", f"search/model={quoted(model.name)}"]


def settle_space(settings: TuneSettings, overrides: list[str]) -> None:
    """A setting that is fixed on the command line is not searched, unless a range is given there too."""
    parsed = OverridesParser.create().parse_overrides(overrides)
    given = flattened({override.key_or_group: override.value() for override in parsed})
    space = {key: span for key, span in flattened(settings.search).items() if key not in given}
    space |= {key.removeprefix(PREFIX): span for key, span in given.items() if is_range(key)}
    settings.search = {key: span for key, span in space.items() if span is not None}
    for key, span in space_of(settings).items():
        for end in span.ends:
            check_limits(with_values(settings.training, {key: end}))

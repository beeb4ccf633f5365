"""Refusing a setting that the user gave and that nothing would read.

What counts as given is what was typed: on the command line, in a call to `lobule.api`, or in params.yaml. Files in
conf/ and experiments are presets, which serve many models, so they may hold more than one run reads.
A line of settings may describe several runs, as a sweep does. A setting is accepted if any of them reads it.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from lobule.cli.analysis_uses import ANALYSIS_USES
from lobule.cli.searching import PREFIX
from lobule.cli.uses import COMMAND_USES, TASKS, Uses, conditions_of
from lobule.errors import UserError
from lobule.settings.tuning import TuneSettings
from lobule.settings_text import flattened
from lobule.training.tuning.space import space_of, with_values

PREPARING = ("check", "split", "tiles")


def given_keys(overrides: Iterable[str]) -> list[str]:
    """The dotted names of the settings that these overrides give. A null asks for nothing, so it gives none."""
    given: dict[str, Any] = {}
    for text in overrides:
        key, _, value = text.partition("=")
        if key == "classes":
            # Hydra's grammar can't read every label.
            given[key] = None if value.strip() == "null" else value
        elif not (override := OverridesParser.create().parse_override(text)).is_delete():
            given |= flattened({override.key_or_group: override.value()})
    return [key for key, value in given.items() if value is not None]


def uses_of(command: str, settings: Any) -> Uses:
    """An analysis of the user's own lists nothing, so all its settings are accepted."""
    return ANALYSIS_USES.get(settings.analysis, {}) if command == "analyse" else COMMAND_USES[command]


def refuse_unused(command: str, keys: Sequence[str], runs: Iterable[Any], read_cohort: bool) -> None:
    """Raise `UserError` for the `keys` that none of the runs, given as their settings, would read."""
    reasons = dict.fromkeys(keys, "")
    for settings in runs:
        for variant in _variants(command, keys, settings):
            table = uses_of(command, variant)
            for key in list(reasons):
                if reason := _why_unused(key, table, variant, read_cohort):
                    reasons[key] = reasons[key] or reason
                else:
                    del reasons[key]
            if not reasons:
                return
    lines = [f"`{key}` would have no effect: {reason}. Leave it out." for key, reason in reasons.items()]
    raise UserError("\n".join(lines))


def _why_unused(key: str, table: Uses, settings: Any, read_cohort: bool) -> str:
    if re.match(r"hydra[./](?!searchpath)", key):
        return "Hydra only composes the settings; `out` says where results go, and `launcher` where jobs run"
    # A range is searched in vain if the setting that it varies is never read.
    conditions = conditions_of(key.removeprefix(PREFIX), table) or ()
    tested = (condition for condition in conditions if read_cohort or not condition.reads_cohort)
    return next((condition.reason for condition in tested if not condition.holds(settings)), "")


def _variants(command: str, keys: Sequence[str], settings: Any) -> Iterator[Any]:
    """The settings, and the others that they stand for."""
    yield settings
    if command in PREPARING and not {"model", "model.task", "experiment"}.intersection(keys):
        # The model is yet to be named, to `train`.
        for task in TASKS:
            yield replace(settings, model=replace(settings.model, task=task))
    if isinstance(settings, TuneSettings):
        for key, span in space_of(settings).items():
            for end in span.ends:
                yield replace(settings, **vars(with_values(settings.training, {key: end})))

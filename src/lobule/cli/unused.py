"""Refusing a setting that the user gave and that nothing would read.

What counts as given is what was typed: on the command line, in a call to `lobule.api`, or in params.yaml. Files in
conf/ and experiments are presets, which serve many models, so they may hold more than one run reads.
A line of settings may describe several runs, as a sweep does. A setting is accepted if any of them reads it.

`lobule.cli.uses` says when each command reads each setting. The same for Lobule's analyses is here.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from lobule.cli.limits import SEARCH_PREFIX
from lobule.cli.uses import (
    COMMAND_USES,
    MPP_LACKING,
    TASKS,
    Condition,
    Uses,
    conditions_of,
    needs,
    never,
    uses,
)
from lobule.errors import UserError
from lobule.settings.tuning import TuneSettings
from lobule.settings_text import flattened

# The commands that get a cohort ready for `train`, perhaps before any model is named.
PREPARING = ("check", "split", "tiles")


def _needs_or_demo(*keys: str) -> Condition:
    """Holds if one of the settings is given, or on the demo, which brings its own tables and manifests."""
    given = needs(*keys)
    return Condition(lambda settings: given.holds(settings) or not settings.cohort, given.reason)


DRAWN_FOLDS = Condition(lambda s: not s.splits, "`splits` already decides the folds")
OF_TABLES = uses("analysis out")
OF_SLIDES = OF_TABLES | {
    **uses("cohort patients masks unmarked split splits check_copies distinct_ids same_patients"),
    **uses("mpp", MPP_LACKING),
    **uses("patient_column", needs("patients")),
    **uses(
        "classes",
        Condition(
            lambda s: isinstance(s.classes, dict),
            "an analysis has its own classes; rename labels to them as in classes={theirs:ours}",
        ),
    ),
    **uses("folds split_seed", never("this analysis fits nothing on the study's folds")),
}

GROUPED = Condition(lambda s: s.group not in (None, "none"), "it goes with `group`")
DUCTS = Condition(lambda s: s.ducts, "it goes with ducts=true")
ECOLOGY = OF_SLIDES | {
    **uses("group ihc ck5 ducts partition square_um seeds matched maps seed"),
    **uses("order strata covariates resamples", GROUPED),
    **uses(
        "aligned",
        Condition(lambda s: s.ihc or not s.aligned or (s.ducts and not s.cohort), "it goes with `ihc`"),
    ),
    **uses("min_cells min_ducts invasive", DUCTS),
    **uses(
        "spare_lobules",
        DUCTS,
        Condition(lambda s: s.invasive != "drawn", "with invasive=drawn nothing is inferred"),
    ),
}

GRADING = OF_SLIDES | uses("readers predictions order percentile consensus")

INERTIA = OF_SLIDES | {
    **uses("group positive clusters normalise cleanup majority tile_um pixel_um min_area_um2"),
    **uses("folds split_seed", DRAWN_FOLDS),
}

FOREST = Condition(
    lambda s: s.readers or not (s.cohort or s.find or s.regions),
    "it is the forest's, which learns from `readers`",
)
INVOLUTION = OF_SLIDES | {
    **uses("find readers smallest_acinus_um2 large_lumen_um2 widest_acinus_um gap_um"),
    **uses("regions", Condition(lambda s: not s.find, "find=true finds the lobules instead")),
    **uses(
        "fewest_acini", Condition(lambda s: s.find or (s.cohort and not s.regions), "it goes with find=true")
    ),
    **uses("age variables covariates", _needs_or_demo("patients")),
    **uses("seed", FOREST),
    **uses("folds split_seed", FOREST, DRAWN_FOLDS),
}

SCORED = _needs_or_demo("patients")
MORPHOMETRY = OF_SLIDES | {
    **uses(
        "regions nuclei smallest_um2 largest_um2 fewest_nuclei link_um smoothing_um texture_mpp second_cohort"
    ),
    **uses("rounds top components covariates", SCORED),
    **uses("score", _needs_or_demo("patients", "second_patients")),
    **uses("seed distance signature", _needs_or_demo("patients", "second_cohort")),
    **uses("patient_column", needs("patients", "second_patients")),
    **uses("second_patients", needs("second_cohort")),
    **uses("outcome", needs("second_patients")),
    **uses("event", needs("outcome")),
}

GROUPS = OF_TABLES | {
    **uses("table value group patient patients paired order strata covariates"),
    **uses("patient_column", needs("patients")),
    **uses("resamples seed", Condition(lambda s: not s.paired, "a paired comparison draws nothing")),
}

SURVIVAL = OF_TABLES | {
    **uses("table time event event_value competing_value group value covariates horizon"),
    **uses("patient patients split same_patients distinct_ids"),
    **uses("order", needs("group")),
    **uses("strata", needs("group", "value", "covariates")),
    **uses("patient_column", needs("patients")),
}

ANALYSIS_USES: dict[str, Uses] = {
    "agreement": OF_TABLES | uses("table consensus model order"),
    "ecology": ECOLOGY,
    "grading": GRADING,
    "groups": GROUPS,
    "inertia": INERTIA,
    "involution": INVOLUTION,
    "morphometry": MORPHOMETRY,
    "survival": SURVIVAL,
}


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
    """When the command reads each of its settings. A study's own analysis lists none, so all are accepted."""
    if command == "analyse":
        return ANALYSIS_USES.get(settings.analysis, {})
    return COMMAND_USES[command]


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
    conditions = conditions_of(key.removeprefix(SEARCH_PREFIX), table) or ()
    tested = (condition for condition in conditions if read_cohort or not condition.reads_cohort)
    return next((condition.reason for condition in tested if not condition.holds(settings)), "")


def _variants(command: str, keys: Sequence[str], settings: Any) -> Iterator[Any]:
    """The settings, and the others that a later `train` or a search's trials may make of them."""
    yield settings
    if command in PREPARING and not {"model", "model.task", "experiment"}.intersection(keys):
        for task in TASKS:
            yield replace(settings, model=replace(settings.model, task=task))
    if isinstance(settings, TuneSettings):
        # Slow to import, and no other command needs it.
        from lobule.training.tuning.search import space_of, with_values

        for key, span in space_of(settings).items():
            for end in span.ends:
                yield replace(settings, **vars(with_values(settings.training, {key: end})))

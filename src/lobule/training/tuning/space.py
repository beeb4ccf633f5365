"""The space that a search covers, and the settings at a point of it."""

from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lobule.errors import UserError
from lobule.settings import Settings
from lobule.settings.tuning import Range, TuneSettings
from lobule.settings_text import flattened, plain

Space = dict[str, Range]
Values = Mapping[str, Any]


def space_of(settings: TuneSettings) -> Space:
    defaults, model = flattened(plain(settings.training)), settings.model
    given = {key: value for key, value in flattened(settings.search).items() if value is not None}
    if model.network.get("frozen") is True:
        # Each augmentation would have its own features computed and stored.
        given = {key: value for key, value in given.items() if not key.startswith("augment.")}
    if model.task == "tabular" and (idle := [key for key in given if not key.startswith("model.network.")]):
        raise UserError(
            f"search.{idle[0]} means nothing to a tabular model. Search model.network's settings."
        )
    if not given:
        raise UserError(
            f"Nothing is left to search for {model.name}. Fix fewer settings, or give ranges in "
            f"conf/search/model/{model.name}.yaml or as in 'search.model.network.NAME=1 to 10'."
        )
    return {key: Range.parse(key, given[key], defaults.get(key)) for key in sorted(given)}


def defaults_in(space: Space, settings: Settings) -> dict[str, Any]:
    """The first trial leaves the other settings alone, so it is the defaults even where they lie outside."""
    defaults = flattened(plain(settings))
    return {key: defaults[key] for key in space if key in defaults and defaults[key] in space[key]}


def with_values(settings: Settings, values: Values) -> Settings:
    config = OmegaConf.structured(settings)
    for key, value in values.items():
        try:
            OmegaConf.update(config, key, value)
        except OmegaConfBaseException as error:
            raise UserError(
                f"search.{key}: {str(error).splitlines()[0]}. Correct its name or range."
            ) from error
    changed: Any = OmegaConf.to_object(config)
    return changed


def values_text(values: Values) -> str:
    return " ".join(
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={'null' if value is None else value}"
        for key, value in values.items()
    )

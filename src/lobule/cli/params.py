"""`--params params.yaml`: DVC doesn't compose Hydra, so its stages hand their choices over in this file."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from lobule.cli.overrides import override_for
from lobule.errors import UserError, listed
from lobule.settings import Settings
from lobule.settings_text import flattened

# A stage also takes the sections of the stages before it.
STAGES = ("split", "tiles", "train")
PIPELINE_KEYS = ("generate", "inputs", "models")


class Params(NamedTuple):
    """What a params.yaml gives one stage."""

    overrides: list[str]
    optional: Sequence[str] = ()
    """Those of the overrides that this stage may have no use for, since they serve other stages too."""
    models: Sequence[str] = ()
    """All the models that the pipeline trains with these settings."""


def section_params(path: Path, name: str, schema_for: Callable[[list[str]], type]) -> Params:
    """One stage of a study: its own section, over those settings of `common` that its command has."""
    params = _read(path)
    common, own = (params.get(key) or {} if isinstance(params, dict) else None for key in ("common", name))
    if not (isinstance(common, dict) and isinstance(own, dict) and own):
        raise UserError(f"{path} should have the sections common and {name}, each with `key: value` lines.")
    known = {field.name for field in fields(schema_for(_overrides(own)))}
    if unknown := common.keys() - {field.name for field in fields(Settings)}:
        raise UserError(
            f"{path}: `common` has {listed(sorted(unknown))}. Move that to the stage that it is for."
        )
    shared = _overrides({key: value for key, value in common.items() if key in known})
    return Params(shared + _overrides(own), [text for text in shared if text not in _overrides(own)])


def _overrides(section: dict[str, Any]) -> list[str]:
    return [override_for(key, value) for key, value in flattened(section).items() if value is not None]


def _read(path: Path) -> Any:
    try:
        return yaml.safe_load(path.read_text(encoding="utf-8"))
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error


def pipeline_params(path: Path, command: str) -> Params:
    """A value of null leaves the default. `tiles` gets every model, since each may need its own."""
    params = _read(path)
    known = ("common", *STAGES)
    if not isinstance(params, dict) or not all(isinstance(params.get(name) or {}, dict) for name in known):
        raise UserError(f"{path} should have the sections {listed(known)}, each with `key: value` lines.")
    if unknown := params.keys() - {*known, *PIPELINE_KEYS}:
        raise UserError(
            f"{path}: nothing reads {listed(sorted(unknown))}. Put settings under one of: {listed(known)}."
        )
    models = params.get("models", [])
    if not isinstance(models, list) or not all(isinstance(name, str) for name in models):
        raise UserError(f"{path}: `models` should be a list of names, as in [imnet, unet].")
    sections = ["common", *STAGES[: STAGES.index(command) + 1 if command in STAGES else -1]]
    chosen = {key: value for name in sections for key, value in flattened(params.get(name) or {}).items()}
    overrides = _overrides(chosen)
    if command == "tiles" and models:
        overrides.append(f"model={','.join(models)}")
    # Only `train` sees every section, so only it can tell that a setting is read by no stage.
    return Params(overrides, models=models) if command == "train" else Params(overrides, optional=overrides)

"""`--params params.yaml`: DVC doesn't compose Hydra, so its stages hand their choices over in this file."""

from pathlib import Path
from typing import Any

import yaml

from lobule.cli.overrides import override_for
from lobule.errors import UserError, listed
from lobule.settings_text import flattened

# A stage also takes the sections of the stages before it.
STAGES = ("split", "tiles", "train")
PIPELINE_KEYS = ("generate", "inputs", "models")


def overrides_from(path: Path, command: str) -> list[str]:
    """A value of null leaves the default. `tiles` gets every model, since each may need its own."""
    try:
        params: Any = yaml.safe_load(path.read_text(encoding="utf-8"))
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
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
    overrides = [override_for(key, value) for key, value in chosen.items() if value is not None]
    if command == "tiles" and models:
        overrides.append(f"model={','.join(models)}")
    return overrides

"""Turning what users type, and DVC's params.yaml, into overrides that Hydra's grammar accepts."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from lobule.errors import UserError, listed
from lobule.settings import FileName, PredictSettings, Settings
from lobule.settings_text import flattened

# These may hold a path, as in `local-dir:models (2)/uni`, which Hydra's grammar would refuse.
NETWORK_FILE = re.compile(r"\+*model\.network\.(members\.\w+\.)?(encoder|weights)")
# The sections of a pipeline's params.yaml. A stage also takes those of the stages before it.
STAGES = ("split", "tiles", "train")
# The keys that dvc.yaml reads itself.
PIPELINE_KEYS = ("generate", "inputs", "models")


def file_settings(schema: type) -> dict[str, bool]:
    """The settings that name files, and whether each is a list. Their values are taken exactly as typed."""
    hints = {name: repr(hint) for name, hint in get_type_hints(schema, include_extras=True).items()}
    keys = {name: "list[" in hint for name, hint in hints.items() if repr(FileName) in hint}
    return keys | {"run": True} if schema is PredictSettings else keys


def quoted(text: str) -> str:
    """The text as a value that Hydra takes literally."""
    return QuotedString(text.replace("${", "\\${"), Quote.single).with_quotes()


def override_for(key: str, value: Any) -> str:
    """The override that gives a setting this Python value."""
    if key == "classes" and isinstance(value, Mapping | list):
        names = [*value, *(value.values() if isinstance(value, Mapping) else ())]
        if odd := [name for name in names if type(name) not in (str, int)]:
            raise UserError(
                f"classes: {odd[0]} is not a name. Put yes and no in quotes, and leave a label out by `skip`."
            )
    return f"{key}={json.dumps(value, ensure_ascii=False) if key == 'classes' else _literal(value)}"


def jobs_for(schema: type, arguments: list[str], multirun: bool) -> list[list[str]]:
    """The overrides of each job: one job, or with `multirun` every combination of the listed values."""
    files = file_settings(schema)
    return [list(job) for job in product(*(_alternatives(text, multirun, files) for text in arguments))]


def _alternatives(argument: str, multirun: bool, files: dict[str, bool]) -> list[str]:
    """An argument as an override, or as one for each value of a sweep. `files` is from `file_settings`."""
    key, equals, text = argument.partition("=")
    if not equals and not key.startswith("~"):
        raise UserError(
            f"'{argument}' is not a setting. Write settings as key=value, without spaces around the =."
        )
    if key in files and text != "null" and not re.fullmatch(r"\[?['\"].*['\"]\]?", text):
        if files[key]:
            parts = [text] if Path(text).exists() else text.removeprefix("[").removesuffix("]").split(",")
            return [f"{key}=[{','.join(quoted(_from_home(part.strip())) for part in parts if part.strip())}]"]
        several = multirun and key == "cohort" and not Path(text).exists()
        return [f"{key}={quoted(_from_home(part))}" for part in (text.split(",") if several else [text])]
    if files.get(key) and text != "null" and not text.startswith("["):
        return [f"{key}=[{text}]"]
    if key == "experiment" and text.endswith(".yaml") and Path(_from_home(text)).is_file():
        return [f"{key}={quoted(_from_home(text))}"]
    if NETWORK_FILE.fullmatch(key) and text != "null" and not text.startswith(("'", '"')):
        return [f"{key}={quoted(_from_home(part))}" for part in (text.split(",") if multirun else [text])]
    if key == "classes":
        # Read by `parse_classes`.
        return [argument]
    try:
        parsed = OverridesParser.create().parse_override(argument)
    except HydraException as error:
        raise UserError(
            f"Can't read the setting {argument} ({str(error).splitlines()[0]}). Put the value in quotes."
        ) from error
    if not parsed.is_sweep_override():
        return [argument]
    if not multirun or not parsed.is_discrete_sweep():
        raise UserError(f"{argument} gives several values. List them with commas and add -m to run each.")
    return [f"{key}={value}" for value in parsed.sweep_string_iterator()]


def _from_home(text: str) -> str:
    """Not every shell expands the ~ in `cohort=~/c.csv`."""
    return str(Path(text).expanduser()) if text.startswith("~/") else text


def _literal(value: Any) -> str:
    if isinstance(value, str | PathLike):
        return quoted(str(value))
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_literal, value)) + "]"
    return "null" if value is None else str(value)


def parse_classes(text: str) -> Any:
    """Read `[duct,nest]` or `{DCIS:duct,Fat:ignore}`, with quotes where a label has a comma or a colon.

    Labels have spaces, accents and signs such as # and +, which Hydra's grammar refuses in a key.
    """
    if text.strip() == "null":
        return None
    word = r"""\s*(?:"([^"]*)"|'([^']*)'|([^,:"'{}\[\]]+?))\s*"""
    inside = re.sub(r"^\s*[\[{](.*)[\]}]\s*$", r"\1", text)
    if not re.fullmatch(rf"(?:{word}(?::{word})?(?:,|$))+", inside):
        raise UserError(
            f"Can't read classes={text}. Write classes=[duct,nest] or 'classes={{DCIS:duct,Fat:ignore}}'."
        )
    pairs = [
        ("".join(parts[:3]), "".join(parts[3:]))
        for parts in re.findall(rf"{word}(?::{word})?(?:,|$)", inside)
    ]
    if len(dict(pairs)) < len(pairs):
        raise UserError(f"classes={text} names a label twice. Give each label once.")
    if any(target for _, target in pairs):
        return {label: target or label for label, target in pairs}
    return [label for label, _ in pairs]


# `--params params.yaml`: DVC doesn't compose Hydra, so its stages hand their choices over in this file.


class Params(NamedTuple):
    """What a params.yaml gives one stage."""

    overrides: list[str]
    optional: Sequence[str] = ()
    """Those of the overrides that this stage may have no use for, since they serve other stages too."""
    models: Sequence[str] = ()
    """All the models that the pipeline trains with these settings."""


def section_params(path: Path, name: str, schema_for: Callable[[list[str]], type]) -> Params:
    """The settings of a published study's stage: its own section, on top of those in `common` that it has."""
    params = _read(path)
    common, own = (params.get(key) or {} if isinstance(params, dict) else None for key in ("common", name))
    if not (isinstance(common, dict) and isinstance(own, dict) and own):
        raise UserError(f"{path} should have the sections common and {name}, each with `key: value` lines.")
    known = {field.name for field in fields(schema_for(_overrides(own)))}
    if unknown := common.keys() - {field.name for field in fields(Settings)}:
        raise UserError(
            f"{path}: `common` has {listed(sorted(unknown))}. Move that to the stage that it is for."
        )
    if common.get("data") not in (None, "demo") and "data" not in known and "cohort" in known:
        raise UserError(f"{path}: the stage {name} takes no `data`. In `common`, give `cohort` instead.")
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
    """The settings of a stage of the main pipeline. A value of null leaves the default.

    The stage `tiles` gets every model, since each may need tiles at a scale of its own.
    """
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

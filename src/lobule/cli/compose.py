"""From overrides to validated settings, with Hydra.

Each layer applies on top of the one before:

1. the command's schema, and the conf/config.yaml that comes with Lobule;
2. the study's own conf/config.yaml;
3. the chosen files of the groups `model`, `data` and `demo`;
4. the file that `--config-name` names, which takes the place of layer 2;
5. the `experiment`;
6. the overrides.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException
from yaml import YAMLError

from lobule.cli.limits import apply_search_ranges, check_limits, is_search_range
from lobule.cli.overrides import parse_classes, quoted
from lobule.errors import UserError, listed
from lobule.settings import Settings
from lobule.settings.training import USUAL_NORMALISATION
from lobule.settings.tuning import TuneSettings
from lobule.settings_text import flattened
from lobule.study import pretrained_names, shipped, studies_in_use
from lobule.tasks import task_specs

# The config groups that users choose from, and the choice of each if they make none.
GROUPS = {"model": "imnet", "data": None, "experiment": None, "launcher": "local"}
SEARCH_GROUPS = ("search", "optional search/task", "optional search/model")
# What Hydra, and so `--info`, calls the primary config and layers 2 and 4.
PRIMARY, STUDY_CONFIG, NAMED_CONFIG = "lobule_command", "study_config", "named_config"
DEFAULT_CONFIG_NAME = "config"


@dataclass(frozen=True)
class Composition:
    """A job's settings, and what Hydra made them from.

    Args:
        settings: An instance of the command's schema.
        config: Hydra's result, in which interpolations such as `${seed}` are still unresolved.
        overrides: Those that Hydra was given, with the demo's presets.
        config_name: From `--config-name`.
    """

    settings: Any
    config: DictConfig
    overrides: list[str]
    config_name: str


def compose_settings(schema: type, overrides: list[str]) -> Any:
    """The validated settings that these overrides give, as an instance of the dataclass `schema`."""
    return compose(schema, overrides).settings


def compose(schema: type, overrides: list[str], config_name: str = DEFAULT_CONFIG_NAME) -> Composition:
    """Compose and validate a job's settings. Raises `UserError` for any mistake in them or in conf/."""
    # Hydra's grammar can't read every label, nor a search's ranges, so these two are applied afterwards.
    classes = [text for text in overrides if _has(schema, "classes") and text.startswith("classes=")]
    ranges = [text for text in overrides if schema is TuneSettings and is_search_range(text)]
    overrides = [text for text in overrides if text not in classes + ranges]
    try:
        config = _hydra_compose(schema, overrides, config_name)
        if _starts_from_pretrained(config, overrides):
            overrides = [f"model={config.start_from}", *overrides]
            config = _hydra_compose(schema, overrides, config_name)
        _refuse_overruled(config, schema, overrides, config_name)
        if presets := _presets(config, schema):
            config = _hydra_compose(schema, [*overrides, *presets], config_name)
        if missing := OmegaConf.missing_keys(config):
            raise UserError(
                f"Give {listed(f'{key}=...' for key in sorted(missing))}. --help shows an example."
            )
        settings: Any = OmegaConf.to_object(config)
    # Hydra raises ValueError for `data=null`.
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
        raise UserError(_explain(error, schema, config_name)) from error
    if added := _keys_outside_schema(settings):
        raise UserError(_no_such_setting(added[0], schema))
    if classes:
        settings.classes = parse_classes(classes[-1].partition("=")[2])
    check_limits(settings)
    if schema is TuneSettings:
        apply_search_ranges(settings, [*overrides, *ranges])
    return Composition(settings, config, [*overrides, *presets], config_name)


def _has(schema: type, setting: str) -> bool:
    return any(each.name == setting for each in fields(schema))


def _starts_from_pretrained(config: DictConfig, overrides: list[str]) -> bool:
    """Whether `start_from` names one of Lobule's models and nothing else has chosen the network."""
    is_named = any(text.startswith("model=") for text in overrides)
    return (
        config.get("start_from") in pretrained_names()
        and config.model.name == GROUPS["model"]
        and not is_named
    )


def _presets(config: DictConfig, schema: type) -> list[str]:
    """The files that follow from the user's other choices: the model's search space, and the demo's short run."""
    presets = []
    # A space from `search=NAME` or from an experiment is complete as it is.
    if schema is TuneSettings and not config.search:
        # The general space is of the settings of networks that learn from pixels.
        if task_specs(config.model.task)[0].reads_pixels:
            presets.append("search=general")
        presets += [f"search/task={quoted(config.model.task)}", f"search/model={quoted(config.model.name)}"]
    if issubclass(schema, Settings) and _uses_demo(config):
        presets += ["data=demo", f"demo={config.get('task') or config.model.task}"]
        if "task" not in config:
            presets.append(f"demo/model={quoted(config.model.name)}")
    return presets


def _uses_demo(config: DictConfig) -> bool:
    return not (config.cohort or config.table or config.get("run")) and config.data.name in (None, "demo")


def _keys_outside_schema(settings: Any) -> list[str]:
    """Hydra lets a plus sign add any key, which nothing would read."""
    known = {each.name for each in fields(settings)}
    groups = {name: value for name, value in vars(settings).items() if is_dataclass(value)}
    nested = [f"{name}.{key}" for name, group in groups.items() for key in _keys_outside_schema(group)]
    return [*(name for name in vars(settings) if name not in known), *nested]


def _refuse_overruled(config: DictConfig, schema: type, overrides: list[str], config_name: str) -> None:
    """Refuse `model=` or `data=` if a later layer sets another, as a run's experiment.yaml or a best.yaml does."""
    last = {text.partition("=")[0]: text for text in overrides}
    if not issubclass(schema, Settings) or ("experiment" not in last and config_name == DEFAULT_CONFIG_NAME):
        return
    for group in ("model", "data"):
        text = None if f"{group}.name" in last else last.get(group)
        if text and _hydra_compose(schema, [text], DEFAULT_CONFIG_NAME)[group].name != config[group].name:
            layer = "experiment" if "experiment" in last else f"config {config_name}"
            other = ", or name other patients with `cohort`" if group == "data" else ""
            made = "tuned" if config.tuned_on else "made"
            raise UserError(
                f"{text}: the {layer} was {made} with another {group}, and sets it. Leave `{group}` out{other}."
            )


# Laying the files out for Hydra.


def _hydra_compose(schema: type, overrides: list[str], config_name: str) -> DictConfig:
    with hydra_for(schema, overrides, config_name) as arguments:
        return hydra.compose(PRIMARY, arguments)


@contextmanager
def hydra_for(schema: type, overrides: list[str], config_name: str) -> Iterator[list[str]]:
    """Start Hydra with a command's layers as the config `PRIMARY`, and yield the overrides to compose it with."""
    is_named, trains = config_name != DEFAULT_CONFIG_NAME, issubclass(schema, Settings)
    named = _read_named_config(config_name) if is_named else _TopLevelConfig()
    # config.yaml holds the settings of the commands that train, and no others.
    own = _read_study_config() if trains and (named.extends_config or not is_named) else _TopLevelConfig()
    chosen = GROUPS | own.choices | named.choices
    named_layer = [_stored(NAMED_CONFIG, named.content)] if is_named else []

    layers: list[Any] = [_stored("lobule_schema", schema)]
    if _has(schema, "launcher"):
        layers.append({"launcher": chosen["launcher"]})
    if trains:
        groups: list[Any] = [
            {"model": chosen["model"]},
            {"data": chosen["data"]},
            {"optional demo": None},
            {"optional demo/model": None},
            *({group: None} for group in SEARCH_GROUPS if schema is TuneSettings),
        ]
        layers += [
            _stored("lobule_defaults", OmegaConf.load(shipped("conf") / "config.yaml")),
            _stored(STUDY_CONFIG, own.content),
            _stored("lobule_normalisation", _normalisation_not_given(own.content)),
            *(named_layer + groups if named.is_below_groups else groups + named_layer),
            {"experiment": chosen["experiment"]},
        ]
        if files := {text: file for text in overrides if (file := _experiment_file(text))}:
            layers.append(_stored("experiment_file", _read_experiment([*files.values()][-1])))
            overrides = [text for text in overrides if text not in files]
    else:
        layers += named_layer
    _stored(PRIMARY, {"defaults": [*layers, "_self_"]})
    # That package has no configs. `hydra.initialize` would search every imported module for its caller.
    with hydra.initialize_config_module("lobule.cli", version_base="1.3"):
        yield [_search_path(), *overrides] if is_named or _has(schema, "launcher") else overrides


def _stored(name: str, content: Any) -> str:
    ConfigStore.instance().store(name, content, package="_global_")
    return name


def _conf_folders() -> list[Path]:
    """The first that has a file wins, so the data's study comes first, and Lobule's own conf/ last."""
    folders = [*(study / "conf" for study in studies_in_use()), shipped("conf")]
    return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]


def _conf_file(name: str) -> Path | None:
    """The file that Hydra knows by this name, such as `model/unet`."""
    paths = (folder / f"{name.removesuffix('.yaml')}.yaml" for folder in _conf_folders())
    return next(filter(Path.is_file, paths), None)


def _search_path() -> str:
    """The override that shows Hydra the conf/ folders. With its `--config-dir`, a study's files would not win."""
    folders = _conf_folders()
    if unreadable := [folder for folder in folders if "${" in str(folder)]:
        raise UserError(
            f"Hydra can't read {unreadable[0]}, since its path has the signs ${{. Rename the folder."
        )
    return f"hydra.searchpath=[{','.join(quoted(f'file://{folder}') for folder in folders)}]"


@dataclass
class _TopLevelConfig:
    """A file at the top of a study's conf/, which may have a defaults list as Hydra's primary configs do.

    Hydra lets only one list choose from each group, and that is Lobule's. So the file's choices are taken out of it.
    """

    content: DictConfig = field(default_factory=lambda: DictConfig({}))
    choices: dict[str, Any] = field(default_factory=dict)
    extends_config: bool = False
    is_below_groups: bool = False


def _read_top_level(path: Path) -> _TopLevelConfig:
    read, kept = _TopLevelConfig(_read_yaml(path)), []
    for entry in read.content.pop("defaults", None) or []:
        key = next(iter(entry), "") if isinstance(entry, DictConfig) else ""
        if (group := str(key).removeprefix("override ").lstrip("/")) in GROUPS:
            read.choices[group] = entry[key]
            read.is_below_groups = "_self_" in kept
        elif entry == DEFAULT_CONFIG_NAME:
            read.extends_config = True
        else:
            kept.append(entry)
    if kept:
        read.content.defaults = kept
    return read


def _read_study_config() -> _TopLevelConfig:
    path = _conf_file(DEFAULT_CONFIG_NAME)
    return _read_top_level(path) if path and path.parent != shipped("conf") else _TopLevelConfig()


def _read_named_config(name: str) -> _TopLevelConfig:
    if not (path := _conf_file(name)):
        names = sorted({file.stem for folder in _conf_folders() for file in folder.glob("*.yaml")})
        raise UserError(
            f"--config-name: the study's conf/ has no file for '{name}'. Choose from: {listed(names)}. "
            "For a file that lies elsewhere, give experiment=FILE."
        )
    named = _read_top_level(path)
    if _has_whole_network(named.content):
        named.choices.setdefault("model", None)
    return named


def _read_yaml(path: Path) -> DictConfig:
    content = OmegaConf.load(path)
    if not isinstance(content, DictConfig):
        raise UserError(f"{path} should hold `key: value` lines, as the files in conf/experiment do.")
    return content


def _has_whole_network(content: DictConfig) -> bool:
    """If so, the default model's settings must not be mixed into it."""
    return bool(OmegaConf.select(content, "model.network._target_"))


def _normalisation_not_given(config: DictConfig) -> dict[str, Any]:
    """Empty the mean and deviation unless config.yaml has unusual ones, so that a value is the user's choice.

    A config.yaml that was copied from an earlier release has the usual values, which nobody chose.
    """
    given = {key: OmegaConf.select(config, f"model.{key}") for key in USUAL_NORMALISATION}
    return {"model": {key: [] for key, usual in USUAL_NORMALISATION.items() if given[key] in (None, usual)}}


def _experiment_file(override: str) -> Path | None:
    """The path that an `experiment=` override gives, or None if it names a file in conf/experiment."""
    if not override.startswith("experiment="):
        return None
    path = Path(str(OverridesParser.create().parse_override(override).value())).expanduser()
    if path.suffix not in (".yaml", ".yml") or not (path.is_file() or len(path.parts) > 1):
        return None
    if not path.is_file():
        raise UserError(f"experiment: there is no file {path}. Give its path, or a name in conf/experiment.")
    return path


def _read_experiment(path: Path) -> DictConfig:
    content = _read_yaml(path)
    if "defaults" not in content and _has_whole_network(content):
        content.defaults = [{"override /model": None}]
    # Runs from before `check_alignment` recorded a normalisation that their encoder's then replaced.
    has_encoder = any(OmegaConf.select(content, f"model.network.{key}") for key in ("encoder", "members"))
    if "tuned_on" in content and "check_alignment" not in content and has_encoder:
        content.model.mean = content.model.std = []
    return content


# Hydra's errors, in words that name the place and the remedy.


def _explain(error: Exception, schema: type, config_name: str) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).partition("/")
        return f"There is no {group} '{name}'. Choose from: {listed(error.options, 40)}."
    if unknown := re.search(r"Could not override '([^']+)'", str(error)):
        key = unknown[1]
        if options := re.match(r"model\.network\.(.+\.)?options\b", key):
            return f"{key}: a new option for timm needs a plus sign, as in +{options[0]}.NAME=VALUE."
        return _no_such_setting(key, schema)
    causes = (error.__cause__, error, error.__context__)
    if not (cause := next((each for each in causes if isinstance(each, OmegaConfBaseException)), None)):
        return str(error).partition("Config search path")[0].strip()
    name = found[1] if (found := re.match(r"In '([^']+)'", str(error))) else ""
    file = _conf_file({STUDY_CONFIG: DEFAULT_CONFIG_NAME, NAMED_CONFIG: config_name}.get(name, name))
    if file and "/" in name and isinstance(cause, ConfigKeyError):
        group = name.partition("/")[0]
        if (cause.key == group or _has(schema, str(cause.key))) and (why := _why_not_global(file)):
            return f"{file}: Hydra put this file's settings under `{group}`, where they don't belong. {why}"
    place = f"{file}: " if file else ""
    return (
        f"{place}{cause.full_key or 'settings'}: {str(cause).splitlines()[0]}. "
        "`--cfg job` shows the defaults."
    )


def _why_not_global(file: Path) -> str:
    """The remedy for a file in which Hydra finds no `# @package` line, or nothing if it finds one."""
    text = file.read_text(encoding="utf-8")
    # Hydra looks only among the `# @` lines with which a file starts.
    if re.match(r"(\s*#\s*@.*\n)*\s*#\s*@\s*package\b", text):
        return ""
    if text.startswith("\ufeff") and "@package" in text:
        return "A byte order mark hides its `# @package` line. Save it as UTF-8 without BOM."
    return "Make `# @package _global_` its very first line, and name its settings as conf/config.yaml does."


def _no_such_setting(key: str, schema: type) -> str:
    known = [each.name for each in fields(schema)]
    if issubclass(schema, Settings):
        defaults: Any = OmegaConf.to_container(_hydra_compose(schema, [], DEFAULT_CONFIG_NAME))
        known = [*flattened(defaults), *GROUPS]
    alike = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    alike = alike or get_close_matches(key, known, n=1, cutoff=0.6)
    remedy = f"Did you mean {' or '.join(alike)}?" if alike else "`--cfg job` lists them all."
    return f"There is no setting '{key}'. {remedy}"

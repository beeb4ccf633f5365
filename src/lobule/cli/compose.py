"""From overrides to validated settings, with Hydra."""

import math
import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from lobule.cli.overrides import parse_classes, quoted
from lobule.errors import UserError, listed
from lobule.settings import PATCH_MULTIPLE, Settings
from lobule.settings.training import USUAL_NORMALISATION
from lobule.settings.tuning import TuneSettings
from lobule.settings_text import flattened, plain
from lobule.study import shipped, study_root, working_study
from lobule.training.tuning.search import space_of, with_values

# The ranges that types alone don't express.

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


# The part of `tune`'s command line that shapes its search space.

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


# From overrides to validated settings, with Hydra.

GROUPS = ("model", "data", "experiment", "launcher")
SEARCH_GROUPS = ("search", "optional search/task", "optional search/model")


def compose_settings(schema: type, overrides: list[str]) -> Any:
    has_classes = any(field.name == "classes" for field in fields(schema))
    classes = [text.partition("=")[2] for text in overrides if has_classes and text.startswith("classes=")]
    overrides = [text for text in overrides if not (classes and text.startswith("classes="))]
    tuning = schema is TuneSettings
    ranges, presets = [text for text in overrides if tuning and is_range(text)], []
    overrides = [text for text in overrides if text not in ranges]
    try:
        config = _compose(schema, overrides)
        if any(text.startswith("experiment=") for text in overrides):
            _refuse_overruled(config, schema, overrides)
        # A space from `search=NAME` or from an experiment is whole.
        if tuning and not config.search:
            presets += shipped_space(config.model)
        if issubclass(schema, Settings) and _uses_demo(config):
            presets += ["data=demo", f"demo={config.get('task') or config.model.task}"]
            presets += [f"demo/model={quoted(config.model.name)}"] * ("task" not in config)
        if presets:
            config = _compose(schema, [*overrides, *presets])
        if missing := OmegaConf.missing_keys(config):
            raise UserError(
                f"Give {listed(f'{key}=...' for key in sorted(missing))}. --help shows an example."
            )
        settings: Any = OmegaConf.to_object(config)
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise UserError(_explain(error, schema)) from error
    if added := _added_keys(settings):
        raise UserError(_no_such_setting(added[0], schema))
    if classes:
        settings.classes = parse_classes(classes[-1])
    check_limits(settings)
    if tuning:
        settle_space(settings, [*overrides, *ranges])
    return settings


def _added_keys(settings: Any) -> list[str]:
    """Those that the schema lacks. Hydra lets a plus sign add any key, which nothing would read."""
    known = {field.name for field in fields(settings)}
    groups = {name: value for name, value in vars(settings).items() if is_dataclass(value)}
    nested = [f"{name}.{key}" for name, group in groups.items() for key in _added_keys(group)]
    return [*(name for name in vars(settings) if name not in known), *nested]


def _refuse_overruled(config: DictConfig, schema: type, overrides: list[str]) -> None:
    """A run's experiment.yaml or a search's winner names its model and data, and would silently win over others."""
    last = {text.partition("=")[0]: text for text in overrides}
    for group in ("model", "data"):
        text = None if f"{group}.name" in last else last.get(group)
        if text and OmegaConf.select(_compose(schema, [text]), f"{group}.name") != config[group].name:
            other = ", or name other patients with `cohort`" if group == "data" else ""
            made = "tuned" if config.tuned_on else "made"
            raise UserError(
                f"{text}: the experiment was {made} with another {group}, and sets it. Leave `{group}` out{other}."
            )


def _uses_demo(config: DictConfig) -> bool:
    return not (config.cohort or config.table or config.get("run")) and config.data.name in (None, "demo")


def _compose(schema: type, overrides: list[str]) -> DictConfig:
    store = ConfigStore.instance()
    store.store("lobule_schema", schema)
    defaults: list[Any] = ["lobule_schema"]
    # The first folder that has a file wins, so the data's study comes first, and the shipped conf/ last.
    folders = [
        folder
        for folder in dict.fromkeys((study_root() / "conf", working_study() / "conf", shipped("conf")))
        if folder.is_dir()
    ]
    if issubclass(schema, Settings):
        # Under a study's own config.yaml, which may be from before some settings existed.
        shipped_config = OmegaConf.load(shipped("conf") / "config.yaml")
        own = next(folder for folder in folders if (folder / "config.yaml").is_file())
        config = shipped_config if own == shipped("conf") else OmegaConf.load(own / "config.yaml")
        store.store("lobule_defaults", shipped_config)
        store.store("lobule_not_given", _normalisation_not_given(config))
        defaults += [
            "lobule_defaults",
            "config",
            "lobule_not_given",
            {"model": "imnet"},
            {"data": None},
            {"optional demo": None},
            {"optional demo/model": None},
            *({group: None} for group in SEARCH_GROUPS if schema is TuneSettings),
            {"experiment": None},
        ]
        if files := {text: file for text in overrides if (file := _experiment_file(text))}:
            store.store("lobule_experiment", _read_experiment([*files.values()][-1]), package="_global_")
            defaults.append("lobule_experiment")
            overrides = [text for text in overrides if text not in files]
    if any(field.name == "launcher" for field in fields(schema)):
        defaults.insert(1, {"launcher": "local"})
        if unreadable := [folder for folder in folders if "${" in str(folder)]:
            raise UserError(
                f"Hydra can't read {unreadable[0]}, since its path has the signs ${{. Rename the folder."
            )
        search = ",".join(quoted(f"file://{folder}") for folder in folders)
        overrides = [f"hydra.searchpath=[{search}]", *overrides]
    store.store("lobule_command", {"defaults": [*defaults, "_self_"]})
    with hydra.initialize(config_path=None, version_base="1.3"):
        return hydra.compose("lobule_command", overrides)


def _normalisation_not_given(config: Any) -> dict[str, Any]:
    """Empty the usual mean and deviation in config.yaml, so that any value that remains is the user's choice."""
    usual = USUAL_NORMALISATION.items()
    return {
        "model": {
            key: [] for key, value in usual if OmegaConf.select(config, f"model.{key}") in (None, value)
        }
    }


def _experiment_file(override: str) -> Path | None:
    """`experiment` names a file in conf/experiment, or gives the path of one that lies elsewhere."""
    if not override.startswith("experiment="):
        return None
    path = Path(str(OverridesParser.create().parse_override(override).value())).expanduser()
    if path.suffix not in (".yaml", ".yml") or not (path.is_file() or len(path.parts) > 1):
        return None
    if not path.is_file():
        raise UserError(f"experiment: there is no file {path}. Give its path, or a name in conf/experiment.")
    return path


def _read_experiment(path: Path) -> DictConfig:
    content = OmegaConf.load(path)
    if not isinstance(content, DictConfig):
        raise UserError(
            f"experiment: {path} should hold `key: value` lines, as the files in conf/experiment do."
        )
    # A run's own experiment.yaml describes its whole network, and the default model's settings must not mix in.
    if "defaults" not in content and OmegaConf.select(content, "model.network._target_"):
        content.defaults = [{"override /model": None}]
    # Runs from before `check_alignment` recorded a normalisation that their encoder's then replaced.
    if "tuned_on" in content and "check_alignment" not in content and _has_encoder(content):
        content.model.mean = content.model.std = []
    return content


def _has_encoder(experiment: DictConfig) -> bool:
    return any(OmegaConf.select(experiment, f"model.network.{key}") for key in ("encoder", "members"))


def _explain(error: Exception, schema: type) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).partition("/")
        return f"There is no {group} '{name}'. Choose from: {listed(error.options, 40)}."
    if unknown := re.search(r"Could not override '([^']+)'", str(error)):
        key = unknown[1]
        if options := re.match(r"model\.network\.(.+\.)?options\b", key):
            return f"{key}: a new option for timm needs a plus sign, as in +{options[0]}.NAME=VALUE."
        return _no_such_setting(key, schema)
    cause = error.__cause__ or error
    if isinstance(cause, OmegaConfBaseException):
        return (
            f"{cause.full_key or 'settings'}: {str(cause).splitlines()[0]}. `--cfg job` shows the defaults."
        )
    return str(error).partition("Config search path")[0].strip()


def _no_such_setting(key: str, schema: type) -> str:
    known = _keys(schema)
    alike = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    alike = alike or get_close_matches(key, known, n=1, cutoff=0.6)
    remedy = f"Did you mean {' or '.join(alike)}?" if alike else "`--cfg job` lists them all."
    return f"There is no setting '{key}'. {remedy}"


def _keys(schema: Any) -> list[str]:
    if not issubclass(schema, Settings):
        return [field.name for field in fields(schema)]
    tree: Any = OmegaConf.to_container(_compose(schema, []))
    return [*flattened(tree), *GROUPS]

"""Hydra's `--cfg job` and `--info`, which print a job's settings and where they come from instead of running it."""

import io
import logging
import re
from contextlib import redirect_stdout
from typing import Any

import yaml
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from lobule.cli.compose import PRIMARY, Composition, hydra_for
from lobule.errors import UserError, listed
from lobule.settings_text import plain

# These two topics are several of Hydra's tables, and then the settings.
COMBINED_TOPICS = {
    "all": ("plugins", "searchpath", "defaults-tree", "defaults"),
    "config": ("searchpath", "defaults-tree", "defaults"),
}
INTERPOLATION = re.compile(r"(?<!\\)\$\{")


def settings_text(composition: Composition, package: str | None = None, resolve: bool = False) -> str:
    """What `--cfg job` prints.

    Args:
        package: A dotted key such as `model.network`, to print only that part.
        resolve: Print the values of interpolations such as `${seed}`, rather than their text.
    """
    shown: Any = plain(composition.settings)
    if not resolve:
        shown = _with_interpolations(shown, OmegaConf.to_container(composition.config))
    header = ""
    if package and package != "_global_":
        for key in package.split("."):
            if not isinstance(shown, dict) or key not in shown:
                choices = f" Choose from: {listed(shown, 80)}." if isinstance(shown, dict) else ""
                raise UserError(f"--package: the settings have no '{package}'.{choices}")
            shown = shown[key]
        header = f"# @package {package}\n" if isinstance(shown, dict | list) else ""
    # YAML ends a document that is a single value with three dots.
    return header + yaml.safe_dump(shown, sort_keys=False, allow_unicode=True).removesuffix("...\n")


def _with_interpolations(resolved: Any, written: Any) -> Any:
    if isinstance(resolved, dict) and isinstance(written, dict):
        return {key: _with_interpolations(value, written.get(key)) for key, value in resolved.items()}
    texts = written if isinstance(written, list) else [written]
    has_any = any(isinstance(text, str) and INTERPOLATION.search(text) for text in texts)
    return written if has_any else resolved


def info_text(composition: Composition, topic: str) -> str:
    """What `--info` prints. The tables are Hydra's own, but not the settings: Hydra never sees `classes`."""
    tables = "".join(_hydra_info(composition, each) for each in COMBINED_TOPICS.get(topic, (topic,)))
    return f"{tables}\nConfig\n******\n{settings_text(composition)}" if topic in COMBINED_TOPICS else tables


def _hydra_info(composition: Composition, topic: str) -> str:
    # Hydra prints through the root logger, to which it adds a handler each time.
    logger, printed = logging.getLogger(), io.StringIO()
    level, handlers, logger.handlers = logger.level, logger.handlers, []
    schema = type(composition.settings)
    try:
        with hydra_for(schema, composition.overrides, composition.config_name) as overrides:
            hydra = GlobalHydra.instance().hydra
            assert hydra is not None
            with redirect_stdout(printed):
                hydra.show_info(topic, PRIMARY, overrides)
    finally:
        logger.handlers = handlers
        logger.setLevel(level)
    return printed.getvalue()

"""Lobule trains and evaluates the networks of breast histopathology. The commands are in `lobule.api`."""

import os
from importlib import import_module
from typing import Any

from lobule.errors import UserError

# Patient data stays where it is: no library reports home unless the user has said that it may.
for _variable in ("MLFLOW_DISABLE_TELEMETRY", "DVC_NO_ANALYTICS", "HF_HUB_DISABLE_TELEMETRY"):
    os.environ.setdefault(_variable, "true")

# Imported on first use, so that the command line starts at once.
_HOMES = {
    "open_slide": "slides",
    "read_annotations": "annotations",
    "load_model": "inference.model",
    "load_tabular": "tabular.model",
}

__all__ = ["UserError", "load_model", "load_tabular", "open_slide", "read_annotations"]


def __getattr__(name: str) -> Any:
    if name == "api":
        return import_module("lobule.api")
    if name not in _HOMES:
        raise AttributeError(f"module 'lobule' has no attribute '{name}'")
    return getattr(import_module(f"lobule.{_HOMES[name]}"), name)

"""Settings as plain data, YAML and dotted keys."""

from collections.abc import Mapping
from typing import Any

import yaml
from omegaconf import OmegaConf


def plain(settings: Any) -> dict[str, Any]:
    """A dataclass of settings as nested dictionaries, which JSON or YAML can hold."""
    container: Any = OmegaConf.to_container(OmegaConf.structured(settings), enum_to_str=True)
    return _text_keys(container)


def as_yaml(settings: Any) -> str:
    """A dataclass of settings as the text of a config.yaml."""
    return yaml.safe_dump(plain(settings), sort_keys=False, allow_unicode=True)


def flattened(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted keys. Class maps stay whole, because their keys are users' labels."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        nested = isinstance(value, Mapping) and key not in ("classes", "class_map", "diameters")
        flat |= flattened(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def _text_keys(value: Any) -> Any:
    """YAML reads a mask's label `1` as a number."""
    return {str(key): _text_keys(item) for key, item in value.items()} if isinstance(value, dict) else value

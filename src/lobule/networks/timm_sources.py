"""What an encoder's name stands for, and which normalisation its weights were trained with."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm

from lobule.errors import UserError

Normalisation = tuple[list[float], list[float]]

# A saved model holds its own weights and has its own classes, so it needs none of these.
NOT_ARCHITECTURE = (
    "source",
    "file",
    "url",
    "hf_hub_id",
    "hf_hub_filename",
    "label_names",
    "label_descriptions",
)
LARGEST_CONFIG_BYTES = 16 << 20


@dataclass(frozen=True)
class Architecture:
    """A name in timm's registry, with the arguments that build it without the hub or a folder."""

    name: str
    arguments: dict[str, Any]

    @property
    def is_transformer(self) -> bool:
        """Whether it is a plain vision transformer, whose tokens can cover an image of any size."""
        return timm.models.is_model_in_modules(self.name, ("vision_transformer", "deit", "eva"))


def architecture_of(encoder: str) -> Architecture:
    """Read the `config.json` behind an `hf-hub:` or `local-dir:` name. Any other name is timm's own."""
    source, place = timm.models.parse_model_name(encoder)
    if not source:
        return Architecture(encoder, {})
    from timm.models._hub import load_model_config_from_hf, load_model_config_from_path

    read = load_model_config_from_hf if source == "hf-hub" else load_model_config_from_path
    try:
        config, name, arguments = read(place)
    # The hub, the file system and the JSON parser each raise their own kinds.
    except Exception as error:
        raise UserError(
            f"Can't read timm's config.json for the encoder {encoder}: {error!r:.300}\n"
            "Check the name. Without internet, download the model's files elsewhere and give local-dir:FOLDER."
        ) from error
    kept = {key: value for key, value in config.items() if key not in NOT_ARCHITECTURE}
    # Through JSON, so that the arguments are the same before and after a model is saved.
    return Architecture(name, json.loads(json.dumps({**arguments, "pretrained_cfg": kept})))


def stated_normalisation(config: dict[str, Any]) -> Normalisation | None:
    """The mean and deviation in one of timm's configurations, if it has both."""
    return (list(config["mean"]), list(config["std"])) if config.get("mean") and config.get("std") else None


def normalisation_beside(weights: Path, architecture: Architecture) -> Normalisation | None:
    """What timm's `config.json` beside a file of weights states, unless it describes another architecture."""
    path = weights.with_name("config.json")
    if not path.is_file() or path.stat().st_size > LARGEST_CONFIG_BYTES:
        return None
    try:
        config = json.loads(path.read_bytes())
        if config["architecture"].partition(".")[0] != architecture.name.partition(".")[0]:
            return None
        return stated_normalisation(config.get("pretrained_cfg", config))
    # Many programs write a file of this name.
    except (ValueError, KeyError, TypeError, AttributeError):
        return None

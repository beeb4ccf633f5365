"""Plain `nn.Module`s, one per file.

The contract: a network is built as `Network(outputs=N, **settings)` and takes normalised images
(batch, 3, height, width) whose sides are multiples of 32. It returns logits, per pixel or per image as its
task needs; while training it may return a list of them instead, the main output first and auxiliary ones after.
Patch classifiers also take multiples of 16, and box detectors have a contract of their own, in `detector`.
A network that can't be traced to ONNX sets `exportable = False`.
One that starts from pretrained weights fetches them in `load_pretrained`, and states in `normalisation` the
mean and deviation that they expect; `timm_encoder` has both.
"""

import pkgutil
from collections.abc import Mapping
from typing import Any

from torch import nn

from lobule.errors import UserError


def build_network(description: Mapping[str, Any], outputs: int) -> nn.Module:
    """Build the network that a model's YAML or a saved model describes."""
    settings = dict(description)
    target = settings.pop("_target_")
    try:
        network = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"model.network._target_: can't import {target} ({error}). Install it or add it to PYTHONPATH."
        ) from error
    # A saved model names its class, so anything else that is callable must not be run.
    if not (isinstance(network, type) and issubclass(network, nn.Module)):
        raise UserError(f"model.network._target_: {target} is not a torch.nn.Module class.")
    try:
        return network(outputs=outputs, **settings)
    except (TypeError, ValueError) as error:
        raise UserError(f"model.network: {target} refuses these settings: {error}") from error

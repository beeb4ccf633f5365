"""Plain `nn.Module`s, one per file, and building one from a model's YAML.

The contract: a network is built as `Network(outputs=N, **settings)` and takes normalised images
(batch, 3, height, width) whose sides are multiples of 32. It returns logits, per pixel or per image as its
task needs; while training it may return a list of them instead, the main output first and auxiliary ones after.
Patch classifiers also take multiples of 16, and box detectors have a contract of their own, in `detector`.
A network that can't be traced to ONNX sets `exportable = False`.
One that starts from pretrained weights fetches them in `load_pretrained`, and states in `normalisation` the
mean and deviation that they expect; `timm_encoder` has both.

MONAI's networks need no wrapper: `build_network` gives them their channels under their own names for those,
and `run_network` puts their outputs in the contract's form.
"""

import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from lobule.errors import UserError

# MONAI's names for the number of outputs, and the values that suit RGB images.
OUTPUT_NAMES = ("out_channels", "num_classes", "classes")
FOR_RGB_IMAGES = {"spatial_dims": 2, "in_channels": 3, "n_input_channels": 3}


def module_class(description: Mapping[str, Any], setting: str) -> tuple[type[nn.Module], dict[str, Any]]:
    """The class that a description names as `_target_`, and its other entries. `setting` is its key, for messages."""
    arguments = dict(description)
    if not (target := arguments.pop("_target_", None)):
        raise UserError(f"{setting} names no class. Give {setting}._target_.")
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"{setting}._target_: can't import {target} ({error}). Install it or add it to PYTHONPATH."
        ) from error
    # A saved model names its class, so anything else that is callable must not be run.
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise UserError(f"{setting}._target_: {target} is not a torch.nn.Module class.")
    return found, arguments


def build_network(description: Mapping[str, Any], outputs: int) -> nn.Module:
    """Build the network that a model's YAML or a saved model describes, with this many output channels."""
    network, arguments = module_class(description, "model.network")
    accepted = _argument_names(network)
    counted_by = next((name for name in ("outputs", *OUTPUT_NAMES) if name in accepted), "outputs")
    if counted_by in arguments:
        raise UserError(f"model.network.{counted_by} follows from the task and its classes. Leave it out.")
    if counted_by != "outputs":
        if arguments.get("pretrained"):
            raise UserError(
                "model.network.pretrained would fetch weights whenever the saved model is opened. Leave it out, "
                "or take a pretrained encoder with model=encoder_unet or model=classifier."
            )
        defaults = FOR_RGB_IMAGES | {"pretrained": False}
        arguments = {name: value for name, value in defaults.items() if name in accepted} | arguments
    try:
        return network(**arguments, **{counted_by: outputs})
    # Some of MONAI's need a further package, such as einops.
    except (TypeError, ValueError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"model.network: {description['_target_']} refuses these settings: {reason}"
        ) from error


def run_network(network: nn.Module, image: Tensor, *targets: Any, side: Any = None) -> list[Tensor]:
    """A network's outputs as a list of logits of one shape, the main one first.

    Args:
        side: The one size of image that the network takes, if it is a transformer like MONAI's UNETR.
            Images of another size are predicted in overlapping windows.
    """
    if side and tuple(image.shape[2:]) != ((side, side) if isinstance(side, int) else tuple(side)):
        from monai.inferers import sliding_window_inference

        windows: Any = sliding_window_inference(image, side, 4, lambda part: run_network(network, part)[0])
        return [windows]
    outputs = network(image, *targets)
    if isinstance(outputs, Tensor):
        # With deep supervision, DynUNet stacks its outputs along axis 1.
        return list(outputs.unbind(1)) if outputs.ndim == 5 else [outputs]
    main, *others = outputs
    # Some networks add hidden states, or give their auxiliary outputs at coarser levels.
    auxiliary = [other for other in others if isinstance(other, Tensor) and other.ndim == main.ndim]
    return [
        main,
        *(
            other
            if other.shape == main.shape
            else functional.interpolate(other, main.shape[2:], mode="bilinear")
            for other in auxiliary
        ),
    ]


def _argument_names(network: type) -> set[str]:
    """The arguments of a class, with those of the base classes to which it passes `**kwargs`."""
    names: set[str] = set()
    for base in (base for base in network.__mro__ if "__init__" in vars(base)):
        parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        names |= {parameter.name for parameter in parameters}
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            break
    return names

"""What tasks share in training: a loss that the user names in YAML, and the default validation monitor."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import MeanSquaredError

from lobule.annotations import IGNORE
from lobule.errors import UserError
from lobule.networks import module_class

ACTIVATIONS = {"softmax", "use_softmax", "sigmoid", "other_act"}
# MONAI's losses that differ from the rest in what they take.
TAKE_PROBABILITIES = {"AsymmetricUnifiedFocalLoss"}
TAKE_INDICES = {"GeneralizedWassersteinDiceLoss", "NACLLoss"}
# Softmax turns a lead of this many logits into certainty.
CERTAIN = 30.0


class NamedLoss(nn.Module):
    """The loss that `loss.function` describes, such as one of `monai.losses`, over the reviewed pixels.

    It is called with logits and one-hot targets, both (batch, class, height, width). MONAI's losses apply no
    softmax unless told to, so it is switched on if the description chooses no activation.

    Args:
        description: The class as `_target_`, and its arguments.
        classes: The number of channels, with any background.
    """

    def __init__(self, description: Mapping[str, Any], classes: int) -> None:
        super().__init__()
        loss_class, arguments = module_class(description, "loss.function")
        accepted = inspect.signature(loss_class).parameters.keys()
        if not ACTIVATIONS & arguments.keys():
            arguments |= dict.fromkeys(accepted & {"softmax", "use_softmax"}, True)
        self.takes_probabilities = loss_class.__name__ in TAKE_PROBABILITIES
        self.takes_indices = loss_class.__name__ in TAKE_INDICES
        # Its targets are one-hot already.
        arguments.pop("to_onehot_y", None)
        # A loss may draw random numbers, and must not change those that training goes on to draw.
        with torch.random.fork_rng(devices=[]):
            try:
                for name in arguments.keys() & {"weight", "dist_matrix"}:
                    if isinstance(arguments[name], list):
                        arguments[name] = torch.tensor(arguments[name], dtype=torch.float32)
                self.loss = loss_class(**arguments)
                trial = torch.arange(2 * 32 * 32).view(2, 32, 32) % classes
                self(torch.zeros(2, classes, 32, 32), trial, trial >= 0)
            # Each loss raises its own kinds.
            except Exception as error:
                raise UserError(
                    f"loss.function: {description['_target_']} can't compare logits with {classes} classes "
                    f"under these settings ({error!s:.200}). Correct them, or name another loss."
                ) from error

    def forward(self, logits: Tensor, classes: Tensor, reviewed: Tensor) -> Tensor:
        """`classes` and `reviewed` are (batch, height, width).

        An ignored pixel is shown to the loss as class 0, predicted with certainty by a constant. So it gives no
        gradient under any loss, and the shapes stay fixed, as a CUDA graph needs.
        """
        channels = torch.arange(logits.shape[1], device=logits.device).view(1, -1, 1, 1)
        logits = torch.where(reviewed[:, None], logits, torch.where(channels == 0, CERTAIN, -CERTAIN) / 2)
        classes = (classes * reviewed)[:, None]
        predicted = logits.softmax(1) if self.takes_probabilities else logits
        return self.loss(
            predicted, classes[:, 0] if self.takes_indices else (classes == channels).float()
        ).mean()


class BrierMonitor:
    """One minus the mean squared error of the foreground classes' scores, over the reviewed pixels or patches."""

    metric = "one_minus_brier"

    def __init__(self, classes: int, thresholds: Mapping[str, float]) -> None:
        self.classes, self.thresholds = classes, thresholds
        # Every rank validates on the same patches.
        self.error = MeanSquaredError(sync_on_compute=False)

    def update(self, scores: Tensor, targets: Tensor) -> None:
        true = targets[..., 0].flatten().cpu()
        each_class = scores[:, : self.classes].movedim(1, -1).reshape(len(true), -1).cpu()
        one_hot = true[:, None] == torch.arange(1, self.classes + 1)
        self.error.update(each_class[true != IGNORE], one_hot[true != IGNORE].float())

    def best(self) -> tuple[float, Mapping[str, float]]:
        return 1 - self.error.compute().item() if self.error.total else math.nan, self.thresholds

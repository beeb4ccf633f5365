"""The losses of a network that learns a patient's class, number or time to an event.

Each takes one network's `outputs` (patient, output), the `truth` (patient, column), and a weight of 1 for the
patients that count and 0 for the others. Their shapes never change, so a step can be a CUDA graph.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from lobule.tasks.outcome.targets import ClassTarget, Target, TimeTarget

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
# Cox's loss leaves the level of the scores open. This holds it at 0, so that several networks' scores can be pooled.
LEVEL_PENALTY = 0.1
NEGLIGIBLE_LOG_HAZARD = -100


def loss_and_truth(target: Target, rows: pd.DataFrame) -> tuple[Loss, np.ndarray]:
    """The loss for this target, and the training patients' truth as that takes it."""
    truth = target.encode(rows).reshape(len(rows), -1)
    if isinstance(target, ClassTarget):
        return cross_entropy, truth.astype(np.float32)
    if isinstance(target, TimeTarget):
        return cox_loss, truth.astype(np.float32)
    return huber_loss, ((truth - truth.mean()) / truth.std()).astype(np.float32)


def cross_entropy(outputs: Tensor, truth: Tensor, weights: Tensor) -> Tensor:
    """The outputs are the log odds of each class but the first, against the first."""
    logits = functional.pad(outputs, (1, 0))
    return _mean(functional.cross_entropy(logits, truth[:, 0].long(), reduction="none"), weights)


def huber_loss(outputs: Tensor, truth: Tensor, weights: Tensor) -> Tensor:
    """Squared error, which grows only linearly beyond one standard deviation of the truth."""
    return _mean(functional.huber_loss(outputs[:, 0], truth[:, 0], reduction="none"), weights)


def cox_loss(outputs: Tensor, truth: Tensor, weights: Tensor) -> Tensor:
    """Cox's negative log partial likelihood per event, with Breslow's handling of ties."""
    risk, (time, event) = outputs[:, 0], truth.T
    latest_first, order = (-time).sort(stable=True)
    running = risk.masked_fill(weights == 0, NEGLIGIBLE_LOG_HAZARD)[order].logcumsumexp(0)
    at_risk = running[torch.searchsorted(latest_first, -time, right=True) - 1]
    return _mean(at_risk - risk, weights * event) + LEVEL_PENALTY * _mean(risk, weights) ** 2


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)

"""Muon (Jordan et al. 2024): momentum, orthogonalised layer by layer, with AdamW for what is no matrix.

PyTorch's takes no convolutions, and both it and timm's iterate in bfloat16, which most CPUs only emulate.
"""

import math
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.9
# Five rounds of this odd polynomial bring every singular value near 1.
ROUNDS, LINEAR, CUBIC, QUINTIC = 5, 3.4445, -4.7750, 2.0315
# The size of a typical AdamW step, so that one `lr` serves both (Liu et al. 2025).
STEP_RMS = 0.2
NARROWEST = 8
DELICATE_SHARE = 0.1


class Muon(torch.optim.AdamW):
    def __init__(self, network: nn.Module, lr: float, weight_decay: float) -> None:
        owners: Any = (part for part in network.modules() if getattr(part, "is_delicate", False))
        delicate = dict.fromkeys(weight for owner in owners for weight in owner.encoder.parameters())
        others = [weight for weight in network.parameters() if weight not in delicate]
        groups = [
            {"params": list(delicate), "orthogonal": False, "lr": lr * DELICATE_SHARE},
            {"params": list(filterfalse(_is_matrix, others)), "orthogonal": False},
            {"params": list(filter(_is_matrix, others)), "orthogonal": True},
        ]
        super().__init__(groups, lr, weight_decay=weight_decay, foreach=True)

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in filter(lambda group: group["orthogonal"], self.param_groups):
                for weight in filter(lambda weight: weight.grad is not None, group["params"]):
                    self._step_matrix(weight, group["lr"], group["weight_decay"])
                    # AdamW passes over a weight without a gradient.
                    weight.grad = None
        super().step()
        return loss

    def _step_matrix(self, weight: Any, lr: float, decay: float) -> None:
        state = self.state[weight]
        if not state:
            state.update(step=torch.tensor(0.0), velocity=torch.zeros_like(weight))
        ahead = weight.grad.lerp(state["velocity"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM).flatten(1)
        size = lr * STEP_RMS * math.sqrt(max(ahead.shape))
        weight.mul_(1 - lr * decay).sub_(orthogonalised(ahead).reshape(weight.shape), alpha=size)


def _is_matrix(weight: Tensor) -> bool:
    """Not a bias, a depthwise filter or a layer with a few outputs."""
    return weight.ndim > 1 and len(weight) >= NARROWEST and weight.shape[1] > 1


def orthogonalised(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    # A GPU may round single-precision products to ten bits, which the rounds would magnify.
    matrix = matrix.double() if matrix.is_cuda else matrix
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    # The rounds work on the small square Gram matrix, and reach the wide one once, as their product.
    gram = matrix @ matrix.T
    identity = product = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    for left in reversed(range(ROUNDS)):
        factor = torch.addmm(LINEAR * identity + CUBIC * gram, gram, gram, alpha=QUINTIC)
        product = factor if product is identity else factor @ product
        gram = factor @ gram @ factor if left else gram
    return product @ matrix

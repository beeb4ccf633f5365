"""The optimisers, and Muon (Jordan et al. 2024): momentum that is orthogonalised layer by layer.

PyTorch's Muon takes no convolutions, and both it and timm's iterate in bfloat16, which most CPUs only emulate.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn

from lobule.settings import Settings

MOMENTUM = 0.9
# Five Newton-Schulz iterations of this odd polynomial bring every singular value near 1.
ITERATIONS, LINEAR, CUBIC, QUINTIC = 5, 3.4445, -4.7750, 2.0315
# The size of a typical AdamW step, so that one `lr` serves both (Liu et al. 2025).
STEP_RMS = 0.2
FEWEST_OUTPUTS = 8
# Those that can take their rate as a tensor on the GPU, and so be part of a CUDA graph.
CAPTURABLE = ("adamw", "muon", "sgd")


def build_optimizer(network: nn.Module, settings: Settings) -> torch.optim.Optimizer:
    """The optimiser that `settings.optimizer` names, over the network's trainable weights."""
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    lr, decay = settings.lr, settings.weight_decay
    if settings.optimizer == "muon":
        return Muon(network, lr, decay)
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(weights, lr, weight_decay=decay, fused=True)
    if settings.optimizer == "sgd":
        return torch.optim.SGD(weights, lr, settings.momentum, weight_decay=decay, fused=True)
    return torch.optim.Adagrad(weights, lr, weight_decay=decay)


def set_capturable(optimizer: torch.optim.Optimizer, capturable: bool, device: torch.device) -> None:
    """Keep the rate and the count of steps on the GPU, where a graph can read them, or else on the CPU.

    It follows the loading of a checkpoint, which may be from another device.
    """
    for group in optimizer.param_groups:
        group["lr"] = torch.zeros((), device=device) if capturable else 0.0
        if "capturable" in group:
            group["capturable"] = capturable
    for state in optimizer.state.values() if capturable else ():
        if "step" in state:
            state["step"] = state["step"].to(device)


class Muon(torch.optim.AdamW):
    """Muon for convolutions and linear layers, and AdamW for all other weights."""

    def __init__(self, network: nn.Module, lr: float, weight_decay: float) -> None:
        owners: list[Any] = [part for part in network.modules() if getattr(part, "encoder_lr_scale", 1) != 1]
        slowed = dict.fromkeys(weight for owner in owners for weight in owner.encoder.parameters())
        others = [weight for weight in network.parameters() if weight not in slowed]
        # Always three groups, as in the checkpoints, so an ensemble's slowed encoders share the lowest rate.
        scale = min((owner.encoder_lr_scale for owner in owners), default=1)
        groups = [
            {"params": list(slowed), "orthogonal": False, "lr": lr * scale},
            {"params": list(filterfalse(_is_matrix, others)), "orthogonal": False},
            {"params": list(filter(_is_matrix, others)), "orthogonal": True},
        ]
        super().__init__(groups, lr, weight_decay=weight_decay, foreach=True)

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad(), _full_float32():
            for group in self.param_groups:
                weights = [weight for weight in group["params"] if weight.grad is not None]
                if group["orthogonal"] and weights:
                    self._step_matrices(weights, group["lr"], group["weight_decay"])
        super().step()
        return loss

    def _step_matrices(self, weights: list[Any], lr: float | Tensor, decay: float) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight].update(step=torch.tensor(0.0), velocity=torch.zeros_like(weight))
        gradients = [weight.grad for weight in weights]
        velocities = [self.state[weight]["velocity"] for weight in weights]
        # Nesterov's momentum, written over the gradients.
        torch._foreach_lerp_(velocities, gradients, 1 - MOMENTUM)
        torch._foreach_lerp_(gradients, velocities, MOMENTUM)
        torch._foreach_mul_(weights, 1 - lr * decay)
        by_size: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for weight in weights:
            matrix, gradient = _as_wide_matrices(weight)
            by_size[len(matrix)].append((matrix, gradient))
            # AdamW passes over a weight without a gradient.
            weight.grad = None
        for pairs in by_size.values():
            factors = orthogonalising_factors([gradient for _, gradient in pairs]) * lr
            for (matrix, gradient), factor in zip(pairs, factors, strict=True):
                matrix.addmm_(factor, gradient, alpha=-STEP_RMS * math.sqrt(matrix.shape[1]))


def orthogonalising_factors(matrices: list[Tensor]) -> Tensor:
    """For wide matrices of one height, the square factors F such that each `F @ matrix` is nearly orthogonal.

    The iterations work on the small Gram matrices, all at once, and never touch the wide ones.
    """
    gram = torch.stack([matrix @ matrix.T for matrix in matrices])
    squared_norm = gram.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-24)[:, None, None]
    gram = product = gram / squared_norm
    for iteration in range(1, ITERATIONS + 1):
        factor = torch.baddbmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC)
        factor.diagonal(dim1=1, dim2=2).add_(LINEAR)
        product = factor if iteration == 1 else factor @ product
        gram = factor @ gram @ factor if iteration < ITERATIONS else gram
    return product * squared_norm.rsqrt()


def _is_matrix(weight: Tensor) -> bool:
    """Not a bias, a depthwise filter or a layer with a few outputs."""
    return weight.ndim > 1 and len(weight) >= FEWEST_OUTPUTS and weight.shape[1] > 1


def _as_wide_matrices(weight: Any) -> tuple[Tensor, Tensor]:
    """A view of a weight, and its gradient, with a row for each output; transposed if that is taller than wide.

    Columns are taken in the order in which the weight lies in memory, so that a channels-last one isn't copied.
    """
    order = 0, *sorted(range(1, weight.ndim), key=lambda axis: -weight.stride(axis))
    matrix, gradient = weight.permute(order).view(len(weight), -1), weight.grad.permute(order).flatten(1)
    return (matrix.T, gradient.T) if len(matrix) > matrix.shape[1] else (matrix, gradient)


@contextmanager
def _full_float32() -> Iterator[None]:
    """A program may have let the GPU round products to ten bits (TF32), which the iterations would magnify."""
    earlier = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(earlier)

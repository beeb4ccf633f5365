import copy

import pytest
import torch

from lobule.training.muon import MOMENTUM, Muon, orthogonalised


@pytest.mark.parametrize("shape", [(16, 144), (96, 16), (32, 32)])
def test_singular_values_come_near_one_and_their_vectors_stay(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    turned = left.T @ orthogonalised(matrix) @ right.T
    assert torch.allclose(turned, turned.diag().diag(), atol=1e-2)
    assert (turned.diag()[values > values[0] / 100] - 1).abs().max() < 0.35


def test_steps_are_those_of_pytorchs_muon_and_adamw():
    torch.manual_seed(0)
    ours = torch.nn.Linear(48, 16)
    theirs, start = copy.deepcopy(ours), ours.weight.detach().clone()
    optimizers = [
        Muon(ours, 0.01, 0.1),
        torch.optim.Muon([theirs.weight], 0.01, 0.1, MOMENTUM, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([theirs.bias], 0.01, weight_decay=0.1),
    ]
    for _ in range(3):
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = torch.randn_like(other)
            one.grad = other.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert torch.allclose(ours.bias, theirs.bias)
    # PyTorch's works in bfloat16.
    assert (ours.weight - theirs.weight).norm() < 0.05 * (theirs.weight - start).norm()

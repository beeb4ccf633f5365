import copy

import pytest
import torch

from lobule.training.optimizers import MOMENTUM, Muon, orthogonalising_factors


@pytest.mark.parametrize("shape", [(16, 144), (32, 32)])
def test_singular_values_come_near_one_and_their_vectors_stay(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    factor = orthogonalising_factors([matrix, 1e3 * matrix.flip(0)])[0]
    turned = left.T @ factor @ matrix @ right.T
    assert torch.allclose(turned, turned.diag().diag(), atol=1e-2)
    assert (turned.diag()[values > values[0] / 100] - 1).abs().max() < 0.35


@pytest.mark.parametrize("shape", [(48, 16), (16, 48)])
def test_steps_are_those_of_pytorchs_muon_and_adamw(shape):
    torch.manual_seed(0)
    ours = torch.nn.Linear(*shape)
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


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_stepped_together_move_as_each_would_alone_in_float64(layout):
    torch.manual_seed(0)
    layers = torch.nn.ModuleList(
        torch.nn.Conv2d(*shape, bias=False) for shape in [(4, 16, 3), (8, 16, 3), (16, 64, 1), (3, 8, 5)]
    ).to(memory_format=layout)
    expected = []
    for weight in layers.parameters():
        weight.grad = torch.randn_like(weight)
        left, values, right = torch.linalg.svd(weight.grad.flatten(1).double(), full_matrices=False)
        values = values / values.norm()
        for _ in range(5):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        step = left @ values.diag() @ right
        expected.append(0.99 * weight.detach() - 0.1 * 0.2 * max(step.shape) ** 0.5 * step.view(weight.shape))
    Muon(layers, 0.1, 0.1).step()
    for weight, wanted in zip(layers.parameters(), expected, strict=True):
        torch.testing.assert_close(weight.detach(), wanted.float(), atol=1e-4, rtol=0)

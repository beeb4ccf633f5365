"""A network's score part of the way through training, by which its trial is ranked."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

import torch
from torch.utils.data import default_convert

from lobule.training.module import Batches, FoldModule

SETTLING_BATCHES = 8


@torch.no_grad()
def interim_score(module: FoldModule, patches: Batches) -> float:
    """Of a copy whose batch statistics are taken afresh.

    The running ones lag behind weights that still move fast, which would stop the trials with high rates.
    """
    model, monitor = deepcopy(module.model), module.new_monitor()
    norms: list[Any] = [part for part in model.modules() if hasattr(part, "running_mean")]
    for count, batch in enumerate(
        _on_device(module, module.batches, range(SETTLING_BATCHES * bool(norms))), 1
    ):
        for norm in norms:
            norm.momentum = 1 / count
        module.outputs(model, *batch)
    model.eval()
    for pixels, planes in _on_device(module, patches, module.validated(patches)):
        monitor.update(model.deployed(pixels).float(), planes)
    return monitor.best()[0]


def _on_device(module: FoldModule, batches: Batches, numbers: Iterable[int]) -> Iterator[Any]:
    for number in numbers:
        yield module.transfer_batch_to_device(default_convert(batches[number]), module.device, 0)

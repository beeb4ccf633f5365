"""A training step as one CUDA graph. Launching a small network's kernels one by one takes longer than running them."""

import random
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

WARM_UP_STEPS = 3


class GraphedStep:
    """Runs `step` as usual a few times, then records its kernels once and replays them for every batch.

    A replay runs no Python. So a step stays eager if it waits for the GPU, as `nonzero` and `item` do, if it
    draws random numbers on the CPU, or if recording fails. Batches must all have one shape.
    """

    def __init__(self, step: Callable[[Any], Tensor]) -> None:
        self.step, self.calls, self.is_eager = step, 0, False
        self.stream = torch.cuda.Stream()
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batch: Any) -> Tensor:
        self.calls += 1
        if not self.is_eager and self.calls <= WARM_UP_STEPS:
            return self._warm_up(batch)
        if not self.is_eager and self.graph is None:
            self._capture(batch)
        if self.graph is None:
            return self.step(batch)
        for recorded, part in zip(tree_leaves(self.batch), tree_leaves(batch), strict=True):
            recorded.copy_(part, non_blocking=True)
        self.graph.replay()
        return self.loss.clone()

    def _warm_up(self, batch: Any) -> Tensor:
        self.stream.wait_stream(torch.cuda.current_stream())
        generators = _cpu_generators()
        with torch.cuda.stream(self.stream), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            # The first step makes the optimiser's state, which may wait.
            torch.cuda.set_sync_debug_mode("warn" if self.calls > 1 else "default")
            try:
                loss = self.step(batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.current_stream().wait_stream(self.stream)
        has_waited = any("called a synchronizing" in str(warning.message) for warning in caught)
        self.is_eager = has_waited or generators != _cpu_generators()
        return loss

    def _capture(self, batch: Any) -> None:
        """Recording runs nothing on the GPU, so a failure leaves the weights and the optimiser as they were."""
        self.batch = tree_map(torch.clone, batch)
        try:
            self.graph, self.loss = self._record(lambda: self.step(self.batch))
        except RuntimeError:
            self.is_eager = True
            # A failed recording leaves CUDA's random generator expecting more of it. One that succeeds resets that.
            with suppress(RuntimeError):
                self._record(tree_leaves(self.batch)[0].clone)

    def _record(self, work: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            # The loader's threads pin memory meanwhile, which the default mode forbids.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                return graph, work()
        finally:
            torch.cuda.set_stream(stream)


def _cpu_generators() -> tuple[Any, ...]:
    """The states of Python's, NumPy's and PyTorch's global generators."""
    numpy_state: Any = np.random.get_state()  # noqa: NPY002
    return (
        random.getstate(),
        numpy_state[1].tobytes(),
        numpy_state[2],
        torch.get_rng_state().numpy().tobytes(),
    )

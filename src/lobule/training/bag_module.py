"""Training an ensemble on samples of patients' bags."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lobule.cohort.bags import read_features
from lobule.inference.bag_model import BagEnsemble
from lobule.inference.model import autocast
from lobule.settings import Settings
from lobule.tasks.outcome.training import Loss
from lobule.training.loader import Batches
from lobule.training.module import FoldModule
from lobule.training.schedule import Schedule

# Opening a file takes longer than reading a small bag, so those are kept in memory, up to this much in all.
SMALL_BAG_BYTES, CACHE_BYTES = 1 << 20, 256 << 20
MOST_PATIENTS_FOR_STANDARDISING = 256
# A share of the mean variance, added to each feature's, so that one which is nearly always 0 isn't blown up.
VARIANCE_FLOOR = 0.01
# Training ends after this many rounds in which the validation loss has not fallen, or once it is negligible.
PATIENCE, NEGLIGIBLE_LOSS = 3, 0.02


@dataclass
class BagSampler:
    """Draws `patches` patches from each of some patients, so that batches have one shape and a known cost.

    A patient with fewer has each patch repeated about equally often, which pooling hardly notices.

    Attributes:
        bags: For each patient, the path and the number of patches of each bag.
        in_order: Whether batch number n is the nth run of patients, and not a random set of them.
    """

    bags: Sequence[Sequence[tuple[Path, int]]]
    patches: int
    in_order: bool = False
    cache: dict[Path, np.ndarray] = field(default_factory=dict)

    def batch(self, size: int, seed: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Features (patient, patch, width), and those patients' positions. The last of `seed` is the batch's number."""
        random, count = np.random.default_rng(seed), len(self.bags)
        if self.in_order:
            patients = np.arange(seed[-1] * size, min(count, (seed[-1] + 1) * size))
        else:
            patients = random.choice(count, min(size, count), replace=False)
        parts = [part for patient in patients.tolist() for part in self._draw(self.bags[patient], random)]
        return np.concatenate(parts).reshape(len(patients), self.patches, -1), patients

    def _draw(self, bags: Sequence[tuple[Path, int]], random: np.random.Generator) -> list[np.ndarray]:
        ends = np.cumsum([count for _, count in bags])
        drawn = random.choice(ends[-1], min(self.patches, ends[-1]), replace=False)
        rows = np.sort(drawn[np.arange(self.patches) % len(drawn)])
        by_bag = zip(bags, ends, np.split(rows, np.searchsorted(rows, ends[:-1])), strict=True)
        return [
            self._read(path, count, own - (end - count)) for (path, count), end, own in by_bag if len(own)
        ]

    def _read(self, path: Path, count: int, rows: np.ndarray) -> np.ndarray:
        if path in self.cache:
            return self.cache[path][rows]
        features = read_features(path, rows)
        size = count * features[0].nbytes
        if size <= SMALL_BAG_BYTES and (len(self.cache) + 1) * size <= CACHE_BYTES:
            self.cache[path] = np.array(read_features(path))
        return features


class BagModule(FoldModule):
    """Trains all of an ensemble's members on the same batches, each leaving out its own validation patients.

    So every training patient is both learnt from and scored by a member that has not seen them. Those scores choose
    the checkpoint, and afterwards calibrate the model.

    Args:
        truth: Of each patient, as `loss` takes it.
        validator: For each patient, the member that leaves them out. Without it every member learns from everyone.
    """

    model: BagEnsemble
    truth: Tensor
    is_held_out: Tensor

    def __init__(
        self,
        model: BagEnsemble,
        settings: Settings,
        schedule: Schedule,
        sampler: BagSampler,
        seed: tuple[int, ...],
        workers: int,
        loss: Loss,
        truth: np.ndarray,
        validator: np.ndarray | None,
    ) -> None:
        self.everyone = Batches(replace(sampler, in_order=True), settings.batch_size, (0,))
        train = Batches(sampler, settings.batch_size, seed)
        super().__init__(
            model, settings, schedule, train, None if validator is None else self.everyone, workers
        )
        self.loss, self.patches, members = loss, sampler.patches, np.arange(len(model.members))[:, None]
        is_held_out = members == (np.full(len(truth), -1) if validator is None else validator)
        self.register_buffer("truth", torch.from_numpy(truth), persistent=False)
        self.register_buffer("is_held_out", torch.from_numpy(is_held_out), persistent=False)
        self._standardise(Batches(sampler, settings.batch_size, (0,)))

    @property
    def sizes(self) -> Mapping[str, int]:
        return {"batch_size": self.settings.batch_size, "task_options.bag_size": self.patches}

    def batch_loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        bags, patients = self.model.standardised(batch[0]), batch[1]
        truth, weights = self.truth[patients], (~self.is_held_out[:, patients]).float()
        members = zip(self.model.members, weights, strict=True)
        return torch.stack([self.loss(member(bags)[0].float(), truth, own) for member, own in members]).mean()

    def batches_per_score(self, batches: Batches) -> int:
        return math.ceil(len(self.truth) / batches.size)

    def on_validation_epoch_start(self) -> None:
        self.scores: list[Tensor] = []

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        bags, patients = self.model.standardised(batch[0]), batch[1]
        scores = bags.new_zeros(len(patients), self.model.card.outputs)
        with autocast(self.device.type):
            for member, own in zip(self.model.members, self.is_held_out[:, patients], strict=True):
                if own.any():
                    scores[own] = member(bags[own])[0].float()
        self.scores.append(scores)

    def validated(self) -> tuple[str, float, dict[str, Any]]:
        scores = torch.cat(self.scores)
        score = -self.loss(scores, self.truth, torch.ones_like(scores[:, 0])).item()
        # While the first round is still the best, attention may have yet to find a small lesion.
        has_stalled = score < self.best["score"] and 0 < self.best["round"] <= len(self.curves) - PATIENCE
        if has_stalled or -score < NEGLIGIBLE_LOSS:
            self.trainer.should_stop = True
        return "log_likelihood", score, {"scores": scores.cpu(), "round": len(self.curves)}

    @torch.no_grad()
    def training_scores(self) -> np.ndarray:
        """After `chosen_model`, each training patient's outputs: by the member that left them out, if one did."""
        if "scores" in self.best:
            return self.best["scores"].cpu().numpy()
        batches = (self.everyone[number][0] for number in range(self.batches_per_score(self.everyone)))
        return np.array([self.model.score([bag.numpy()])[0] for batch in batches for bag in batch])

    def _standardise(self, batches: Batches) -> None:
        count = math.ceil(min(len(self.truth), MOST_PATIENTS_FOR_STANDARDISING) / batches.size)
        moments = [
            torch.var_mean(batches[number][0].float(), dim=(0, 1), correction=0) for number in range(count)
        ]
        variances, means = map(torch.stack, zip(*moments, strict=True))
        variance = variances.mean(0) + means.var(0, correction=0)
        self.model.mean = means.mean(0)
        self.model.spread = (variance + VARIANCE_FLOOR * variance.mean()).sqrt().clamp(min=1e-12)

"""A model of a patient's outcome from their bags: an ensemble of networks, and a linear model on its scores.

The linear model is an ordinary tabular one. It calibrates the ensemble's scores, and joins them to any covariates.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from lobule.cohort.bags import BagHeader, read_features
from lobule.cohort.manifest import Entry
from lobule.errors import UserError, refuse_newer
from lobule.files import atomic_write, write_json
from lobule.inference.card import WEIGHTS, refusing_damage
from lobule.inference.model import autocast
from lobule.networks import build_network
from lobule.tabular.model import BAGS, SLIDE_SCORE, TabularModel, load_tabular, predict_together
from lobule.threads import thread_map

FORMAT_VERSION = 1


@dataclass(frozen=True)
class BagCard:
    """What builds the ensemble again, as bags.json stores it.

    Attributes:
        bags: The header of one of the bags that it was trained on, with their width and encoder.
    """

    network: dict[str, Any]
    outputs: int
    ensemble_size: int
    bags: BagHeader

    @property
    def score_columns(self) -> list[str]:
        """The names under which the linear model takes the ensemble's outputs."""
        return [f"{SLIDE_SCORE}{number}" for number in range(1, self.outputs + 1)]


class BagEnsemble(nn.Module):
    """Several networks of one kind. It standardises the features itself, so that training and prediction agree."""

    mean: Tensor
    spread: Tensor

    def __init__(self, card: BagCard) -> None:
        super().__init__()
        self.card, described = card, card.network | {"features": card.bags.width}
        self.members = nn.ModuleList(
            build_network(described, card.outputs) for _ in range(card.ensemble_size)
        )
        self.register_buffer("mean", torch.zeros(card.bags.width))
        self.register_buffer("spread", torch.ones(card.bags.width))

    def standardised(self, bags: Tensor) -> Tensor:
        """The networks' input, for features as they are stored."""
        return bags.to(torch.float32, copy=True).sub_(self.mean).div_(self.spread)

    @torch.no_grad()
    def score(self, bags: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        """The members' mean outputs for all of one patient's bags, and their mean attention to each bag's patches."""
        patches = self.standardised(torch.from_numpy(np.concatenate(bags)).to(self.mean.device))[None]
        with autocast(self.mean.device.type):
            each = [member(patches) for member in self.members]
        outputs, attention = (
            torch.cat(part).float().mean(0).cpu().numpy() for part in zip(*each, strict=True)
        )
        return outputs, np.split(attention, np.cumsum([len(bag) for bag in bags])[:-1])


@dataclass(frozen=True)
class BagModel:
    """On disk it is a tabular model's files, with bags.json and the ensemble's safetensors beside them."""

    ensemble: BagEnsemble
    head: TabularModel

    def save(self, folder: Path) -> None:
        card = self.ensemble.card
        with atomic_write(folder) as aside:
            write_json(aside / BAGS, {"version": FORMAT_VERSION, **asdict(card), "bags": card.bags._asdict()})
            (aside / WEIGHTS).write_bytes(save(self.ensemble.state_dict()))
            self.head.write(aside)


def load_bag_model(folder: Path) -> BagModel:
    """Load one fold's model of bags."""
    return BagModel(load_ensemble(folder), load_tabular(folder))


def load_ensemble(folder: Path) -> BagEnsemble:
    """Load the networks of one fold's model of bags, without its linear model."""
    with refusing_damage(folder):
        stored = json.loads((folder / BAGS).read_bytes())
        refuse_newer(folder, stored.pop("version"), FORMAT_VERSION)
        ensemble = BagEnsemble(BagCard(**stored | {"bags": BagHeader(**stored["bags"])}))
        ensemble.load_state_dict(load_file(folder / WEIGHTS))
    return ensemble.eval()


def predict_patients(
    models: Sequence[BagModel],
    slides: Sequence[Sequence[Entry]],
    values: pd.DataFrame,
    keep: Callable[[Entry, np.ndarray], None] = lambda *_: None,
) -> pd.DataFrame:
    """The mean prediction of one run's models. Only a few patients' bags are in memory at a time.

    Args:
        slides: For each patient, their rows of the manifest that have a bag.
        values: A row for each of those patients, with any covariates.
        keep: It is given each slide with its patches' attention, which is 1 for the patient's average patch.
    """

    def score(entries: Sequence[Entry]) -> np.ndarray:
        bags = [read_features(Path(str(entry.embeddings))) for entry in entries]
        outputs, attention = zip(*(model.ensemble.score(bags) for model in models), strict=True)
        if not np.isfinite(outputs).all():
            raise UserError(
                f"The model gives no score for {entries[0].embeddings}. Check that bag's features."
            )
        for entry, of_models in zip(entries, zip(*attention, strict=True), strict=True):
            keep(entry, np.mean(of_models, axis=0) * sum(map(len, bags)))
        return np.stack(outputs)

    scores, columns = np.stack(list(thread_map(score, slides)), axis=1), models[0].ensemble.card.score_columns
    frames = [values.join(pd.DataFrame(each, values.index, columns)) for each in scores]
    return predict_together([model.head for model in models], frames)

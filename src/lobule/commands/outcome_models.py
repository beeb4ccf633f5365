"""A run's models of a table or of bags, applied to patients that they have not seen."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import pandas as pd

from lobule.cohort.bags import refuse_mixed_bags
from lobule.cohort.inventory import Inventory
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.inference.runs import FINAL, History, ask_if_same, find_exposure, read_held_out, training_side
from lobule.report.attention import write_attention
from lobule.settings import Device
from lobule.tabular.model import (
    BAGS,
    CARD,
    SLIDE_SCORE,
    TabularCard,
    TabularModel,
    load_tabular,
    predict_together,
)
from lobule.training.outcome_columns import Columns, read_features
from lobule.training.tabular_data import has_inputs


@dataclass(frozen=True)
class OutcomeModels:
    """A run's final model, or else its folds' models together.

    Attributes:
        heads: For bags these are the linear models on the networks' scores.
    """

    folder: Path
    paths: list[Path]
    heads: list[TabularModel]

    @classmethod
    def open(cls, run: Path, horizon: float | None = None) -> Self:
        """`horizon` replaces that of a model of a time."""
        saved = [card.parent for card in sorted(run.glob(f"models/[!.]*/{CARD}"))]
        paths = [path for path in saved if path.name == FINAL] or saved
        heads = map(load_tabular, paths)
        return cls(run, paths, [head.at_horizon(horizon) if horizon else head for head in heads])

    @property
    def card(self) -> TabularCard:
        return self.heads[0].card

    @property
    def of_bags(self) -> bool:
        return (self.paths[0] / BAGS).exists()

    def refuse_seen(
        self, inventory: Inventory, patients: Collection[str], same: bool | None, source: Path
    ) -> None:
        """Raise `UserError` if the run knows one of these patients of the file `source`. `same` is `same_patients`."""
        held_out_by = read_held_out(self.folder)
        histories = [History(head.card.seen, training_side(held_out_by, FINAL)) for head in self.heads]
        exposure = find_exposure(histories, self.folder, held_out_by, inventory, patients, same)
        if seen := sorted(patient for patient in exposure if exposure[patient].certain):
            raise UserError(
                f"{self.folder} was trained on patient {listed(seen)} of {source}, or on the same images. Their "
                "scores are in its predictions/out_of_fold.csv, so remove them. If only the ids are the same, say "
                "same_patients=false."
            )
        if doubtful := [patient for patient in exposure if exposure[patient].possible]:
            raise ask_if_same(self.folder, doubtful, f"remove them from {source}")

    def predict(
        self, inventory: Inventory, columns: Columns, patients: pd.Series, device: Device, files: Path
    ) -> pd.DataFrame:
        """The predictions for those of these rows that have a bag or a feature. Attention is written into `files`."""
        names = [name for name in self.card.features if not (self.of_bags and name.startswith(SLIDE_SCORE))]
        values = read_features(columns.only(patients.index), names, self.card.categories)
        usable = has_inputs(inventory, patients, values, self.of_bags)
        lacking = "bag" if self.of_bags else "feature"
        if not usable.any():
            raise UserError(f"No patient of {columns.rows.path} to be predicted has a {lacking}.")
        if not usable.all():
            say(
                f"Warning  Patient {listed(patients[~usable].unique())} has no {lacking}, and is left out.",
                style="yellow",
            )
        values = values[usable]
        if not self.of_bags:
            return predict_together(self.heads, [values] * len(self.heads))
        from lobule.inference.bag_model import BagModel, load_ensemble, predict_patients
        from lobule.inference.predictor import choose_device

        ensembles = [load_ensemble(path).to(choose_device(device)) for path in self.paths]
        headers = {f"slide {slide}": bag.header for slide, bag in inventory.bags.items()}
        refuse_mixed_bags({"the model": ensembles[0].card.bags, **headers})
        slides = [
            [e for e in inventory.cohort.patients[patient] if e.embeddings] for patient in patients[usable]
        ]
        keep = partial(write_attention, files, FINAL, inventory)
        return predict_patients(list(map(BagModel, ensembles, self.heads)), slides, values, keep)

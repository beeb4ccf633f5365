"""A run's models, and which of them may predict a patient."""

from dataclasses import dataclass
from pathlib import Path

from lobule.cohort.identifiers import file_stem, match_key
from lobule.digests import digest, digest_files
from lobule.errors import UserError, listed
from lobule.inference.card import CARD, WEIGHTS, ModelCard, Seen, read_card
from lobule.settings import FoldChoice
from lobule.tables import read_table

FINAL = "final"


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    card: ModelCard
    content: str
    seen: frozenset[str]

    def has_seen(self, prints: Seen) -> bool:
        return any(not self.seen.isdisjoint(values) for values in prints.values())


@dataclass(frozen=True)
class SavedRun:
    path: Path
    models: list[SavedModel]
    held_out_by: dict[str, set[str]]
    """For the `match_key` of each patient in the run's folds, the names of the models that held them out."""

    @property
    def card(self) -> ModelCard:
        return self.models[0].card

    def models_for(self, patient: str, prints: Seen, choice: FoldChoice, fold_key: int) -> list[SavedModel]:
        """`fold_key` picks among equals, evenly over patients."""
        unseen = [model for model in self.models if not model.has_seen(prints)]
        # An id alone may be a stranger's. Taking it as the same patient costs no more than the ensemble.
        named = [m for m in unseen if m.folder.name in self.held_out_by.get(match_key(patient), ())]
        usable = self.models if choice == FoldChoice.any else named or unseen
        if not usable:
            raise UserError(
                f"Every model of {self.path} was trained on patient {patient}. Train the fold that holds them out, "
                "or take a flattering prediction with models=any."
            )
        final = [model for model in usable if model.folder.name == FINAL]
        folds = [model for model in usable if model not in final] or final
        if final and choice in (FoldChoice.best, FoldChoice.any):
            return final
        return (
            [folds[fold_key % len(folds)]]
            if choice == FoldChoice.one or not self.card.task.averages
            else folds
        )


def open_run(path: Path) -> SavedRun:
    """A run's folder, or the folder of one model."""
    folders = (
        [path]
        if (path / CARD).is_file()
        else sorted(card.parent for card in path.glob(f"models/[!.]*/{CARD}"))
    )
    if not folders:
        near = listed(sorted(record.parent for record in path.glob("*/run.json")), 5)
        remedy = f"Choose from: {near}." if near else "Give the folder that `lobule train` printed."
        raise UserError(f"run: {path} holds no trained network. {remedy}")
    held_out_by: dict[str, set[str]] = {}
    if (path / "splits.csv").is_file():
        splits = read_table(path / "splits.csv", ("patient_id", "fold")).frame
        suffixes = "_repeat_" + splits["repeat"] if "repeat" in splits else [""] * len(splits)
        for patient, fold, suffix in zip(splits["patient_id"], splits["fold"], suffixes, strict=True):
            held_out_by.setdefault(match_key(patient), set()).add(f"fold_{file_stem(fold)}{suffix}")
    return SavedRun(path, list(map(_saved_model, folders)), held_out_by)


def _saved_model(folder: Path) -> SavedModel:
    card = read_card(folder)
    if not (folder / WEIGHTS).is_file():
        raise UserError(f"The model in {folder} has no {WEIGHTS}. Copy it again from its run, or `dvc pull`.")
    content = digest(digest_files([folder / CARD, folder / WEIGHTS]))
    return SavedModel(folder, card, content, frozenset().union(*card.seen.values()))

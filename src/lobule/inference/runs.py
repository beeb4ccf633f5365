"""A run's models, and which of them may predict a patient."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from lobule.cohort.identifiers import file_stem, match_key
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Entry
from lobule.cohort.own_split import TEST
from lobule.digests import digest, digest_files
from lobule.errors import UserError, listed
from lobule.inference.card import CARD, WEIGHTS, ModelCard, read_card
from lobule.inference.seen import Exposure, History, find_exposure
from lobule.settings import FoldChoice
from lobule.tables import read_table

FINAL = "final"
# Scanners at one magnification differ by up to this factor.
SAME_PIXEL_SIZE = 1.15


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    card: ModelCard
    content: str


@dataclass(frozen=True)
class SavedRun:
    path: Path
    models: list[SavedModel]
    held_out_by: dict[str, set[str]]
    """For the `match_key` of each of the run's patients, the names of the models that held them out."""

    @property
    def card(self) -> ModelCard:
        return self.models[0].card

    def exposure(
        self, inventory: Inventory, patients: Iterable[str], same_patients: bool | None
    ) -> dict[str, Exposure]:
        """For each of these patients, which of the run's models have seen them."""
        models = [
            History(model.card.seen, training_side(self.held_out_by, model.folder.name))
            for model in self.models
        ]
        return find_exposure(models, self.path, self.held_out_by, inventory, patients, same_patients)

    def unexposed(self, seen_by: set[int]) -> list[SavedModel]:
        """The models that are not at these positions."""
        return [model for position, model in enumerate(self.models) if position not in seen_by]

    def models_for(
        self, patient: str, exposure: Exposure, choice: FoldChoice, fold_key: int
    ) -> list[SavedModel]:
        """`fold_key` picks among equals, evenly over patients."""
        # An id alone may be a stranger's. Taking it as the same patient costs no more than the ensemble.
        unseen = self.unexposed(exposure.certain | exposure.possible)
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


def training_pixel_size(
    runs: Sequence[SavedRun], given: object, inventory: Inventory, entries: Iterable[Entry]
) -> float | None:
    """The checked `trained_mpp` setting. A model that works in pixels suits one pixel size, and doesn't know which."""
    in_pixels = listed(run.path for run in runs if run.card.plan.scale.mpp is None)
    if given is not None and not in_pixels:
        raise UserError(
            f"trained_mpp={given} is for a model trained in pixels, and there is none. Leave it out."
        )
    if given == "mixed":
        return None
    if given is not None:
        if isinstance(given, bool) or not (isinstance(given, int | float) and 0.05 <= given <= 256):
            raise UserError(f"trained_mpp={given} must be microns per pixel from 0.05 to 256, or `mixed`.")
        return float(given)
    facts = (inventory.facts.get(entry.slide_id) for entry in entries)
    sizes = [each.mpp for each in facts if each and each.mpp]
    if in_pixels and sizes and max(sizes) > SAME_PIXEL_SIZE * min(sizes):
        raise UserError(
            f"{in_pixels} was trained in pixels, and these images have pixel sizes from {min(sizes):.3g} to "
            f"{max(sizes):.3g} µm, so some would be at the wrong scale. Give the training images' microns per pixel, "
            "as in trained_mpp=0.25, or trained_mpp=mixed if those had as many sizes."
        )
    return None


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
    # One model's folder may still lie in its run.
    run = (
        path.absolute().parents[1] if folders == [path] and path.absolute().parent.name == "models" else path
    )
    return SavedRun(path, list(map(_saved_model, folders)), read_held_out(run))


def read_held_out(run: Path) -> dict[str, set[str]]:
    """From a run's splits.csv, the models that held each patient out. A sealed patient's is called fold_test."""
    held_out_by: dict[str, set[str]] = {}
    if (run / "splits.csv").is_file():
        splits = read_table(run / "splits.csv", ("patient_id", "fold")).frame
        suffixes = "_repeat_" + splits["repeat"] if "repeat" in splits else [""] * len(splits)
        for patient, fold, suffix in zip(splits["patient_id"], splits["fold"], suffixes, strict=True):
            name = f"fold_{TEST}" if fold == TEST else f"fold_{file_stem(fold)}{suffix}"
            held_out_by.setdefault(match_key(patient), set()).add(name)
    return held_out_by


def training_side(held_out_by: dict[str, set[str]], model: str) -> list[str]:
    """The patients who were neither sealed nor held out by the model of this name."""
    return [patient for patient, names in held_out_by.items() if names.isdisjoint((model, f"fold_{TEST}"))]


def _saved_model(folder: Path) -> SavedModel:
    card = read_card(folder)
    if not (folder / WEIGHTS).is_file():
        raise UserError(f"The model in {folder} has no {WEIGHTS}. Copy it again from its run, or `dvc pull`.")
    content = digest(digest_files([folder / CARD, folder / WEIGHTS]))
    return SavedModel(folder, card, content)

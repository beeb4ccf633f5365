"""A run's saved models, the patients that each was trained on, and which of them may predict a patient."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lobule.cohort.identifiers import SimilarIds, file_stem, match_key
from lobule.cohort.inventory import Inventory
from lobule.cohort.ledger import KEY_LENGTH, Ledger, cohort_ledger, image_key, read_ledgers
from lobule.cohort.manifest import Entry
from lobule.cohort.near_copies import copies_between
from lobule.cohort.own_split import TEST
from lobule.errors import UserError, listed
from lobule.files import digest, digest_files
from lobule.inference.card import (
    CARD,
    ONNX,
    WEIGHTS,
    ModelCard,
    Seen,
    exact_fingerprints,
    read_card,
    refusing_damage,
)
from lobule.inference.runtimes import Runtime, onnx_runtime
from lobule.settings import FoldChoice
from lobule.study import pretrained_names, run_folder, study_around, study_root
from lobule.tables import read_table
from lobule.tasks.base import PatchTask

FINAL = "final"
# Scanners at one magnification differ by up to this factor.
SAME_PIXEL_SIZE = 1.15


@dataclass(frozen=True)
class History:
    """The patients that one model was trained on.

    Attributes:
        seen: The fingerprints in its card, which holds no id in clear text.
        listed: The ids that its run's splits.csv puts on its training side.
    """

    seen: Seen
    listed: Collection[str] = ()


@dataclass
class Exposure:
    """For one patient, which models have seen them. Models are given by their position."""

    certain: set[int] = field(default_factory=set)
    """These have seen one of the patient's images, or an id that is known to be theirs."""
    possible: set[int] = field(default_factory=set)
    """These were trained on someone with such an id, who may be another person."""


def find_exposure(
    models: Sequence[History],
    run: Path,
    run_ids: Iterable[str],
    inventory: Inventory,
    patients: Iterable[str],
    same_patients: bool | None,
) -> dict[str, Exposure]:
    """For each of a cohort's `patients`, which of the models were trained on them, going by images and by ids.

    Args:
        run_ids: All the run's patients, on any side of its split.
        same_patients: Whether matching ids are the same people, if the user has said.
    """
    exposure = {patient: Exposure() for patient in patients}
    roots = dict.fromkeys(filter(None, (study_root(), study_around(run.absolute()))))
    ledgers = [ledger for root in roots for ledger in read_ledgers(root)]
    for patient, positions in _by_images(models, inventory, exposure.keys(), ledgers).items():
        exposure[patient].certain |= positions
    if same_patients is False:
        return exposure

    cohort_id = ""
    # Without a manifest there is no cohort, only files' names.
    if has_manifest := inventory.cohort.path.exists():
        with cohort_ledger(inventory, study_root(), save=False) as (own, _):
            cohort_id = own.cohort_id
    hashed_ids = [set(model.seen.get("patients", ())) for model in models]
    trained_on = [_training_ids(model, ledgers) for model in models]
    ids = SimilarIds(set(run_ids).union(*trained_on))
    for patient, found in exposure.items():
        # A known image says whose it is, whatever it is called.
        meant = set() if found.certain else _ids_meant(inventory.cohort.patients[patient], ids, has_manifest)
        hashed = digest(cohort_id, match_key(patient))
        found.certain |= {position for position, known in enumerate(hashed_ids) if hashed in known}
        namesakes = {position for position, known in enumerate(trained_on) if known & meant}
        (found.certain if same_patients else found.possible).update(namesakes - found.certain)
    return exposure


def ask_if_same(run: Path | str, patients: Iterable[str], consequence: str) -> UserError:
    """The error for matching ids that may be other people. `consequence` says what to do if they are the same."""
    return UserError(
        f"{run} was trained on patients with ids like {listed(sorted(patients))}, but on other images, so Lobule can't "
        f"tell whether they are the same people. If they are not, say same_patients=false. If they are, {consequence}."
    )


def _by_images(
    models: Sequence[History], inventory: Inventory, patients: Collection[str], ledgers: list[Ledger]
) -> dict[str, set[int]]:
    """The models that have seen each patient's images, or images of which those are near copies."""
    by_content: dict[str, set[int]] = defaultdict(set)
    by_signature: dict[str, set[int]] = defaultdict(set)
    for position, model in enumerate(models):
        for content in model.seen.get("images", ()):
            by_content[content].add(position)
        for signature in model.seen.get("signatures", ()):
            by_signature[signature].add(position)
    found = {
        patient: set().union(
            *(by_content.get(content, ()) for content in exact_fingerprints(inventory, patient))
        )
        for patient in patients
    }
    # A model of very many tiles keeps some signatures, and one of format 2 none. Its study's ledgers have them all.
    in_ledgers = {key: signature for ledger in ledgers for key, signature in ledger.signatures.items()}
    for content, positions in by_content.items():
        if stored := in_ledgers.get(image_key(content, None)) or in_ledgers.get(content[:KEY_LENGTH]):
            by_signature[stored] |= positions
    entries = [
        entry
        for patient in patients
        for entry in inventory.cohort.patients[patient]
        if entry.slide_id in inventory.signatures
        and inventory.facts[entry.slide_id].content not in by_content
    ]
    known = list(by_signature)
    for copy, original in copies_between([inventory.signatures[entry.slide_id] for entry in entries], known):
        found[entries[copy].patient_id] |= by_signature[known[original]]
    return found


def _training_ids(model: History, ledgers: list[Ledger]) -> set[str]:
    """The ledgers can name a model's hashed ids, even those that it took over from the run that it started from."""
    hashed = set(model.seen.get("patients", ()))
    named = {
        hashed_id: key
        for ledger in ledgers
        for key in ledger.places
        if (hashed_id := digest(ledger.cohort_id, key)) in hashed
    }
    return {*named.values(), *(model.listed if len(named) < len(hashed) else ())}


def _ids_meant(entries: Sequence[Entry], ids: SimilarIds, has_manifest: bool) -> set[str]:
    """Which of `ids` a patient's own id, or else their file's name, may stand for."""
    patient, image = entries[0].patient_id, entries[0].image
    if not has_manifest:
        return ids.in_file_name(image.stem) | ids.meant_by(image.parent.name)
    # The manifest that `predict images=` writes has files' names, such as P01_b, in place of ids.
    return ids.meant_by(patient) or (
        ids.meant_by(patient.partition("_")[0]) if patient == image.stem else set()
    )


@dataclass(frozen=True)
class SavedModel:
    """One model's folder and card. `content` is a digest of its files."""

    folder: Path
    card: ModelCard
    content: str


@dataclass(frozen=True)
class SavedRun:
    """The models of a run, or a single model."""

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
        """The models whose predictions are averaged for a patient, under the `models` setting.

        Args:
            fold_key: A number from the patient's id. Where one fold is taken, it spreads patients evenly over them.
        """
        # An id alone may be a stranger's. Treating them as the same patient only costs the gain of an ensemble.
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
            if choice == FoldChoice.one or not self.card.task.spec.averages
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
    """Read the cards of a run's models. `path` is a run's folder, one model's, or a pretrained model's name."""
    path = run_folder(path)
    folders = (
        [path]
        if (path / CARD).is_file()
        else sorted(card.parent for card in path.glob(f"models/[!.]*/{CARD}"))
    )
    if not folders:
        near = listed(sorted(record.parent for record in path.glob("*/run.json")), 5)
        remedy = f"Choose from: {near}." if near else "Give the folder that `lobule train` printed."
        raise UserError(
            f"run: {path} holds no trained network. {remedy} Lobule comes with {listed(pretrained_names())}."
        )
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


def open_runtime(folder: Path, device: str) -> Runtime:
    """What runs a saved model: ONNX Runtime on a CPU, and PyTorch on a GPU or where there is no ONNX graph."""
    if device == "cpu" and (folder / ONNX).exists():
        with refusing_damage(folder):
            return onnx_runtime(folder / ONNX, not isinstance(read_card(folder).task, PatchTask))
    from lobule.inference.model import load_model

    return load_model(folder).to(device).runtime()

"""Which of a cohort's patients a model was trained on, going by their images and by their ids."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lobule.cohort.identifiers import SimilarIds, match_key
from lobule.cohort.inventory import Inventory
from lobule.cohort.ledger import KEY_LENGTH, Ledger, cohort_ledger, image_key, read_ledgers
from lobule.cohort.manifest import Entry
from lobule.cohort.near_copies import copies_between
from lobule.digests import digest
from lobule.errors import UserError, listed
from lobule.inference.card import Seen, exact_fingerprints
from lobule.study import study_around, study_root


@dataclass(frozen=True)
class History:
    """What shaped one model."""

    seen: Seen
    listed: Collection[str] = ()
    """The ids that its run's splits.csv puts on its training side. The model itself has no id in clear."""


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
    """`run_ids` are all the run's patients, on any side. `same_patients` is the user's word on ids that match."""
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
    """The refusal for ids that can't be settled. `consequence` says what follows if they are the same people."""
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

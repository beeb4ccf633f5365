"""Which of a run's models predict each patient of a cohort."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from lobule.cohort.identifiers import match_key
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Entry
from lobule.cohort.own_split import TEST
from lobule.console import say
from lobule.errors import listed
from lobule.files import digest
from lobule.inference.runs import Exposure, SavedModel, SavedRun, ask_if_same
from lobule.settings import FoldChoice


def model_chooser(
    run: SavedRun,
    inventory: Inventory,
    entries: Sequence[Entry],
    choice: FoldChoice,
    same_patients: bool | None,
) -> Callable[[str], list[SavedModel]]:
    """A function from a patient of these rows to their models. It raises `UserError` if all have seen the patient."""
    patients = sorted({entry.patient_id for entry in entries})
    exposure = _exposure(run, inventory, patients, choice, same_patients)
    if same_patients is False:
        # A stranger is not given to the fold that held out someone with their id.
        run = replace(run, held_out_by={})
    choice = _treating_alike(run, exposure, choice)

    def models_for(patient: str) -> list[SavedModel]:
        return run.models_for(patient, exposure[patient], choice, int(digest(match_key(patient)), 16))

    return models_for


def _exposure(
    run: SavedRun, inventory: Inventory, patients: list[str], choice: FoldChoice, same_patients: bool | None
) -> dict[str, Exposure]:
    """Where only an id matches, a fold that held that id out is right either way. Without one, the user must say."""
    if choice == FoldChoice.any:
        return {patient: Exposure() for patient in patients}
    exposure = run.exposure(inventory, patients, same_patients)
    doubtful = {
        patient: each for patient, each in exposure.items() if each.possible and run.unexposed(each.certain)
    }
    if stuck := [name for name, each in doubtful.items() if not run.unexposed(each.certain | each.possible)]:
        remedy = (
            "use a run that has the fold which holds them out, or say same_patients=true to skip their slides"
        )
        raise ask_if_same(run.path, stuck, remedy)
    if doubtful:
        say(
            f"Patients {listed(doubtful, 5)}: {run.path} was trained on such ids, so the folds that held those out "
            "predict them. If they are other people, say same_patients=false."
        )
    return exposure


def _treating_alike(run: SavedRun, exposure: dict[str, Exposure], choice: FoldChoice) -> FoldChoice:
    """A training patient gets one fold. Beside them, an ensemble's or final model's counts would pass for an effect.

    Sealed patients are analysed apart, so they keep the models that `evaluate` scores.
    """
    unsealed = (
        each
        for name, each in exposure.items()
        if f"fold_{TEST}" not in run.held_out_by.get(match_key(name), ())
    )
    is_known = {bool(each.certain | each.possible) for each in unsealed}
    if choice != FoldChoice.best or len(is_known) < 2 or len(run.models) < 2:
        return choice
    say(
        f"Models   {run.path} was trained on some of these patients, so each patient gets one of its folds and all "
        "can be compared. models=ensemble gives the new ones all folds."
    )
    return FoldChoice.one

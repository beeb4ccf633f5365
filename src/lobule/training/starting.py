"""Starting from another run's weights, without learning from the patients that will be scored."""

from pathlib import Path

from safetensors.torch import load_file

from lobule.cohort.splits import Fold
from lobule.errors import UserError, listed
from lobule.inference.card import WEIGHTS, refusing_damage
from lobule.inference.model import Model
from lobule.inference.runs import FINAL, SavedModel, ask_if_same, open_run
from lobule.training.preparation import Prepared

# A new set of classes changes the last layers only.
LEAST_SHARE_TAKEN = 0.8


def starting_model(prepared: Prepared, fold: Fold) -> SavedModel:
    """The model of `start_from` that a fold starts from: the final one or else the first that is safe.

    A model is safe if it has seen nobody of this cohort outside the fold's training patients.
    """
    run, inventory = open_run(Path(str(prepared.settings.start_from))), prepared.inventory
    others = sorted(inventory.cohort.patients.keys() - set(fold.training))
    exposure = run.exposure(inventory, others, prepared.settings.same_patients)
    certain = set().union(*(each.certain for each in exposure.values()))
    possible = set().union(*(each.possible for each in exposure.values()))
    if clean := run.unexposed(certain | possible):
        return min(clean, key=lambda model: model.folder.name != FINAL)
    if run.unexposed(certain):
        doubtful = [patient for patient in others if exposure[patient].possible]
        remedy = "give that run's splits.csv as `splits`, so that each fold holds out the same patients"
        raise ask_if_same(f"start_from: {run.path}", doubtful, remedy)
    overlaps = ([p for p in others if position in exposure[p].certain] for position in range(len(run.models)))
    fewest = min(overlaps, key=len)
    raise UserError(
        f"start_from: every model of {run.path} has seen patients that {fold.name} must not, such as "
        f"{listed(fewest, 5)}. Use the same folds as that run, or a run on other patients."
    )


def inherit(model: Model, source: SavedModel) -> None:
    """Take the weights that fit, their normalisation, and the patients who shaped them."""
    with refusing_damage(source.folder):
        stored = load_file(source.folder / WEIGHTS)
    own = model.network.state_dict()
    matching = {
        name: value for name, value in stored.items() if name in own and own[name].shape == value.shape
    }
    taken, total = (sum(value.numel() for value in weights.values()) for weights in (matching, own))
    if taken < LEAST_SHARE_TAKEN * total:
        raise UserError(
            f"start_from: the weights of {source.folder} ({source.card.settings.name}) don't fit "
            f"{model.card.settings.name}. Use the same `model` and `model.network` settings."
        )
    model.network.load_state_dict(matching, strict=False)
    model.normalise_by(source.card.settings.mean, source.card.settings.std)
    seen = model.card.seen
    model.card.seen = {kind: sorted({*seen[kind], *source.card.seen.get(kind, ())}) for kind in seen}

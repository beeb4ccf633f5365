"""A fold as a job that can run anywhere and be started again: it touches only its own files, never MLflow."""

from collections.abc import Callable
from dataclasses import replace

import pandas as pd
from torch import nn

from lobule.cohort.splits import Fold
from lobule.errors import UserError
from lobule.files import remove
from lobule.jobs import settled
from lobule.settings import Settings
from lobule.settings.launcher import Launcher, Place
from lobule.tables import write_table
from lobule.training.fold import fit_fold
from lobule.training.fold_scoring import score_fold
from lobule.training.preparation import Prepared
from lobule.training.run_folder import RunFolder
from lobule.training.schedule import Schedule

# Under this many pixels a fold takes seconds, and processes would gain nothing.
FEWEST_PIXELS_FOR_WORKERS = 2e6
# Roughly: the libraries and prediction; a weight with its gradient, moments and copies; a batch's activations.
JOB_BYTES, BYTES_PER_WEIGHT, BYTES_PER_PIXEL = 2e9, 40, 4000


def fold_launcher(prepared: Prepared, schedule: Schedule, network: nn.Module, folds: int) -> Launcher:
    """The user's launcher, with what they left open chosen for this many folds."""
    settings, launcher = prepared.settings, prepared.settings.launcher
    _check_devices(settings)
    pixels = settings.batch_size * prepared.plan.patch**2
    if launcher.name == Place.local and schedule.steps * pixels < FEWEST_PIXELS_FOR_WORKERS:
        launcher = replace(launcher, jobs=launcher.jobs or 1)
    weights = sum(parameter.numel() for parameter in network.parameters())
    memory = JOB_BYTES + BYTES_PER_WEIGHT * weights + BYTES_PER_PIXEL * pixels / launcher.devices
    return settled(launcher, folds, settings.device, memory)


def fetch_weights(settings: Settings, network: nn.Module) -> None:
    """Fill the cache once, from the machine that has internet, before any job looks in it."""
    if not settings.start_from and (fetch := getattr(network, "load_pretrained", None)):
        fetch()


def run_fold(
    prepared: Prepared,
    fold: Fold,
    schedule: Schedule,
    run: RunFolder,
    on_round: Callable[[], object] | None = None,
) -> None:
    """The curves are kept up to date in their file, from which the submitting process follows them."""

    def note(row: dict[str, float]) -> None:
        earlier = [each for each in read_curves(fold, run) if each["step"] < row["step"]]
        write_table(run.curves(fold), pd.DataFrame([*earlier, row]))
        if on_round:
            on_round()

    if not run.model(fold).exists():
        remove(run.tallies(fold))
        fit_fold(prepared, fold, schedule, run, note)
    if not run.is_done(fold):
        score_fold(prepared, fold, run)


def read_curves(fold: Fold, run: RunFolder) -> list[dict[str, float]]:
    try:
        rows = pd.read_csv(run.curves(fold)).to_dict("records")
    # There is none yet, or NFS has just seen it replaced.
    except OSError:
        return []
    return [{str(name): value for name, value in row.items() if pd.notna(value)} for row in rows]


def _check_devices(settings: Settings) -> None:
    if settings.batch_size % (devices := settings.launcher.devices):
        raise UserError(
            f"batch_size={settings.batch_size} is shared among launcher.devices={devices}. "
            f"Make it a multiple of {devices}."
        )

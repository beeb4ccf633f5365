"""`lobule train`: cross-validate a network or a tabular model."""

import gc
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from lobule.commands.inputs import chosen_manifest, demo_table
from lobule.commands.metrics_table import print_metrics
from lobule.console import say
from lobule.errors import UserError
from lobule.settings import Settings
from lobule.study import study_root
from lobule.tasks import task_specs
from lobule.training.cross_validation import cross_validate
from lobule.training.learner import Learner
from lobule.training.preparation import prepare
from lobule.training.tracking import RunTracker, start_tracking


def run(settings: Settings) -> Path:
    """Cross-validate a model, and return the run's folder."""
    with start_tracking() as tracking:
        learner = open_learner(settings)
        folder, metrics = cross_validate(learner, tracking)
        in_mlflow = tracking.submit(RunTracker.how_to_open).result()
    print_metrics("Out of fold", learner.inventory.synthetic, learner.headline, learner.classes, metrics)
    say(f"Results  {folder} (open report.html)")
    say(f"MLflow   {in_mlflow}")
    return folder


def open_learner(settings: Settings) -> Learner:
    """Read, check and split the data that the settings name, for the kind of model that they name."""
    if not task_specs(settings.model.task)[0].has_network:
        return _table_learner(settings)
    prepared = prepare(chosen_manifest(settings), settings)
    # Only now, so that a mistake in the cohort is reported without waiting for torch.
    _import_quickly("lobule.training.network_learner")
    from lobule.training.network_learner import NetworkLearner

    return NetworkLearner(prepared)


def _table_learner(settings: Settings) -> Learner:
    from lobule.tabular.model import build_estimator
    from lobule.training.table_learner import TableLearner
    from lobule.training.tabular_data import prepare_table

    # A mistake in the model is reported before the table is read, or the demo measured.
    build_estimator(settings.model.network, settings.seed)
    if settings.table:
        preset = study_root() / settings.data.manifest if settings.data.manifest else None
        table, manifest = Path(settings.table), Path(settings.cohort) if settings.cohort else preset
    elif settings.cohort or settings.data.name != "demo":
        raise UserError(
            f"model={settings.model.name} learns from a table of measurements. Give table=FILE, such as the "
            "lobules.csv of analysis=involution or the patients.csv of analysis=morphometry."
        )
    else:
        table, manifest = demo_table(settings)
        # The demo's table of patients has their risk.
        settings = replace(settings, patients=settings.patients or str(manifest.with_name("patients.csv")))
    return TableLearner(prepare_table(table, manifest, settings), settings)


def _import_quickly(module: str) -> None:
    """Import with the garbage collector paused.

    PyTorch makes a million objects that are never freed, and searching them takes a quarter of its import time.
    """
    if module in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        import_module(module)
    finally:
        gc.freeze()
        gc.enable()

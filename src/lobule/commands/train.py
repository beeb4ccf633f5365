"""`lobule train`: cross-validate a network, a tabular model or a model of bags."""

import gc
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from lobule.commands.inputs import DEMO, chosen_manifest, demo_bags, demo_table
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

if TYPE_CHECKING:
    from lobule.training.tabular_data import TabularData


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
    spec = task_specs(settings.model.task)[0]
    if not spec.has_network:
        from lobule.training.table_learner import TableLearner

        return TableLearner(*outcome_data(settings))
    if not spec.reads_pixels:
        data, settings = outcome_data(settings)
        _import_quickly("lobule.training.bag_learner")
        from lobule.training.bag_learner import BagLearner

        return BagLearner(data, settings)
    prepared = prepare(chosen_manifest(settings), settings)
    # Only now, so that a mistake in the cohort is reported without waiting for torch.
    _import_quickly("lobule.training.network_learner")
    from lobule.training.network_learner import NetworkLearner

    return NetworkLearner(prepared)


def outcome_data(settings: Settings) -> "tuple[TabularData, Settings]":
    """The split rows for a model of a table or of bags, and the settings with what the demo adds to them."""
    from lobule.tabular.model import predicts_classes
    from lobule.training.tabular_data import prepare_table

    of_bags, is_demo = (
        task_specs(settings.model.task)[0].has_network,
        not settings.cohort and settings.data.name == DEMO,
    )
    # A mistake in the model is reported before the table is read, or the demo measured.
    is_class = None if of_bags else predicts_classes(settings.model.network, bool(settings.event))
    table = Path(settings.table) if settings.table else None
    if of_bags and not (settings.cohort or settings.data.manifest):
        raise UserError(
            f"model={settings.model.name} learns from bags. Give cohort=FILE, as `lobule embed` writes it."
        )
    if of_bags:
        manifest: Path | None = demo_bags() if is_demo else chosen_manifest(settings)
    elif table:
        preset = study_root() / settings.data.manifest if settings.data.manifest else None
        manifest = Path(settings.cohort) if settings.cohort else preset
    elif is_demo:
        table, manifest = demo_table(settings)
    else:
        raise UserError(
            f"model={settings.model.name} learns from a table of measurements. Give table=FILE, such as the "
            "lobules.csv of analysis=involution or the patients.csv of analysis=morphometry."
        )
    if is_demo and not settings.patients:
        settings = replace(settings, patients=str(chosen_manifest(settings).with_name("patients.csv")))
    return prepare_table(table, manifest, settings, is_class, of_bags), settings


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

"""`lobule evaluate` for a tabular run: on its sealed patients, or on another cohort's table."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
import yaml

from lobule.annotations import ClassMap
from lobule.cohort.inventory import Inventory
from lobule.cohort.patients import read_patients
from lobule.cohort.splits import sealed_patients
from lobule.commands.evaluation_results import Evaluation, evaluation_folder, write_evaluation
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.files import digest
from lobule.inference.runs import FINAL, History, ask_if_same, find_exposure, read_held_out, training_side
from lobule.report.results import Results
from lobule.report.sections import Step
from lobule.settings import EvaluateSettings, Side
from lobule.study import recorded_path, study_root
from lobule.tables import Table
from lobule.tabular.model import CARD, TabularModel, load_tabular, predict_together
from lobule.training.run_folder import CONFIG
from lobule.training.tabular_data import (
    IDS,
    TabularScoring,
    identify_rows,
    marked_for_testing,
    read_rows,
    target_labels,
)


def run(settings: EvaluateSettings) -> Path:
    """Score a tabular run's models on a table of unseen patients, and return the folder of the results."""
    folder = Path(str(settings.run))
    saved = [card.parent for card in sorted(folder.glob(f"models/[!.]*/{CARD}"))]
    models = [load_tabular(path) for path in [path for path in saved if path.name == FINAL] or saved]
    card, settings = models[0].card, _with_runs_own(folder, settings)
    table = read_rows(str(settings.table))
    _, labels = target_labels(table, replace(settings, target=settings.target or card.target))
    inventory, patients = identify_rows(
        table, labels, Path(settings.cohort) if settings.cohort else None, settings
    )
    patients = _unseen(table, patients[labels.notna()], inventory, models, settings)

    class_map = ClassMap(tuple(card.classes), ClassMap.build(settings.classes or []).targets)
    true = pd.Series(class_map.indices(labels[patients.index], str(table.path)), patients.index) - 1
    true = true[true.between(0, len(card.classes) - 1)]
    if true.empty:
        raise UserError(
            f"{table.path} has no labelled row of a {settings.split.value} patient. An analysis writes test "
            "patients' rows only with split=all; give such a table as `table`, with its `cohort`."
        )
    table, scoring = replace(table, frame=table.frame.loc[true.index]), TabularScoring(card.classes)
    values = pd.DataFrame({name: table.numbers(name) for name in card.features}, true.index)
    if (empty := values.isna().all(axis=1)).any():
        say(f"Warning  Rows {listed(values.index[empty])} have no feature, and are left out.", style="yellow")
    values, true = values[~empty], true[~empty]
    ids = table.frame.loc[true.index, [name for name in IDS if name in table.frame]].assign(
        patient_id=patients
    )
    rows, tallies = scoring.score(FINAL, ids, true, predict_together(models, values))
    clinical = read_patients(settings.patients, settings.patient_column) if settings.patients else None
    results = Results(inventory, tallies, scoring.scorer, scoring.headline, card.classes, clinical)
    labelled = ids.assign(label=[card.classes[index] for index in true]).groupby("patient_id")
    truths = {
        str(patient): digest(sorted(own.drop(columns="patient_id").to_numpy().tolist()))
        for patient, own in labelled
    }
    plan = {"task": "tabular", "target": card.target, "classes": card.classes}
    flow = [
        Step("In the table", len(inventory.cohort.patients), len(labels)),
        Step("Scored", len(truths), len(ids)),
    ]
    evaluation = Evaluation(results, table.path, truths, plan, flow, "", "row", predictions=rows)
    return write_evaluation(settings, evaluation_folder(replace(settings, task="tabular")), evaluation)


def _with_runs_own(folder: Path, settings: EvaluateSettings) -> EvaluateSettings:
    """Test patients are the run's own cohort's, so what isn't given is as it was in training."""
    if settings.split == Side.test:
        trained = yaml.safe_load((folder / CONFIG).read_bytes())
        files = ("table", "cohort", "patients", "splits")
        trained |= {name: str(recorded_path(trained[name])) for name in files if trained[name]}
        taken = {
            name: getattr(settings, name) or trained.get(name)
            for name in (*files, "classes", "patient_column")
        }
        settings = replace(settings, **taken)
    if not settings.table:
        raise UserError(
            f"run={folder} needs split=test and a table with its sealed patients, or table=FILE of an external "
            "cohort. Its out-of-fold results are in its metrics.json."
        )
    return settings


def _unseen(
    table: Table,
    patients: pd.Series,
    inventory: Inventory,
    models: list[TabularModel],
    settings: EvaluateSettings,
) -> pd.Series:
    """The rows on the side that was asked for. A patient among them whom the run knows is an error."""
    sealed = sealed_patients(inventory, settings, study_root()) | marked_for_testing(table, patients)
    patients = patients[patients.isin(sealed) == (settings.split == Side.test)]
    folder = Path(str(settings.run))
    held_out_by = read_held_out(folder)
    histories = [History(model.card.seen, training_side(held_out_by, FINAL)) for model in models]
    exposure = find_exposure(histories, folder, held_out_by, inventory, set(patients), settings.same_patients)
    if seen := sorted(patient for patient in exposure if exposure[patient].certain):
        raise UserError(
            f"{settings.run} was trained on patient {listed(seen)} of {table.path}, or on the same images. "
            "Remove them. If only the ids are the same, say same_patients=false."
        )
    if doubtful := [patient for patient in exposure if exposure[patient].possible]:
        raise ask_if_same(folder, doubtful, f"remove them from {table.path}")
    return patients

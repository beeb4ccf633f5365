"""`lobule evaluate` for a run on a table or on bags: on its sealed patients, or on another cohort."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from lobule.annotations import ClassMap
from lobule.cohort.patients import read_patients
from lobule.cohort.splits import sealed_patients
from lobule.commands.evaluation_results import (
    Evaluation,
    evaluation_folder,
    stored_settings,
    write_evaluation,
)
from lobule.commands.outcome_models import OutcomeModels
from lobule.errors import UserError
from lobule.inference.runs import FINAL
from lobule.report.attention import attention_sections
from lobule.report.outcome import drop_outcomes, outcome_findings
from lobule.report.results import Results
from lobule.settings import EvaluateSettings, Side
from lobule.study import recorded_path, study_root
from lobule.tabular.model import TabularCard
from lobule.tasks.outcome.targets import target_of
from lobule.training.outcome_columns import Columns, read_truth
from lobule.training.table_learner import outcome_fingerprints
from lobule.training.tabular_data import marked_for_testing, named_classes, open_columns, row_flow, with_ids

# Days, months and years differ by more than this.
OTHER_UNIT = 8


def run(settings: EvaluateSettings) -> Path:
    """Score a run's models on unseen patients, and return the folder of the results."""
    models = OutcomeModels.open(Path(str(settings.run)), settings.horizon)
    card, settings = models.card, _with_runs_own(models, settings)
    table, manifest = (Path(path) if path else None for path in (settings.table, settings.cohort))
    inventory, columns, patients = open_columns(table, manifest, settings, models.of_bags, bool(card.event))
    sealed = sealed_patients(inventory, settings, study_root()) | marked_for_testing(columns, set(patients))
    on_test = settings.split == Side.test
    on_side = patients[patients.isin(sealed) == on_test]
    if on_side.empty and not on_test:
        raise UserError(
            f"Every patient of {columns.rows.path} is a test patient. Scoring them needs split=test."
        )
    if on_side.empty or (truth := _truth(columns.only(on_side.index), card, settings)).empty:
        raise UserError(
            f"{columns.rows.path} has no labelled row of a {settings.split.value} patient. An analysis writes test "
            "patients' rows only with split=all; give such a table as `table`, with its `cohort`."
        )
    models.refuse_seen(inventory, set(patients[truth.index]), settings.same_patients, columns.rows.path)
    target = target_of(vars(card))
    with TemporaryDirectory() as scratch:
        files = Path(scratch)
        predicted = models.predict(inventory, columns, patients[truth.index], settings.device, files)
        truth = with_ids(truth.loc[predicted.index], columns, patients)
        rows = truth.join(predicted).assign(fold=FINAL)
        clinical = read_patients(settings.patients, settings.patient_column) if settings.patients else None
        drop_outcomes(clinical, target)
        found = outcome_findings(target, rows, inventory.cohort, clinical)
        results = Results(
            inventory, target.tallies(FINAL, rows), target.scorer, target.headline, card.classes, clinical
        )
        results.metrics.update(found.metrics)
        left_out = {
            "Not in the test set" if on_test else "Sealed for testing": patients.index.difference(
                on_side.index
            ),
            "With no outcome, or nothing to predict it from": on_side.index.difference(rows.index),
        }
        pictures = attention_sections(files, rows["fold"], rows, inventory, target) if models.of_bags else []
        evaluation = Evaluation(
            results,
            truth=columns.find(settings.target or card.target, "target")[0].path,
            truths=outcome_fingerprints(truth),
            plan={"task": settings.task, **target.plan},
            flow=row_flow(inventory.cohort, patients, left_out, models.of_bags),
            methods=f"The run's models predicted {target.aim}, and nothing was fitted to these patients.",
            unit="slide" if models.of_bags else "row",
            pictures=[*found.sections, *pictures],
            warnings=[*found.warnings, *_other_unit(card, rows)],
            predictions=rows.drop(columns="fold"),
            files=files,
        )
        return write_evaluation(settings, evaluation_folder(settings), evaluation)


def _with_runs_own(models: OutcomeModels, settings: EvaluateSettings) -> EvaluateSettings:
    """Test patients are the run's own cohort's, so what isn't given is as it was in training."""
    if settings.split == Side.test:
        trained = stored_settings(models.folder)
        files = ("table", "cohort", "patients", "splits")
        trained |= {name: str(recorded_path(trained[name])) for name in files if trained[name]}
        names = (*files, "classes", "patient_column", "event_value")
        taken: dict[str, Any] = {name: trained.get(name) for name in names if getattr(settings, name) is None}
        settings = replace(settings, **taken)
    needed = "cohort" if models.of_bags else "table"
    if not getattr(settings, needed):
        raise UserError(
            f"run={models.folder} needs split=test and a {needed} with its sealed patients, or {needed}=FILE of an "
            "external cohort. Its out-of-fold results are in its metrics.json."
        )
    if not models.card.event and (
        given := [key for key in ("event", "event_value", "horizon") if getattr(settings, key)]
    ):
        raise UserError(f"{given[0]}: this run predicts no time to an event. Leave it out.")
    return replace(
        settings, event=settings.event or models.card.event, task="outcome" if models.of_bags else "tabular"
    )


def _truth(columns: Columns, card: TabularCard, settings: EvaluateSettings) -> pd.DataFrame:
    """The rows' outcome, read as the kind that the model predicts."""
    rows = read_truth(
        columns, replace(settings, target=settings.target or card.target), bool(card.classes)
    ).rows
    if not card.classes:
        return rows
    class_map = ClassMap(tuple(card.classes), ClassMap.build(settings.classes or []).targets)
    return named_classes(rows["label"], class_map, str(columns.rows.path))


def _other_unit(card: TabularCard, rows: pd.DataFrame) -> list[str]:
    """The warning on times that seem to be in another unit than the model's."""
    if not card.baseline or not rows["event"].any():
        return []
    theirs, own = rows["time"][rows["event"] > 0].median(), pd.Series(card.baseline["times"]).median()
    if own / OTHER_UNIT < theirs < own * OTHER_UNIT:
        return []
    return [
        f"Half of these events came by {theirs:g}, and half of those in training by {own:g}. If the times are in "
        "other units, only the C-index and the risk groups hold. Convert them to the model's unit."
    ]

"""`lobule evaluate`: a run's or any tool's predictions, scored by the code that scores cross-validation."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import starmap
from pathlib import Path

import pandas as pd

from lobule.annotations import ClassMap
from lobule.cohort.alignment import measure_alignment
from lobule.cohort.cases import COLUMN as PROBABILITIES
from lobule.cohort.cases import Case
from lobule.cohort.checks import (
    STRAY_SHARE,
    label_problems,
    patient_table_problems,
    predicted_rows,
    refuse_errors,
    scorable_rows,
    scored_against_predictions,
)
from lobule.cohort.identifiers import match_key
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Cohort, Entry, read_manifest
from lobule.cohort.patients import read_patients
from lobule.cohort.plausibility import Measured, misplacement_problems
from lobule.cohort.splits import sealed_patients
from lobule.commands.evaluate_run import classes_for, predict_unseen, settings_for, shared_id_warnings
from lobule.commands.evaluation_results import evaluation_folder, write_evaluation
from lobule.commands.inputs import chosen_manifest
from lobule.errors import UserError, listed
from lobule.evaluation import Counts, Tallies
from lobule.inference.runs import open_run
from lobule.jobs.running import process_map
from lobule.report.results import Results
from lobule.report.sections import MOST_LEVELS, groups_of, patient_variables
from lobule.settings import EvaluateSettings, Side
from lobule.study import study_root
from lobule.tasks.base import PatchTask, Scoring, Task
from lobule.tasks.labelling import find_classes
from lobule.training.preparation import choose_task, content_problems, survey


def run(settings: EvaluateSettings) -> Path:
    """Score a run on unseen patients, or any tool's predictions, and return the folder of the results."""
    if bool(settings.run) == bool(settings.predictions):
        raise UserError("Give either run=DIR or predictions=FILE. --help shows an example.")
    if settings.run and any(Path(settings.run).glob("models/*/tabular.json")):
        from lobule.commands import evaluate_table

        return evaluate_table.run(settings)
    source = Path(settings.run or str(settings.predictions))
    saved = open_run(source) if settings.run else None
    settings = settings_for(saved, settings) if saved else settings
    out = evaluation_folder(settings, settings.task, source)
    clinical = read_patients(settings.patients, settings.patient_column) if settings.patients else None
    inventory, problems = survey(chosen_manifest(settings), settings)
    inventory, task = choose_task(settings.task, inventory, settings)
    kind, patients = task.label_kind, inventory.cohort.patients
    if saved:
        class_map = classes_for(saved, task, settings)
    else:
        class_map = find_classes(inventory, patients, settings.classes, kind, settings.task)
    problems += label_problems(inventory, class_map, kind)
    refuse_errors([*problems, *content_problems(inventory, class_map, kind, settings)])
    eligible = _eligible(inventory, kind, settings)
    if not class_map.names or not eligible:
        raise UserError(f"task={settings.task} needs labelled {kind}, and {inventory.cohort.path} has none.")
    eligible, truth_warnings = _with_truth(inventory, eligible, kind, settings)
    if clinical is not None:
        _require_subgroups(clinical, eligible, inventory, settings)

    manifest = predict_unseen(saved, inventory, eligible, settings, out / "predictions") if saved else source
    pairs = _paired_rows(eligible, inventory.cohort, read_manifest(manifest), kind, settings.split.value)
    tallies = _tallies(pairs, inventory, task, class_map, settings, manifest)
    results = Results(inventory, tallies, task.scorer(class_map), task.headline, class_map.names, clinical)
    scored = set(tallies.patients.tolist())
    who = f"{len(scored)} of {len({entry.patient_id for entry in eligible})} {settings.split.value} patients"
    if saved and settings.split != Side.test:
        who, truth_warnings = (
            f"{len(scored)} external patients",
            shared_id_warnings(saved, eligible) + truth_warnings,
        )
    return write_evaluation(settings, out, source, results, who, inventory.cohort.path, truth_warnings)


def _eligible(inventory: Inventory, kind: str, settings: EvaluateSettings) -> list[Entry]:
    on_test, sealed = settings.split == Side.test, sealed_patients(inventory, settings, study_root())
    if on_test and not sealed:
        raise UserError(
            "split=test: this cohort has no test patients. Mark them in the manifest's `split` column."
        )
    if not on_test and sealed >= inventory.cohort.patients.keys():
        raise UserError(
            f"Every patient of {inventory.cohort.path} is a test patient. Scoring them needs split=test."
        )
    return [e for e in inventory.cohort.entries if e.has_labels(kind) and (e.patient_id in sealed) == on_test]


def _with_truth(
    inventory: Inventory, eligible: list[Entry], kind: str, settings: EvaluateSettings
) -> tuple[list[Entry], list[str]]:
    """The rows to score, and what the page must say of those whose labels are unreviewed predictions."""
    if settings.predicted_truth:
        count = len(set(predicted_rows(inventory, kind)).intersection(eligible))
        return eligible, [scored_against_predictions(count)] if count else []
    kept = scorable_rows(inventory, eligible, kind)
    left_out = sorted(entry.slide_id for entry in set(eligible).difference(kept))
    text = f"Not scored, since their labels are predictions that nobody has reviewed: {listed(left_out)}."
    return kept, [text] if left_out else []


def _require_subgroups(
    clinical: pd.DataFrame, eligible: list[Entry], inventory: Inventory, settings: EvaluateSettings
) -> None:
    """The clinical table serves only to score subgroups, so one that makes none is a mistake."""
    refuse_errors(
        patient_table_problems(Path(str(settings.patients)), settings.patient_column, inventory.cohort)
    )
    patients = sorted({entry.patient_id for entry in eligible})
    variables = patient_variables(patients, inventory.cohort, clinical)
    if not any(len(list(groups_of(variables[name]))) > 1 for name in variables if name in clinical):
        raise UserError(
            f"patients={settings.patients}: none of its columns ({listed(clinical.columns) or 'only the ids'}) divides "
            f"the {len(patients)} scored patients into groups. A column needs numbers that differ, or "
            f"2 to {MOST_LEVELS} categories with two patients each on average. Add one, or leave `patients` out."
        )


def _tallies(
    pairs: list[tuple[Entry, Entry]],
    inventory: Inventory,
    task: Task,
    class_map: ClassMap,
    settings: EvaluateSettings,
    source: Path,
) -> Tallies:
    """With a fold for each model, since scores of different models are not ranked together."""
    scoring = Scoring(all(inventory.facts[entry.slide_id].mpp for entry, _ in pairs), settings.match_um)
    reading, scorer = inventory.reading, task.scorer(class_map)

    # A run's own predictions are in the right frame, however poor they are. A map of tiles follows no edge closely.
    checks_alignment = settings.check_alignment and not (settings.run or isinstance(task, PatchTask))

    def tally(measured: list[Measured], entry: Entry, predicted: Entry) -> tuple[str, Counts]:
        truth = Case(entry, reading)
        prediction = replace(truth, entry=predicted)
        try:
            if task.has_shapes and len(prediction.shapes_off_image()) > STRAY_SHARE * len(
                prediction.annotations
            ):
                raise UserError(
                    f"many shapes lie outside {entry.image.name}. Give them in its level-0 pixels."
                )
            if checks_alignment:
                measured.append((predicted, measure_alignment(prediction)))
            return entry.patient_id, task.tally(truth, prediction, class_map, scoring)
        except UserError as error:
            raise UserError(f"{source}, row {predicted.row}: {error}") from error

    def tally_patient(own: list[tuple[Entry, Entry]]) -> tuple[Tallies, list[Measured]]:
        measured: list[Measured] = []
        # Added up as they come: an image's counts take tens of kilobytes, and a set of tiles has very many images.
        each = starmap(partial(tally, measured), own)
        return Tallies.of_fold(str(own[0][1].extra["model"]), each, scorer), measured

    grouped = defaultdict(list)
    for entry, predicted in pairs:
        grouped[predicted.extra["model"], entry.patient_id].append((entry, predicted))
    parts = process_map(tally_patient, list(grouped.values()), "Scoring")
    rows = [row for _, measured in parts for row in measured]
    refuse_errors(misplacement_problems(source, rows, class_map, reading.masks))
    return Tallies.joined([tallies for tallies, _ in parts])


def _paired_rows(
    eligible: list[Entry], cohort: Cohort, predictions: Cohort, kind: str, side: str
) -> list[tuple[Entry, Entry]]:
    """Each true row beside the same row with the predicted files. A patient is scored whole or not at all."""

    def key(entry: Entry) -> tuple[str, str]:
        return match_key(entry.patient_id), match_key(entry.slide_id)

    known = set(map(key, cohort.entries))
    if strangers := [entry.row for entry in predictions.entries if key(entry) not in known]:
        raise UserError(
            f"{predictions.path}, row {listed(strangers)}: {cohort.path} has no such patient_id and slide_id. "
            "Make them agree."
        )
    rows = {key(entry): entry for entry in predictions.entries if entry.has_labels(kind)}
    patients = {key(entry)[0] for entry in predictions.entries}
    eligible = [entry for entry in eligible if key(entry)[0] in patients]
    if missing := [entry.slide_id for entry in eligible if key(entry) not in rows]:
        raise UserError(
            f"{predictions.path} has no prediction for slide {listed(missing)}. "
            "Where nothing was found, list a file with no shapes."
        )
    if not eligible:
        raise UserError(
            f"{predictions.path} has none of the annotated {side} patients of {cohort.path}. "
            "Test patients need split=test."
        )
    with_maps = all(rows[key(entry)].extra.get(PROBABILITIES) for entry in eligible)
    pairs = []
    for entry in eligible:
        row = rows[key(entry)]
        scores = predictions.resolve(str(row.extra[PROBABILITIES])) if with_maps else ""
        extra: dict = {
            **row.extra,
            "model": row.extra.get("model") or row.extra.get("fold", ""),
            PROBABILITIES: scores,
        }
        pairs.append(
            (entry, replace(entry, annotations=row.annotations, label=row.label, row=row.row, extra=extra))
        )
    return pairs

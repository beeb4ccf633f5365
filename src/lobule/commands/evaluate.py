"""`lobule evaluate`: a run's or any tool's predictions, scored by the code that scores cross-validation."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import starmap
from pathlib import Path

import pandas as pd

from lobule.annotations import ClassMap
from lobule.cohort.alignment import measure_alignment
from lobule.cohort.cases import Case
from lobule.cohort.checks import (
    STRAY_SHARE,
    label_problems,
    missing_image_problems,
    patient_table_problems,
    predicted_rows,
    refuse_errors,
    scorable_rows,
    scored_against_predictions,
)
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Entry, read_manifest
from lobule.cohort.patients import read_patients
from lobule.cohort.plausibility import Measured, misplacement_problems
from lobule.cohort.splits import sealed_patients
from lobule.commands.evaluate_run import (
    classes_for,
    predict_unseen,
    prediction_methods,
    run_warnings,
    settings_for,
)
from lobule.commands.evaluation_results import Evaluation, evaluation_folder, write_evaluation
from lobule.commands.inputs import chosen_manifest
from lobule.errors import UserError, listed
from lobule.evaluation import Counts, Tallies
from lobule.evaluation.pairing import Pair, paired_rows, truth_fingerprints
from lobule.inference.runs import open_run, training_pixel_size
from lobule.jobs.running import process_map
from lobule.report.appearance import appearance_beside, measure_appearance
from lobule.report.glossary import counted
from lobule.report.results import Results
from lobule.report.sections import MOST_LEVELS, groups_of, patient_flow, patient_variables
from lobule.report.worst_cases import worst_cases
from lobule.settings import EvaluateSettings, Side
from lobule.study import study_root
from lobule.tabular import outcome_run
from lobule.tasks.base import PatchTask, Scoring, Task
from lobule.tasks.labelling import find_classes
from lobule.training.preparation import choose_task, content_problems, survey


def run(settings: EvaluateSettings) -> Path:
    """Score a run on unseen patients, or any tool's predictions, and return the folder of the results."""
    if bool(settings.run) == bool(settings.predictions):
        raise UserError("Give either run=DIR or predictions=FILE. --help shows an example.")
    if outcome_run(settings.run):
        from lobule.commands import evaluate_table

        return evaluate_table.run(settings)
    saved = open_run(Path(settings.run)) if settings.run else None
    settings = settings_for(saved, settings) if saved else settings
    out = evaluation_folder(settings)
    clinical = read_patients(settings.patients, settings.patient_column) if settings.patients else None
    inventory, problems = survey(chosen_manifest(settings), settings)
    refuse_errors(missing_image_problems(inventory.cohort))
    inventory, task = choose_task(settings.task, inventory, settings)
    kind, cohort = task.label_kind, inventory.cohort
    if saved:
        class_map = classes_for(saved, task, settings)
    else:
        class_map = find_classes(inventory, cohort.patients, settings.classes, kind, settings.task)
    problems += label_problems(inventory, class_map, kind)
    refuse_errors([*problems, *content_problems(inventory, class_map, kind, settings)])
    left_out, warnings = _left_out(inventory, kind, settings, has_classes=bool(class_map.names))
    unscored = {entry for entries in left_out.values() for entry in entries}
    eligible = [entry for entry in cohort.entries if entry not in unscored]
    if clinical is not None:
        _require_subgroups(clinical, eligible, inventory, settings)

    if saved:
        manifest = predict_unseen(saved, inventory, eligible, settings, out / "predictions")
    else:
        manifest = Path(str(settings.predictions))
    if not (pairs := paired_rows(eligible, cohort, read_manifest(manifest), kind)):
        raise UserError(
            f"{manifest} has none of the annotated {settings.split.value} patients of {cohort.path}. "
            "Test patients need split=test."
        )
    scored = [entry for entry, _ in pairs]
    left_out["Not predicted"] = list(set(eligible).difference(scored))
    if unpredicted := {entry.patient_id for entry in left_out["Not predicted"]}:
        everyone = counted(len({entry.patient_id for entry in eligible}), "annotated patient")
        warnings.append(f"{manifest} has no predictions for {len(unpredicted)} of the {everyone}.")

    scoring = Scoring(all(inventory.facts[entry.slide_id].mpp for entry in scored), settings.match_um)
    tallies = _tallies(pairs, inventory, task, class_map, scoring, settings, manifest)
    results = Results(inventory, tallies, task.scorer(class_map), task.headline, class_map.names, clinical)
    methods, sections = [task.scoring_sentence(settings)], []
    if saved:
        scale = saved.card.in_microns(
            training_pixel_size([saved], settings.trained_mpp, inventory, scored)
        ).plan.scale
        section, unlike = appearance_beside(
            measure_appearance(inventory, scored, scale, class_map), saved.path
        )
        sections.append(section)
        methods.insert(0, prediction_methods(saved))
        warnings += [*run_warnings(saved, scored, settings), *unlike]
    plan = {
        "task": settings.task,
        "labels": kind,
        "class_map": class_map.to_json(),
        "in_microns": scoring.in_microns,
    }
    evaluation = Evaluation(
        results,
        cohort.path,
        truth_fingerprints(inventory, scored, task.has_shapes),
        plan,
        patient_flow(cohort, left_out),
        " ".join(filter(None, methods)),
        pictures=[worst_cases(results, pairs, task, class_map, scoring)],
        sections=sections,
        warnings=warnings,
    )
    return write_evaluation(settings, out, evaluation)


def _left_out(
    inventory: Inventory, kind: str, settings: EvaluateSettings, has_classes: bool
) -> tuple[dict[str, list[Entry]], list[str]]:
    """The rows that can't be scored, by reason; and any warning about labels that are unreviewed predictions."""
    cohort = inventory.cohort
    on_test, sealed = settings.split == Side.test, sealed_patients(inventory, settings, study_root())
    if on_test and not sealed:
        raise UserError(
            "split=test: this cohort has no test patients. Mark them in the manifest's `split` column."
        )
    if not on_test and sealed >= cohort.patients.keys():
        raise UserError(f"Every patient of {cohort.path} is a test patient. Scoring them needs split=test.")
    labelled = [e for e in cohort.entries if e.has_labels(kind) and (e.patient_id in sealed) == on_test]
    if not (has_classes and labelled):
        raise UserError(f"task={settings.task} needs labelled {kind}, and {cohort.path} has none.")
    other_side = "Not in the test set" if on_test else "Sealed for testing"
    left_out = {
        other_side: [entry for entry in cohort.entries if (entry.patient_id in sealed) != on_test],
        "Not annotated": [entry for entry in cohort.entries if not entry.has_labels(kind)],
    }
    if settings.predicted_truth:
        count = len(set(predicted_rows(inventory, kind)).intersection(labelled))
        return left_out, [scored_against_predictions(count)] if count else []
    unreviewed = list(set(labelled).difference(scorable_rows(inventory, labelled, kind)))
    slides = listed(sorted(entry.slide_id for entry in unreviewed))
    text = f"Not scored, since their labels are predictions that nobody has reviewed: {slides}."
    return left_out | {"Unreviewed predictions": unreviewed}, [text] if unreviewed else []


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
    pairs: list[Pair],
    inventory: Inventory,
    task: Task,
    class_map: ClassMap,
    scoring: Scoring,
    settings: EvaluateSettings,
    source: Path,
) -> Tallies:
    """With a fold for each model, since scores of different models are not ranked together."""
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

    def tally_patient(own: list[Pair]) -> tuple[Tallies, list[Measured]]:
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

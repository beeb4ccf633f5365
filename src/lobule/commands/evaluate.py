"""`lobule evaluate`: a run's or any tool's predictions, scored by the code that scores cross-validation."""

from collections import defaultdict
from dataclasses import replace
from itertools import starmap
from pathlib import Path

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case
from lobule.cohort.checks import STRAY_SHARE, label_problems, refuse_errors
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Entry, read_manifest
from lobule.cohort.patients import read_patients
from lobule.cohort.sealed import sealed_patients
from lobule.commands.evaluate_run import classes_for, predict_unseen, settings_for, shared_id_warnings
from lobule.commands.evaluation_results import evaluation_folder, log_test_scoring
from lobule.commands.manifest_choice import chosen_manifest
from lobule.commands.metrics_table import print_metrics
from lobule.commands.output_folder import claim_output
from lobule.commands.pairing import paired_rows
from lobule.console import say
from lobule.errors import UserError
from lobule.evaluation import Counts, Tallies, estimate
from lobule.evaluation.files import by_patient, write_metrics
from lobule.inference.runs import open_run
from lobule.jobs.spreading import spread
from lobule.report.document import Section, document_files, write_document
from lobule.report.scores import score_sections, score_sentence
from lobule.settings import EvaluateSettings, Side
from lobule.study import study_root
from lobule.tasks import Task
from lobule.tasks.base import Scoring
from lobule.tasks.labelling import find_classes
from lobule.training.preparation import labelled_for, survey


def run(settings: EvaluateSettings) -> Path:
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
    inventory, task = labelled_for(settings.task, inventory, settings)
    kind, patients = task.label_kind, inventory.cohort.patients
    if saved:
        class_map = classes_for(saved, task, settings)
    else:
        class_map = find_classes(inventory, patients, settings.classes, kind, settings.task)
    refuse_errors([*problems, *label_problems(inventory, class_map, kind)])
    eligible = _eligible(inventory, kind, settings)
    if not class_map.names or not eligible:
        raise UserError(f"task={settings.task} needs labelled {kind}, and {inventory.cohort.path} has none.")

    manifest = predict_unseen(saved, inventory, eligible, settings, out / "predictions") if saved else source
    pairs = paired_rows(eligible, inventory.cohort, read_manifest(manifest), kind, settings.split.value)
    tallies = _tallies(pairs, inventory, task, class_map, settings.match_um, manifest)
    scorer, scored = task.scorer(class_map), len(set(tallies.patients))
    metrics = estimate(tallies, scorer)
    sections = score_sections(tallies, scorer, task, class_map.names, inventory.cohort, clinical)
    sections.append(Section("Patients", tables={"patients": by_patient(tallies, scorer)}))
    claim_output(out, "evaluate", "metrics.json", *document_files(sections))
    title = f"{scored} of {len({entry.patient_id for entry in eligible})} {settings.split.value} patients"
    warnings = []
    if settings.split == Side.test:
        warnings = [log_test_scoring(inventory, source)]
    elif saved:
        title, warnings = f"{scored} external patients", shared_id_warnings(saved, eligible)
    for warning in warnings:
        say(warning, style="yellow")
    summary = (
        f"{score_sentence(tallies, metrics, task.headline)} The truth is in {inventory.cohort.path.name}."
    )
    write_document(
        out, f"{source.name} on {title}", inventory.synthetic, summary, sections, warnings=warnings
    )
    write_metrics(out / "metrics.json", metrics)
    print_metrics(title, inventory.synthetic, task, class_map, metrics)
    say(f"Results  {out} (open report.html)")
    return out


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


def _tallies(
    pairs: list[tuple[Entry, Entry]],
    inventory: Inventory,
    task: Task,
    class_map: ClassMap,
    match_um: float,
    source: Path,
) -> Tallies:
    """With a fold for each model, since scores of different models are not ranked together."""
    scoring = Scoring(all(inventory.facts[entry.slide_id].mpp for entry, _ in pairs), match_um)
    reading, scorer = inventory.reading, task.scorer(class_map)

    def tally(entry: Entry, predicted: Entry) -> tuple[str, Counts]:
        truth = Case(entry, reading)
        prediction = replace(truth, entry=predicted)
        try:
            has_shapes = task.label_kind != "images"
            if has_shapes and len(prediction.shapes_off_image()) > STRAY_SHARE * len(prediction.annotations):
                raise UserError(
                    f"many shapes lie outside {entry.image.name}. Give them in its level-0 pixels."
                )
            return entry.patient_id, task.tally(truth, prediction, class_map, scoring)
        except UserError as error:
            raise UserError(f"{source}, row {predicted.row}: {error}") from error

    def tally_patient(own: list[tuple[Entry, Entry]]) -> Tallies:
        # Added up as they come: an image's counts take tens of kilobytes, and a set of tiles has very many images.
        return Tallies.of_fold(str(own[0][1].extra["model"]), starmap(tally, own), scorer)

    grouped = defaultdict(list)
    for entry, predicted in pairs:
        grouped[predicted.extra["model"], entry.patient_id].append((entry, predicted))
    return Tallies.joined(spread(tally_patient, list(grouped.values()), "Scoring"))

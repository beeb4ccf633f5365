"""`lobule evaluate`: any tool's predictions, scored by the code that scores cross-validation."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from lobule.cohort import probabilities
from lobule.cohort.checks import STRAY_SHARE, label_problems, refuse_errors
from lobule.cohort.identifiers import match_key
from lobule.cohort.manifest import Cohort, Entry, read_manifest
from lobule.cohort.sealed import note_test_scoring, sealed_patients
from lobule.commands.manifest_choice import chosen_manifest
from lobule.commands.metrics_table import print_metrics
from lobule.commands.output_folder import claim_output
from lobule.console import say, tracked
from lobule.digests import digest
from lobule.errors import UserError, listed
from lobule.evaluation import Tallies, estimate
from lobule.evaluation.files import by_patient, write_metrics
from lobule.settings import EvaluateSettings, Side
from lobule.settings_text import plain
from lobule.study import study_root
from lobule.tables import write_table
from lobule.tasks import load_task
from lobule.tasks.base import Scoring
from lobule.tasks.plan import find_classes
from lobule.training.preparation import survey


def run(settings: EvaluateSettings) -> Path:
    task, source = load_task(settings.task), Path(settings.predictions)
    name = f"{settings.task}-{settings.split.value}-{digest(plain(settings), str(source.resolve()))[:8]}"
    out = Path(settings.out or study_root() / "evaluations" / name)
    inventory, problems = survey(chosen_manifest(settings), settings)
    class_map = find_classes(inventory, inventory.cohort.patients, settings.classes, task.label_kind)
    refuse_errors([*problems, *label_problems(inventory, class_map, task.label_kind)])
    if not class_map.names:
        raise UserError(
            f"task={settings.task} needs labelled {task.label_kind}, and {inventory.cohort.path} has none."
        )

    kind = task.label_kind
    on_test, sealed = settings.split == Side.test, sealed_patients(inventory, settings, study_root())
    if on_test and not sealed:
        raise UserError(
            "split=test: this cohort has no test patients. Mark them in the manifest's `split` column."
        )
    eligible = [
        e for e in inventory.cohort.entries if e.has_labels(kind) and (e.patient_id in sealed) == on_test
    ]
    pairs = _pairs(eligible, inventory.cohort, read_manifest(source), kind, settings)
    in_microns = all(inventory.facts[entry.slide_id].mpp for entry, _ in pairs)
    by_model = defaultdict(list)
    for entry, predicted in tracked(pairs, "Scoring"):
        truth = inventory.case(entry)
        prediction = replace(truth, entry=predicted)
        try:
            if kind != "images" and len(prediction.shapes_off_image()) > STRAY_SHARE * len(
                prediction.annotations
            ):
                raise UserError(
                    f"many shapes lie outside {entry.image.name}. Give them in its level-0 pixels."
                )
            counts = task.tally(truth, prediction, class_map, Scoring(in_microns, settings.match_um))
        except UserError as error:
            raise UserError(f"{source}, row {predicted.row}: {error}") from error
        by_model[str(predicted.extra["model"])].append((entry.patient_id, counts))
    claim_output(out, "evaluate", "metrics.json", "patients.csv")
    tallies = Tallies.joined([Tallies.of_fold(model, slides) for model, slides in by_model.items()])
    if on_test:
        times = note_test_scoring(inventory, study_root(), str(source))
        say(f"This is scoring number {times} of the study's test patients.", style="yellow")

    scorer = task.scorer(class_map)
    metrics = estimate(tallies, scorer)
    write_table(out / "patients.csv", by_patient(tallies, scorer))
    write_metrics(out / "metrics.json", metrics)
    scored, total = len(set(tallies.patients)), len({entry.patient_id for entry in eligible})
    print_metrics(
        f"{scored} of {total} {settings.split.value} patients", inventory.synthetic, task, class_map, metrics
    )
    say(f"Results  {out}")
    return out


def _pairs(
    eligible: list[Entry], cohort: Cohort, predictions: Cohort, kind: str, settings: EvaluateSettings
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
            f"{predictions.path} has none of the annotated {settings.split.value} patients of {cohort.path}. "
            "Test patients need split=test."
        )
    with_maps = all(rows[key(entry)].extra.get(probabilities.COLUMN) for entry in eligible)
    pairs = []
    for entry in eligible:
        row = rows[key(entry)]
        scores = predictions.resolve(str(row.extra[probabilities.COLUMN])) if with_maps else ""
        extra: dict = {
            **row.extra,
            "model": row.extra.get("model") or row.extra.get("fold", ""),
            probabilities.COLUMN: scores,
        }
        pairs.append(
            (entry, replace(entry, annotations=row.annotations, label=row.label, row=row.row, extra=extra))
        )
    return pairs

"""`lobule check`."""

from dataclasses import replace
from pathlib import Path

from lobule.annotations import ClassMap
from lobule.cohort.census import count_groups, describe_slides
from lobule.cohort.checks import Problem, fold_problems, label_problems, refuse_errors
from lobule.cohort.inventory import Inventory
from lobule.cohort.ledger import cohort_name
from lobule.cohort.plausibility import PIXEL_SIZE
from lobule.cohort.slow_checks import patient_table_problems, reader_table_problems
from lobule.cohort.splits import split_cohort
from lobule.cohort.truth import prediction_problems
from lobule.commands.check_images import inspect_images, noted
from lobule.commands.manifest_choice import chosen_manifest
from lobule.console import say
from lobule.files import write_json
from lobule.outputs import writing_results
from lobule.report.check import write_check_report
from lobule.settings import Settings
from lobule.study import study_root
from lobule.tasks import Task, load_task, task_variants
from lobule.tasks.labelling import find_classes
from lobule.tasks.plan import Plan, make_plan
from lobule.training.preparation import content_problems, labelled_for, survey, warn

FORMAT_VERSION = 1


def run(settings: Settings) -> Path:
    manifest = chosen_manifest(settings)
    inventory, problems = survey(manifest, settings)
    name = _suited_task(inventory, settings.model.task)
    settings, task = replace(settings, model=replace(settings.model, task=name)), load_task(name)
    with noted(problems, "readers table"):
        inventory, task = labelled_for(name, inventory, settings)
    class_map, plan = _check_labels(inventory, task, settings, problems)
    images = inspect_images(inventory, task, plan, settings, problems)
    if settings.patients:
        with noted(problems, "patients table"):
            problems += patient_table_problems(
                Path(settings.patients), settings.patient_column, inventory.cohort
            )
    if settings.readers:
        with noted(problems, "readers table"):
            problems += reader_table_problems(Path(settings.readers), images.object_ids)

    problems.sort(key=lambda problem: problem.severity)
    slides = describe_slides(inventory, class_map)
    findings = {
        "version": FORMAT_VERSION,
        "cohort": str(manifest),
        "synthetic": inventory.synthetic,
        "patients": len(inventory.cohort.patients),
        "errors": sum(problem.severity == "error" for problem in problems),
        "problems": [problem._asdict() for problem in problems],
        "tiles": plan and {"scale": str(plan.scale), "bytes": images.tile_bytes},
        "counts": count_groups(slides),
        "slides": slides,
    }
    out = Path(settings.out or study_root() / "checks" / cohort_name(manifest))
    with writing_results(out, "check") as staged:
        write_json(staged / "check.json", findings)
        write_check_report(staged / "report.html", findings, class_map, images.pictures)
    warn([problem.message for problem in problems if problem.severity == "warning"])
    say(
        f"Checked  {findings['patients']} patients, {len(slides)} images. Errors: {findings['errors']}\n"
        f"Report   {out / 'report.html'}"
    )
    refuse_errors(problems)
    return out


def _suited_task(inventory: Inventory, asked: str) -> str:
    """The default model may not suit the cohort, whose labels are then checked for a task that does."""
    found = {kind for facts in inventory.facts.values() for kind, labels in facts.labels.items() if labels}
    found |= {"images" for entry in inventory.cohort.entries if entry.label}
    for name in (asked, "segmentation", "points", "classification"):
        if any(task.label_kind in found for task in task_variants(name)):
            return name
    return asked


def _check_labels(
    inventory: Inventory, task: Task, settings: Settings, problems: list[Problem]
) -> tuple[ClassMap, Plan | None]:
    """Goes as far towards a plan as the cohort allows, and leaves the study's split as it is."""
    kind = task.label_kind
    class_map, patients, plan = ClassMap.build([]), set(inventory.cohort.patients), None
    with noted(problems, "classes"):
        class_map = find_classes(inventory, patients, settings.classes, kind, settings.model.task)
        problems += label_problems(inventory, class_map, kind)
    problems += content_problems(inventory, class_map, kind, settings)
    problems += prediction_problems(inventory, kind, settings.predicted_truth)
    with noted(problems, "split"):
        split = split_cohort(inventory, settings, study_root(), save=False)
        patients = set(split.development)
        problems += fold_problems(inventory, split, class_map, kind) if class_map.names else []
    with noted(problems, "plan"):
        # At a wrong pixel size, the tiles could be thousands of times too many to estimate.
        if class_map.names and not any(problem.kind == PIXEL_SIZE for problem in problems):
            plan = make_plan(inventory, patients, class_map, kind, settings)
    return class_map, plan

"""`lobule check`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from lobule.annotations import ClassMap
from lobule.cohort.census import count_groups, describe_slides
from lobule.cohort.checks import Problem, at_row, fold_problems, label_problems, refuse_errors
from lobule.cohort.identifiers import match_key
from lobule.cohort.inventory import Inventory
from lobule.cohort.ledger import cohort_name
from lobule.cohort.manifest import Entry
from lobule.cohort.slow_checks import patient_table_problems, reader_table_problems, shape_problems
from lobule.cohort.splits import split_cohort
from lobule.commands.manifest_choice import chosen_manifest
from lobule.commands.output_folder import claim_output
from lobule.console import say, tracked
from lobule.errors import UserError
from lobule.files import write_json
from lobule.report.check import SlidePicture, draw_slide, write_check_report
from lobule.settings import Settings
from lobule.study import study_root
from lobule.tasks import Task, load_task, task_variants
from lobule.tasks.labelling import find_classes
from lobule.tasks.plan import Plan, make_plan
from lobule.tiles.cache import tile_grid
from lobule.tiles.cutting import estimate_bytes
from lobule.training.preparation import labelled_for, survey, warn

FORMAT_VERSION = 1
MOST_PICTURES = 400


def run(settings: Settings) -> Path:
    manifest = chosen_manifest(settings)
    inventory, problems = survey(manifest, settings)
    found = {kind for facts in inventory.facts.values() for kind, labels in facts.labels.items() if labels}
    found |= {"images" for entry in inventory.cohort.entries if entry.label}
    # The default model may not suit the cohort, whose labels are then checked for a task that does.
    names = (settings.model.task, "segmentation", "points", "classification")
    name = next((n for n in names if any(task.label_kind in found for task in task_variants(n))), names[0])
    settings, task = replace(settings, model=replace(settings.model, task=name)), load_task(name)
    with _noted(problems, "readers table"):
        inventory, task = labelled_for(name, inventory, settings)
    class_map, plan = _check_labels(inventory, task, settings, problems)
    troubled = {p.slide_id for p in problems if p.severity == "error"}
    shown = _worth_showing(inventory, problems)
    drawn = sorted(
        {label for facts in inventory.facts.values() for labels in facts.labels.values() for label in labels}
    )
    pictures: dict[str, SlidePicture] = {}
    tile_bytes = 0
    object_ids: dict[str, set[str]] = {match_key(entry.slide_id): set() for entry in inventory.cohort.entries}
    for entry, _ in tracked(inventory.rows(), "Looking at each image"):
        case, before = inventory.case(entry), len(problems)
        with _noted(problems, "unreadable", entry):
            if entry.annotations:
                problems += shape_problems(inventory, case)
                if settings.readers:
                    object_ids[match_key(entry.slide_id)].update(
                        map(match_key, case.annotations.shapes["id"])
                    )
            if entry.slide_id in shown or (len(problems) > before and len(pictures) < 2 * MOST_PICTURES):
                pictures[entry.slide_id] = draw_slide(case, drawn)
        with _noted(problems, "labels", entry):
            if plan and entry.has_labels(task.label_kind) and entry.slide_id not in troubled:
                labels, grid = task.labels(case, plan), tile_grid(inventory, entry, plan.scale)
                problems += [
                    at_row(inventory, entry, "not reviewed", note, "warning") for note in labels.notes
                ]
                tile_bytes += estimate_bytes(case, labels, grid, settings.tile_budget)
    with _noted(problems, "patients table"):
        problems += (
            patient_table_problems(Path(settings.patients), inventory.cohort) if settings.patients else []
        )
    with _noted(problems, "readers table"):
        problems += reader_table_problems(Path(settings.readers), object_ids) if settings.readers else []

    problems.sort(key=lambda problem: problem.severity)
    slides = describe_slides(inventory, class_map)
    findings = {
        "version": FORMAT_VERSION,
        "cohort": str(manifest),
        "synthetic": inventory.synthetic,
        "patients": len(inventory.cohort.patients),
        "errors": sum(problem.severity == "error" for problem in problems),
        "problems": [problem._asdict() for problem in problems],
        "tiles": plan and {"scale": str(plan.scale), "bytes": tile_bytes},
        "counts": count_groups(slides),
        "slides": slides,
    }
    out = Path(settings.out or study_root() / "checks" / cohort_name(manifest))
    claim_output(out, "check", "check.json", "report.html")
    write_json(out / "check.json", findings)
    write_check_report(out / "report.html", findings, class_map, pictures)
    warn([problem.message for problem in problems if problem.severity == "warning"])
    say(
        f"Checked  {findings['patients']} patients, {len(slides)} images. Errors: {findings['errors']}\n"
        f"Report   {out / 'report.html'}"
    )
    refuse_errors(problems)
    return out


def _check_labels(
    inventory: Inventory, task: Task, settings: Settings, problems: list[Problem]
) -> tuple[ClassMap, Plan | None]:
    """Goes as far towards a plan as the cohort allows, and leaves the study's split as it is."""
    kind = task.label_kind
    class_map, patients, plan = ClassMap.build([]), list(inventory.cohort.patients), None
    with _noted(problems, "classes"):
        class_map = find_classes(inventory, patients, settings.classes, kind, settings.model.task)
        problems += label_problems(inventory, class_map, kind)
    with _noted(problems, "split"):
        split = split_cohort(inventory, settings, study_root(), save=False)
        patients = split.development
        problems += fold_problems(inventory, split, class_map, kind) if class_map.names else []
    with _noted(problems, "plan"):
        if class_map.names:
            plan = make_plan(inventory, set(patients), class_map, kind, settings)
    return class_map, plan


def _worth_showing(inventory: Inventory, problems: list[Problem]) -> set[str]:
    turns = zip_longest(*inventory.cohort.patients.values())
    order = [problem.slide_id for problem in problems] + [
        entry.slide_id for turn in turns for entry in turn if entry
    ]
    return set([name for name in dict.fromkeys(order) if name][:MOST_PICTURES])


@contextmanager
def _noted(problems: list[Problem], kind: str, entry: Entry | None = None) -> Iterator[None]:
    """One check's refusal becomes a finding, and the other checks go on."""
    try:
        yield
    except (UserError, OSError) as error:
        problems.append(
            Problem(
                kind, f"row {entry.row}: {error}" if entry else str(error), entry.slide_id if entry else None
            )
        )

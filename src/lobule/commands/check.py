"""`lobule check`: every problem in a cohort at once, with a page of pictures."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from operator import call
from pathlib import Path

from lobule.annotations import ClassMap
from lobule.cohort.checks import (
    Problem,
    at_row,
    count_groups,
    describe_slides,
    fold_problems,
    label_problems,
    patient_table_problems,
    prediction_problems,
    reader_table_problems,
    refuse_errors,
    shape_problems,
)
from lobule.cohort.identifiers import match_key
from lobule.cohort.inventory import Inventory
from lobule.cohort.ledger import cohort_name
from lobule.cohort.manifest import Entry
from lobule.cohort.plausibility import PIXEL_SIZE
from lobule.cohort.splits import split_cohort
from lobule.commands.inputs import chosen_manifest
from lobule.console import say
from lobule.data.tiling import estimate_bytes, tile_grid
from lobule.errors import UserError
from lobule.files import write_json
from lobule.jobs.running import process_map
from lobule.outputs import writing_results
from lobule.report.check import SlidePicture, draw_slide, write_check_report
from lobule.report.glossary import counted
from lobule.settings import Settings
from lobule.study import study_root
from lobule.tasks import load_task, task_specs, task_variants
from lobule.tasks.base import PixelTask
from lobule.tasks.labelling import find_classes, make_plan
from lobule.tasks.plan import Plan
from lobule.training.preparation import choose_task, content_problems, survey, warn, with_proposed_regions

MOST_PICTURES = 400
# In a set of tiles, about this many are compressed to estimate the disk that all will take.
ESTIMATED_IMAGES = 1000
# One for each kind of label: outlines, points and labelled images.
FALLBACK_TASKS = ("segmentation", "points", "classification")

FORMAT_VERSION = 1


def run(settings: Settings) -> Path:
    """Check the cohort, and return the folder of the findings. Errors are raised once those are written."""
    manifest = chosen_manifest(settings)
    inventory, problems = survey(manifest, settings)
    name = _suited_task(inventory, settings.model.task)
    settings, task = replace(settings, model=replace(settings.model, task=name)), load_task(name)
    with _noted(problems, "readers table"):
        inventory, task = choose_task(name, inventory, settings)
    inventory, unreadable = with_proposed_regions(inventory, task.label_kind)
    problems += unreadable
    class_map, plan = _check_labels(inventory, task, settings, problems)
    images = _inspect_images(inventory, task, plan, settings, problems)
    if settings.patients:
        with _noted(problems, "patients table"):
            problems += patient_table_problems(
                Path(settings.patients), settings.patient_column, inventory.cohort
            )
    if settings.readers:
        with _noted(problems, "readers table"):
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
    size = f"{counted(len(inventory.cohort.patients), 'patient')}, {counted(len(slides), 'image')}"
    say(f"Checked  {size}. Errors: {findings['errors']}\nReport   {out / 'report.html'}")
    refuse_errors(problems)
    return out


def _suited_task(inventory: Inventory, asked: str) -> str:
    """The default model may not suit the cohort, whose labels are then checked for a task that does."""
    found = {kind for facts in inventory.facts.values() for kind, labels in facts.labels.items() if labels}
    found |= {"images" for entry in inventory.cohort.entries if entry.label}
    # A model of bags or of tables has no labels on images to check.
    asked = asked if task_specs(asked)[0].reads_pixels else FALLBACK_TASKS[0]
    for name in (asked, *FALLBACK_TASKS):
        if any(task.label_kind in found for task in task_variants(name)):
            return name
    return asked


def _check_labels(
    inventory: Inventory, task: PixelTask, settings: Settings, problems: list[Problem]
) -> tuple[ClassMap, Plan | None]:
    """Goes as far towards a plan as the cohort allows, and leaves the study's split as it is."""
    kind = task.label_kind
    class_map, patients, plan = ClassMap.build([]), set(inventory.cohort.patients), None
    with _noted(problems, "classes"):
        class_map = find_classes(inventory, patients, settings.classes, kind, settings.model.task)
        problems += label_problems(inventory, class_map, kind)
    problems += content_problems(inventory, class_map, kind, settings)
    problems += prediction_problems(inventory, kind, settings.predicted_truth)
    with _noted(problems, "split"):
        split = split_cohort(inventory, settings, study_root(), save=False)
        patients = set(split.development)
        problems += fold_problems(inventory, split, class_map, kind) if class_map.names else []
    with _noted(problems, "plan"):
        # At a wrong pixel size, the tiles could be thousands of times too many to estimate.
        has_pixels = all(entry.has_image for entry in inventory.cohort.entries)
        if class_map.names and has_pixels and not any(problem.kind == PIXEL_SIZE for problem in problems):
            plan = make_plan(inventory, patients, class_map, task, settings)
    return class_map, plan


@dataclass
class _Inspection:
    """What was learnt from opening the images."""

    object_ids: dict[str, set[str]]
    """For the readers' table: the keys of each slide's shapes."""
    pictures: dict[str, SlidePicture] = field(default_factory=dict)
    tile_bytes: int = 0


def _inspect_images(
    inventory: Inventory, task: PixelTask, plan: Plan | None, settings: Settings, problems: list[Problem]
) -> _Inspection:
    """Open each image to check its shapes, draw it and estimate its tiles. What is wrong is added to `problems`."""
    troubled = {problem.slide_id for problem in problems if problem.severity == "error"}
    shown = _worth_showing(inventory, problems)
    drawn = sorted(
        {label for facts in inventory.facts.values() for labels in facts.labels.values() for label in labels}
    )
    found = _Inspection({match_key(entry.slide_id): set() for entry in inventory.cohort.entries})
    rows = [entry for entry, _ in inventory.rows() if entry.has_image]
    step = max(1, len(rows) // ESTIMATED_IMAGES)
    looks = [
        partial(
            _inspect,
            inventory.of_rows([entry]),
            task,
            None if entry.slide_id in troubled else plan,
            settings,
            drawn if entry.slide_id in shown else None,
            0 if position % step else step,
        )
        for position, entry in enumerate(rows)
    ]
    for entry, (one, own) in zip(rows, process_map(call, looks, "Looking at each image"), strict=True):
        problems += own
        found.object_ids |= one.object_ids
        found.pictures |= one.pictures
        found.tile_bytes += one.tile_bytes
        if own and not one.pictures and len(found.pictures) < 2 * MOST_PICTURES:
            # If it can't be drawn, that is among its problems already.
            with suppress(UserError, OSError):
                found.pictures[entry.slide_id] = draw_slide(inventory.case(entry), drawn)
    return found


def _inspect(
    row: Inventory,
    task: PixelTask,
    plan: Plan | None,
    settings: Settings,
    drawn: list[str] | None,
    weight: int,
) -> tuple[_Inspection, list[Problem]]:
    """Inspect one row. It gets a picture if `drawn`, the cohort's labels, is given.

    Its tiles' bytes count `weight` times in the estimate of the disk.
    """
    (entry,), found = row.cohort.entries, _Inspection({})
    case = row.case(entry)
    problems: list[Problem] = []
    with _noted(problems, "unreadable", entry):
        if entry.annotations:
            problems += shape_problems(row, case)
        if entry.annotations and settings.readers:
            found.object_ids[match_key(entry.slide_id)] = set(map(match_key, case.annotations.shapes["id"]))
        if drawn is not None:
            found.pictures[entry.slide_id] = draw_slide(case, drawn)
    if (
        plan
        and entry.has_labels(task.label_kind)
        and not _is_unreviewed(row, plan.class_map, task.label_kind)
    ):
        with _noted(problems, "labels", entry):
            labels, grid = task.labels(case, plan), tile_grid(row, entry, plan.scale)
            problems += [at_row(row, entry, "not reviewed", note, "warning") for note in labels.notes]
            if weight:
                found.tile_bytes = weight * estimate_bytes(case, labels, grid, settings.tile_budget)
    return found, problems


def _is_unreviewed(row: Inventory, class_map: ClassMap, kind: str) -> bool:
    """One problem already lists all the slides with no region of interest, and reading their labels would repeat it."""
    return any(problem.kind == "unreviewed" for problem in label_problems(row, class_map, kind))


@contextmanager
def _noted(problems: list[Problem], kind: str, entry: Entry | None = None) -> Iterator[None]:
    """Record an error in `problems` instead of raising it, so that the other checks go on."""
    try:
        yield
    except (UserError, OSError) as error:
        if entry:
            problems.append(Problem(kind, f"row {entry.row}: {error}", entry.slide_id))
        else:
            problems.append(Problem(kind, str(error)))


def _worth_showing(inventory: Inventory, problems: list[Problem]) -> set[str]:
    """Those with a problem, then every patient's first image, then their second, and so on."""
    patients = inventory.cohort.patients.values()
    turn = {entry.slide_id: number for entries in patients for number, entry in enumerate(entries)}
    troubled = [problem.slide_id for problem in problems if problem.slide_id]
    order = troubled + sorted(turn, key=turn.__getitem__)
    return set(list(dict.fromkeys(order))[:MOST_PICTURES])

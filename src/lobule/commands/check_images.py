"""The part of `lobule check` that opens each image."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from operator import call

from lobule.cohort.checks import Problem, at_row
from lobule.cohort.identifiers import match_key
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Entry
from lobule.cohort.slow_checks import shape_problems
from lobule.errors import UserError
from lobule.jobs.spreading import spread
from lobule.report.check import SlidePicture, draw_slide
from lobule.settings import Settings
from lobule.tasks import Task
from lobule.tasks.plan import Plan
from lobule.tiles.cache import tile_grid
from lobule.tiles.cutting import estimate_bytes

MOST_PICTURES = 400


@dataclass
class Inspection:
    object_ids: dict[str, set[str]]
    """For the readers' table: the keys of each slide's shapes."""
    pictures: dict[str, SlidePicture] = field(default_factory=dict)
    tile_bytes: int = 0


def inspect_images(
    inventory: Inventory, task: Task, plan: Plan | None, settings: Settings, problems: list[Problem]
) -> Inspection:
    """Adds to `problems`."""
    troubled = {problem.slide_id for problem in problems if problem.severity == "error"}
    shown = _worth_showing(inventory, problems)
    drawn = sorted(
        {label for facts in inventory.facts.values() for labels in facts.labels.values() for label in labels}
    )
    found = Inspection({match_key(entry.slide_id): set() for entry in inventory.cohort.entries})
    rows = [entry for entry, _ in inventory.rows()]
    looks = [
        partial(
            _inspect,
            inventory.of_rows([entry]),
            task,
            None if entry.slide_id in troubled else plan,
            settings,
            drawn if entry.slide_id in shown else None,
        )
        for entry in rows
    ]
    for entry, (one, own) in zip(rows, spread(call, looks, "Looking at each image"), strict=True):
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
    row: Inventory, task: Task, plan: Plan | None, settings: Settings, drawn: list[str] | None
) -> tuple[Inspection, list[Problem]]:
    """It gets a picture if the cohort's `drawn` labels are given."""
    (entry,), found = row.cohort.entries, Inspection({})
    case = row.case(entry)
    problems: list[Problem] = []
    with noted(problems, "unreadable", entry):
        if entry.annotations:
            problems += shape_problems(row, case)
        if entry.annotations and settings.readers:
            found.object_ids[match_key(entry.slide_id)] = set(map(match_key, case.annotations.shapes["id"]))
        if drawn is not None:
            found.pictures[entry.slide_id] = draw_slide(case, drawn)
    if plan and entry.has_labels(task.label_kind):
        with noted(problems, "labels", entry):
            labels, grid = task.labels(case, plan), tile_grid(row, entry, plan.scale)
            problems += [at_row(row, entry, "not reviewed", note, "warning") for note in labels.notes]
            found.tile_bytes = estimate_bytes(case, labels, grid, settings.tile_budget)
    return found, problems


@contextmanager
def noted(problems: list[Problem], kind: str, entry: Entry | None = None) -> Iterator[None]:
    """One check's refusal becomes a finding, and the other checks go on."""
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

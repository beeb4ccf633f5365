"""From settings to a checked cohort, its split, a plan and tiles. None of it needs torch."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import pandas as pd

from lobule.annotations import IGNORE, Annotations, ClassMap, is_region, write_shapes
from lobule.annotations.classes import label_key
from lobule.annotations.table import of_kind, unknown_id_advice
from lobule.cohort.cases import ReadOptions
from lobule.cohort.checks import (
    PREDICTED,
    Problem,
    all_accepted,
    at_row,
    fold_problems,
    label_problems,
    missing_image_problems,
    patient_table_problems,
    predicted_rows,
    prediction_problems,
    refuse_errors,
    scorable_rows,
)
from lobule.cohort.identifiers import match_key
from lobule.cohort.identity_checks import image_problems
from lobule.cohort.inventory import Inventory, take_inventory
from lobule.cohort.manifest import Cohort, Entry, is_image_label, scan_manifest
from lobule.cohort.plausibility import (
    alignment_problems,
    pixel_size_problems,
    stored_alignment,
    tissue_problems,
)
from lobule.cohort.readers import read_readers
from lobule.cohort.splits import Fold, Split, split_cohort
from lobule.console import say
from lobule.data.store import PatientTiles
from lobule.data.tiling import Tiling, update_tiles
from lobule.errors import UserError, listed
from lobule.evaluation.readers import MISSING, consensus, votes
from lobule.files import digest
from lobule.inference.runs import open_run
from lobule.settings import Settings
from lobule.study import study_root
from lobule.tasks import load_task
from lobule.tasks.base import PixelTask, Task
from lobule.tasks.grading.scoring import AGREEMENT
from lobule.tasks.labelling import find_classes, make_plan, suited_task
from lobule.tasks.plan import Plan

MOST_WARNINGS_SHOWN = 5
MOST_PICTURES_PER_PATIENT = 10


@dataclass(frozen=True)
class Prepared:
    """A cohort that is ready for training: checked, split, planned and tiled.

    Attributes:
        tiles: Those of each annotated patient outside the test set.
    """

    settings: Settings
    inventory: Inventory
    split: Split
    task: PixelTask
    plan: Plan
    tiles: dict[str, PatientTiles]

    @property
    def start_digest(self) -> str:
        """A digest of the models that `start_from` names."""
        start = self.settings.start_from
        return digest([model.content for model in open_run(Path(start)).models]) if start else ""

    @cached_property
    def _unscored(self) -> set[str]:
        if self.settings.predicted_truth:
            return set()
        return {entry.slide_id for entry in predicted_rows(self.inventory, self.task.label_kind)}

    def scored_on(self, patients: Iterable[str]) -> list[Entry]:
        """These patients' images that may be scored: those with labels that a person drew or accepted."""
        rows = self.trained_on(patients)
        return [
            entry for entry in rows if entry.slide_id not in self._unscored and not entry.is_training_only
        ]

    def can_validate(self, patient: str) -> bool:
        """Whether all of a patient's tiles may be scored, as those that choose a checkpoint or stop a trial must."""
        return patient in self.tiles and self.scored_on([patient]) == self.trained_on([patient])

    def trained_on(self, patients: Iterable[str]) -> list[Entry]:
        """The rows to train on for these patients: all with the task's kind of label, even if never scored."""
        entries, kind = self.inventory.cohort.patients, self.task.label_kind
        return [entry for patient in patients for entry in entries[patient] if entry.has_labels(kind)]

    def pictured(self, fold: Fold) -> list[Entry]:
        """The held-out images that get an overlay. In a set of tiles a patient may have thousands of images."""
        by_patient = groupby(self.scored_on(fold.held_out), lambda entry: entry.patient_id)
        return [entry for _, entries in by_patient for entry in islice(entries, MOST_PICTURES_PER_PATIENT)]


def survey(manifest: Path, settings: Settings) -> tuple[Inventory, list[Problem]]:
    """The cohort's usable rows, and the problems that stand in the way of a split."""
    cohort, messages = scan_manifest(manifest)
    inventory = take_inventory(cohort, ReadOptions.of(settings), study_root())
    return inventory, [*(Problem("manifest", message) for message in messages), *image_problems(inventory)]


def choose_task(task: str, inventory: Inventory, settings: Settings) -> tuple[Inventory, PixelTask]:
    """The cohort with its readers' consensus if the task learns that, and the task on the labels that it has."""
    inventory, kind = _with_consensus(inventory, settings, load_task(task))
    if kind:
        # Readers gave these labels, even if a model found the lesions.
        inventory = all_accepted(inventory)
    return inventory, suited_task(task, kind or (settings.labels and settings.labels.value), inventory)


def with_proposed_regions(inventory: Inventory, kind: str) -> tuple[Inventory, list[Problem]]:
    """The cohort with a further row for each image's proposed regions, if they have labels of this kind."""
    cohort = inventory.cohort
    rows = tuple(
        replace(
            entry,
            slide_id=f"{entry.slide_id} (proposed regions)",
            annotations=entry.proposed_regions,
            label=None,
        )
        for entry, _ in inventory.rows()
        if entry.proposed_regions
    )
    if not rows:
        return inventory, []
    added = take_inventory(Cohort(cohort.path, rows), inventory.reading, study_root())
    unreadable = (entry for entry in rows if entry.slide_id in added.unreadable)
    problems = [at_row(added, entry, "unreadable", added.unreadable[entry.slide_id]) for entry in unreadable]
    added = added.of_rows([entry for entry, _ in added.rows() if added.labels(entry, kind)])
    joined = Cohort(cohort.path, cohort.entries + added.cohort.entries)
    return replace(inventory, cohort=joined, facts=inventory.facts | added.facts), problems


def content_problems(
    inventory: Inventory, class_map: ClassMap, kind: str, settings: Settings
) -> list[Problem]:
    """Pixel sizes that can't be right, slides without tissue, and annotations that don't sit on their image."""
    problems = [*pixel_size_problems(inventory), *tissue_problems(inventory, kind)]
    if settings.check_alignment and not is_image_label(kind):
        rows = stored_alignment(inventory)
        problems += alignment_problems(inventory.cohort.path, rows, class_map, inventory.reading.masks)
    return problems


def prepare(manifest: Path, settings: Settings) -> Prepared:
    """Check the cohort, split it, plan the model's scale and cut the tiles. Raises all the errors at once."""
    inventory, problems = survey(manifest, settings)
    refuse_errors(missing_image_problems(inventory.cohort))
    as_listed, task = choose_task(settings.model.task, inventory, settings)
    inventory, unreadable = with_proposed_regions(as_listed, task.label_kind)
    problems += unreadable
    task.spec.read_options(settings.task_options)
    if settings.patients:
        # The report reads it, and a mistake in it should not wait until then.
        problems += patient_table_problems(Path(settings.patients), settings.patient_column, inventory.cohort)
    everyone = find_classes(inventory, inventory.cohort.patients, settings.classes, task.label_kind)
    problems += label_problems(inventory, everyone, task.label_kind)
    problems += content_problems(inventory, everyone, task.label_kind, settings)
    problems += prediction_problems(inventory, task.label_kind, settings.predicted_truth)
    refuse_errors(problems)

    split = split_cohort(as_listed, settings, study_root())
    development = set(split.development)
    rows = [e for e in inventory.cohort.only(development).entries if e.has_labels(task.label_kind)]
    if rows and all(entry.is_training_only for entry in rows):
        raise UserError(
            f"{manifest} has only proposed regions, which are never scored. Correct and merge some of "
            "`lobule propose random_regions=N` too, or list other files in its `annotations`."
        )
    if not settings.predicted_truth:
        scorable_rows(inventory, [entry for entry in rows if not entry.is_training_only], task.label_kind)
    class_map = find_classes(inventory, development, settings.classes, task.label_kind, settings.model.task)
    if settings.start_from and settings.classes is None:
        # In another order, the inherited output layer would start by giving each class another's scores.
        inherited = open_run(Path(settings.start_from)).card.plan.class_map.names
        if sorted(map(label_key, inherited)) == sorted(map(label_key, class_map.names)):
            class_map = ClassMap.build(inherited)
    plan = make_plan(inventory, development, class_map, task, settings)
    problems += fold_problems(inventory, split, class_map, task.label_kind)
    refuse_errors(problems)
    task.outputs(plan)
    _describe(inventory, split, plan, task.label_kind, problems)

    tiling = Tiling(
        plan.scale,
        settings.tile_budget,
        len(class_map.names),
        task.label_kind,
        digest(plan.task, class_map.to_json(), *task.tile_recipe(plan)),
        partial(task.labels, plan=plan),
    )
    folder = Path(settings.tiles or study_root() / "tiles") / split.cohort_name
    tiles, built = update_tiles(inventory, split.development, tiling, folder)
    news = f"built {len(built)} ({listed(built, 5)}), " if built else ""
    say(f"Tiles    {news}kept {len(tiles) - len(built)}, in {folder}")
    if unreviewed := [name for patient in tiles.values() for name in patient.empty_slides()]:
        warn(
            [
                f"Nothing counts as reviewed for these classes on {listed(unreviewed)}. `lobule check` says why."
            ]
        )
    return Prepared(settings, inventory, split, task, plan, tiles)


def _describe(inventory: Inventory, split: Split, plan: Plan, kind: str, warnings: list[Problem]) -> None:
    cohort = inventory.cohort
    sealed = len(cohort.patients) - len(split.development)
    proposed = [entry for entry in cohort.entries if entry.is_training_only]
    used = {entry.row for entry in proposed}
    unannotated = sum(not (entry.has_labels(kind) or entry.row in used) for entry in cohort.entries)
    counts = [f"{len(cohort.patients)} patients", f"{len(cohort.entries) - len(proposed)} images"]
    if proposed:
        counts.append(f"proposed regions on {len(proposed)}, for training only")
    if sealed:
        counts.append(f"{sealed} patients sealed for testing")
    if split.is_users_own:
        counts.append("your own folds")
    if unannotated:
        counts.append(f"{unannotated} unannotated images left out")
    say(f"Cohort   {cohort.path}{' (synthetic)' if inventory.synthetic else ''}: {', '.join(counts)}")
    of = f" of {plan.labels}" if plan.labels else ""
    say(f"Plan     classes{of} {listed(plan.class_map.names)}; scale {plan.scale}; patch {plan.patch} px")
    # Only the first few are shown, and what is not scored matters most.
    messages = [warning.message for warning in sorted(warnings, key=lambda each: each.kind != PREDICTED)]
    if repaired := sum(bool(facts.notes) for facts in inventory.facts.values()):
        messages.insert(
            0, f"{repaired} images have shapes that were repaired or left out; `lobule check` says which."
        )
    warn(messages)


def warn(messages: list[str]) -> None:
    """Print the first few warnings, and say where the rest are."""
    for message in messages[:MOST_WARNINGS_SHOWN]:
        say(f"Warning  {message}", style="yellow")
    if len(messages) > MOST_WARNINGS_SHOWN:
        say(
            f"Warning  The report of `lobule check` has {len(messages) - MOST_WARNINGS_SHOWN} more.",
            style="yellow",
        )


def _with_consensus(inventory: Inventory, settings: Settings, task: Task) -> tuple[Inventory, str | None]:
    """The cohort relabelled with its readers' consensus, and their kind of label. What nobody read is left out."""
    given = settings.readers or (
        settings.data.readers and not settings.cohort and study_root() / settings.data.readers
    )
    if not given or "readers" not in task.spec.settings or inventory.unreadable:
        return inventory, None
    path = Path(given)
    agreed = _agreed(read_readers(path), settings, task, path)
    slides, objects = (agreed.index.get_level_values(level) for level in (0, 1))
    if strangers := set(slides) - {match_key(entry.slide_id) for entry in inventory.cohort.entries}:
        raise UserError(
            f"{path}: {inventory.cohort.path} has no slide {listed(sorted(strangers))}. Make them agree."
        )
    of_slides = bool((objects == "").all())
    by_slide = {slide: rows.droplevel(0) for slide, rows in agreed.groupby(level=0)}
    entries = []
    kinds: set[str] = set()
    for entry in inventory.cohort.entries:
        own = by_slide.get(match_key(entry.slide_id))
        if own is None:
            entries.append(replace(entry, label=None) if of_slides else replace(entry, annotations=()))
        elif of_slides:
            extra = {**entry.extra, AGREEMENT: own[AGREEMENT].iloc[0]}
            entries.append(replace(entry, label=own["label"].iloc[0], extra=extra))
        else:
            entries.append(_relabelled(inventory, entry, own.drop(index="", errors="ignore"), path, kinds))
    cohort = Cohort(inventory.cohort.path, tuple(entries))
    kind = "images" if of_slides else min(kinds, default="areas")
    return take_inventory(cohort, inventory.reading, study_root()), kind


def _agreed(reads: pd.DataFrame, settings: Settings, task: Task, path: Path) -> pd.DataFrame:
    """`label` and the share of readers who gave it, by the keys of slide and object."""
    class_map = task.class_map(reads["label"].unique(), settings.classes)
    indices = class_map.indices(reads["label"], str(path)).astype(int)
    reads = reads.assign(
        slide_id=reads["slide_id"].map(match_key),
        object_id=reads["object_id"].map(match_key),
        index=np.where((indices > 0) & (indices != IGNORE), indices - 1, MISSING),
    )
    wide = reads.pivot(index=["slide_id", "object_id"], columns="reader", values="index")
    given, size = wide.fillna(MISSING).to_numpy(int), len(class_map.names)
    agreed = consensus(given, size, settings.consensus if "consensus" in task.spec.settings else None)
    counts = votes(given, size)
    total = counts.sum(axis=1)
    # One reader agrees with nobody.
    shares = np.where(total > 1, counts[np.arange(len(given)), agreed] / total.clip(min=1), np.nan)
    labels = np.array([*class_map.names, "ignore"])[agreed]
    return pd.DataFrame({"label": labels, AGREEMENT: shares.round(4)}, wide.index)


def _relabelled(inventory: Inventory, entry: Entry, own: pd.DataFrame, path: Path, kinds: set[str]) -> Entry:
    shapes = inventory.case(entry).annotations.shapes
    keys = shapes["id"].map(match_key)
    if unknown := sorted(set(own.index) - set(keys)):
        raise UserError(
            f"{path}: slide {entry.slide_id} has no shape with the id {listed(unknown)}. "
            f"Its ids are {listed(shapes['id'], 5) or 'none'}.{unknown_id_advice(unknown, shapes['id'])}"
        )
    read = keys.isin(own.index)
    kinds.add("points" if len(of_kind(shapes[read], "points")) else "areas")
    unread = shapes["label"].where(shapes["label"].map(is_region), "skip")
    shapes = shapes.assign(
        label=keys.map(own["label"]).where(read, unread), **{AGREEMENT: keys.map(own[AGREEMENT])}
    )
    name = digest(inventory.facts[entry.slide_id].inputs, own.to_json(), shapes["id"][read].tolist())
    file = study_root() / ".lobule" / "consensus" / f"{name}.parquet"
    if not file.exists():
        # An outline that a model drew is accepted by the readers who graded it.
        write_shapes(file, Annotations(shapes, entry.annotations))
    return replace(entry, annotations=(file,))

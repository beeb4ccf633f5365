"""`lobule propose`: choose regions to correct, and write each slide's with its predictions for QuPath."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import cast

import pandas as pd
import shapely

from lobule.annotations import shape_table, write_geojson, write_shapes
from lobule.annotations.table import Kind
from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.checks import missing_image_problems, predicted_rows, refuse_errors
from lobule.cohort.corrections import RANDOM, TO_REVIEW, UNCERTAIN, Proposal, as_proposed, reviewed_area
from lobule.cohort.identifiers import file_stem
from lobule.cohort.identity_checks import image_problems
from lobule.cohort.inventory import Inventory, take_inventory
from lobule.cohort.ledger import cohort_name
from lobule.cohort.manifest import Entry, manifest_frame, read_manifest
from lobule.cohort.manifest.entries import ManifestFolder
from lobule.cohort.plausibility import pixel_size_problems
from lobule.cohort.splits import sealed_patients
from lobule.commands.model_choice import model_chooser
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.files import digest
from lobule.inference.job import open_predictors
from lobule.inference.predictions import predicted_row
from lobule.inference.proposals import (
    Candidate,
    Square,
    checked_side,
    free_squares,
    in_turns,
    most_worth_correcting,
    predict_squares,
)
from lobule.inference.runs import open_run, training_pixel_size
from lobule.inference.spreading import map_images
from lobule.jobs.running import process_map
from lobule.outputs import Output, writing_results
from lobule.report.glossary import counted
from lobule.settings import FoldChoice, ProposeSettings, Splitting
from lobule.study import study_root
from lobule.tables import write_table
from lobule.tasks.base import PatchTask, ShapeTask
from lobule.tasks.plan import Plan

COMMAND = "propose"
# Only a sample of the cohort is predicted, so the time doesn't grow with its size.
CANDIDATES_PER_REGION, FEWEST_CANDIDATES = 10, 100
# For a cohort with no annotations, which would otherwise have nothing to be scored on.
FIRST_RANDOM_REGIONS = 10


def run(settings: ProposeSettings) -> Path:
    """Propose regions, and return their folder."""
    saved = open_run(Path(settings.run))
    task = saved.card.task
    if not isinstance(task, ShapeTask) or isinstance(task, PatchTask):
        raise UserError(f"run: {settings.run} classifies. Give a model that finds points, outlines or boxes.")
    if settings.out:
        Output(Path(settings.out), COMMAND).refuse_users_files()
    kind = cast(Kind, task.label_kind)
    inventory, entries = _unsealed_rows(settings, saved.card.icc, kind)
    trained_mpp = training_pixel_size([saved], settings.trained_mpp, inventory, entries)
    plan, at_random = saved.card.in_microns(trained_mpp).plan, settings.random_regions
    if at_random is None:
        at_random = 0 if any(inventory.labels(entry, kind) for entry in entries) else FIRST_RANDOM_REGIONS
    if not settings.regions + at_random:
        raise UserError("regions=0 leaves nothing to propose. Raise it, or give random_regions=N.")
    sampled = max(FEWEST_CANDIDATES, CANDIDATES_PER_REGION * settings.regions) if settings.regions else 0
    squares = _sample(inventory, entries, plan, kind, settings, at_random + sampled)
    at_random = min(at_random, len(squares) // 2) if settings.regions else at_random

    say(f"Regions  predicting {counted(len(squares), 'square')} that nobody has reviewed")
    choose = model_chooser(saved, inventory, entries, FoldChoice.best, settings.same_patients)
    jobs = [(square, tuple(model.folder for model in choose(square.entry.patient_id))) for square in squares]
    predictors = open_predictors({models for _, models in jobs}, settings.device, None, trained_mpp)
    candidates = map_images(
        partial(predict_squares, predictors, inventory.reading),
        jobs,
        [square.box.width * square.box.height for square in squares],
        any(each.has_device for each in predictors.values()),
    )
    chosen = {
        UNCERTAIN: most_worth_correcting(candidates[at_random:], settings.regions),
        RANDOM: candidates[:at_random],
    }

    places = [[(each.square.entry.slide_id, each.square.box) for each in own] for own in chosen.values()]
    key, manifest = digest(places, [model.content for model in saved.models])[:6], inventory.cohort.path
    out = Path(settings.out or study_root() / "proposals" / f"{cohort_name(manifest)}-{key}")
    with writing_results(out, COMMAND) as staged:
        slides = _write(chosen, inventory, out, staged)
        cell = ManifestFolder(out / "cohort.csv").lasting_cell(manifest)
        Proposal(key, cell, kind, list(plan.class_map.names), inventory.reading.masks, slides).write(staged)
    say(
        f"Proposed {len(chosen[UNCERTAIN])} uncertain regions to train on and {len(chosen[RANDOM])} random ones to "
        f"score on, in {counted(len(slides), 'slide')}{' (synthetic)' if inventory.synthetic else ''}\n"
        f"Results  {out}: regions.csv lists them\n"
        "Next     Drag each GeoJSON file onto its slide in QuPath, and correct what lies in its regions. If a region\n"
        "         needs no change, give it the class ROI. Export all objects over the same file, and then run\n"
        f"         lobule merge proposals={out}"
    )
    return out


def _unsealed_rows(settings: ProposeSettings, icc: bool, kind: str) -> tuple[Inventory, list[Entry]]:
    cohort = read_manifest(settings.cohort)
    refuse_errors(missing_image_problems(cohort))
    reading = ReadOptions(settings.mpp, icc, settings.masks.value, None, settings.check_copies)
    inventory = take_inventory(cohort, reading, study_root())
    refuse_errors([*image_problems(inventory), *pixel_size_problems(inventory)])
    if predicted := predicted_rows(inventory, kind):
        raise UserError(
            f"{cohort.path}, row {listed(sorted(entry.row for entry in predicted), 5)}: its annotations are a model's "
            "predictions. Give the slides' own manifest, which `lobule import source=folder` writes."
        )
    sealed = sealed_patients(inventory, Splitting.of(settings), study_root())
    return inventory, [entry for entry in cohort.entries if entry.patient_id not in sealed]


def _sample(
    inventory: Inventory, entries: list[Entry], plan: Plan, kind: Kind, settings: ProposeSettings, count: int
) -> list[Square]:
    """Random squares of unreviewed tissue, from each patient in turn. Slides are opened only until there are enough."""

    def squares_of(entry: Entry) -> list[Square]:
        case = Case(entry, reading)
        side = checked_side(case, plan.scale.downsample(case.slide), plan.patch, settings.region_um)
        return free_squares(case, side, reviewed_area(case, kind, plan.class_map.names), count, settings.seed)

    reading, seed = inventory.reading, settings.seed
    rows = in_turns(
        sorted(entries, key=lambda entry: digest(seed, entry.slide_id)), attrgetter("patient_id"), seed
    )
    squares: list[Square] = []
    for start in range(0, len(rows), count):
        if len(squares) < count:
            found = process_map(squares_of, rows[start : start + count], "Finding tissue")
            squares += [square for own in found for square in own]
    if not squares:
        raise UserError(
            f"{inventory.cohort.path} has no tissue left to propose: all of it is reviewed or sealed. An image with "
            "annotations and no region of interest counts as reviewed throughout. Add slides, or lower `region_um`."
        )
    squares = in_turns(squares, attrgetter("entry.slide_id"), seed)
    return in_turns(squares, attrgetter("entry.patient_id"), seed)[:count]


def _write(chosen: dict[str, list[Candidate]], inventory: Inventory, out: Path, staged: Path) -> list[str]:
    """Write each slide's file, the table of regions, and a manifest for the viewer. Returns the slides' ids."""
    by_slide, table, entries = defaultdict(list), [], []
    for purpose, candidates in chosen.items():
        for rank, each in enumerate(candidates, 1):
            entry, name = each.square.entry, f"{purpose} {rank}"
            by_slide[entry].append((name, each))
            table.append(
                {"region": name, "patient_id": entry.patient_id, "slide_id": entry.slide_id}
                | {"file": f"{file_stem(entry.slide_id)}.geojson", **each.square.box._asdict()}
                | {"shapes": len(each.shapes)}
                | {"uncertainty": round(each.errors / each.found, 3) if each.found else math.nan}
            )
    for entry, regions in by_slide.items():
        shapes, name = _shapes(regions), f"{file_stem(entry.slide_id)}.geojson"
        write_geojson(staged / name, shapes, inventory.case(entry).slide, all_editable=True)
        write_shapes(as_proposed(staged, entry.slide_id), shapes)
        entries.append(replace(predicted_row(entry), annotations=(out / name,)))
    write_table(staged / "regions.csv", pd.DataFrame(table))
    write_table(staged / "cohort.csv", manifest_frame(out / "cohort.csv", entries))
    return [entry.slide_id for entry in entries]


def _shapes(regions: Sequence[tuple[str, Candidate]]) -> pd.DataFrame:
    names = [name for name, _ in regions]
    squares = [shapely.box(*each.square.box.corners) for _, each in regions]
    frames = shape_table(squares, TO_REVIEW, origin="predicted", ids=names, name=pd.array(names, "str"))
    inside = [each.shapes.assign(id=f"{name}." + each.shapes["id"]) for name, each in regions]
    return pd.concat([frames, *inside], ignore_index=True)

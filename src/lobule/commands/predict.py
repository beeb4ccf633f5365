"""`lobule predict`."""

import math
from dataclasses import replace
from glob import glob
from pathlib import Path

from lobule.cohort.cases import Reading
from lobule.cohort.checks import refuse_errors
from lobule.cohort.identifiers import file_stem, match_key
from lobule.cohort.inventory import Inventory, image_inventory
from lobule.cohort.ledger import cohort_name
from lobule.cohort.manifest import Cohort, Entry, scan_manifest
from lobule.cohort.plausibility import pixel_size_problems
from lobule.commands.manifest_choice import DEMO, ensure_demo
from lobule.commands.prediction_folder import predict_cohort
from lobule.console import say
from lobule.digests import digest
from lobule.errors import UserError, listed
from lobule.inference.chain import reads_annotations
from lobule.inference.job import Job
from lobule.inference.predictions import Outputs
from lobule.inference.runs import SavedRun, open_run, training_pixel_size
from lobule.outputs import folder_name
from lobule.settings import FoldChoice, Masks, PredictSettings
from lobule.slides import SLIDE_SUFFIXES
from lobule.study import study_root
from lobule.tasks.base import ImageTask, ShapeTask
from lobule.tiles.scale import TOLERANCE

MOST_LINKS = 10


def run(settings: PredictSettings) -> Path:
    runs = _chain(settings.run)
    _refuse_idle_settings(runs, settings)
    cohort, unusable = _cohort(settings)
    name = folder_name(
        file_stem(f"{cohort_name(cohort.path)}-{runs[-1].card.settings.name}"),
        cohort.path,
        *(each.path for each in runs),
    )
    out = Path(settings.out or study_root() / "predictions" / name)
    reading = Reading(settings.mpp, runs[0].card.icc, settings.masks.value)
    outputs = Outputs(True, settings.probabilities, settings.uncertainty)
    job = Job(out, reading, outputs, settings.within, settings.flips, settings.device)
    if settings.uncertainty and settings.flips is None:
        # A patient who is predicted by one fold would otherwise seem certain.
        job = replace(job, flips=True)
    if (out / "cohort.csv").resolve() == cohort.path.resolve():
        raise UserError(f"out: the predictions' manifest would replace {cohort.path}. Choose another folder.")
    inventory = image_inventory(cohort, reading, study_root())
    _refuse_idle_mpp(inventory)
    refuse_errors(pixel_size_problems(inventory))
    job = replace(job, trained_mpp=training_pixel_size(runs, settings.trained_mpp, inventory, cohort.entries))
    manifest = predict_cohort(
        runs,
        inventory,
        cohort.entries,
        job,
        settings.models,
        settings.launcher,
        unusable,
        settings.same_patients,
    )
    say(
        f"Results  {manifest}{' (synthetic)' * inventory.synthetic}; the GeoJSON files beside it open in QuPath"
    )
    return manifest


def _chain(given: object) -> list[SavedRun]:
    paths = given if isinstance(given, list) else [given]
    if not 0 < len(paths) <= MOST_LINKS:
        raise UserError(f"run: give 1 to {MOST_LINKS} runs, as run=DIR or run=[A,B].")
    runs = [open_run(Path(str(path))) for path in paths]
    if len({each.card.icc for each in runs}) > 1:
        raise UserError("run: some of these were trained with icc=true and some without. Predict them apart.")
    if sum(isinstance(each.card.task, ImageTask) for each in runs) > 1:
        raise UserError(
            "run: an image has one `label`, so a chain has one model that gives it. Predict them apart."
        )
    return runs


def _refuse_idle_settings(runs: list[SavedRun], settings: PredictSettings) -> None:
    """A setting that no model of the chain can use would otherwise be ignored."""
    names = listed(dict.fromkeys(each.card.settings.name for each in runs))
    averaging = [each for each in runs if each.card.task.averages]
    if settings.probabilities and not any(isinstance(each.card.task, ShapeTask) for each in averaging):
        raise UserError(
            f"probabilities=true writes maps, and {names} makes none. Leave it out: classes' probabilities are always "
            "written, as p_CLASS in cohort.csv or with each shape, and boxes have a `score`."
        )
    for name in ("flips", "uncertainty"):
        if getattr(settings, name) and not averaging:
            raise UserError(
                f"{name}=true needs scores that can be averaged, and {names} finds boxes. Leave it out."
            )
    has_folds = any(len(each.models) > 1 for each in averaging)
    if settings.models == FoldChoice.ensemble and not has_folds:
        raise UserError(
            f"models=ensemble needs several folds whose scores can be averaged, and {names} has none."
        )
    if settings.uncertainty and settings.flips is False and not has_folds:
        raise UserError(
            "uncertainty=true compares folds and flips, and there is one model. Leave flips=false out."
        )
    if settings.masks != Masks.auto and not (
        settings.within or reads_annotations([each.card for each in runs])
    ):
        raise UserError(
            f"masks={settings.masks.value} says how to read annotations, and {names} reads none without `within`. "
            "Leave it out."
        )
    if settings.same_patients is not None and settings.models == FoldChoice.any:
        raise UserError(
            "same_patients has no effect with models=any, which treats everyone as new. Give one of them."
        )


def _refuse_idle_mpp(inventory: Inventory) -> None:
    given, sizes = (
        inventory.reading.mpp,
        sorted({facts.mpp for facts in inventory.facts.values() if facts.mpp}),
    )
    if given and sizes and not any(math.isclose(size, given, rel_tol=TOLERANCE) for size in sizes):
        raise UserError(
            f"mpp={given:g} is for images that state no pixel size, and these all state one "
            f"({listed((f'{size:.3g}' for size in sizes), 5)}). "
            "Leave it out, or correct theirs in a manifest's `mpp` column."
        )


def _cohort(settings: PredictSettings) -> tuple[Cohort, list[str]]:
    """With the reasons why any rows can't be used."""
    if settings.cohort and settings.images:
        raise UserError("Give `cohort` or `images`, not both.")
    if not settings.images:
        return scan_manifest(
            Path(settings.cohort) if settings.cohort else ensure_demo(study_root() / "data" / DEMO)
        )
    pattern = Path(settings.images)
    found = pattern.iterdir() if pattern.is_dir() else [pattern] if pattern.is_file() else _matches(pattern)
    # Those that start with a dot are macOS's notes on the real files.
    files = sorted(path for path in found if path.suffix.lower() in SLIDE_SUFFIXES and path.name[0] != ".")
    if not files:
        raise UserError(
            f"images={settings.images} matches no image. Put a pattern in quotes: 'images=slides/*.svs'."
        )
    entries = [Entry(name, name, path.absolute()) for name, path in zip(_names(files), files, strict=True)]
    return Cohort(
        study_root() / ".lobule" / digest(str(pattern.absolute()))[:8] / "images.csv", tuple(entries)
    ), []


def _matches(pattern: Path) -> list[Path]:
    """Folders and files may have brackets or question marks in their names, so what exists as typed is no pattern."""
    root = next(folder for folder in pattern.parents if folder.is_dir())
    rest = str(pattern.relative_to(root))
    found = (glob(text, root_dir=root, recursive=True) for text in (rest.replace("[", "[[]"), rest))  # noqa: PTH207
    return [root / name for name in next(filter(None, found), [])]


def _names(files: list[Path]) -> list[str]:
    """Stems; or if those clash, as much of the paths as tells them apart."""
    options = [[path.stem for path in files], [path.name for path in files]]
    options += [["_".join(path.absolute().parts[-depth:]) for path in files] for depth in range(2, 9)]
    for names in options:
        if len(set(map(match_key, names))) == len(files):
            return names
    raise UserError(f"images: {listed(files, 3)} can't be told apart by name. List them in a manifest.")

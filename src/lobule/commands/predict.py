"""`lobule predict`, and bringing a folder of predictions up to date."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache
from glob import glob
from importlib.metadata import version
from itertools import chain
from pathlib import Path

import pandas as pd

from lobule.cohort.cases import ReadOptions
from lobule.cohort.checks import missing_image_problems, refuse_errors
from lobule.cohort.identifiers import file_stem, match_key
from lobule.cohort.inventory import Inventory, image_inventory
from lobule.cohort.ledger import cohort_name
from lobule.cohort.manifest import Cohort, Entry, scan_manifest
from lobule.cohort.manifest.table import manifest_frame
from lobule.cohort.plausibility import pixel_size_problems
from lobule.commands.inputs import DEMO, ensure_demo
from lobule.commands.model_choice import model_chooser
from lobule.console import say, timed_progress
from lobule.data.tiling import TOLERANCE
from lobule.errors import UserError, listed
from lobule.files import digest, digest_files
from lobule.inference.chain import reads_annotations
from lobule.inference.job import COMMAND, PredictionJob, SlideJob
from lobule.inference.launching import launch, refuse_failures
from lobule.inference.measurements import MEASUREMENTS
from lobule.inference.predictions import Outputs
from lobule.inference.runs import SavedModel, SavedRun, open_run, training_pixel_size
from lobule.outputs import Output, claim_folder, folder_name, staging_folder
from lobule.settings import FoldChoice, Launcher, Masks, PredictSettings
from lobule.slides import SLIDE_SUFFIXES
from lobule.study import study_root
from lobule.tables import write_table
from lobule.tabular import outcome_run
from lobule.tasks.base import ImageTask, ShapeTask

MANIFEST = "cohort.csv"
MOST_STAGES = 10


def run(settings: PredictSettings) -> Path:
    """Predict a cohort or some images, and return the manifest of the predictions."""
    if folder := outcome_run(settings.run):
        from lobule.commands import predict_outcome

        return predict_outcome.run(folder, settings)
    runs = _chain(settings.run)
    _refuse_idle_settings(runs, settings)
    cohort, unusable = _cohort(settings)
    name = folder_name(
        file_stem(f"{cohort_name(cohort.path)}-{runs[-1].card.settings.name}"),
        cohort.path,
        *(each.path for each in runs),
    )
    out = Path(settings.out or study_root() / "predictions" / name)
    read_options = ReadOptions(settings.mpp, runs[0].card.icc, settings.masks.value)
    outputs = Outputs(True, settings.probabilities, settings.uncertainty)
    job = PredictionJob(out, read_options, outputs, settings.within, settings.flips, settings.device)
    if settings.uncertainty and settings.flips is None:
        # A patient who is predicted by one fold would otherwise seem certain.
        job = replace(job, flips=True)
    if (out / "cohort.csv").resolve() == cohort.path.resolve():
        raise UserError(f"out: the predictions' manifest would replace {cohort.path}. Choose another folder.")
    refuse_errors(missing_image_problems(cohort))
    inventory = image_inventory(cohort, read_options, study_root())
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
    synthetic = " (synthetic)" if inventory.synthetic else ""
    say(f"Results  {manifest}{synthetic}; beside it, {MEASUREMENTS} and GeoJSON files for QuPath")
    return manifest


def predict_cohort(
    runs: Sequence[SavedRun],
    inventory: Inventory,
    entries: Sequence[Entry],
    job: PredictionJob,
    choice: FoldChoice,
    launcher: Launcher,
    unusable: Sequence[str] = (),
    same_patients: bool | None = None,
) -> Path:
    """Bring the job's folder of predictions up to date for these rows, and return its manifest.

    If any slide failed, it raises once the others are done and listed there.

    Args:
        runs: The stages of the chain.
        choice: Which of a run's models predict a patient.
        unusable: The reasons why other rows of the manifest could not be read, to be reported with the failures.
    """
    choosers = [model_chooser(run, inventory, entries, choice, same_patients) for run in runs]
    with claim_folder(job.out, COMMAND):
        manifest = Output(job.out, "manifest")
        manifest.refuse_users_files([MANIFEST, MEASUREMENTS] if job.outputs.in_full else [MANIFEST])
        failures: dict[str, str] = {}
        slides = list(_slide_jobs(runs, choosers, inventory, entries, job, failures))
        due = job.due(slides)
        say(f"Slides   {len(due)} to predict, {len(slides) - len(due)} done earlier")
        with timed_progress("Predicting", sum(slide.pixels for slide in due)) as advance:
            failures |= launch(job, job.predict, due, launcher, advance)
        # A corrected slide can't be predicted again. It stays listed, but not as the work of these models.
        rows = [
            job.rows(slide._replace(models=()) if slide.entry.slide_id in failures else slide)
            for slide in slides
            if slide.entry.slide_id not in failures or job.is_corrected(slide)
        ]
        with staging_folder(job.out, COMMAND) as staged:
            write_table(staged / MANIFEST, manifest_frame(job.out / MANIFEST, [row for row, _ in rows]))
            if job.outputs.in_full and rows:
                write_table(
                    staged / MEASUREMENTS, pd.DataFrame([measured for _, measured in rows], dtype=object)
                )
            manifest.commit(staged)
    refuse_failures(failures, unusable, len(entries), "predicted", job.out / MANIFEST)
    return job.out / MANIFEST


def _slide_jobs(
    runs: Sequence[SavedRun],
    choosers: Sequence[Callable[[str], list[SavedModel]]],
    inventory: Inventory,
    entries: Sequence[Entry],
    job: PredictionJob,
    failures: dict[str, str],
) -> Iterator[SlideJob]:
    reviewed = job.reviewed and job.reviewed.to_json()
    recipe = version("lobule"), asdict(job.read_options), asdict(job.outputs), job.within, job.flips, reviewed
    reads_shapes = job.within or job.reviewed or reads_annotations([run.card for run in runs])
    code = [source for run in runs for source in run.card.task.source_digests]
    # The cores of a tissue microarray share their files.
    content_of = cache(digest_files)

    @cache
    def models_for(patient: str) -> tuple[tuple[tuple[Path, ...], ...], list[list[str]]]:
        """Each stage's models, as folders and as fingerprints."""
        stages = [choose(patient) for choose in choosers]
        folders = tuple(tuple(model.folder.absolute() for model in stage) for stage in stages)
        return folders, [[model.content for model in stage] for stage in stages]

    for entry in entries:
        if entry.slide_id in inventory.unreadable:
            failures[entry.slide_id] = inventory.unreadable[entry.slide_id]
            continue
        try:
            folders, contents = models_for(entry.patient_id)
            given = content_of(entry.annotations) if reads_shapes else None
        except (UserError, OSError) as error:
            failures[entry.slide_id] = str(error)
            continue
        facts = inventory.facts[entry.slide_id]
        fingerprint = digest(recipe, job.trained_mpp, contents, facts.inputs, entry.region, given, *code)
        yield SlideJob(entry, folders, fingerprint, pixels=facts.extent[2] * facts.extent[3])


def _chain(given: object) -> list[SavedRun]:
    paths = given if isinstance(given, list) else [given]
    if not 0 < len(paths) <= MOST_STAGES:
        raise UserError(f"run: give 1 to {MOST_STAGES} runs, as run=DIR or run=[A,B].")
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
    averaging = [each for each in runs if each.card.task.spec.averages]
    if settings.probabilities and not any(isinstance(each.card.task, ShapeTask) for each in averaging):
        raise UserError(
            f"probabilities=true writes maps, and {names} makes none. Leave it out: classes' probabilities are always "
            "written, as p_CLASS in cohort.csv or with each shape, and boxes have a `score`."
        )
    for name in ("flips", "uncertainty"):
        if getattr(settings, name) and not averaging:
            raise UserError(
                f"{name}=true averages scores, and those of {names} can't be averaged. Leave it out."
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
    """The slides to predict, and the reasons why any rows of their manifest can't be used."""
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
    by_depth = (["_".join(path.absolute().parts[-depth:]) for path in files] for depth in range(1, 9))
    for names in chain([[path.stem for path in files]], by_depth):
        if len(set(map(match_key, names))) == len(files):
            return names
    raise UserError(f"images: {listed(files, 3)} can't be told apart by name. List them in a manifest.")

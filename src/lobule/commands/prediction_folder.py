"""Bringing a folder of predictions up to date, for `predict` and `evaluate`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

from lobule.cohort.identifiers import match_key
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Entry
from lobule.cohort.manifest.writing import manifest_frame
from lobule.console import say, timed_progress
from lobule.digests import digest, digest_files
from lobule.errors import UserError, listed
from lobule.inference.chain import reads_annotations
from lobule.inference.job import COMMAND, Job, Order
from lobule.inference.runs import SavedRun
from lobule.inference.runtimes import choose_device
from lobule.inference.seen import Exposure, ask_if_same
from lobule.outputs import RECORDS, Output, claim_folder, staging_folder
from lobule.settings import FoldChoice, Launcher
from lobule.settings.launcher import Place
from lobule.tables import write_table

MANIFEST = "cohort.csv"
MOST_FAILURES_SHOWN = 40
SHARES_PER_WORKER, MOST_SLURM_JOBS = 4, 50


def predict_cohort(
    runs: Sequence[SavedRun],
    inventory: Inventory,
    entries: Sequence[Entry],
    job: Job,
    choice: FoldChoice,
    launcher: Launcher,
    unusable: Sequence[str] = (),
    same_patients: bool | None = None,
) -> Path:
    """Returns the manifest. If any slide failed, it raises once the others are done and listed there."""
    patients = sorted({entry.patient_id for entry in entries})
    exposures = [_exposure(run, inventory, patients, choice, same_patients) for run in runs]
    if same_patients is False:
        # A stranger is not given to the fold that held out someone with their id.
        runs = [replace(run, held_out_by={}) for run in runs]
    with claim_folder(job.out, COMMAND):
        manifest = Output(job.out, "manifest")
        manifest.refuse_users_files([MANIFEST])
        failures: dict[str, str] = {}
        orders = list(_orders(runs, exposures, inventory, entries, job, choice, failures))
        due = job.due(orders)
        say(f"Slides   {len(due)} to predict, {len(orders) - len(due)} done earlier")
        with timed_progress("Predicting", sum(order.pixels for order in due)) as advance:
            failures |= _launched(job, due, launcher, advance)
        rows = [job.row(order) for order in orders if order.entry.slide_id not in failures]
        with staging_folder(job.out, COMMAND) as staged:
            write_table(staged / MANIFEST, manifest_frame(job.out / MANIFEST, rows))
            manifest.commit(staged)
    if reasons := [*unusable, *(f"{slide}: {reason}" for slide, reason in sorted(failures.items()))]:
        lines = [f"  - {reason}" for reason in reasons[:MOST_FAILURES_SHOWN]]
        if len(reasons) > len(lines):
            lines.append(f"  and {len(reasons) - len(lines)} more.")
        raise UserError(
            f"{len(reasons)} of {len(entries) + len(unusable)} slides were not predicted. "
            f"The others are in {job.out / MANIFEST}.\n" + "\n".join(lines)
        )
    return job.out / MANIFEST


def _exposure(
    run: SavedRun, inventory: Inventory, patients: list[str], choice: FoldChoice, same_patients: bool | None
) -> dict[str, Exposure]:
    """Where only an id matches, a fold that held that id out is right either way. Without one, the user must say."""
    if choice == FoldChoice.any:
        return {patient: Exposure() for patient in patients}
    exposure = run.exposure(inventory, patients, same_patients)
    doubtful = {
        patient: each for patient, each in exposure.items() if each.possible and run.unexposed(each.certain)
    }
    if stuck := [name for name, each in doubtful.items() if not run.unexposed(each.certain | each.possible)]:
        remedy = (
            "use a run that has the fold which holds them out, or say same_patients=true to skip their slides"
        )
        raise ask_if_same(run.path, stuck, remedy)
    if doubtful:
        say(
            f"Patients {listed(doubtful, 5)}: {run.path} was trained on such ids, so the folds that held those out "
            "predict them. If they are other people, say same_patients=false."
        )
    return exposure


def _launched(
    job: Job, due: list[Order], launcher: Launcher, advance: Callable[[float], None]
) -> dict[str, str]:
    """Here, since one process fills a CPU; else in shares, one for each GPU or Slurm job."""
    if launcher.name == Place.local and not launcher.jobs and choose_device(job.device) == "cpu":
        return job.predict(due, advance)
    from lobule.jobs import run_calls, runs_here, settled

    launcher = settled(launcher, max(1, len(due)), job.device)
    if runs_here(launcher, len(due)):
        return job.predict(due, advance)
    workers = min(launcher.jobs or MOST_SLURM_JOBS, MOST_SLURM_JOBS)
    count = min(len(due), SHARES_PER_WORKER * workers)
    shares = [due[start::count] for start in range(count)]
    failures: dict[str, str] = {}
    calls = [partial(job.predict, share) for share in shares]
    for index, outcome in run_calls(calls, launcher, job.out / RECORDS / "jobs", job.device):
        advance(sum(order.pixels for order in shares[index]))
        if isinstance(outcome, Exception):
            outcome = {order.entry.slide_id: str(outcome) for order in job.due(shares[index])}
        failures |= outcome
    return failures


def _orders(
    runs: Sequence[SavedRun],
    exposures: list[dict[str, Exposure]],
    inventory: Inventory,
    entries: Sequence[Entry],
    job: Job,
    choice: FoldChoice,
    failures: dict[str, str],
) -> Iterator[Order]:
    reviewed = job.reviewed and job.reviewed.to_json()
    recipe = version("lobule"), asdict(job.reading), asdict(job.outputs), job.within, job.flips, reviewed
    reads_shapes = job.within or job.reviewed or reads_annotations([run.card for run in runs])
    # The cores of a tissue microarray share their files.
    content_of = cache(digest_files)

    @cache
    def models_for(patient: str) -> tuple[tuple[tuple[Path, ...], ...], list[list[str]]]:
        """Each link's models, as folders and as fingerprints."""
        key = int(digest(match_key(patient)), 16)
        links = [
            run.models_for(patient, exposure[patient], choice, key)
            for run, exposure in zip(runs, exposures, strict=True)
        ]
        folders = tuple(tuple(model.folder.absolute() for model in link) for link in links)
        return folders, [[model.content for model in link] for link in links]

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
        fingerprint = digest(recipe, job.trained_mpp, contents, facts.inputs, entry.region, given)
        yield Order(entry, folders, fingerprint, pixels=facts.extent[2] * facts.extent[3])

"""Bringing a folder of predictions up to date, for `predict` and `evaluate`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

from lobule.cohort.identifiers import match_key
from lobule.cohort.inventory import Inventory
from lobule.cohort.ledger import cohort_ledger
from lobule.cohort.manifest import Entry
from lobule.cohort.manifest.writing import manifest_frame
from lobule.console import say, timed_progress
from lobule.digests import digest, digest_files
from lobule.errors import UserError
from lobule.files import remove
from lobule.inference.card import fingerprints
from lobule.inference.job import STAGING, Job, Order
from lobule.inference.records import FOLDER, Record
from lobule.inference.runs import SavedRun
from lobule.inference.runtimes import choose_device
from lobule.settings import FoldChoice, Launcher
from lobule.settings.launcher import Place
from lobule.study import study_root
from lobule.tables import write_table
from lobule.tasks.base import ObjectTask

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
) -> Path:
    """Returns the manifest. If any slide failed, it raises once the others are done and listed there."""
    (job.out / FOLDER).mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(job.out / FOLDER / "lock", timeout=0).acquire()
    except Timeout:
        raise UserError(
            f"Another process is predicting into {job.out}. Wait, or choose another `out`."
        ) from None
    with lock:
        for leftover in [*job.out.glob(".partial-*"), *job.out.glob(f"{FOLDER}/.partial-*")]:
            remove(leftover)
        Record(job.out, "manifest").refuse_edited([MANIFEST])
        failures: dict[str, str] = {}
        orders = list(_orders(runs, inventory, entries, job, choice, failures))
        due = [order for order in orders if not job.record(order.entry).is_current(order.fingerprint)]
        say(f"Slides   {len(due)} to predict, {len(orders) - len(due)} done earlier")
        with timed_progress("Predicting", sum(order.pixels for order in due)) as advance:
            failures |= _launched(job, due, launcher, advance)
        rows = [job.row(order) for order in orders if order.entry.slide_id not in failures]
        with TemporaryDirectory(prefix=STAGING, dir=job.out) as staged:
            write_table(Path(staged, MANIFEST), manifest_frame(job.out / MANIFEST, rows))
            Record(job.out, "manifest").commit(Path(staged), "")
    if failures or unusable:
        lines = [
            f"\n  - {text}" for text in (*unusable, *(": ".join(pair) for pair in sorted(failures.items())))
        ]
        rest = f"\n  and {len(lines) - MOST_FAILURES_SHOWN} more." * (len(lines) > MOST_FAILURES_SHOWN)
        raise UserError(
            f"{len(lines)} of {len(entries) + len(unusable)} slides were not predicted. "
            f"The others are in {job.out / MANIFEST}."
            f"{''.join(lines[:MOST_FAILURES_SHOWN])}{rest}"
        )
    return job.out / MANIFEST


def _launched(
    job: Job, due: list[Order], launcher: Launcher, advance: Callable[[float], None]
) -> dict[str, str]:
    """Here, since one process fills a CPU; else in shares, one for each GPU or Slurm job."""
    if launcher.name == Place.local and not launcher.jobs and choose_device(job.device) == "cpu":
        return job.failures(due, advance)
    from lobule.jobs import run_calls, runs_here, settled

    launcher = settled(launcher, max(1, len(due)), job.device)
    if runs_here(launcher, len(due)):
        return job.failures(due, advance)
    count = min(
        len(due), SHARES_PER_WORKER * (launcher.jobs or MOST_SLURM_JOBS), MOST_SLURM_JOBS * SHARES_PER_WORKER
    )
    shares = [due[start::count] for start in range(count)]
    failures: dict[str, str] = {}
    calls = [partial(job.failures, share) for share in shares]
    for index, outcome in run_calls(calls, launcher, job.out / FOLDER / "jobs", job.device):
        advance(sum(order.pixels for order in shares[index]))
        if isinstance(outcome, Exception):
            left = [o for o in shares[index] if not job.record(o.entry).is_current(o.fingerprint)]
            outcome = {order.entry.slide_id: str(outcome) for order in left}
        failures |= outcome
    return failures


def _orders(
    runs: Sequence[SavedRun],
    inventory: Inventory,
    entries: Sequence[Entry],
    job: Job,
    choice: FoldChoice,
    failures: dict[str, str],
) -> Iterator[Order]:
    with cohort_ledger(inventory, study_root(), save=False) as (ledger, _):
        # Without a manifest the ids are only files' names, and no patients'.
        cohort_id = ledger.cohort_id if inventory.cohort.path.exists() else ""
    recipe: tuple = version("lobule"), asdict(job.reading), asdict(job.outputs), job.within, job.flips
    recipe += (job.reviewed and job.reviewed.to_json(),)
    reads_shapes = job.within or job.reviewed or any(isinstance(run.card.task, ObjectTask) for run in runs)
    chosen = {}
    for entry in entries:
        patient, facts = entry.patient_id, inventory.facts.get(entry.slide_id)
        try:
            if facts is None:
                raise UserError(inventory.unreadable[entry.slide_id])
            if patient not in chosen:
                prints, key = (
                    fingerprints(inventory, cohort_id, [patient]),
                    int(digest(match_key(patient)), 16),
                )
                chosen[patient] = [run.models_for(patient, prints, choice, key) for run in runs]
            given = digest_files(entry.annotations) if reads_shapes else None
        except (UserError, OSError) as error:
            failures[entry.slide_id] = str(error)
            continue
        contents = [[model.content for model in link] for link in chosen[patient]]
        yield Order(
            entry,
            tuple(tuple(model.folder.absolute() for model in link) for link in chosen[patient]),
            digest(recipe, contents, facts.inputs, entry.region, given),
            facts.extent[2] * facts.extent[3],
        )

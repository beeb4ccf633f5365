"""Sharing a cohort's slides among GPUs or Slurm jobs, and reporting those that failed."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from lobule.errors import UserError
from lobule.inference.predictor import choose_device
from lobule.jobs import run_calls, runs_here, settled
from lobule.outputs import RECORDS
from lobule.settings import Device, Launcher
from lobule.settings.training import LauncherName

MOST_FAILURES_SHOWN = 40
SHARES_PER_WORKER, MOST_SLURM_JOBS = 4, 50


class FolderJob(Protocol):
    """Work on slides, whose results are kept in the folder `out`. A slide has an `entry`, and a size in `pixels`."""

    out: Path
    device: Device

    def due(self, slides: Sequence[Any]) -> list[Any]:
        """The slides that are not done yet."""


def launch(
    job: FolderJob,
    work: Callable[..., dict[str, str]],
    due: Sequence[Any],
    launcher: Launcher,
    advance: Callable[[float], None],
) -> dict[str, str]:
    """Work in this process if that fills the CPU, or else in shares for each GPU or Slurm job.

    `work` takes some slides and optionally `advance`, and returns the reason for each slide id that failed.
    """
    if launcher.name == LauncherName.local and not launcher.jobs and choose_device(job.device) == "cpu":
        return work(due, advance)
    launcher = settled(launcher, max(1, len(due)), job.device)
    if runs_here(launcher, len(due)):
        return work(due, advance)
    workers = min(launcher.jobs or MOST_SLURM_JOBS, MOST_SLURM_JOBS)
    count = min(len(due), SHARES_PER_WORKER * workers)
    shares = [due[start::count] for start in range(count)]
    failures: dict[str, str] = {}
    calls = [partial(work, share) for share in shares]
    for index, outcome in run_calls(calls, launcher, job.out / RECORDS / "jobs", job.device):
        advance(sum(slide.pixels for slide in shares[index]))
        if isinstance(outcome, Exception):
            outcome = {slide.entry.slide_id: str(outcome) for slide in job.due(shares[index])}
        failures |= outcome
    return failures


def refuse_failures(
    failures: Mapping[str, str], unusable: Sequence[str], rows: int, verb: str, manifest: Path
) -> None:
    """Raise if any of the `rows` failed or any other was `unusable`. `verb` is "predicted" or "embedded"."""
    if reasons := [*unusable, *(f"{slide_id}: {reason}" for slide_id, reason in sorted(failures.items()))]:
        lines = [f"  - {reason}" for reason in reasons[:MOST_FAILURES_SHOWN]]
        if len(reasons) > len(lines):
            lines.append(f"  and {len(reasons) - len(lines)} more.")
        raise UserError(
            f"{len(reasons)} of {rows + len(unusable)} slides were not {verb}. The others are in {manifest}.\n"
            + "\n".join(lines)
        )

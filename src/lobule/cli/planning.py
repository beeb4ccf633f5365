"""From a command's arguments to its jobs: validated settings, each with the study that it will run in."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from lobule.cli.catalogue import COMMANDS
from lobule.cli.compose import compose_settings
from lobule.cli.overrides import jobs_for, override_for
from lobule.cli.unused import given_keys, refuse_unused
from lobule.commands.study_choice import DECIDING, anchor_paths, choose_study, holders_of, remember_study
from lobule.study import in_study, tracking_root, working_study


@dataclass(frozen=True)
class Job:
    """One run of a command."""

    command: str
    overrides: list[str]
    settings: Any
    study: Path

    def run(self) -> Any:
        # A study's own networks lie at its root, as they would be found by `python train.py`.
        sys.path += [folder for folder in {str(self.study), str(working_study())} if folder not in sys.path]
        if self.study != working_study():
            from lobule.console import say

            say(f"Study    {self.study}")
        with in_study(self.study):
            # Before the command, which may seal patients and then train for days.
            remember_study(tracking_root().resolve())
            return COMMANDS[self.command].run(self.settings)


def plan_jobs(
    command: str,
    arguments: list[str],
    multirun: bool = False,
    optional: Collection[str] = (),
    other_models: Sequence[str] = (),
    read_cohort: bool = True,
) -> list[Job]:
    """Validate every job before any runs, so that a mistake in the last isn't found hours in.

    A setting that no job would read is refused, unless its argument is among the `optional` ones, which are meant
    for whichever stage has a use for them, or one of a pipeline's `other_models` would read it.
    Without `read_cohort` no data is opened, and the jobs are only fit to be shown.
    """
    schema = COMMANDS[command].schema_for(arguments)
    lines = jobs_for(schema, arguments, multirun)
    required = jobs_for(schema, [text for text in arguments if text not in optional], multirun)
    keys = list(dict.fromkeys(key for line in required for key in given_keys(line)))

    def job_in(study: Path, line: list[str]) -> Job:
        with in_study(study):
            return Job(command, line, compose_settings(schema, line), study)

    def check(jobs: list[Job], read_cohort: bool) -> None:
        # A network's own settings mean nothing to another.
        shared = [text for text in lines[0] if not text.lstrip("+").startswith("model.network")]
        others = (job_in(jobs[0].study, [*shared, override_for("model", name)]) for name in other_models)
        with in_study(jobs[0].study):
            refuse_unused(command, keys, (job.settings for job in chain(jobs, others)), read_cohort)

    # First without opening any data, so that most mistakes are reported at once.
    jobs = [job_in(_likely_study(line), line) for line in lines]
    check(jobs, read_cohort=False)
    if not read_cohort:
        return jobs
    for number, job in enumerate(jobs):
        if (study := choose_study(job.settings)) != job.study:
            # Its conf/ may be another.
            jobs[number] = job_in(study, job.overrides)
    check(jobs, read_cohort=True)
    for job in jobs:
        if job.study != working_study():
            anchor_paths(job.settings, job.study)
    return jobs


def _likely_study(overrides: list[str]) -> Path:
    """The study that the named data lies in. Its conf/ is needed before the settings can be composed."""
    for key in DECIDING:
        if named := [text for text in overrides if text.startswith(f"{key}=") and text != f"{key}=null"]:
            path = Path(str(OverridesParser.create().parse_override(named[-1]).value()))
            return next(iter(holders_of(path)), working_study())
    return working_study()

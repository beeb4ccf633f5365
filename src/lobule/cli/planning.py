"""From a command's arguments to its jobs: validated settings, each with the study that it will run in."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from lobule.cli.catalogue import COMMANDS
from lobule.cli.compose import DEFAULT_CONFIG_NAME, Composition, compose
from lobule.cli.overrides import jobs_for, override_for
from lobule.cli.unused import given_keys, refuse_unused
from lobule.commands.study_choice import DATA_SETTINGS, anchor_paths, choose_study, studies_holding
from lobule.errors import UserError
from lobule.settings import AnalyseSettings, EvaluateSettings
from lobule.study import in_study, working_study


@dataclass(frozen=True)
class Job:
    """One run of a command, ready for `lobule.cli.main.run_job`."""

    command: str
    overrides: list[str]
    composition: Composition
    study: Path

    @property
    def settings(self) -> Any:
        return self.composition.settings


def plan_jobs(
    command: str,
    arguments: list[str],
    multirun: bool = False,
    config_name: str = DEFAULT_CONFIG_NAME,
    optional: Collection[str] = (),
    other_models: Sequence[str] = (),
    read_cohort: bool = True,
) -> list[Job]:
    """Validate every job before any runs, so that a mistake in the last isn't found hours in.

    A setting that no job would read is refused.

    Args:
        arguments: The `key=value` settings, as typed.
        multirun: Make a job of every combination of the listed values.
        config_name: The file in the study's conf/ to start from.
        optional: Those arguments that a pipeline gives to all its stages, and that may go unread.
        other_models: A pipeline's models. A setting is accepted if one of them would read it.
        read_cohort: If false, no data is opened, and the jobs are only fit to be shown.
    """
    # The schema may be that of an analysis in the data's study. Until it is known, any that names data will do.
    naming_data = [text for text in arguments if text.partition("=")[0] in DATA_SETTINGS]
    with in_study(_likely_study(jobs_for(EvaluateSettings, naming_data, multirun)[0])):
        schema = COMMANDS[command].schema_for(arguments)
    if schema is AnalyseSettings and config_name != DEFAULT_CONFIG_NAME:
        raise UserError("Give analysis=NAME on the command line, since it decides which settings there are.")
    lines = jobs_for(schema, arguments, multirun)
    required = jobs_for(schema, [text for text in arguments if text not in optional], multirun)
    keys = list(dict.fromkeys(key for line in required for key in given_keys(line)))

    def job_in(study: Path, line: list[str]) -> Job:
        with in_study(study):
            return Job(command, line, compose(COMMANDS[command].schema_for(line), line, config_name), study)

    def check(jobs: list[Job], read_cohort: bool) -> None:
        # One network's own settings mean nothing to another.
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
            # Compose again, with that study's conf/.
            jobs[number] = job_in(study, job.overrides)
    check(jobs, read_cohort=True)
    for job in jobs:
        if job.study != working_study():
            anchor_paths(job.settings, job.study)
    return jobs


def _likely_study(overrides: list[str]) -> Path:
    """The study that the named data lies in. Its conf/ is needed before the settings can be composed."""
    for key in DATA_SETTINGS:
        if named := [text for text in overrides if text.startswith(f"{key}=") and text != f"{key}=null"]:
            path = Path(str(OverridesParser.create().parse_override(named[-1]).value()))
            return next(iter(studies_holding(path)), working_study())
    return working_study()

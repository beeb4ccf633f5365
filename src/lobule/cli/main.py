"""`lobule COMMAND key=value ...`: read the command line, plan its jobs, and run each."""

import argparse
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lobule.cli.catalogue import COMMANDS
from lobule.cli.parser import build_parser, parse_arguments
from lobule.errors import UserError
from lobule.study import in_study, put_study_code_on_path, tracking_root, working_study
from lobule.tracking.secrets import redacted

if TYPE_CHECKING:
    from lobule.cli.planning import Job

# Exit statuses.
USER_ERROR, INTERRUPTED = 2, 130


def main(arguments: list[str] | None = None) -> int:
    """Run a command line, and return its exit status. A user's mistake is printed without a traceback."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        parser = build_parser(arguments)
        options, overrides = parse_arguments(parser, arguments)
        if options.command:
            _run_command(options, overrides)
        else:
            parser.print_help()
    except (UserError, OSError) as error:
        print(redacted(f"Error: {error}"), file=sys.stderr)
        return USER_ERROR
    except KeyboardInterrupt:
        print("Stopped. The same command carries on from here.", file=sys.stderr)
        return INTERRUPTED
    return 0


def run_job(job: "Job") -> Any:
    """Run a job in its study, and return what its command returns."""
    from lobule.commands.study_choice import remember_study
    from lobule.console import say

    if job.study != working_study():
        say(f"Study    {job.study}")
    with in_study(job.study):
        put_study_code_on_path()
        # Before the command, which may seal patients and then train for days.
        remember_study(tracking_root().resolve())
        return import_module(COMMANDS[job.command].module).run(job.settings)


def _run_command(options: argparse.Namespace, overrides: list[str]) -> None:
    jobs = _plan(options, overrides)
    for_slurm = {}
    for number, job in enumerate(jobs, 1):
        if len(jobs) > 1:
            _start_sweep_job(job, number, jobs)
        if options.cfg or options.info:
            _show(job, options)
            continue
        if options.inputs:
            _check_dvc_watches_inputs(job, options)
        if len(jobs) > 1 and job.command == "train" and job.settings.launcher.name == "slurm":
            for_slurm[number] = partial(run_job, job)
        else:
            run_job(job)
    if for_slurm:
        from lobule.jobs.running import run_together

        run_together(for_slurm)


def _plan(options: argparse.Namespace, overrides: list[str]) -> "list[Job]":
    # Hydra is imported only now, so that `--help` answers at once.
    from lobule.cli.overrides import Params, pipeline_params, section_params
    from lobule.cli.planning import plan_jobs

    params = Params([])
    if options.section:
        path = options.params or Path("params.yaml")
        params = section_params(path, options.section, COMMANDS[options.command].schema_for)
    elif options.params:
        params = pipeline_params(options.params, options.command)
    return plan_jobs(
        options.command,
        params.overrides + overrides,
        multirun=options.multirun,
        config_name=options.config_name.removesuffix(".yaml"),
        optional=set(params.optional) - set(overrides),
        other_models=params.models,
        read_cohort=not (options.cfg or options.info),
    )


def _start_sweep_job(job: "Job", number: int, sweep: "list[Job]") -> None:
    """Say which job of a sweep this is, and give it a folder that is named after the settings that vary."""
    from lobule.cohort.identifiers import file_stem

    varied = [text for text in job.overrides if any(text not in other.overrides for other in sweep)]
    print(f"\n# Job {number} of {len(sweep)}: {' '.join(varied)}", flush=True)
    # Tiles, and runs without an `out`, already get a folder for each set of settings.
    if job.command != "tiles" and (job.settings.out or job.command != "train"):
        name = file_stem("_".join(text.replace("=", "-") for text in varied))
        job.settings.out = str(Path(job.settings.out or "multirun") / name)


def _show(job: "Job", options: argparse.Namespace) -> None:
    from lobule.cli.showing import info_text, settings_text

    with in_study(job.study):
        if options.info:
            text = info_text(job.composition, options.info)
        else:
            text = settings_text(job.composition, options.package, options.resolve)
    print(redacted(text), end="")


def _check_dvc_watches_inputs(job: "Job", options: argparse.Namespace) -> None:
    from lobule.cli.overrides import file_settings
    from lobule.commands.inputs import prepare_study_files, refuse_unwatched

    if job.study != working_study():
        raise UserError(
            f"This stage's data belongs to the study {job.study}, whose splits DVC can't watch from here. Run "
            "the pipeline there, or put a manifest in this study and copy that study's splits/ beside its own."
        )
    if options.section:
        named = {key: getattr(job.settings, key) for key in file_settings(type(job.settings))}
        prepare_study_files(named, options.inputs)
    else:
        refuse_unwatched(job.settings, options.inputs)

"""`lobule COMMAND key=value ...`."""

import argparse
import sys
from pathlib import Path
from typing import Any

from lobule.cli.catalogue import COMMANDS
from lobule.cli.parser import build_parser
from lobule.errors import UserError
from lobule.study import working_study
from lobule.tracking.secrets import redacted

USER_ERROR, INTERRUPTED = 2, 130


def main(arguments: list[str] | None = None) -> int:
    parser = build_parser(sys.argv[1:] if arguments is None else arguments)
    # What argparse doesn't know is left over, so that flags and settings can come in any order.
    options, overrides = parser.parse_known_args(arguments)
    if not options.command:
        parser.print_help()
        return 0
    try:
        _run(options, overrides)
    except (UserError, OSError) as error:
        print(redacted(f"Error: {error}"), file=sys.stderr)
        return USER_ERROR
    except KeyboardInterrupt:
        print("Stopped. The same command carries on from here.", file=sys.stderr)
        return INTERRUPTED
    return 0


def _run(options: argparse.Namespace, overrides: list[str]) -> None:
    from lobule.cli.overrides import Params, pipeline_params, section_params
    from lobule.cli.planning import plan_jobs
    from lobule.settings_text import as_yaml

    params = Params([])
    if options.section:
        path = options.params or Path("params.yaml")
        params = section_params(path, options.section, COMMANDS[options.command].schema_for)
    elif options.params:
        params = pipeline_params(options.params, options.command)
    optional = set(params.optional) - set(overrides)
    jobs = plan_jobs(
        options.command,
        params.overrides + overrides,
        options.multirun,
        optional,
        params.models,
        read_cohort=not options.cfg,
    )
    queued = {}
    for number, job in enumerate(jobs, 1):
        settings = job.settings
        if len(jobs) > 1:
            varied = [text for text in job.overrides if any(text not in other.overrides for other in jobs)]
            print(f"\n# Job {number} of {len(jobs)}: {' '.join(varied)}", flush=True)
            # Tiles, and runs without an `out`, already get a folder for each set of settings.
            if options.command != "tiles" and (settings.out or options.command != "train"):
                settings.out = str(Path(settings.out or "multirun") / _folder_name(varied))
        if options.cfg:
            print(redacted(as_yaml(settings)), end="")
            continue
        if options.inputs:
            _check_watched(options, settings, job.study)
        if len(jobs) > 1 and options.command == "train" and settings.launcher.name == "slurm":
            queued[number] = job.run
        else:
            job.run()
    if queued:
        from lobule.jobs.running import run_together

        run_together(queued)


def _folder_name(varied: list[str]) -> str:
    from lobule.cohort.identifiers import file_stem

    return file_stem("_".join(text.replace("=", "-") for text in varied))


def _check_watched(options: argparse.Namespace, settings: Any, study: Path) -> None:
    from lobule.cli.overrides import typed_keys
    from lobule.commands.inputs import prepare_study_files, refuse_unwatched

    if study != working_study():
        raise UserError(
            f"This stage's data belongs to the study {study}, whose splits DVC can't watch from here. Run the "
            "pipeline there, or put a manifest in this study and copy that study's splits/ beside its own."
        )
    if options.section:
        prepare_study_files(
            {key: getattr(settings, key) for key in typed_keys(type(settings))}, options.inputs
        )
    else:
        refuse_unwatched(settings, options.inputs)

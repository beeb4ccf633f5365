"""`lobule COMMAND key=value ...`."""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

from lobule.cli.catalogue import COMMANDS
from lobule.cli.parser import build_parser
from lobule.errors import UserError
from lobule.study import study_root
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
    from lobule.cli.compose import compose_settings
    from lobule.cli.overrides import jobs_for
    from lobule.cli.params import overrides_from, section_overrides
    from lobule.settings_text import as_yaml

    command = COMMANDS[options.command]
    # A study's own networks lie at its root, as they would be found by `python train.py`.
    sys.path.append(str(study_root()))
    if options.section:
        params = options.params or Path("params.yaml")
        overrides = section_overrides(params, options.section, command.schema_for) + overrides
    elif options.params:
        overrides = overrides_from(options.params, options.command) + overrides
    schema = command.schema_for(overrides)
    jobs = jobs_for(schema, overrides, options.multirun)
    # All are validated first, so that a mistake in the last job isn't found hours in.
    all_settings: list[Any] = [compose_settings(schema, job) for job in jobs]
    queued = {}
    for number, (job, settings) in enumerate(zip(jobs, all_settings, strict=True), 1):
        if len(jobs) > 1:
            varied = [text for text in job if any(text not in other for other in jobs)]
            print(f"\n# Job {number} of {len(jobs)}: {' '.join(varied)}", flush=True)
            # Tiles, and runs without an `out`, already get a folder for each set of settings.
            if options.command != "tiles" and (settings.out or options.command != "train"):
                settings.out = str(Path(settings.out or "multirun") / _folder_name(varied))
        if options.cfg:
            print(redacted(as_yaml(settings)), end="")
            continue
        if options.inputs:
            _check_watched(options, schema, settings)
        if len(jobs) > 1 and options.command == "train" and settings.launcher.name == "slurm":
            queued[number] = partial(command.run, settings)
        else:
            command.run(settings)
    if queued:
        from lobule.jobs.sweep import run_together

        run_together(queued)


def _folder_name(varied: list[str]) -> str:
    from lobule.cohort.identifiers import file_stem

    return file_stem("_".join(text.replace("=", "-") for text in varied))


def _check_watched(options: argparse.Namespace, schema: type, settings: Any) -> None:
    from lobule.cli.overrides import typed_keys
    from lobule.commands.watched import prepare_study_files, refuse_unwatched

    if options.section:
        prepare_study_files({key: getattr(settings, key) for key in typed_keys(schema)}, options.inputs)
    else:
        refuse_unwatched(settings, options.inputs)

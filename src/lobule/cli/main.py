"""`lobule COMMAND key=value ...`."""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

from lobule.cli.catalogue import COMMANDS, analysis_help
from lobule.errors import UserError
from lobule.study import study_root
from lobule.tracking.secrets import redacted

USER_ERROR, INTERRUPTED = 2, 130


def main(arguments: list[str] | None = None) -> int:
    parser = _parser(sys.argv[1:] if arguments is None else arguments)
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
    from lobule.cli.overrides import jobs_for, typed_keys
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
    for number, (job, settings) in enumerate(zip(jobs, all_settings, strict=True)):
        if len(jobs) > 1:
            varied = [text for text in job if any(text not in other for other in jobs)]
            print(f"\n# Job {number + 1} of {len(jobs)}: {' '.join(varied)}", flush=True)
            # Tiles, and runs without an `out`, already get a folder for each set of settings.
            if options.command != "tiles" and (settings.out or options.command != "train"):
                settings.out = str(Path(settings.out or "multirun") / _folder_name(varied))
        if options.cfg:
            print(redacted(as_yaml(settings)), end="")
            continue
        if options.inputs and options.section:
            from lobule.commands.watched import prepare_study_files

            prepare_study_files({key: getattr(settings, key) for key in typed_keys(schema)}, options.inputs)
        elif options.inputs:
            from lobule.commands.watched import refuse_unwatched

            refuse_unwatched(settings, options.inputs)
        if len(jobs) > 1 and options.command == "train" and settings.launcher.name == "slurm":
            queued[number + 1] = partial(command.run, settings)
        else:
            command.run(settings)
    if queued:
        from lobule.jobs.sweep import run_together

        run_together(queued)


def _folder_name(varied: list[str]) -> str:
    from lobule.cohort.identifiers import file_stem

    return file_stem("_".join(text.replace("=", "-") for text in varied))


def _parser(arguments: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lobule",
        description="Train and evaluate the networks of breast histopathology, patient by patient.",
        epilog="Settings are Hydra overrides: key=value. `lobule COMMAND --help` lists the main ones.",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in COMMANDS.items():
        if name == "analyse" and name in arguments:
            command = analysis_help(arguments)
        lines = "".join(f"\n  {setting:30}{meaning}" for setting, meaning in command.settings.items())
        each = commands.add_parser(
            name,
            help=command.summary,
            usage=f"lobule {name} [key=value ...]",
            description=f"{command.summary}.\n\nmain settings:{lines}",
            epilog=f"example:\n  lobule {name} {command.example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        each.add_argument(
            "-m", "--multirun", action="store_true", help="run every combination, as in seed=0,1,2"
        )
        each.add_argument("-c", "--cfg", choices=["job"], help="print all settings and stop")
        each.add_argument(
            "--params", type=Path, metavar="FILE", help="also take settings from DVC's params.yaml"
        )
        each.add_argument("--section", metavar="NAME", help="take that section of it, as a study's stages do")
        each.add_argument("--inputs", type=Path, metavar="DIR", help="refuse a cohort with files outside DIR")
    return parser

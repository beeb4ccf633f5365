"""The command line's flags and help. Settings are left over, for Hydra."""

import argparse
from pathlib import Path

from lobule.analyses import analysis_names, load_analysis
from lobule.cli.catalogue import COMMANDS, analysis_named
from lobule.cli.help_pages import PAGES, HelpPage


def build_parser(arguments: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lobule",
        description="Train and evaluate the networks of breast histopathology, patient by patient.",
        epilog="Settings are Hydra overrides: key=value. `lobule COMMAND --help` lists the main ones.",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name in COMMANDS:
        page = _analysis_page(arguments) if name == "analyse" and name in arguments else PAGES[name]
        lines = "".join(f"\n  {setting:29} {meaning}" for setting, meaning in page.settings.items())
        each = commands.add_parser(
            name,
            help=page.summary,
            usage=f"lobule {name} [key=value ...]",
            description=f"{page.summary}.\n\nmain settings:{lines}",
            epilog=f"example:\n  lobule {name} {page.example}",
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


def _analysis_page(arguments: list[str]) -> HelpPage:
    """The settings of the analysis that is named, or else the list of analyses."""
    if (name := analysis_named(arguments)) in analysis_names():
        analysis = load_analysis(name)
        return HelpPage(_summary(name).rstrip("."), f"analysis={name} {analysis.EXAMPLE}", analysis.HELP)
    listing = {f"analysis={name}": _summary(name) for name in analysis_names()}
    return PAGES["analyse"]._replace(settings=listing | PAGES["analyse"].settings)


def _summary(analysis: str) -> str:
    return str(load_analysis(analysis).__doc__).splitlines()[0]

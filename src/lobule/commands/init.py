"""`lobule init`: start a study folder, or add a published study's pipeline to one."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from shutil import which

from lobule.console import say
from lobule.errors import UserError, listed
from lobule.files import write_text
from lobule.settings import InitSettings
from lobule.study import EXTENSIONS, shipped

TEMPLATE = Path(__file__).parent / "new_study"
CONFIG_HEADER = """\
# This study's own defaults. To change one, remove the # before it, and before the key that it is nested under.
# A line that stays a comment follows Lobule's default, also when a later release improves it.
# The values below are those of Lobule {version}. `lobule train --cfg job` prints the ones in force.

"""


def run(settings: InitSettings) -> Path:
    """Write the study's files, and return its folder. No file that is already there is replaced."""
    folder, files = Path(settings.out), _pipeline_files(settings.studies)
    is_adding = bool(files) and (folder / ".dvc").is_dir() and (folder / "train.py").is_file()
    if is_adding:
        if taken := [name for name in files if (folder / name).exists()]:
            raise UserError(f"studies: {folder} already has {listed(taken)}. Leave that study out.")
    else:
        files = _new_study_files() | files
        if taken := [name for name in (*files, ".dvc") if (folder / name).exists()]:
            raise UserError(f"out: {folder} already has {listed(taken)}. Start the study in a new folder.")
        if not which("git"):
            raise UserError("A study is kept under git, which is not installed. Install git and try again.")
    for name, text in files.items():
        write_text(folder / name, text)
    # Every pipeline depends on this folder, so git must keep it while it is empty.
    write_text(folder / EXTENSIONS / ".gitkeep", "")
    if not is_adding:
        _start_git_and_dvc(folder)
        with (folder / ".dvcignore").open("a", encoding="utf-8") as ignored:
            ignored.write("\n__pycache__/\n")
        write_text(folder / ".dvc" / "config", _text_of(TEMPLATE / "dvc_config"))
        say(
            f"Started a study in {folder}. Name your cohort in params.yaml, or keep the demo, and run `dvc repro`."
        )
    for name in settings.studies:
        say(f"Added {folder / 'studies' / name}. Run `dvc repro` in that folder.")
    if not settings.studies:
        say(f"To add a published study, run `lobule init studies=[NAME]` there: {listed(_published())}.")
    return folder


def _published() -> list[str]:
    return sorted(path.parent.name for path in shipped("studies").glob("*/dvc.yaml"))


def _pipeline_files(studies: list[str]) -> dict[str, str]:
    """The text of each file of these published studies, by its path in the study folder."""
    files, published = {}, _published()
    for study in studies:
        if study not in published:
            raise UserError(f"studies: there is no study '{study}'. Choose from: {listed(published)}.")
        for name in (f"studies/{study}/dvc.yaml", f"studies/{study}/params.yaml"):
            files[name] = _text_of(shipped(name))
        files[f"studies/{study}/inputs/.gitkeep"] = ""
    return files


def _new_study_files() -> dict[str, str]:
    return {
        **{name: _text_of(shipped(name)) for name in ("train.py", "dvc.yaml", "params.yaml")},
        ".gitignore": _text_of(TEMPLATE / "gitignore"),
        "conf/README.md": _conf_guide(),
        "conf/config.yaml": _commented_defaults(),
        "conf/experiment/longer.yaml": _text_of(TEMPLATE / "longer.yaml"),
        "mlruns/.gitkeep": "",
    }


def _commented_defaults() -> str:
    """Lobule's config.yaml as comments. A plain copy would hold the study to this release's defaults."""
    lines = _text_of(shipped("conf/config.yaml")).splitlines()
    commented = (f"# {line}" if line else "" for line in lines)
    return CONFIG_HEADER.format(version=version("lobule")) + "\n".join(commented) + "\n"


def _conf_guide() -> str:
    names = {
        group: ", ".join(f"`{file.stem}`" for file in sorted(shipped("conf").glob(f"{group}/*.yaml")))
        for group in ("model", "data", "experiment", "launcher")
    }
    return _text_of(TEMPLATE / "conf_guide.md").format(**names)


def _start_git_and_dvc(folder: Path) -> None:
    for command in (("git", "init"), (sys.executable, "-m", "dvc", "init")):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise UserError(f"`{' '.join(command)}` failed in {folder}: {done.stderr.strip()}")


def _text_of(path: Path) -> str:
    return path.read_text(encoding="utf-8")

"""`lobule init`."""

import subprocess
import sys
from pathlib import Path
from shutil import which

from lobule.console import say
from lobule.errors import UserError, listed
from lobule.files import write_text
from lobule.settings import InitSettings
from lobule.study import shipped

TEMPLATE = Path(__file__).parent / "new_study"


def run(settings: InitSettings) -> Path:
    folder = Path(settings.out)
    files = {name: shipped(name) for name in ("train.py", "dvc.yaml", "params.yaml")}
    files |= {".gitignore": TEMPLATE / "gitignore", "conf/experiment/longer.yaml": TEMPLATE / "longer.yaml"}
    studies = [path.parent for path in sorted(shipped("studies").glob("*/dvc.yaml"))]
    for study in studies:
        files |= {f"studies/{study.name}/{name}": study / name for name in ("dvc.yaml", "params.yaml")}
    if taken := [name for name in (*files, ".dvc") if (folder / name).exists()]:
        raise UserError(f"out: {folder} already has {listed(taken)}. Start the study in a new folder.")
    if not which("git"):
        raise UserError("A study is kept under git, which is not installed. Install git and try again.")
    for name, source in files.items():
        write_text(folder / name, source.read_text(encoding="utf-8"))
    for empty in ("mlruns", *(f"studies/{study.name}/inputs" for study in studies)):
        write_text(folder / empty / ".gitkeep", "")
    for command in (("git", "init"), (sys.executable, "-m", "dvc", "init")):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise UserError(f"`{' '.join(command)}` failed in {folder}: {done.stderr.strip()}")
    write_text(folder / ".dvc" / "config", (TEMPLATE / "dvc_config").read_text(encoding="utf-8"))
    say(
        f"Started a study in {folder}. Name your cohort in params.yaml, or keep the demo, and run `dvc repro` there."
    )
    return folder

"""Which code made a run."""

import subprocess
from importlib.metadata import version
from pathlib import Path
from shutil import which


def code_tags(root: Path) -> dict[str, str]:
    """The libraries that decide the numbers, and the study's git commit if it has one."""
    tags = {f"version.{name}": version(name) for name in ("lobule", "torch", "monai", "pytorch-lightning")}
    if which("git") and (commit := _git(root, "rev-parse", "--verify", "--quiet", "HEAD")):
        tags["mlflow.source.git.commit"] = commit
        tags["git.uncommitted_changes"] = str(bool(_git(root, "status", "--porcelain", "-uno"))).lower()
    return tags


def _git(root: Path, *arguments: str) -> str:
    return subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True).stdout.strip()

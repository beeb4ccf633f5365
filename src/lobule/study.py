"""The study folder: where splits, tiles, runs and the MLflow store lie.

A command works in the study that its data belongs to, which `lobule.commands.study_choice` finds.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# In the environment, so that worker processes and Slurm jobs are in the same study as their command.
CHOSEN_STUDY = "LOBULE_CHOSEN_STUDY"
LEDGERS = "splits/*/ledger.json"


def is_study(folder: Path) -> bool:
    """Whether the folder is under DVC or has splits."""
    return (folder / ".dvc").is_dir() or any(folder.glob(LEDGERS))


def study_around(place: Path) -> Path | None:
    """The nearest study from `place` upwards."""
    return next(filter(is_study, (place, *place.parents)), None)


def working_study() -> Path:
    """The study that the working folder lies in, or else the working folder."""
    return study_around(Path.cwd()) or Path.cwd()


def study_root() -> Path:
    """The study of the command that is running. Outside a command, that of the working folder."""
    return Path(os.environ.get(CHOSEN_STUDY) or working_study())


@contextmanager
def in_study(root: Path) -> Iterator[None]:
    """Make `root` the study of this process, and of those that it starts. The working folder stays as it is."""
    before = os.environ.get(CHOSEN_STUDY, "")
    os.environ[CHOSEN_STUDY] = str(root)
    try:
        yield
    finally:
        os.environ[CHOSEN_STUDY] = before


def recorded_path(text: str) -> Path:
    """A path from a run's config.yaml. If it is relative, it starts from somewhere in the run's study."""
    in_root, here = study_root() / text, Path(text)
    # Another study may well have a file of the same name.
    places = (here, in_root) if study_root() == working_study() else (in_root, here)
    return next(filter(Path.exists, places), in_root)


def tracking_root() -> Path:
    """The real study, even from the throwaway copy that `dvc exp run --temp` works in."""
    root = study_root()
    return Path(os.environ.get("DVC_ROOT") or root) if root == working_study() else root


def shipped(name: str) -> Path:
    """A file from the top of Lobule's repository. A wheel carries these inside the package."""
    package = Path(__file__).parent
    return package / "shipped" / name if (package / "shipped").is_dir() else package.parents[1] / name

"""The study folder: where splits, tiles, runs and the MLflow store lie."""

import os
from pathlib import Path


def study_around(place: Path) -> Path | None:
    """The nearest folder, from `place` upwards, that is under DVC or has splits."""
    for folder in (place, *place.parents):
        if (folder / ".dvc").is_dir() or any(folder.glob("splits/*/ledger.json")):
            return folder
    return None


def study_root() -> Path:
    return study_around(Path.cwd()) or Path.cwd()


def tracking_root() -> Path:
    """The real study, even from the throwaway copy that `dvc exp run --temp` works in."""
    return Path(os.environ.get("DVC_ROOT") or study_root())


def shipped(name: str) -> Path:
    """A file from the top of Lobule's repository. A wheel carries these inside the package."""
    package = Path(__file__).parent
    return package / "shipped" / name if (package / "shipped").is_dir() else package.parents[1] / name

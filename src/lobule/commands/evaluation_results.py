"""What scoring a network and scoring a tabular model have in common."""

from pathlib import Path

from lobule.cohort.inventory import Inventory
from lobule.cohort.splits import note_test_scoring
from lobule.files import digest
from lobule.settings import EvaluateSettings
from lobule.settings_text import plain
from lobule.study import study_root


def evaluation_folder(settings: EvaluateSettings, task: str, source: Path) -> Path:
    name = f"{task}-{settings.split.value}-{digest(plain(settings), str(source.resolve()))[:8]}"
    return Path(settings.out or study_root() / "evaluations" / name)


def log_test_scoring(inventory: Inventory, source: Path) -> str:
    """Returns the warning that goes with the results."""
    times = note_test_scoring(inventory, study_root(), str(source))
    return f"This is scoring number {times} of the study's test patients."

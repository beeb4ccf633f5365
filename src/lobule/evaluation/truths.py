"""What a run's patients were scored against, so that two runs are paired only where that is the same."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from lobule.errors import refuse_newer
from lobule.files import write_json

FORMAT_VERSION = 1
TRUTH_FILE, TALLIES_FILE = "truth.json", "tallies.npz"


@dataclass(frozen=True)
class Truths:
    patients: dict[str, str]
    """A fingerprint of each scored patient's annotations or labels."""
    tuned_on: int = 0
    """How many of them also chose the run's settings."""

    def save(self, path: Path) -> None:
        write_json(path, {"version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def load(cls, path: Path) -> "Truths":
        stored = json.loads(path.read_bytes())
        refuse_newer(path, stored.pop("version"), FORMAT_VERSION)
        return cls(**stored)

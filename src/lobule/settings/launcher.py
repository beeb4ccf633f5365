"""Where jobs run. conf/launcher says what each setting means."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from lobule.errors import UserError

Place = StrEnum("Place", ["local", "slurm"])


@dataclass
class Launcher:
    name: Place = Place.local
    jobs: int | None = None
    threads: int | None = None
    devices: int = 1

    partition: str | None = None
    account: str | None = None
    minutes: int = 240
    memory_gb: int = 32
    setup: list[str] = field(default_factory=list)
    sbatch: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for key in ("jobs", "threads", "devices", "minutes", "memory_gb"):
            if (value := getattr(self, key)) is not None and value < 1:
                raise UserError(f"launcher.{key} must be at least 1, not {value}.")

"""The settings of `lobule compare`."""

from dataclasses import dataclass

from lobule.settings.kinds import FileName


@dataclass
class CompareSettings:
    runs: list[FileName]
    # Taken as typed too, since it may hold a class's name, as in `f1/CD8+`.
    metric: FileName | None = None
    out: FileName | None = None

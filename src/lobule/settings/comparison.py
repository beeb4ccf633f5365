"""The settings of `lobule compare`."""

from dataclasses import dataclass

from lobule.settings.kinds import FileName


@dataclass
class CompareSettings:
    runs: list[FileName]
    out: FileName | None = None

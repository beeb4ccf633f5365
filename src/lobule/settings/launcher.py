"""Where jobs run. The defaults are in conf/launcher."""

from dataclasses import dataclass


@dataclass
class Launcher:
    name: str

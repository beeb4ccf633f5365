"""`lobule tiles`."""

from dataclasses import replace
from pathlib import Path

from lobule.commands.inputs import chosen_manifest
from lobule.settings import Settings
from lobule.training.preparation import prepare


def run(settings: Settings) -> dict[str, Path]:
    """Returns each patient's tile file."""
    prepared = prepare(chosen_manifest(settings), replace(settings, tiles=settings.out or settings.tiles))
    return {patient: tiles.path for patient, tiles in prepared.tiles.items()}

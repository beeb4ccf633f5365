"""`lobule tiles`: build the tiles that training samples from."""

from dataclasses import replace
from pathlib import Path

from lobule.commands.inputs import chosen_manifest
from lobule.settings import Settings
from lobule.training.preparation import prepare


def run(settings: Settings) -> dict[str, Path]:
    """Bring the tiles up to date, and return each patient's tile file."""
    prepared = prepare(chosen_manifest(settings), replace(settings, tiles=settings.out or settings.tiles))
    return {patient: tiles.path for patient, tiles in prepared.tiles.items()}

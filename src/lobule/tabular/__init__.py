"""Models that classify the rows of a table of measurements. Nothing here imports torch."""

from pathlib import Path


def outcome_run(run: object) -> Path | None:
    """The folder that the setting `run` names, if that is one run on a table or on bags."""
    first, *others = run if isinstance(run, list) and run else [run]
    folder = Path(str(first))
    return folder if first and not others and any(folder.glob("models/*/tabular.json")) else None

"""The demo's tables for tabular models, measured on its truth."""

from pathlib import Path

from lobule.console import say
from lobule.demo import ensure_manifest
from lobule.settings import Settings
from lobule.study import study_root
from lobule.tables import write_table


def demo_table(settings: Settings) -> tuple[Path, Path]:
    """The table and its manifest: the lobules for their `level`, and the patients' nuclei for any other target."""
    root = study_root()
    say("Measuring the synthetic demo's true annotations")
    if settings.target == "level":
        from lobule.analyses.involution import InvolutionSettings
        from lobule.analyses.involution.run import lobule_table

        name, table = "lobules", lobule_table(InvolutionSettings(analysis="involution"))
    else:
        from lobule.analyses.morphometry import SETTINGS
        from lobule.analyses.morphometry.run import run

        name, table = "patients", run(SETTINGS(analysis="morphometry")).patients
    write_table(path := root / ".lobule" / "demo_tables" / f"{name}.csv", table)
    return path, ensure_manifest(root / "data" / "demo", "cohort")

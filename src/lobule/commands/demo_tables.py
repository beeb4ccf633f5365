"""The demo's tables for tabular models, measured on its truth."""

from pathlib import Path

import pandas as pd

from lobule.console import say
from lobule.demo import ensure_manifest
from lobule.settings import Settings
from lobule.study import study_root
from lobule.tables import write_table


def demo_table(settings: Settings) -> tuple[Path, Path]:
    """The table and its manifest: the lobules for their `level`, and the patients' nuclei for any other target."""
    say("Measuring the synthetic demo's true annotations")
    name, measure = ("lobules", _lobules) if settings.target == "level" else ("patients", _patients)
    write_table(path := study_root() / ".lobule" / "demo_tables" / f"{name}.csv", measure())
    return path, ensure_manifest(study_root() / "data" / "demo", "cohort")


def _lobules() -> pd.DataFrame:
    from lobule.analyses.involution import InvolutionSettings
    from lobule.analyses.involution.run import lobule_table

    return lobule_table(InvolutionSettings(analysis="involution"))


def _patients() -> pd.DataFrame:
    from lobule.analyses.morphometry import MorphometrySettings
    from lobule.analyses.morphometry.survey import survey
    from lobule.analyses.slides import open_cohort

    settings = MorphometrySettings(analysis="morphometry")
    return survey(open_cohort(settings, "truth_nuclei"), settings).features.reset_index()

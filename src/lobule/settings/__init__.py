"""The typed schema of every command. The defaults of the cohort commands live in conf/."""

from lobule.settings.commands import (
    AnalyseSettings,
    ConvertSettings,
    EvaluateSettings,
    ExportSettings,
    ImportSettings,
    InitSettings,
    PredictSettings,
    SlideAnalysisSettings,
)
from lobule.settings.kinds import (
    PATCH_MULTIPLE,
    Boundary,
    Consensus,
    Device,
    FileName,
    FoldChoice,
    Masks,
    Side,
    SplitBy,
)
from lobule.settings.launcher import Launcher
from lobule.settings.training import Augmentation, LossSettings, ModelSettings, Settings, Splitting

__all__ = [
    "PATCH_MULTIPLE",
    "AnalyseSettings",
    "Augmentation",
    "Boundary",
    "Consensus",
    "ConvertSettings",
    "Device",
    "EvaluateSettings",
    "ExportSettings",
    "FileName",
    "FoldChoice",
    "ImportSettings",
    "InitSettings",
    "Launcher",
    "LossSettings",
    "Masks",
    "ModelSettings",
    "PredictSettings",
    "Settings",
    "Side",
    "SlideAnalysisSettings",
    "SplitBy",
    "Splitting",
]

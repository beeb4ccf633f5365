"""The commands: the module that runs each, and the schema of its settings."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from lobule.analyses import load_analysis
from lobule.settings import (
    AnalyseSettings,
    ConvertSettings,
    EvaluateSettings,
    ExportSettings,
    ImportSettings,
    InitSettings,
    PredictSettings,
    Settings,
)
from lobule.settings.commands import CompareSettings
from lobule.settings.tuning import TuneSettings


@dataclass(frozen=True)
class Command:
    module: str
    schema: type

    def schema_for(self, overrides: list[str]) -> type:
        """Each analysis has settings of its own."""
        name = analysis_named(overrides) if self.schema is AnalyseSettings else None
        return load_analysis(name).SETTINGS if name else self.schema

    def run(self, settings: Any) -> Any:
        return import_module(f"lobule.commands.{self.module}").run(settings)


COMMANDS = {
    "init": Command("init", InitSettings),
    "import": Command("import_cohort", ImportSettings),
    "check": Command("check", Settings),
    "convert": Command("convert", ConvertSettings),
    "split": Command("split", Settings),
    "tiles": Command("tiles", Settings),
    "train": Command("train", Settings),
    "tune": Command("tune", TuneSettings),
    "predict": Command("predict", PredictSettings),
    "evaluate": Command("evaluate", EvaluateSettings),
    "compare": Command("compare", CompareSettings),
    "analyse": Command("analyse", AnalyseSettings),
    "export": Command("export", ExportSettings),
}


def analysis_named(arguments: list[str]) -> str:
    named = [text.partition("=")[2].strip("'\"") for text in arguments if text.startswith("analysis=")]
    return named[-1] if named else ""

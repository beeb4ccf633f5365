"""The commands: the module that runs each, and the schema of its settings."""

from dataclasses import dataclass

from lobule.analyses import load_analysis
from lobule.settings import (
    AnalyseSettings,
    ConvertSettings,
    EmbedSettings,
    EvaluateSettings,
    ExportSettings,
    ImportSettings,
    InitSettings,
    MergeSettings,
    PredictSettings,
    ProposeSettings,
    Settings,
    ViewSettings,
)
from lobule.settings.commands import CompareSettings
from lobule.settings.tuning import TuneSettings


@dataclass(frozen=True)
class Command:
    """A command's module, which has `run(settings)` and is imported only to run it, and its settings' dataclass."""

    module: str
    schema: type

    def schema_for(self, overrides: list[str]) -> type:
        """The dataclass of the settings. For `analyse`, it is that of the analysis which the overrides name."""
        name = analysis_named(overrides) if self.schema is AnalyseSettings else None
        return load_analysis(name).SETTINGS if name else self.schema


COMMANDS = {
    "init": Command("lobule.commands.init", InitSettings),
    "import": Command("lobule.commands.import_cohort", ImportSettings),
    "check": Command("lobule.commands.check", Settings),
    "convert": Command("lobule.commands.convert", ConvertSettings),
    "split": Command("lobule.commands.split", Settings),
    "tiles": Command("lobule.commands.tiles", Settings),
    "embed": Command("lobule.commands.embed", EmbedSettings),
    "train": Command("lobule.commands.train", Settings),
    "tune": Command("lobule.commands.tune", TuneSettings),
    "predict": Command("lobule.commands.predict", PredictSettings),
    "evaluate": Command("lobule.commands.evaluate", EvaluateSettings),
    "compare": Command("lobule.commands.compare", CompareSettings),
    "analyse": Command("lobule.commands.analyse", AnalyseSettings),
    "view": Command("lobule.commands.view", ViewSettings),
    "propose": Command("lobule.commands.propose", ProposeSettings),
    "merge": Command("lobule.commands.merge", MergeSettings),
    "export": Command("lobule.commands.export", ExportSettings),
}


def analysis_named(arguments: list[str]) -> str:
    """The value of the last `analysis=`, or an empty text."""
    named = [text.partition("=")[2].strip("'\"") for text in arguments if text.startswith("analysis=")]
    return named[-1] if named else ""

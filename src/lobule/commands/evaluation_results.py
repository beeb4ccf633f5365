"""The results of `lobule evaluate`, for networks, tabular models and other tools alike."""

import json
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from lobule.cohort.splits import note_test_scoring
from lobule.commands.metrics_table import print_metrics
from lobule.console import say
from lobule.evaluation import Estimate
from lobule.files import digest
from lobule.outputs import writing_results
from lobule.report.document import TABLES, Section
from lobule.report.glossary import main_metric
from lobule.report.methods import metrics_sentence
from lobule.report.results import Page, Results, write_results
from lobule.report.sections import characteristics, patient_variables
from lobule.settings import EvaluateSettings, Side
from lobule.settings_text import plain
from lobule.study import study_root
from lobule.tables import write_table


def evaluation_folder(settings: EvaluateSettings, task: str, source: Path) -> Path:
    """`out`, or else a folder in the study that is named for these settings."""
    name = f"{task}-{settings.split.value}-{digest(plain(settings), str(source.resolve()))[:8]}"
    return Path(settings.out or study_root() / "evaluations" / name)


def write_evaluation(
    settings: EvaluateSettings,
    out: Path,
    source: Path,
    results: Results,
    who: str,
    truth: Path,
    warnings: Sequence[str] = (),
    predictions: pd.DataFrame | None = None,
) -> Path:
    """Write and print the results. Scoring the test patients is logged for the study.

    Args:
        source: The run, or the manifest of predictions, that was scored.
        who: The scored patients in a few words, such as "12 external patients".
        truth: The manifest or table with their labels.
        predictions: A tabular model's predicted rows.
    """
    inventory = results.inventory
    if settings.split == Side.test:
        times = note_test_scoring(inventory, study_root(), str(source))
        warnings = [f"This is scoring number {times} of the study's test patients.", *warnings]
    for warning in warnings:
        say(warning, style="yellow")
    variables = patient_variables(results.patients["patient_id"].tolist(), inventory.cohort, results.clinical)
    described = characteristics(variables)
    sections = (
        [Section("Patients", tables={f"{TABLES}/characteristics": described})] if len(described) else []
    )
    sections.append(Section("Methods", metrics_sentence(has_auc="auc" in results.metrics)))
    context = f"The truth is in {truth.name}. {_cross_validated(source, results) if settings.run else ''}"
    with writing_results(out, "evaluate") as staged:
        if predictions is not None:
            write_table(staged / "predictions.csv", predictions)
        write_results(staged, results, Page(f"{source.name} on {who}", context, sections, warnings=warnings))
    print_metrics(who, inventory.synthetic, results.headline, results.classes, results.metrics)
    say(f"Results  {out} (open report.html)")
    return out


def _cross_validated(run: Path, results: Results) -> str:
    """The run's own out-of-fold value of the main metric, as a sentence. A lone model's folder has none."""
    path, name = run / "metrics.json", main_metric(results.headline, results.metrics)
    stored = json.loads(path.read_bytes()).get(name) if path.is_file() else None
    return f"In the run's own cross-validation it was {Estimate(**stored).text}." if stored else ""

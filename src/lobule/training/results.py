"""The files that sum up a run, from its folds' tallies."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd
import yaml

from lobule.cohort.identifiers import match_key
from lobule.cohort.ledger import cohort_ledger
from lobule.cohort.patients import read_patients
from lobule.evaluation import Tallies, estimate
from lobule.evaluation.tallies import TRUTH_FILE, Truths
from lobule.files import digest, write_json, write_text
from lobule.report.sections import EXPERIMENT
from lobule.settings import Settings
from lobule.settings_text import plain
from lobule.study import study_root
from lobule.tables import read_table, write_table
from lobule.tracking.secrets import redacted
from lobule.training.learner import Learner, RunResults
from lobule.training.run_folder import RunFolder

# A rerun elsewhere has its own.
NOT_REPRODUCED = ("out", "name", "overwrite", "launcher", "device", "workers", "checkpoint_minutes")


def write_run_results(learner: Learner, run: RunFolder, tables: Mapping[str, pd.DataFrame]) -> RunResults:
    """Write the metrics, the joined predictions and the report of a run whose folds have all been scored."""
    settings, scorer = learner.settings, learner.scorer
    parts = {fold.name: Tallies.load(run.tallies(fold)) for fold in learner.folds}
    tallies = Tallies.joined(list(parts.values()))
    patients = sorted(set(tallies.patients.tolist()))
    fingerprints = {digest(learner.split.cohort_id, match_key(patient)) for patient in patients}
    with cohort_ledger(learner.inventory, study_root(), save=False) as (ledger, _):
        test_scorings = len(ledger.test_scorings)
    results = RunResults(
        run=run,
        tallies=tallies,
        inventory=learner.inventory,
        scorer=scorer,
        headline=learner.headline,
        classes=learner.classes,
        by_fold={name: estimate(part, scorer) for name, part in parts.items()},
        predictions={fold: read_table(run.manifest(fold)).frame for fold in learner.folds},
        experiment=experiment_text(settings),
        clinical=clinical_table(settings, learner.inventory.cohort.path),
        tuned_on=len(fingerprints.intersection(settings.tuned_on)),
        test_scorings=test_scorings,
    )
    with run.output("results").staging() as staged:
        Truths(learner.truths(patients), results.tuned_on).save(staged / TRUTH_FILE)
        write_text(staged / EXPERIMENT, results.experiment)
        for repeat in sorted({fold.repeat for fold in learner.folds}):
            rows = pd.concat(table for fold, table in results.predictions.items() if fold.repeat == repeat)
            name = learner.predictions_table + (f"_repeat_{repeat}" if repeat else "")
            order = list(learner.predictions_order)
            write_table(staged / "predictions" / f"{name}.csv", rows.sort_values(order, kind="stable"))
        for name, table in tables.items():
            write_table(staged / name, table)
        # For `dvc metrics diff`, which would list every class and interval of metrics.json.
        headline = {name: results.metrics[name].value for name in learner.headline if name in results.metrics}
        write_json(staged / "headline.json", headline)
        learner.write_report(staged, results)
    return results


def clinical_table(settings: Settings, manifest: Path) -> pd.DataFrame | None:
    """The `patients` table. The demo brings its own."""
    if settings.patients:
        return read_patients(settings.patients, settings.patient_column)
    is_demo, table = not settings.cohort and settings.data.name == "demo", manifest.with_name("patients.csv")
    return read_patients(table) if is_demo and table.exists() else None


def experiment_text(settings: Settings) -> str:
    """The settings as a Hydra experiment, from which `experiment=FILE` repeats the run."""
    kept = {key: value for key, value in plain(settings).items() if key not in NOT_REPRODUCED}
    return "# @package _global_\n" + redacted(yaml.safe_dump(kept, sort_keys=False, allow_unicode=True))

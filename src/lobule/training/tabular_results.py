"""The files that sum up a tabular run, from its folds' tallies and predictions."""

import json

import pandas as pd

from lobule.cohort.identifiers import match_key
from lobule.cohort.ledger import cohort_ledger
from lobule.cohort.splits import Fold
from lobule.digests import digest
from lobule.evaluation import Estimate, Tallies, estimate
from lobule.evaluation.files import by_patient, fold_table, write_metrics
from lobule.evaluation.truths import TALLIES_FILE, TRUTH_FILE, Truths
from lobule.files import write_text
from lobule.report.document import FIGURES, TABLES, Section, write_document
from lobule.report.glossary import optimism
from lobule.report.provenance import EXPERIMENT, reproduction_section, sealed_set_sentence
from lobule.report.scores import score_sections, score_sentence
from lobule.report.tabular_methods import tabular_methods_text
from lobule.settings import Settings
from lobule.study import study_root
from lobule.tables import read_table, write_table
from lobule.training.results import clinical_table, experiment_text
from lobule.training.run_folder import RECORD, RunFolder
from lobule.training.tabular_data import TabularData
from lobule.training.tabular_scoring import TabularScoring

RESULTS = (
    *("metrics.json", "report.html", "headline.csv", "patients.csv", "folds.csv"),
    *(EXPERIMENT, TALLIES_FILE, TRUTH_FILE, FIGURES, TABLES),
)


def write_tabular_results(
    data: TabularData, folds: list[Fold], run: RunFolder, settings: Settings
) -> dict[str, Estimate]:
    scoring, cohort = TabularScoring(data.classes), data.inventory.cohort
    parts = {fold.name: Tallies.load(run.tallies(fold)) for fold in folds}
    tallies = Tallies.joined(list(parts.values()))
    metrics = estimate(tallies, scoring.scorer)
    tallies.save(run.path / TALLIES_FILE)
    truths = _truths(data, set(tallies.patients), settings)
    truths.save(run.path / TRUTH_FILE)
    for repeat in sorted({fold.repeat for fold in folds}):
        rows = pd.concat(read_table(run.manifest(fold)).frame for fold in folds if fold.repeat == repeat)
        name = f"out_of_fold_repeat_{repeat}.csv" if repeat else "out_of_fold.csv"
        write_table(run.path / "predictions" / name, rows.sort_values("patient_id", kind="stable"))

    experiment, record = experiment_text(settings), json.loads((run.path / RECORD).read_bytes())
    write_text(run.path / EXPERIMENT, experiment)
    methods = tabular_methods_text(settings, data.split, record, len(truths.patients))
    clinical = clinical_table(settings, cohort.path)
    sections = [
        *score_sections(tallies, scoring.scorer, scoring, data.classes, cohort, clinical),
        _inputs(data),
        Section("Methods", f"{methods}\n\n{record.get('tuning', '')}"),
        reproduction_section(record, "table"),
        _details(parts, tallies, scoring),
        Section("All settings", code=experiment, folded=True),
    ]
    summary = (
        f"{score_sentence(tallies, metrics, scoring.headline)} It predicts {data.target} "
        f"({', '.join(data.classes)}) for {len(data.ids)} rows, each by a model that was not trained on its "
        f"patient. {_sealed_set(data)}"
    )
    title = f"{settings.model.name} on {data.split.cohort_name}"
    warnings = [optimism("this run", truths.tuned_on)] * bool(truths.tuned_on)
    write_document(run.path, title, data.inventory.synthetic, summary, sections, warnings)
    # Last, so that its presence means a finished run.
    write_metrics(run.path / "metrics.json", metrics)
    return metrics


def _truths(data: TabularData, scored: set[str], settings: Settings) -> Truths:
    """Features are left out, so that runs on other measurements of the same rows can be paired."""
    rows = data.ids.assign(label=[data.classes[index] for index in data.labels])
    patients = {
        str(patient): digest(sorted(theirs.drop(columns="patient_id").to_numpy().tolist()))
        for patient, theirs in rows[rows["patient_id"].isin(scored)].groupby("patient_id")
    }
    fingerprints = {digest(data.split.cohort_id, match_key(patient)) for patient in patients}
    return Truths(patients, len(fingerprints.intersection(settings.tuned_on)))


def _sealed_set(data: TabularData) -> str:
    sealed = len(data.split.repeats[0]) - len(data.split.development)
    with cohort_ledger(data.inventory, study_root(), save=False) as (ledger, _):
        return sealed_set_sentence(sealed, len(ledger.test_scorings))


def _inputs(data: TabularData) -> Section:
    columns = [(name, "feature", missing) for name, missing in data.values.isna().sum().items()]
    unused = [(name, f"not used: {reason}", None) for name, reason in data.unused.items()]
    table = pd.DataFrame([*unused, *columns], columns=["column", "role", "missing"]).astype(
        {"missing": "Int64"}
    )
    flow = pd.DataFrame(data.flow.items(), columns=["rows", "count"])
    return Section("Rows and features", tables={f"{TABLES}/rows": flow, f"{TABLES}/features": table})


def _details(parts: dict[str, Tallies], tallies: Tallies, scoring: TabularScoring) -> Section:
    folds = fold_table({fold: estimate(part, scoring.scorer) for fold, part in parts.items()})
    patients = by_patient(tallies, scoring.scorer)
    return Section(
        "Each fold and patient",
        tables={"folds": folds, "patients": patients},
        shown={
            "folds": folds[folds["metric"].isin(scoring.headline)],
            "patients": patients[["patient_id", "fold", "accuracy"]].sort_values("accuracy", kind="stable"),
        },
        folded=True,
    )

"""`lobule train` for a tabular model: the networks' splits, run folder, metrics and tracking, without torch."""

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from lobule.cohort.identifiers import file_stem
from lobule.cohort.splits import Fold
from lobule.console import say
from lobule.digests import digest
from lobule.errors import UserError, listed
from lobule.evaluation.flat import flat_metrics
from lobule.files import write_text
from lobule.settings import Settings
from lobule.settings_text import as_yaml, flattened, plain
from lobule.study import study_root, tracking_root
from lobule.tabular.estimator import build_estimator
from lobule.tracking import Tracker
from lobule.tracking.provenance import code_tags
from lobule.tracking.secrets import redacted
from lobule.training.results import note_optimism
from lobule.training.run_folder import CONFIG, RECORD, SPLITS, claim_run_folder, final_fold
from lobule.training.tabular_data import TabularData, prepare_table
from lobule.training.tabular_demo import demo_table
from lobule.training.tabular_fold import TabularFold
from lobule.training.tabular_results import RESULTS, write_tabular_results
from lobule.training.tabular_scoring import TabularScoring

# The other settings are the networks', and would only clutter MLflow.
PARAMETERS = ("table", "cohort", "out", "target", "seed", "folds", "repeats", "split_by", "split_seed")


def run(settings: Settings) -> Path:
    # A mistake in the model is reported before the table is read, or the demo measured.
    build_estimator(settings.model.network, settings.seed)
    data, settings = open_table(settings)
    folds, record = tabular_folds(data, settings), tabular_record(data, settings)
    say(
        f"Table    {len(data.ids)} rows of {data.ids['patient_id'].nunique()} patients"
        f"{' (synthetic)' * data.inventory.synthetic}; {data.values.shape[1]} features; "
        f"{data.target} is {listed(data.classes)}"
    )
    name, tags = f"{file_stem(settings.model.name)}-{record['fingerprint'][:8]}", record["tags"]
    path = Path(settings.out or study_root() / "runs" / data.split.cohort_name / name)
    tracker = Tracker(tracking_root(), data.split.cohort_name)
    with (
        claim_run_folder(path, record, settings.overwrite) as folder,
        tracker.run(folder.id, name, tags) as parent,
    ):
        write_text(path / CONFIG, redacted(as_yaml(settings)))
        data.split.write(path / SPLITS)
        model = {"name": settings.model.name, "task": "tabular", "network": settings.model.network}
        given = {key: value for key, value in plain(settings).items() if key in PARAMETERS}
        parent.log_params(flattened(given | {"model": model, "plan": record["plan"]}))
        for fold in folds:
            TabularFold(data, fold, settings).complete(folder, tracker, parent, tags)
        metrics = write_tabular_results(data, [fold for fold in folds if fold.held_out], folder, settings)
        parent.log_metrics(flat_metrics(metrics))
        note_optimism(path, parent)
        parent.log_results(path, (*RESULTS, CONFIG, SPLITS, RECORD))
    say(TabularScoring(data.classes).text(metrics))
    say(f"Results  {path} (open report.html)")
    return path


def open_table(settings: Settings) -> tuple[TabularData, Settings]:
    """The demo adds to the settings its own table of patients, which has their risk."""
    if settings.table:
        preset = study_root() / settings.data.manifest if settings.data.manifest else None
        manifest = Path(settings.cohort) if settings.cohort else preset
        return prepare_table(Path(settings.table), manifest, settings), settings
    if settings.cohort or settings.data.name != "demo":
        raise UserError(
            f"model={settings.model.name} learns from a table of measurements. Give table=FILE, such as the "
            "lobules.csv of analysis=involution or the patients.csv of analysis=morphometry."
        )
    table, manifest = demo_table(settings)
    settings = replace(settings, patients=settings.patients or str(manifest.with_name("patients.csv")))
    return prepare_table(table, manifest, settings), settings


def tabular_folds(data: TabularData, settings: Settings) -> list[Fold]:
    folds = [fold for fold in data.folds() if settings.only_fold in (None, fold.label)]
    if not folds:
        labels = dict.fromkeys(fold.label for fold in data.folds())
        raise UserError(f"only_fold: there is no fold '{settings.only_fold}'. Choose from: {listed(labels)}.")
    if poor := [fold.name for fold in folds if data.labels[data.rows_of(fold.training)].nunique() < 2]:
        raise UserError(
            f"The patients that {listed(poor)} would train on have fewer than two classes of {data.target}. "
            "Label more patients, or raise `folds`."
        )
    return [*folds, final_fold(data.split)] if settings.final else folds


def tabular_record(data: TabularData, settings: Settings) -> dict[str, Any]:
    rows = pd.concat([data.ids, data.values, data.labels], axis="columns").to_csv(index=False)
    tags = code_tags(tracking_root()) | {"version.scikit-learn": version("scikit-learn")}
    tags |= {"data_hash": digest(rows), "split_hash": data.split.fingerprint, "task": "tabular"}
    tags |= {"synthetic": str(data.inventory.synthetic).lower()}
    plan = {"task": "tabular", "target": data.target, "classes": data.classes, "features": list(data.values)}
    decisive = [tags[name] for name in ("data_hash", "split_hash", "version.lobule", "version.scikit-learn")]
    chosen = [settings.model.name, settings.model.network, settings.seed, settings.only_fold]
    return {"fingerprint": digest(decisive, chosen, plan), "plan": plan, "tags": tags}

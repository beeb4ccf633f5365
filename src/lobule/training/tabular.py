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
from lobule.evaluation import estimate
from lobule.evaluation.flat import flat_metrics
from lobule.files import write_text
from lobule.inference.card import fingerprints
from lobule.inference.runs import FINAL
from lobule.settings import Settings
from lobule.settings_text import as_yaml, flattened, plain
from lobule.study import study_root, tracking_root
from lobule.tables import write_table
from lobule.tabular.estimator import build_estimator
from lobule.tabular.model import TabularCard, TabularModel
from lobule.tracking import TrackedRun, Tracker
from lobule.tracking.provenance import code_tags
from lobule.training.results import note_optimism
from lobule.training.run_folder import CONFIG, RECORD, SPLITS, RunFolder, claim_run_folder
from lobule.training.tabular_data import TabularData, prepare_table
from lobule.training.tabular_demo import demo_table
from lobule.training.tabular_results import RESULTS, write_tabular_results
from lobule.training.tabular_scoring import TabularScoring

# The other settings are the networks', and would only clutter MLflow.
PARAMETERS = ("table", "cohort", "out", "target", "seed", "folds", "repeats", "split_by", "split_seed")


def run(settings: Settings) -> Path:
    estimator = build_estimator(settings.model.network, settings.seed)
    table, manifest = tabular_sources(settings)
    # The demo brings its own table of patients, which has their risk.
    if manifest and not (settings.table or settings.patients):
        settings = replace(settings, patients=str(manifest.with_name("patients.csv")))
    data = prepare_table(table, manifest, settings)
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
        write_text(path / CONFIG, as_yaml(settings))
        data.split.write(path / SPLITS)
        model = {"name": settings.model.name, "task": "tabular", "network": settings.model.network}
        given = {key: value for key, value in plain(settings).items() if key in PARAMETERS}
        parent.log_params(flattened(given | {"model": model, "plan": record["plan"]}))
        for fold in folds:
            key = digest(folder.id, fold.name)
            if _is_done(fold, folder) and tracker.is_finished(key):
                say(f"{fold.name}   finished earlier")
                continue
            with tracker.run(key, fold.name, tags, parent) as child:
                child.log_params({"model.name": settings.model.name, "fold": fold.name})
                run_tabular_fold(data, fold, tabular_card(data, fold, settings), estimator, folder, child)
        metrics = write_tabular_results(data, [fold for fold in folds if fold.held_out], folder, settings)
        parent.log_metrics(flat_metrics(metrics))
        note_optimism(path, parent)
        for result in (*RESULTS, CONFIG, SPLITS, RECORD):
            parent.log_artifact(path / result, result if (path / result).is_dir() else None)
    say(TabularScoring(data.classes).text(metrics))
    say(f"Results  {path} (open report.html)")
    return path


def tabular_sources(settings: Settings) -> tuple[Path, Path | None]:
    preset = settings.data.manifest and study_root() / settings.data.manifest
    if settings.table:
        return Path(settings.table), Path(settings.cohort) if settings.cohort else preset or None
    if settings.cohort or settings.data.name != "demo":
        raise UserError(
            f"model={settings.model.name} learns from a table of measurements. Give table=FILE, such as the "
            "lobules.csv of analysis=involution or the patients.csv of analysis=morphometry."
        )
    return demo_table(settings)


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
    return folds + [Fold(FINAL, FINAL, 0, tuple(data.split.development), ())] * settings.final


def tabular_record(data: TabularData, settings: Settings) -> dict[str, Any]:
    rows = pd.concat([data.ids, data.values, data.labels], axis="columns").to_csv(index=False)
    tags = code_tags(tracking_root()) | {"version.scikit-learn": version("scikit-learn")}
    tags |= {"data_hash": digest(rows), "split_hash": data.split.fingerprint, "task": "tabular"}
    tags |= {"synthetic": str(data.inventory.synthetic).lower()}
    plan = {"task": "tabular", "target": data.target, "classes": data.classes, "features": list(data.values)}
    decisive = [tags[name] for name in ("data_hash", "split_hash", "version.lobule", "version.scikit-learn")]
    chosen = [settings.model.name, settings.model.network, settings.seed, settings.only_fold]
    return {"fingerprint": digest(decisive, chosen, plan), "plan": plan, "tags": tags}


def tabular_card(data: TabularData, fold: Fold, settings: Settings) -> TabularCard:
    patients = set(data.ids.loc[data.rows_of(fold.training), "patient_id"])
    seen = fingerprints(data.inventory, data.split.cohort_id, patients)
    return TabularCard(settings.model.name, data.target, list(data.values), data.classes, seen)


def _is_done(fold: Fold, folder: RunFolder) -> bool:
    return folder.model(fold).exists() and (folder.tallies(fold).exists() or not fold.held_out)


def run_tabular_fold(
    data: TabularData, fold: Fold, card: TabularCard, estimator: Any, folder: RunFolder, child: TrackedRun
) -> None:
    training, held_out = data.rows_of(fold.training), data.rows_of(fold.held_out)
    model = TabularModel.fit(card, estimator, data.values.loc[training], data.labels[training].to_numpy())
    if not folder.model(fold).exists():
        model.save(folder.model(fold))
    child.log_artifact(folder.model(fold), "model")
    if not fold.held_out:
        say(f"{fold.name}   fitted on all patients outside the test set, and not scored")
        return
    scoring, ids = TabularScoring(data.classes), data.ids.loc[held_out].assign(fold=fold.label)
    rows, tallies = scoring.score(
        fold.name, ids, data.labels[held_out], model.predict(data.values.loc[held_out])
    )
    write_table(folder.manifest(fold), rows)
    tallies.save(folder.tallies(fold))
    metrics = estimate(tallies, scoring.scorer)
    child.log_metrics({name: metric.value for name, metric in metrics.items()})
    say(f"{fold.name}   accuracy {metrics['accuracy'].text}")

"""A cross-validated run: every fold in turn, tracked in MLflow, resumable at any point."""

import inspect
from pathlib import Path
from typing import Any

from lobule.cohort.identifiers import file_stem
from lobule.cohort.splits import Fold
from lobule.console import say
from lobule.digests import digest, digest_files
from lobule.errors import UserError, listed
from lobule.evaluation import Estimate, Tallies, estimate
from lobule.files import remove, write_text
from lobule.networks import build_network
from lobule.settings_text import as_yaml, flattened, plain
from lobule.study import study_root, tracking_root
from lobule.tracking import TrackedRun, Tracker
from lobule.tracking.provenance import code_tags
from lobule.training.engine import choose_device
from lobule.training.fold import fit_fold, score_fold
from lobule.training.preparation import Prepared
from lobule.training.results import write_results
from lobule.training.run_folder import RECORD, SUMMARIES, RunFolder, claim_run_folder
from lobule.training.schedule import Schedule

# These say where things are or how they run. What they point to is fingerprinted by content.
INCIDENTAL = {
    "cohort",
    "data",
    "out",
    "patients",
    "readers",
    "splits",
    "tiles",
    "device",
    "workers",
    "overwrite",
}
MOST_OVERLAYS_TRACKED = 50


def cross_validate(prepared: Prepared) -> tuple[Path, dict[str, Estimate]]:
    settings, split = prepared.settings, prepared.split
    folds = _folds_to_run(prepared)
    pixels = {patient: tiles.class_pixels.sum() for patient, tiles in prepared.tiles.items()}
    per_fold = sum(pixels.get(patient, 0) for fold in folds for patient in fold.training) / len(folds)
    schedule = Schedule.of(settings, per_fold, prepared.plan.patch)
    network = build_network(settings.model.network, prepared.task.outputs(prepared.plan))
    size = sum(parameter.numel() for parameter in network.parameters())
    device = choose_device(settings.device)
    say(
        f"Model    {settings.model.name}, {size / 1e6:.1f}M weights; "
        f"{len(folds)} × {schedule.steps} steps on {device}"
    )

    record = _record(prepared, schedule, Path(inspect.getfile(type(network))))
    name = f"{file_stem(settings.model.name)}-{record['fingerprint'][:8]}"
    path = Path(settings.out or study_root() / "runs" / split.cohort_name / name)
    tracker = Tracker(tracking_root(), split.cohort_name)
    tags = record["tags"]
    with (
        claim_run_folder(path, record, settings.overwrite) as run,
        tracker.run(run.id, name, tags) as parent,
    ):
        write_text(path / "config.yaml", as_yaml(settings))
        split.write(path / "splits.csv")
        parent.log_params(flattened(plain(settings) | {"plan": record["plan"], "steps": schedule.steps}))
        for fold in folds:
            key = digest(run.id, fold.name)
            if run.tallies(fold).exists() and run.model(fold).exists() and tracker.is_finished(key):
                say(f"{fold.name}   finished earlier")
                continue
            with tracker.run(key, fold.name, tags, parent) as child:
                _run_fold(prepared, fold, schedule, run, child)
        remove(path / "checkpoints")
        metrics = write_results(prepared, folds, run, record)
        parent.log_metrics(_flat_metrics(metrics))
        for summary in (*SUMMARIES, RECORD):
            parent.log_artifact(path / summary)
    return path, metrics


def _folds_to_run(prepared: Prepared) -> list[Fold]:
    folds = [fold for fold in prepared.split.folds() if prepared.labelled(fold.held_out)]
    only = prepared.settings.only_fold
    if chosen := [fold for fold in folds if only in (None, fold.label)]:
        return chosen
    raise UserError(
        f"only_fold: there is no fold '{only}'. Choose from: {listed(dict.fromkeys(fold.label for fold in folds))}."
    )


def _run_fold(prepared: Prepared, fold: Fold, schedule: Schedule, run: RunFolder, child: TrackedRun) -> None:
    def log_round(row: dict[str, float]) -> None:
        child.log_metrics({name: value for name, value in row.items() if name != "step"}, int(row["step"]))

    child.log_params({"model.name": prepared.settings.model.name, "fold": fold.name})
    if not run.model(fold).exists():
        remove(run.tallies(fold))
        fit_fold(prepared, fold, schedule, run, log_round)
    if not run.tallies(fold).exists():
        score_fold(prepared, fold, run)
    metrics = estimate(Tallies.load(run.tallies(fold)), prepared.task.scorer(prepared.plan.class_map))
    child.log_metrics({name: metric.value for name, metric in metrics.items()})
    for file in run.model(fold).iterdir():
        child.log_artifact(file, "model")
    for entry in prepared.pictured(fold)[:MOST_OVERLAYS_TRACKED]:
        child.log_artifact(run.overlay(fold, entry), "overlays")
    main = prepared.task.headline[0]
    say(f"{fold.name}   {main} {metrics[main].text}")


def _record(prepared: Prepared, schedule: Schedule, network_code: Path) -> dict[str, Any]:
    inventory, development = prepared.inventory, set(prepared.split.development)
    data = inventory.fingerprint(
        [entry for entry in inventory.cohort.entries if entry.patient_id in development]
    )
    tags = code_tags(tracking_root()) | {"data_hash": data, "split_hash": prepared.split.fingerprint}
    tags |= {"task": prepared.plan.task, "synthetic": str(inventory.synthetic).lower()}
    decisive = {key: value for key, value in plain(prepared.settings).items() if key not in INCIDENTAL}
    plan = prepared.plan.to_json()
    # A network's setting may name a file of weights.
    files = [Path(value) for value in prepared.settings.model.network.values() if isinstance(value, str)]
    decisive["files"] = digest_files(filter(Path.is_file, [network_code, *files]))
    fingerprint = digest(decisive, plan, schedule.steps, data, tags["split_hash"], tags["version.lobule"])
    return {"fingerprint": fingerprint, "plan": plan, "steps": schedule.steps, "tags": tags}


def _flat_metrics(metrics: dict[str, Estimate]) -> dict[str, float | None]:
    """`dice/duct` with `dice_low/duct` and `dice_high/duct`."""
    flat = {}
    for name, metric in metrics.items():
        base, slash, label = name.partition("/")
        for suffix, value in (("", metric.value), ("_low", metric.low), ("_high", metric.high)):
            flat[base + suffix + slash + label] = value
    return flat

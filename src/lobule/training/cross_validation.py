"""A cross-validated run: its folds sent to the launcher, tracked in MLflow, resumable at any point."""

import inspect
from pathlib import Path
from typing import Any

from lobule.cohort.identifiers import file_stem
from lobule.cohort.splits import Fold
from lobule.console import say
from lobule.digests import digest, digest_files
from lobule.errors import UserError, listed
from lobule.evaluation import Estimate
from lobule.evaluation.flat import flat_metrics
from lobule.files import remove, write_text
from lobule.inference.runtimes import choose_device
from lobule.jobs import runs_here
from lobule.networks import build_network
from lobule.settings import Device
from lobule.settings.launcher import Launcher, Place
from lobule.settings_text import as_yaml, flattened, plain
from lobule.study import study_root, tracking_root
from lobule.tracking import Tracker
from lobule.tracking.provenance import code_tags
from lobule.tracking.secrets import redacted
from lobule.training.fold_jobs import fetch_weights, fold_launcher
from lobule.training.fold_tracking import FoldTracking
from lobule.training.launching import complete_folds
from lobule.training.preparation import Prepared
from lobule.training.results import RESULT_FILES, RESULT_FOLDERS, note_optimism, write_results
from lobule.training.run_folder import CONFIG, INCIDENTAL, RECORD, SPLITS, claim_run_folder, final_fold
from lobule.training.schedule import Schedule, covered_pixels


def cross_validate(prepared: Prepared) -> tuple[Path, dict[str, Estimate]]:
    settings, split = prepared.settings, prepared.split
    folds = folds_to_run(prepared)
    pixels = {patient: covered_pixels(prepared.plan, tiles) for patient, tiles in prepared.tiles.items()}
    per_fold = sum(pixels.get(patient, 0) for fold in folds for patient in fold.training) / len(folds)
    schedule = Schedule.of(settings, per_fold, prepared.plan.patch)
    network = build_network(settings.model.network, prepared.task.outputs(prepared.plan))
    size = sum(parameter.numel() for parameter in network.parameters())
    to_fit = folds + [final_fold(split)] * settings.final
    launcher = fold_launcher(prepared, schedule, network, len(to_fit))
    say(
        f"Model    {settings.model.name}, {size / 1e6:.1f}M weights; "
        f"{len(to_fit)} × {schedule.steps} steps on {_place(launcher, settings.device)}"
    )

    record = run_record(prepared, schedule, Path(inspect.getfile(type(network))))
    name = f"{file_stem(settings.model.name)}-{record['fingerprint'][:8]}"
    path = Path(settings.out or study_root() / "runs" / split.cohort_name / name)
    tracker = Tracker(tracking_root(), split.cohort_name)
    tags = record["tags"]
    with (
        claim_run_folder(path, record, settings.overwrite) as run,
        tracker.run(run.id, name, tags) as parent,
    ):
        write_text(path / CONFIG, redacted(as_yaml(settings)))
        split.write(path / SPLITS)
        parent.log_params(flattened(plain(settings) | {"plan": record["plan"], "steps": schedule.steps}))
        if not runs_here(launcher, len(to_fit)) and not all(run.model(fold).exists() for fold in to_fit):
            fetch_weights(settings, network)
        tracking = FoldTracking(prepared, run, tracker, parent, tags)
        complete_folds(to_fit, schedule, launcher, tracking)
        remove(path / "checkpoints")
        metrics = write_results(prepared, folds, run, record)
        if tracking.outage:
            say(f"Results  {path} is complete, but not yet in MLflow")
            raise tracking.outage
        parent.log_metrics(flat_metrics(metrics))
        note_optimism(path, parent)
        parent.log_results(path, (*RESULT_FILES, *RESULT_FOLDERS, CONFIG, SPLITS, RECORD))
    return path, metrics


def _place(launcher: Launcher, device: Device) -> str:
    shared = f", each on {launcher.devices} devices" * (launcher.devices > 1)
    if launcher.name == Place.slurm:
        return f"Slurm{shared}"
    return choose_device(device) + f", {launcher.jobs} at once" * (launcher.jobs != 1) + shared


def folds_to_run(prepared: Prepared) -> list[Fold]:
    folds = [fold for fold in prepared.split.folds() if prepared.labelled(fold.held_out)]
    only = prepared.settings.only_fold
    if chosen := [fold for fold in folds if only in (None, fold.label)]:
        return chosen
    raise UserError(
        f"only_fold: there is no fold '{only}'. Choose from: {listed(dict.fromkeys(fold.label for fold in folds))}."
    )


def run_record(prepared: Prepared, schedule: Schedule, network_code: Path) -> dict[str, Any]:
    inventory, development = prepared.inventory, set(prepared.split.development)
    data = inventory.fingerprint(
        [entry for entry in inventory.cohort.entries if entry.patient_id in development]
    )
    tags = code_tags(tracking_root()) | {"data_hash": data, "split_hash": prepared.split.fingerprint}
    tags |= {"task": prepared.plan.task, "synthetic": str(inventory.synthetic).lower()}
    decisive = {key: value for key, value in plain(prepared.settings).items() if key not in INCIDENTAL}
    decisive["start"] = prepared.start_digest
    # Ranks draw other patches than one process does.
    decisive["devices"] = prepared.settings.launcher.devices
    plan = prepared.plan.to_json()
    # A network's setting may name a file of weights.
    named = flattened(prepared.settings.model.network).values()
    files = [Path(value) for value in named if isinstance(value, str)]
    decisive["files"] = digest_files(filter(Path.is_file, [network_code, *files]))
    fingerprint = digest(decisive, plan, schedule.steps, data, tags["split_hash"], tags["version.lobule"])
    return {"fingerprint": fingerprint, "plan": plan, "steps": schedule.steps, "tags": tags}

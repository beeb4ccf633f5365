"""The learner for networks: a fold is trained by Lightning on patches of tiles, and scored on whole slides."""

import inspect
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch

from lobule.cohort.splits import Fold, draw, strata
from lobule.data.sampling import UNCHANGED, PatchSampler
from lobule.errors import UserError
from lobule.evaluation import Scorer, Tallies
from lobule.evaluation.pairing import truth_fingerprints
from lobule.files import digest, digest_files, write_json
from lobule.inference.card import ONNX, ModelCard, fingerprints
from lobule.inference.export import export_onnx
from lobule.inference.model import Model, load_model
from lobule.inference.predictor import Predictor, choose_device
from lobule.jobs import settled
from lobule.jobs.worker import starts_quickly
from lobule.networks import build_network
from lobule.settings import Device, Launcher
from lobule.settings.training import LauncherName
from lobule.settings_text import flattened, plain
from lobule.study import tracking_root
from lobule.threads import usable_cores
from lobule.tracking.runs import code_tags
from lobule.training.learner import (
    FEWEST_PATIENTS_FOR_VALIDATION,
    HARDWARE,
    Learner,
    OnRound,
    Progress,
    RunResults,
)
from lobule.training.loader import MOST_LOADER_THREADS, Batches, feature_sampler, loader_count, seed_fold
from lobule.training.module import fit
from lobule.training.network_scoring import (
    predict_and_tally,
    score_saved_model,
    write_network_report,
)
from lobule.training.patch_module import PatchModule
from lobule.training.preparation import Prepared
from lobule.training.run_folder import INCIDENTAL, RunFolder
from lobule.training.schedule import Schedule
from lobule.training.starting import inherit, starting_model

# Under this many pixels a fold takes seconds, which is less than a new process needs for its imports.
FEWEST_PIXELS_FOR_NEW_PROCESSES = 2e6
# Roughly: the libraries and prediction; a weight with its gradient, moments and copies; a batch's activations.
JOB_BYTES, BYTES_PER_WEIGHT, BYTES_PER_PIXEL = 2e9, 40, 4000
# What a GPU must have free, beside a fold in training, for a second process to predict on it.
SCORING_GPU_BYTES = 8e9


class NetworkLearner(Learner[Model]):
    """Trains `settings.model.network` for its task, on a cohort that `prepare` has checked, split and tiled."""

    predictions_order = ("patient_id", "slide_id")
    trains_in_rounds = True

    def __init__(self, prepared: Prepared) -> None:
        self.prepared, self.settings = prepared, prepared.settings
        self.inventory, self.split, self.patients = prepared.inventory, prepared.split, set(prepared.tiles)
        self.task, self.plan = prepared.task, prepared.plan
        self.classes, self.headline = self.plan.class_map.names, self.task.headline
        scorable = (fold for fold in self.split.folds() if prepared.scored_on(fold.held_out))
        self.choose_folds(scorable)
        self.pixels = {
            patient: self.task.covered_pixels(self.plan, tiles) for patient, tiles in prepared.tiles.items()
        }
        network = self._network()
        # A mistake in `loss.function` is reported before any job is sent.
        self.task.loss(self.plan, self.settings.loss)
        self.weight_count = sum(weight.numel() for weight in network.parameters())
        self.record = self._record(Path(inspect.getfile(type(network))))

    @property
    def device(self) -> Device:
        return self.settings.device

    @property
    def schedule(self) -> Schedule:
        per_fold = fmean(sum(self.pixels.get(patient, 0) for patient in fold.training) for fold in self.folds)
        return Schedule.of(self.settings, per_fold, self.plan.patch)

    @property
    def steps(self) -> int:
        return self.schedule.steps

    @property
    def scorer(self) -> Scorer:
        return self.task.scorer(self.plan.class_map)

    @property
    def parameters(self) -> dict[str, Any]:
        return plain(self.settings) | {"plan": self.record["plan"], "steps": self.steps}

    def check(self) -> None:
        self._network()
        self.task.loss(self.plan, self.settings.loss)

    def can_score(self, patient: str) -> bool:
        return bool(self.prepared.scored_on([patient]))

    def count_classes(self, patients: Iterable[str]) -> int:
        class_map, kind = self.plan.class_map, self.task.label_kind
        entries = self.prepared.scored_on(patients)
        return len({name for entry in entries for name in self.inventory.classes(entry, class_map, kind)})

    def launcher(self, jobs: int) -> Launcher:
        settings, launcher = self.settings, self.settings.launcher
        if settings.batch_size % launcher.devices:
            raise UserError(
                f"batch_size={settings.batch_size} is shared among launcher.devices={launcher.devices}. "
                f"Make it a multiple of {launcher.devices}."
            )
        pixels = settings.batch_size * self.plan.patch**2
        is_brief = self.steps * pixels < FEWEST_PIXELS_FOR_NEW_PROCESSES
        if launcher.name == LauncherName.local and is_brief and not starts_quickly():
            launcher = replace(launcher, jobs=launcher.jobs or 1)
        memory = (
            JOB_BYTES + BYTES_PER_WEIGHT * self.weight_count + BYTES_PER_PIXEL * pixels / launcher.devices
        )
        return settled(launcher, jobs, settings.device, memory)

    def describe(self, launcher: Launcher, jobs: int) -> str:
        places = ["Slurm" if launcher.name == LauncherName.slurm else choose_device(self.device)]
        if launcher.name == LauncherName.local and launcher.jobs != 1:
            places.append(f"{launcher.jobs} at once")
        if launcher.devices > 1:
            places.append(f"each on {launcher.devices} devices")
        return (
            f"Model    {self.settings.model.name}, {self.weight_count / 1e6:.1f}M weights; "
            f"{jobs} × {self.steps} steps on {', '.join(places)}"
        )

    def download(self) -> None:
        model = self.settings.model
        if self.settings.start_from or not hasattr(network := self._network(), "load_pretrained"):
            return
        network.load_pretrained()
        if not (model.mean and model.std) and hasattr(network, "normalisation"):
            # It raises for weights that don't state theirs, which is better heard before any job is sent.
            network.normalisation()

    def fit(self, fold: Fold, work: Path, on_round: OnRound) -> Model:
        module, device = self.module(fold), choose_device(self.device)

        def interim_score() -> float:
            # The patients that a trial is scored on may stop it. They choose no checkpoint or threshold.
            patches = module.validation_batches or self._unaugmented(self._scorable(fold.held_out))
            return module.interim_score(patches) if patches else math.nan

        module.on_round = lambda curves: on_round(Progress(curves, interim_score))
        fit(module, device, fold.name, work / "last.ckpt")
        write_json(work / HARDWARE, module.hardware(device))
        model, validation = module.chosen_model(), self.prepared.scored_on(self.set_aside(fold)[1])
        if self.task.tunes_on_slides and validation and self.settings.threshold is None:
            with TemporaryDirectory() as scratch:
                tallies = predict_and_tally(
                    self.prepared, fold, self._predictor(model), validation, Path(scratch)
                )
            model.card.thresholds = self.task.best_thresholds(tallies)
        return model.cpu()

    def set_aside(self, fold: Fold) -> tuple[list[str], list[str]]:
        """The fold's annotated training patients, as those to train on and those to validate on."""
        patients = [patient for patient in fold.training if patient in self.patients]
        candidates = strata(self.inventory.cohort.only(self._scorable(patients)))
        enough = len(candidates) >= FEWEST_PATIENTS_FOR_VALIDATION
        count = round(self.settings.set_aside * len(candidates)) if enough else 0
        validation = draw(candidates, count, ("validation", fold.name))
        return [patient for patient in patients if patient not in validation], sorted(validation)

    def module(self, fold: Fold) -> PatchModule:
        """A fold's untrained model with its batches."""
        settings, device = self.settings, choose_device(self.device)
        seed = seed_fold(settings.seed, fold.name)
        model, (train, validation) = self._new_model(fold), self.set_aside(fold)
        tiles = [self.prepared.tiles[patient] for patient in train]
        sampler: Any = PatchSampler(
            tiles, self.plan.patch, settings.augment, True, self.task.placing(self.plan)
        )
        if getattr(model.network, "is_frozen", False):
            sampler = feature_sampler(model, tiles, settings, device)
        batches, workers = Batches(sampler, settings.batch_size, seed), loader_count(settings, device)
        return PatchModule(model, settings, self.schedule, batches, self._unaugmented(validation), workers)

    def export(self, saved: Path) -> None:
        # A network that doesn't translate to ONNX is run by PyTorch.
        with suppress(UserError):
            export_onnx(load_model(saved), saved / ONNX)

    def score(self, fold: Fold, fitted: Model, scratch: Path) -> Tallies:
        return predict_and_tally(
            self.prepared, fold, self._predictor(fitted), self.prepared.scored_on(fold.held_out), scratch
        )

    def score_saved(self, fold: Fold, fitted: Model | None, run: RunFolder, staged: Path) -> Tallies:
        return score_saved_model(self.prepared, fold, run, staged)

    def spare_cores(self, launcher: Launcher) -> int:
        on_gpu = choose_device(self.device) == "cuda"
        busy = (1 + MOST_LOADER_THREADS) * launcher.devices if on_gpu else launcher.threads or 1
        return max(0, usable_cores() - busy)

    def has_room_to_score(self) -> bool:
        # PyTorch still holds on to the memory that training needed.
        return choose_device(self.device) == "cpu" or torch.cuda.mem_get_info()[0] > SCORING_GPU_BYTES

    def truths(self, patients: Sequence[str]) -> dict[str, str]:
        return truth_fingerprints(self.inventory, self.prepared.scored_on(patients), self.task.has_shapes)

    def write_report(self, staged: Path, results: RunResults) -> None:
        write_network_report(self.prepared, self.record, staged, results)

    def _network(self) -> Any:
        return build_network(self.settings.model.network, self.task.outputs(self.plan))

    def _record(self, network_code: Path) -> dict[str, Any]:
        settings, inventory, development = self.settings, self.inventory, set(self.split.development)
        data = inventory.fingerprint([e for e in inventory.cohort.entries if e.patient_id in development])
        tags = code_tags(tracking_root()) | {"data_hash": data, "split_hash": self.split.fingerprint}
        tags |= {"task": self.plan.task, "synthetic": str(inventory.synthetic).lower()}
        decisive = {key: value for key, value in plain(settings).items() if key not in INCIDENTAL}
        decisive["start"] = self.prepared.start_digest
        # Ranks draw other patches than one process does.
        decisive["devices"] = settings.launcher.devices
        decisive["files"] = digest_files(
            filter(Path.is_file, [network_code, *_files_named_in(settings.model.network)])
        )
        decisive["task"] = self.task.source_digests
        plan = self.plan.to_json()
        fingerprint = digest(decisive, plan, self.steps, data, tags["split_hash"], tags["version.lobule"])
        return {"fingerprint": fingerprint, "plan": plan, "steps": self.steps, "tags": tags}

    def _new_model(self, fold: Fold) -> Model:
        settings, patients = self.settings, [patient for patient in fold.training if patient in self.patients]
        seen = fingerprints(self.inventory, self.split.cohort_id, patients)
        thresholds = self.task.thresholds(settings.threshold)
        model = Model(
            ModelCard(settings.model, self.plan, settings.icc, thresholds, seen, self._shares(patients))
        )
        if settings.start_from:
            inherit(model, starting_model(self.prepared, fold))
        else:
            model.load_pretrained()
        return model

    def _shares(self, patients: list[str]) -> dict[str, float]:
        """Each class's share of these patients' labels, if the task counts them."""
        tiles = [self.prepared.tiles[patient] for patient in patients]
        amounts = self.task.class_amounts(
            self.plan, self.inventory, self.prepared.trained_on(patients), tiles
        )
        if amounts is None:
            return {}
        return dict(zip(self.plan.class_map.names, (amounts / max(1, amounts.sum())).tolist(), strict=True))

    def _scorable(self, patients: Iterable[str]) -> list[str]:
        return [patient for patient in patients if self.prepared.can_validate(patient)]

    def _unaugmented(self, patients: Iterable[str]) -> Batches | None:
        """Plain patches from all over these patients' reviewed tissue, if they have any."""
        tiles = [self.prepared.tiles[patient] for patient in patients]
        if not any(each.class_pixels.any() for each in tiles):
            return None
        placing = self.task.placing(self.plan)
        sampler = PatchSampler(
            tiles, self.plan.patch, UNCHANGED, False, placing and placing._replace(largest=1)
        )
        return Batches(sampler, self.settings.batch_size, (0,))

    def _predictor(self, model: Model) -> Predictor:
        return Predictor([(model.card, model.to(choose_device(self.device)).runtime())])


def _files_named_in(network: dict[str, Any]) -> list[Path]:
    """A network's settings may name a file of weights, with timm's config.json beside it, or a folder of both."""
    files: list[Path] = []
    for value in (value for value in flattened(network).values() if isinstance(value, str)):
        if value.startswith("local-dir:"):
            files += sorted(Path(value.removeprefix("local-dir:")).glob("*"))
        elif Path(value).is_file():
            files += [Path(value), Path(value).with_name("config.json")]
    return files

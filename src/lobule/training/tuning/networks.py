"""Networks as a problem to search. Every trial samples the same tiles."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean

from torch import nn

from lobule.cohort.splits import Fold
from lobule.console import say
from lobule.errors import UserError
from lobule.evaluation import Estimate, Scorer, Tallies
from lobule.files import remove
from lobule.inference.predictor import Predictor
from lobule.inference.runtimes import choose_device, in_turn
from lobule.networks import build_network
from lobule.settings import Launcher, Settings
from lobule.settings.launcher import Place
from lobule.tasks.base import placing_of
from lobule.tiles.sampling import UNCHANGED, PatchSampler
from lobule.training.cross_validation import folds_to_run, run_record
from lobule.training.engine import fit
from lobule.training.fold import fold_module
from lobule.training.fold_jobs import fetch_weights, fold_launcher
from lobule.training.fold_scoring import predicted_tallies
from lobule.training.fold_tracking import FoldTracking
from lobule.training.launching import complete_folds
from lobule.training.module import Batches
from lobule.training.preparation import Prepared
from lobule.training.results import RESULT_FILES, RESULT_FOLDERS, write_results
from lobule.training.schedule import Schedule, covered_pixels
from lobule.training.tuning.interim import interim_score
from lobule.training.tuning.problem import NestedRun, Watcher
from lobule.training.tuning.space import Space, values_text, with_values

# The settings that decide which pretrained weights a network loads.
WEIGHTS_KEYS = ("model.network.encoder", "model.network.weights")


class NetworkProblem:
    results: tuple[str, ...] = (*RESULT_FILES, *RESULT_FOLDERS)

    def __init__(self, prepared: Prepared) -> None:
        self.prepared, self.settings = prepared, prepared.settings
        self.inventory, self.split = prepared.inventory, prepared.split
        self.folds, self.labelled = folds_to_run(prepared), set(prepared.tiles)
        self.classes: Sequence[str] = prepared.plan.class_map.names
        self.headline = prepared.task.headline
        self.pixels = {name: covered_pixels(prepared.plan, tiles) for name, tiles in prepared.tiles.items()}
        code = Path(inspect.getfile(type(self._network(self.settings))))
        self.record = run_record(prepared, self._schedule(self.settings, self.folds), code)

    @property
    def scorer(self) -> Scorer:
        return self.prepared.task.scorer(self.prepared.plan.class_map)

    def check(self, settings: Settings) -> None:
        self._network(settings)

    def count_classes(self, patients: tuple[str, ...]) -> int:
        class_map, kind = self.prepared.plan.class_map, self.prepared.task.label_kind
        entries = self.prepared.labelled(patients)
        return len({name for entry in entries for name in self.inventory.classes(entry, class_map, kind)})

    def launcher(self, trials: int, space: Space) -> Launcher:
        network = self._network(self.settings)
        fetch_weights(self.settings, network)
        if self.settings.launcher.name == Place.slurm:
            self._fetch_other_encoders(space)
        return fold_launcher(self.prepared, self._schedule(self.settings, self.folds), network, trials)

    def steps(self, settings: Settings, folds: Sequence[Fold]) -> int:
        return self._schedule(settings, folds).steps

    def tally(
        self, settings: Settings, folds: Sequence[Fold], fold: Fold, scratch: Path, watch: Watcher | None
    ) -> Tallies:
        prepared, device = replace(self.prepared, settings=settings), choose_device(settings.device)

        def on_round(row: dict[str, float]) -> None:
            if watch and patches:
                watch(int(row["step"]), partial(interim_score, module, patches))

        module = fold_module(prepared, fold, self._schedule(settings, folds), on_round)
        # The patients that the trial is scored on may stop it. They choose no checkpoint or threshold.
        patches = module.validation or (self._held_out_patches(fold, settings.batch_size) if watch else None)
        fit(module, device, fold.name, scratch / "weights.ckpt")
        model = module.chosen_model()
        predictor = Predictor([(model.card, in_turn(model.to(device).batch_scores))])
        return predicted_tallies(
            prepared, fold, predictor, prepared.labelled(fold.held_out), scratch, lambda *_: None
        )

    def complete(self, run: NestedRun) -> dict[str, Estimate]:
        outages = []
        for fold, settings in run.winners.items():
            prepared = replace(self.prepared, settings=settings)
            schedule = self._schedule(settings, self.folds)
            tracking = FoldTracking(prepared, run.folder, run.tracker, run.parent, run.record["tags"])
            complete_folds(
                [fold], schedule, fold_launcher(prepared, schedule, self._network(settings), 1), tracking
            )
            outages.append(tracking.outage)
        remove(run.folder.path / "checkpoints")
        metrics = write_results(
            replace(self.prepared, settings=run.settings), self.folds, run.folder, run.record
        )
        if outage := next(filter(None, outages), None):
            raise outage
        return metrics

    def _fetch_other_encoders(self, space: Space) -> None:
        """Nodes have no internet. A choice that can't be loaded fails only its own trials."""
        choices = {key: space[key].choices for key in WEIGHTS_KEYS if key in space}
        for chosen in product(*choices.values()) if choices else ():
            values = dict(zip(choices, chosen, strict=True))
            settings = with_values(self.settings, values)
            try:
                fetch_weights(settings, self._network(settings))
            except UserError as error:
                say(f"Warning  Trials with {values_text(values)} will fail. {error}", style="yellow")

    def _network(self, settings: Settings) -> nn.Module:
        return build_network(settings.model.network, self.prepared.task.outputs(self.prepared.plan))

    def _schedule(self, settings: Settings, folds: Sequence[Fold]) -> Schedule:
        per_fold = fmean(sum(self.pixels.get(patient, 0) for patient in fold.training) for fold in folds)
        return Schedule.of(settings, per_fold, self.prepared.plan.patch)

    def _held_out_patches(self, fold: Fold, batch_size: int) -> Batches | None:
        tiles = [self.prepared.tiles[patient] for patient in fold.held_out if patient in self.labelled]
        if not any(each.class_pixels.any() for each in tiles):
            return None
        plan, placing = self.prepared.plan, placing_of(self.prepared.task, self.prepared.plan)
        sampler = PatchSampler(tiles, plan.patch, UNCHANGED, False, placing and placing._replace(largest=1))
        return Batches(sampler, batch_size, (0,))

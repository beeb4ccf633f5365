"""The learner for a patient's outcome from the bags of their slides."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from lobule.cohort.manifest import Entry
from lobule.cohort.splits import Fold, Stratum, deal
from lobule.errors import UserError
from lobule.files import write_json
from lobule.inference.bag_model import BagCard, BagEnsemble, BagModel, load_bag_model, predict_patients
from lobule.inference.predictor import choose_device
from lobule.jobs import settled
from lobule.report.attention import attention_sections, write_attention
from lobule.report.document import Section
from lobule.report.glossary import counted
from lobule.report.methods import hardware_sentence, network_options, optimizer_words
from lobule.settings import Device, Launcher, Settings
from lobule.tabular.model import feature_matrix
from lobule.tasks import task_specs
from lobule.tasks.outcome import BagOptions
from lobule.tasks.outcome.targets import outcome_strata
from lobule.tasks.outcome.training import loss_and_truth
from lobule.training.bag_module import BagModule, BagSampler
from lobule.training.learner import FEWEST_PATIENTS_FOR_VALIDATION, HARDWARE, OnRound, Progress, RunResults
from lobule.training.loader import loader_count, seed_fold
from lobule.training.module import fit
from lobule.training.run_folder import RunFolder
from lobule.training.schedule import Schedule
from lobule.training.table_learner import TableLearner
from lobule.training.tabular_data import TabularData

FEWEST_STEPS, MOST_MEMBERS = 100, 20
TRAINING_SETTINGS = (
    *("task_options", "steps", "passes", "most_steps", "batch_size"),
    *("optimizer", "momentum", "lr", "lr_decay", "weight_decay"),
)
# Roughly: the libraries and a patient's whole bags; then each value of a batch, with its copies.
JOB_BYTES, BYTES_PER_VALUE = 2e9, 20


class BagLearner(TableLearner):
    """Trains an ensemble of `settings.model.network` on each fold, and fits a linear model to its scores.

    Its rows are patients, so all that a table's learner does with outcomes, covariates and results holds here too.
    """

    task = "outcome"
    unit = "slide"
    shown_settings = (*TableLearner.shown_settings, *TRAINING_SETTINGS)

    def __init__(self, data: TabularData, settings: Settings) -> None:
        cohort, bags = data.inventory.cohort, data.inventory.bags
        self.slides: dict[str, list[Entry]] = {
            patient: [entry for entry in cohort.patients[patient] if entry.embeddings]
            for patient in data.rows["patient_id"]
        }
        self.sizes = {
            patient: [bags[e.slide_id].header.patches for e in own] for patient, own in self.slides.items()
        }
        headers = [bags[entry.slide_id].header for own in self.slides.values() for entry in own]
        # Some bags may name the encoder and others not. A model holds nothing of a single slide.
        self.header = max(headers, key=lambda header: bool(header.encoder))._replace(patches=0, image=None)
        super().__init__(data, settings)
        self.check()

    @property
    def device(self) -> Device:
        return self.settings.device

    @property
    def options(self) -> BagOptions:
        return BagOptions(**task_specs(self.task)[0].read_options(self.settings.task_options))

    @property
    def patches(self) -> int:
        """How many are drawn from each patient in a step. Beyond the usual patient's number they would be repeats."""
        return min(self.options.bag_size, int(np.median([sum(own) for own in self.sizes.values()])))

    @property
    def steps(self) -> int:
        suited = round(self.settings.passes * self.training_patients / self.settings.batch_size, -1)
        return Schedule.near(self.settings, max(suited, FEWEST_STEPS)).steps

    def check(self) -> None:
        if self.options.bag_size < 1 or not 1 <= self.options.ensemble_size <= MOST_MEMBERS:
            raise UserError(
                f"task_options: bag_size must be at least 1, and ensemble_size from 1 to {MOST_MEMBERS}."
            )
        self._ensemble()

    def launcher(self, jobs: int) -> Launcher:
        memory = JOB_BYTES + BYTES_PER_VALUE * self.settings.batch_size * self.patches * self.header.width
        return settled(self.settings.launcher, jobs, self.device, memory)

    def describe(self, launcher: Launcher, jobs: int) -> str:
        return (
            f"Bags     {counted(sum(map(len, self.slides.values())), 'slide')} of {self._who()}, with "
            f"{self.header.width} features a patch\nModel    {self.settings.model.name} predicts {self.target.aim}; "
            f"{jobs} × up to {self.steps} steps"
        )

    def fit(self, fold: Fold, work: Path, on_round: OnRound) -> BagModel:
        settings, rows, device = self.settings, self.data.rows_of(fold.training), choose_device(self.device)
        seed, patients = seed_fold(settings.seed, fold.name), rows["patient_id"]
        bags = [
            [
                (Path(str(entry.embeddings)), size)
                for entry, size in zip(self.slides[name], self.sizes[name], strict=True)
            ]
            for name in patients
        ]
        module = BagModule(
            self._ensemble(),
            settings,
            Schedule(self.steps, settings.lr_decay),
            BagSampler(bags, self.patches),
            seed,
            loader_count(settings, device),
            *loss_and_truth(self.target, rows),
            self._validators(rows, seed),
        )
        module.on_round = lambda curves: on_round(Progress(curves, lambda: np.nan))
        fit(module, device, fold.name, work / "last.ckpt")
        write_json(work / HARDWARE, module.hardware(device))
        ensemble = module.chosen_model().cpu()
        scores = pd.DataFrame(module.training_scores(), rows.index, ensemble.card.score_columns)
        values = self.data.features.values.loc[rows.index].join(scores)
        linear = self.target.linear_model if module.validation_batches else self.target.cautious_model
        head = self.fit_rows(linear(values.shape[1]), rows, values)
        if module.validation_batches:
            thresholds = self.target.operating_points(rows, head.outputs(feature_matrix(values, head.card)))
            head = replace(head, card=replace(head.card, thresholds=thresholds))
        return BagModel(ensemble, head)

    def predict(
        self, model: BagModel, rows: pd.DataFrame, keep_in: tuple[Path, Fold] | None = None
    ) -> pd.DataFrame:
        def keep(entry: Entry, attention: np.ndarray) -> None:
            if keep_in:
                write_attention(keep_in[0], keep_in[1].name, self.inventory, entry, attention)

        model.ensemble.to(choose_device(self.device))
        slides = [self.slides[patient] for patient in rows["patient_id"]]
        return predict_patients([model], slides, self.data.features.values.loc[rows.index], keep)

    def saved(self, fold: Fold, fitted: BagModel | None, run: RunFolder) -> BagModel:
        return load_bag_model(run.model(fold))

    def _ensemble(self) -> BagEnsemble:
        outputs = max(1, len(self.classes) - 1)
        return BagEnsemble(
            BagCard(self.settings.model.network, outputs, self.options.ensemble_size, self.header)
        )

    def _can_validate(self, rows: pd.DataFrame) -> bool:
        """Whether each network can leave out a share of these training patients."""
        return len(rows) >= FEWEST_PATIENTS_FOR_VALIDATION and self.options.ensemble_size > 1

    def _validators(self, rows: pd.DataFrame, seed: object) -> np.ndarray | None:
        """The member that leaves out each patient, with the outcome balanced. None if too few can be spared."""
        if not self._can_validate(rows):
            return None
        outcomes = zip(rows["patient_id"], outcome_strata(rows), strict=True)
        strata = {patient: Stratum((True, (outcome,)), ()) for patient, outcome in outcomes}
        return rows["patient_id"].map(deal(strata, {}, self.options.ensemble_size, seed)).to_numpy()

    def size(self, rows: pd.DataFrame) -> int:
        return sum(len(self.inventory.cohort.patients[patient]) for patient in rows["patient_id"])

    def inputs(self) -> list[str]:
        bags = [self.inventory.bags[entry.slide_id].inputs for own in self.slides.values() for entry in own]
        return [*super().inputs(), *bags]

    def model_sentences(self, results: RunResults) -> list[str]:
        settings, options, header = self.settings, self.options, self.header
        encoder = f" from {header.encoder}" if header.encoder else ""
        patching = f" ({header.patching})" if header.patching else ""
        validated = [self._can_validate(self.data.rows_of(fold.training)) for fold in self.folds]
        choices = []
        if any(validated):
            choices.append(
                "Each network left out its own share of the training patients, whose scores chose the checkpoint and "
                "ended the training."
            )
        if not all(validated):
            choices.append("Where no patients could be set aside, all were trained on, to the last step.")
        joined = (
            f", together with {counted(count, 'further column')}"
            if (count := self.data.features.values.shape[1])
            else ""
        )
        return [
            f"Each slide was a bag of patches{patching} with {header.width} features each{encoder}.",
            f"{counted(options.ensemble_size, 'network')} of the kind {settings.model.name} "
            f"({network_options(settings.model.network)}) learnt from all of a patient's bags to predict "
            f"{self.target.aim}.",
            f"They were trained for up to {counted(self.steps, 'step')} on batches of {settings.batch_size} patients, "
            f"with {self.patches} patches drawn from each, by {optimizer_words(settings)}.",
            hardware_sentence([json.loads(results.run.hardware(fold).read_bytes()) for fold in self.folds]),
            *choices,
            f"A penalised linear model was fitted to the training patients' scores{joined}. "
            "Held-out patients were predicted by it from the networks' mean score on all their patches.",
        ]

    def cautions(self) -> list[str]:
        if all(self._can_validate(self.data.rows_of(fold.training)) for fold in self.folds):
            return []
        return [
            "No training patients could be set aside to calibrate the model. Rely on its ranking, not its values."
        ]

    def pictures(self, results: RunResults, rows: pd.DataFrame) -> list[Section]:
        folds = rows["fold"].map({fold.label: fold.name for fold in self.folds if not fold.repeat})
        return attention_sections(results.run.path, folds, rows, self.inventory, self.target)

    def curves(self, results: RunResults) -> pd.DataFrame:
        parts = (pd.read_csv(results.run.curves(fold)).assign(fold=fold.name) for fold in self.folds)
        return pd.concat(parts, ignore_index=True)

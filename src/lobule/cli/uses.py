"""When each setting of each command takes effect, so that one that would be ignored is refused instead.

Every setting is listed with the conditions under which its command reads it, and a test holds the lists to the
schemas. A name also covers the settings nested under it, unless they are listed themselves.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from lobule.cli.conditions import (
    Condition,
    Uses,
    learns_from,
    mpp_applies,
    needs,
    never,
    of_tasks,
    own_folds_agree,
    takes_labels,
    trained_specs,
    uses,
)
from lobule.study import run_folder, study_root
from lobule.tabular import outcome_run
from lobule.tasks import task_names, task_specs
from lobule.tasks.spec import TaskSpec

TASKS = tuple(task_names())


def _has_readers(settings: Any) -> bool:
    return bool(settings.readers or (settings.data.readers and not settings.cohort))


def _draws_folds(settings: Any) -> bool:
    """A nested search also draws folds within each of the user's."""
    return (settings.split_by == "kfold" and not settings.splits) or getattr(settings, "nested", False)


NETWORK = Condition(
    lambda s: trained_specs(s)[0].has_network, "a tabular model learns from a table, with no network"
)
PIXELS = (NETWORK, Condition(lambda s: trained_specs(s)[0].reads_pixels, "this task reads no pixels"))
BUILT_IN_LOSS = Condition(lambda s: not s.loss.function, "`loss.function` replaces cross-entropy and Dice")
READERS = Condition(_has_readers, "it goes with `readers`")
HAS_IMAGES = Condition(lambda s: s.cohort or s.data.manifest, "a table without a `cohort` has no images")
MPP_LACKING = Condition(
    mpp_applies,
    "it is for images that state no pixel size, and these all state another (a manifest's `mpp` column corrects them)",
    reads_cohort=True,
)
ON_SLURM = Condition(lambda s: s.launcher.name == "slurm", "it goes with launcher=slurm")
DRAWN_FOLDS = Condition(_draws_folds, "`splits` or `split_by` already decides the folds")
SLURM_SETTINGS = (
    "launcher.partition launcher.account launcher.minutes launcher.memory_gb launcher.setup launcher.sbatch"
)
ONE_DEVICE = Condition(lambda s: s.launcher.devices == 1, "only training shares a job among several devices")

TRAIN = {
    **uses("cohort data experiment demo out name overwrite patients classes tuned_on seed only_fold final"),
    **uses("model model.name model.task model.network split_by splits test_fraction"),
    **uses("same_patients distinct_ids"),
    **uses(
        "train_fraction",
        Condition(lambda s: s.train_fraction == 1 or not s.final, "a final model is trained on all patients"),
    ),
    **uses("check_copies", HAS_IMAGES),
    **uses("mpp", *PIXELS, MPP_LACKING),
    **uses("patient_column", needs("patients")),
    **uses("repeats", DRAWN_FOLDS),
    **uses(
        "folds",
        Condition(lambda s: s.split_by == "kfold" or _draws_folds(s), "`split_by` already decides the folds"),
        Condition(
            own_folds_agree,
            "your own folds, in `splits` or the manifest, are another number",
            reads_cohort=True,
        ),
    ),
    **uses("split_seed", Condition(lambda s: _draws_folds(s) or s.test_fraction, DRAWN_FOLDS.reason)),
    **of_tasks("table target event features covariates permutations"),
    **of_tasks("event_value horizon", needs("event")),
    **uses(
        "task_options",
        Condition(
            lambda s: any(spec.options for spec in trained_specs(s)), "this task has no options of its own"
        ),
    ),
    **uses(
        "unmarked masks icc predicted_truth check_alignment scale tiles tile_budget patch augment model.standardise",
        *PIXELS,
    ),
    **uses("start_from set_aside launcher.devices", *PIXELS),
    **uses("steps batch_size optimizer lr lr_decay weight_decay workers checkpoint_minutes", NETWORK),
    **uses("device", Condition(lambda s: NETWORK.holds(s) or s.device != "cuda", NETWORK.reason)),
    **uses("launcher launcher.name launcher.jobs launcher.threads"),
    **uses(SLURM_SETTINGS, ON_SLURM),
    **uses(
        "passes most_steps",
        NETWORK,
        Condition(lambda s: not s.steps, "`steps` is set, here or by a preset (steps=null unsets it)"),
    ),
    **uses("momentum", NETWORK, Condition(lambda s: s.optimizer == "sgd", "it goes with optimizer=sgd")),
    **uses(
        "model.mean model.std",
        *PIXELS,
        Condition(lambda s: not s.start_from, "`start_from` brings its own normalisation"),
    ),
    **uses(
        "model.flips",
        *PIXELS,
        Condition(
            lambda s: trained_specs(s)[0].averages or not s.model.flips,
            "this task's scores can't be averaged over flips",
        ),
    ),
    **uses(
        "model.network.frozen",
        # A count of layers. Some networks take true instead, and then freeze even a random encoder.
        Condition(
            lambda s: (
                s.model.network.get("weights") != "random"
                or s.model.network.get("frozen") is True
                or not s.model.network.get("frozen")
            ),
            "with weights=random no layer is frozen",
        ),
    ),
    **uses(
        "model.network.weights",
        Condition(
            lambda s: not s.start_from or s.model.network.get("weights") in ("hub", "random"),
            "`start_from` brings its own weights",
        ),
    ),
    **uses(
        "model.network.detail",
        Condition(
            lambda s: not (s.model.network.get("frozen") is True and s.model.network.get("detail")),
            "a frozen encoder gets no added levels",
        ),
    ),
    **uses(
        "labels",
        *PIXELS,
        Condition(
            lambda s: takes_labels(trained_specs(s), s.labels),
            "this task learns from another kind of label",
        ),
        Condition(
            lambda s: learns_from(s, s.labels),
            "the cohort has no labels of that kind to learn",
            reads_cohort=True,
        ),
    ),
    **of_tasks("threshold readers margin_um crops largest_tile match_um border.of"),
    **of_tasks("loss.function loss.hausdorff loss.boundary_weight"),
    **of_tasks("consensus", READERS),
    **of_tasks(
        "loss.agreement", Condition(lambda s: _has_readers(s) or not s.loss.agreement, READERS.reason)
    ),
    **of_tasks("loss.dice", BUILT_IN_LOSS),
    **of_tasks("loss.boundary", Condition(lambda s: s.loss.boundary_weight, "loss.boundary_weight is 0")),
    **of_tasks("border.um", Condition(lambda s: s.border.of, "it goes with `border.of`")),
}

# It matches a table of readers against any cohort.
CHECK = TRAIN | uses("readers")

TUNE = TRAIN | {
    **of_tasks(
        "permutations", Condition(lambda s: not s.permutations, "a search makes no test against chance")
    ),
    **uses(
        "train_fraction",
        Condition(lambda s: s.train_fraction == 1, "a search uses all training patients"),
    ),
    **uses("search trials minutes metric storage prune nested"),
    **uses(
        "final",
        Condition(lambda s: s.nested or not s.final, "a search trains a final model only with nested=true"),
    ),
    **uses("name", Condition(lambda s: s.nested, "a search is named for its model; nested=true makes a run")),
}


def _model_card(run: Path) -> dict[str, Any]:
    """The model.json of one of a run's networks. A run that can't be read is reported by the command."""
    run = run_folder(run)
    for path in (run / "model.json", *run.glob("models/[!.]*/model.json")):
        with suppress(OSError, ValueError, KeyError, TypeError):
            if (card := json.loads(path.read_bytes()))["plan"]["task"]:
                return dict(card)
    return {}


def _scored_task(settings: Any) -> str:
    """The name of the run's task if there is a run, or nothing if that can't be read."""
    if not settings.run:
        return str(settings.task)
    if outcome_run(settings.run):
        return "outcome" if any(Path(settings.run).glob("models/*/bags.json")) else "tabular"
    card = _model_card(Path(settings.run))
    return str(card["plan"]["task"]) if card else ""


def _scored_specs(settings: Any) -> tuple[TaskSpec, ...]:
    """Empty for a run that can't be read, so that every setting passes and the command reports the run."""
    name = _scored_task(settings)
    return task_specs(name) if name else ()


def _scores_these_labels(settings: Any) -> bool:
    card = _model_card(Path(settings.run)) if settings.run else {}
    if fixed := card and card["plan"].get("labels"):
        return bool(fixed == settings.labels)
    return not (specs := _scored_specs(settings)) or takes_labels(specs, settings.labels)


def _has_runs_colours(settings: Any) -> bool:
    return not settings.run or bool(_model_card(Path(settings.run)).get("icc", settings.icc) == settings.icc)


def _not_as_trained(key: str, default: object) -> Condition:
    """On a run's own cohort, `evaluate` takes a setting that is at its default from the run instead."""

    def holds(settings: Any) -> bool:
        if not settings.run or settings.data.name or getattr(settings, key) != default:
            return True
        from lobule.commands.study_choice import recorded_settings

        recorded = recorded_settings(Path(settings.run))
        own = {(folder / str(recorded.get("cohort"))).resolve() for folder in (Path(), study_root())}
        is_external = settings.cohort and Path(settings.cohort).resolve() not in own
        return bool(is_external) or recorded.get(key) in (None, default)

    return Condition(holds, f"the run's own cohort is read with the `{key}` that it was trained with")


IMAGES = Condition(
    lambda s: all(spec.reads_pixels for spec in _scored_specs(s)),
    "this run is scored on a table or on bags, with no images",
)
PREDICTS = Condition(lambda s: s.run, "with `predictions`, no network is run")

EVALUATE = {
    **uses(
        "model start_from seed steps passes most_steps set_aside patch batch_size optimizer momentum lr lr_decay "
        "weight_decay threshold loss augment border largest_tile margin_um crops scale tiles tile_budget workers "
        "features covariates permutations task_options tuned_on final only_fold train_fraction overwrite name "
        "checkpoint_minutes",
        never("it is a setting of training, and `evaluate` scores a finished run or predictions"),
    ),
    **uses(
        "split_by folds repeats split_seed test_fraction",
        never("patients are split before training, by `lobule split`"),
    ),
    **uses("cohort data experiment demo out patients classes run predictions split"),
    **uses(
        "patient_column", Condition(lambda s: s.patients or not IMAGES.holds(s), "it goes with `patients`")
    ),
    **uses("task", Condition(lambda s: _scored_task(s) in (s.task, ""), "the run is of another task")),
    **of_tasks("table target event event_value horizon readers match_um", specs_of=_scored_specs),
    **uses("splits same_patients distinct_ids"),
    **uses("check_copies", _not_as_trained("check_copies", True)),
    **uses("unmarked predicted_truth check_alignment", IMAGES),
    **uses("masks", IMAGES, _not_as_trained("masks", "auto")),
    **uses("mpp", IMAGES, MPP_LACKING),
    **uses(
        "icc", IMAGES, Condition(_has_runs_colours, "a run is scored with the colours that it was trained on")
    ),
    **uses(
        "labels",
        IMAGES,
        Condition(_scores_these_labels, "the task or the run has another kind of label"),
        Condition(
            lambda s: s.run or learns_from(s, s.labels),
            "the cohort has no labels of that kind to score",
            reads_cohort=True,
        ),
    ),
    **of_tasks(
        "consensus",
        _not_as_trained("consensus", "median"),
        Condition(lambda s: s.run or _has_readers(s), READERS.reason),
        specs_of=_scored_specs,
    ),
    **uses("trained_mpp", PREDICTS, IMAGES),
    **uses(
        "device",
        PREDICTS,
        Condition(lambda s: all(spec.has_network for spec in _scored_specs(s)), NETWORK.reason),
    ),
    **uses("launcher launcher.name launcher.jobs launcher.threads", PREDICTS, IMAGES),
    **uses("launcher.devices", ONE_DEVICE),
    **uses(SLURM_SETTINGS, PREDICTS, IMAGES, ON_SLURM),
}

OF_SLIDES = Condition(lambda s: not outcome_run(s.run), "this run predicts from a table or from bags")
OF_OUTCOMES = Condition(
    lambda s: not any(_model_card(Path(run)) for run in (s.run if isinstance(s.run, list) else [s.run])),
    "it is for runs on a table or on bags",
)
PREDICT = {
    **uses("run cohort out device same_patients"),
    **uses("table patients", OF_OUTCOMES),
    **uses("patient_column", needs("patients")),
    # The command itself refuses those that the runs' tasks have no use for.
    **uses("images mpp masks within models flips probabilities uncertainty trained_mpp", OF_SLIDES),
    **uses("launcher launcher.name launcher.jobs launcher.threads", OF_SLIDES),
    **uses("launcher.devices", ONE_DEVICE),
    **uses(SLURM_SETTINGS, OF_SLIDES, ON_SLURM),
}

EMBED = {
    **uses("cohort out encoder weights options mean std scale patch icc batch_size device"),
    **uses("mpp", MPP_LACKING, Condition(lambda s: s.scale != "pixels", "scale=pixels needs no pixel size")),
    **uses("launcher launcher.name launcher.jobs launcher.threads"),
    **uses("launcher.devices", ONE_DEVICE),
    **uses(SLURM_SETTINGS, ON_SLURM),
}

NOT_THE_DEMO = Condition(lambda s: s.source != "demo", "the demo is drawn, not read from files")
IMPORT = {
    **uses("source out"),
    **uses("path", Condition(lambda s: NOT_THE_DEMO.holds(s) or not s.out, "the demo is drawn into `out`")),
    **uses("pattern annotations mpp", NOT_THE_DEMO),
}

SHAPE_SUFFIXES = (".geojson", ".json", ".xml", ".ndpa", ".annotations", ".csv", ".tsv", ".xlsx", ".parquet")
CONVERT = {
    **uses("annotations out image overwrite"),
    **uses("mpp", needs("image")),
    **uses(
        "masks",
        Condition(
            lambda s: Path(s.annotations).suffix.lower() not in SHAPE_SUFFIXES,
            "this file holds shapes, not a mask",
        ),
    ),
}

VIEW = {
    **uses("cohort run slide port mpp masks"),
    **uses("predictions", Condition(lambda s: not s.run, "a run brings its own predictions")),
    **uses("split", needs("run", "predictions")),
}

PROPOSE = {
    **uses("run cohort out regions random_regions region_um seed trained_mpp masks device"),
    **uses("splits patients same_patients distinct_ids check_copies"),
    **uses("patient_column", needs("patients")),
    **uses("mpp", MPP_LACKING),
}

# `check`, `split` and `tiles` prepare a run, and take the line of settings that `train` will be given.
COMMAND_USES: dict[str, Uses] = {
    "init": uses("out studies"),
    "import": IMPORT,
    "check": CHECK,
    "convert": CONVERT,
    "split": TRAIN,
    "tiles": TRAIN,
    "embed": EMBED,
    "train": TRAIN,
    "tune": TUNE,
    "predict": PREDICT,
    "evaluate": EVALUATE,
    "compare": uses("runs metric out"),
    "view": VIEW,
    "propose": PROPOSE,
    "merge": uses("proposals corrections cohort out"),
    "export": uses("run fold out"),
}


def conditions_of(key: str, table: Uses) -> tuple[Condition, ...] | None:
    """Those of the setting or of the nearest group around it, or None if nothing is listed."""
    while key and key not in table:
        key = key.rpartition(".")[0]
    return table.get(key)

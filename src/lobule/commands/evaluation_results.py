"""The results of `lobule evaluate`, for networks, models of outcomes and other tools alike."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from lobule.cohort.ledger import cohort_name
from lobule.cohort.splits import note_test_scoring
from lobule.commands.metrics_table import print_metrics
from lobule.console import say
from lobule.evaluation import Estimate
from lobule.evaluation.estimates import flat_metrics
from lobule.evaluation.tallies import TRUTH_FILE, Truths
from lobule.files import digest, write_json
from lobule.outputs import Output, writing_results
from lobule.report.document import TABLES, Section
from lobule.report.glossary import counted, main_metric, with_interval
from lobule.report.methods import metrics_sentence
from lobule.report.results import Page, Results, write_results
from lobule.report.sections import Step, patient_variables, patients_section
from lobule.settings import EvaluateSettings, Side
from lobule.settings_text import flattened, plain
from lobule.study import study_root, tracking_root
from lobule.tables import write_table
from lobule.tracking import Tracker
from lobule.tracking.runs import code_tags
from lobule.tracking.view import how_to_open, save_view
from lobule.training.run_folder import CONFIG, FORMAT_VERSION, RECORD

# The MLflow experiment, and the file that is to an evaluation what run.json is to a run.
EXPERIMENT, EVALUATION = "evaluations", "evaluation.json"
UNTRACKED = ("predictions", "overlays/")
# The other settings are those of training.
RECORDED_SETTINGS = (
    *("run", "predictions", "cohort", "table", "split", "task", "labels", "classes", "patients", "readers"),
    *("masks", "unmarked", "mpp", "trained_mpp", "match_um", "predicted_truth", "same_patients", "out"),
    *("target", "event", "horizon"),
)


@dataclass(frozen=True)
class Evaluation:
    """Some scored predictions, with what only their kind of model can say about them.

    Attributes:
        truth: The manifest or table with the labels.
        truths: A fingerprint of what each patient was scored against, as a `Learner` makes it.
        plan: The task and its classes, from which `compare` builds the scorer.
        flow: From the whole cohort to the scored patients, who each have some of `unit`.
        methods: How the predictions were made, and matched with the truth.
        predictions: The predicted rows of a model of outcomes.
        files: A scratch folder, whose files are copied into the results.
    """

    results: Results
    truth: Path
    truths: dict[str, str]
    plan: dict[str, Any]
    flow: Sequence[Step]
    methods: str
    unit: str = "image"
    pictures: Sequence[Section] = ()
    sections: Sequence[Section] = ()
    warnings: Sequence[str] = ()
    predictions: pd.DataFrame | None = None
    files: Path | None = None


def evaluation_folder(settings: EvaluateSettings) -> Path:
    """`out`, or else a folder in the study that is named for these settings."""
    key = digest(plain(settings), str(_source(settings).resolve()))
    return Path(
        settings.out or study_root() / "evaluations" / f"{settings.task}-{settings.split.value}-{key[:8]}"
    )


def write_evaluation(settings: EvaluateSettings, out: Path, evaluation: Evaluation) -> Path:
    """Write, print and track the results. Scoring the test patients is logged for the study."""
    results, warnings = evaluation.results, list(evaluation.warnings)
    if settings.split == Side.test:
        times = note_test_scoring(results.inventory, study_root(), str(_source(settings)))
        warnings.insert(0, f"This is scoring number {times} of the study's test patients.")
    for warning in warnings:
        say(warning, style="yellow")
    record = _record(settings, evaluation)
    page = _page(settings, evaluation, record, warnings)
    with writing_results(out, "evaluate") as staged:
        if evaluation.predictions is not None:
            write_table(staged / "predictions.csv", evaluation.predictions)
        if evaluation.files:
            shutil.copytree(evaluation.files, staged, dirs_exist_ok=True)
        Truths(evaluation.truths).save(staged / TRUTH_FILE)
        write_json(staged / EVALUATION, record)
        write_results(staged, results, page)
    who = counted(len(results.patients), page.who)
    print_metrics(who, results.inventory.synthetic, results.headline, results.classes, results.metrics)
    say(f"Results  {out} (open report.html)")
    _track(out, record, results)
    return out


def stored_settings(run: Path) -> dict[str, Any]:
    """What a run was trained with. Empty for the folder of a single model."""
    return yaml.safe_load((run / CONFIG).read_bytes()) if (run / CONFIG).is_file() else {}


def _stored_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _source(settings: EvaluateSettings) -> Path:
    return Path(str(settings.run or settings.predictions))


def _record(settings: EvaluateSettings, evaluation: Evaluation) -> dict[str, Any]:
    """`recipe` and the hashes are those of the run's training, so that `compare` knows the seeds of one recipe."""
    source, inventory = _source(settings).resolve(), evaluation.results.inventory
    name = source.name if settings.run else source.parent.name if source.stem == "cohort" else source.stem
    recipe = stored_settings(source) or {
        "model": {"name": name},
        "seed": None,
        "source": str(_source(settings)),
    }
    trained = _stored_json(source / RECORD).get("tags", {})
    tags = code_tags(tracking_root()) | {key: trained.get(key, "") for key in ("data_hash", "split_hash")}
    tags |= {
        "truth_hash": digest(evaluation.truths),
        "dataset": cohort_name(evaluation.truth),
        "model": recipe["model"]["name"],
        "task": evaluation.plan["task"],
        "synthetic": str(inventory.synthetic).lower(),
    }
    given = {key: value for key, value in plain(settings).items() if key in RECORDED_SETTINGS}
    return {
        "version": FORMAT_VERSION,
        "id": digest(plain(settings), tags, flat_metrics(evaluation.results.metrics)),
        "name": Path(settings.out).resolve().name if settings.out else name,
        "plan": evaluation.plan,
        "tags": tags,
        "settings": {key: value for key, value in given.items() if value is not None},
        "recipe": recipe,
    }


def _page(
    settings: EvaluateSettings, evaluation: Evaluation, record: dict[str, Any], warnings: list[str]
) -> Page:
    results, tags = evaluation.results, record["tags"]
    on_test = settings.split == Side.test
    who = "test patient" if on_test else "external patient" if settings.run else "patient"
    patients = results.patients["patient_id"].tolist()
    methods = [
        evaluation.methods,
        f"The predictions for {counted(len(patients), who)} were scored against {evaluation.truth.name}.",
        metrics_sentence(has_auc="auc" in results.metrics),
        f"The analysis used Lobule {tags['version.lobule']}.",
    ]
    provenance = [
        (key, str(value)) for key, value in (flattened(record["settings"]) | tags).items() if value != ""
    ]
    variables = patient_variables(patients, results.inventory.cohort, results.clinical)
    sections = [
        *evaluation.sections,
        patients_section(evaluation.flow, variables, evaluation.unit),
        Section("Methods", " ".join(filter(None, methods))),
        Section(
            "Settings and versions",
            tables={f"{TABLES}/provenance": pd.DataFrame(provenance, columns=["record", "value"])},
            folded=True,
        ),
    ]
    context = f"The truth is in {evaluation.truth.name}."
    pictures = list(evaluation.pictures)
    stored = _stored_json(_source(settings) / "metrics.json") if settings.run else {}
    if (main := main_metric(results.headline, results.metrics)) in stored:
        before = {name: Estimate(**stored[name]) for name in results.headline if name in stored}
        context += f" In the run's own cross-validation, {results.words.title(main)} was {with_interval(before[main])}."
        pictures.insert(0, _beside_cross_validation(results, before))
    title = f"{tags['model']} on {'the test set of ' if on_test else ''}{tags['dataset']}"
    return Page(title, context, sections, pictures, warnings, who)


def _beside_cross_validation(results: Results, before: dict[str, Estimate]) -> Section:
    key, now = f"{TABLES}/cross_validated", results.metrics
    limits = ["low", "high", "cross_validated", "cross_validated_low", "cross_validated_high"]
    numbers = [(name, *now[name], *before[name]) for name in before]
    words = [(results.words.title(name), now[name].text, before[name].text) for name in before]
    return Section(
        "Beside cross-validation",
        "The patients differ, so the gap is not tested. Cross-validation scored each fold's model on its own.",
        {key: pd.DataFrame(numbers, columns=["metric", "value", *limits])},
        shown={key: pd.DataFrame(words, columns=["Metric", "These patients", "Cross-validation"])},
    )


def _track(out: Path, record: dict[str, Any], results: Results) -> None:
    tracker, tags = Tracker(tracking_root(), EXPERIMENT), record["tags"]
    save_view(tracker.client, tracker.experiment)
    with tracker.run(record["id"], record["name"], tags) as tracked:
        tracked.log_params(flattened(record["settings"]))
        tracked.log_dataset(tags["dataset"], tags["truth_hash"])
        tracked.log_metrics(flat_metrics(results.metrics) | {"patients": len(results.patients)})
        tracked.log_results(
            out, [file for file in Output(out, "evaluate").files if not file.startswith(UNTRACKED)]
        )
    say(f"MLflow   {how_to_open(tracker.root, tracker.experiment)}")

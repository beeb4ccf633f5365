"""`lobule compare`: read finished runs from folders, MLflow or DVC experiments, and compare them by patient."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import chdir, closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any
from zipfile import BadZipFile

import yaml

from lobule.annotations import ClassMap
from lobule.annotations.classes import label_key
from lobule.cohort.identifiers import file_stem, match_key
from lobule.commands.evaluation_results import EVALUATION
from lobule.console import say
from lobule.errors import UserError, listed, refuse_newer
from lobule.evaluation import Tallies, estimate
from lobule.evaluation.compared_runs import (
    ScoredRun,
    comparison_table,
    on_shared_patients,
    pairs_of,
    patient_table,
)
from lobule.evaluation.estimates import values_by
from lobule.evaluation.tallies import TALLIES_FILE, TRUTH_FILE, Truths
from lobule.files import digest, digest_files
from lobule.outputs import Output, writing_results
from lobule.report.comparison import Comparison, comparison_sections, comparison_summary, comparison_warnings
from lobule.report.document import write_document
from lobule.report.glossary import Glossary, main_metric
from lobule.settings.commands import CompareSettings
from lobule.settings_text import flattened
from lobule.study import study_root, tracking_root
from lobule.tables import read_table
from lobule.tasks import load_task, task_specs
from lobule.tasks.outcome.targets import target_of
from lobule.tracking import Tracker
from lobule.tracking.runs import KEY_TAG
from lobule.tracking.store import explained
from lobule.training.run_folder import CONFIG, FORMAT_VERSION, INCIDENTAL, RECORD

# The MLflow experiment in which comparisons are logged.
EXPERIMENT = "comparisons"
# The files that a comparison can't do without, of a run and of an evaluation.
SCORES = ("metrics.json", TALLIES_FILE, TRUTH_FILE)
NEEDED, NEEDED_OF_EVALUATION = (RECORD, CONFIG, *SCORES), (EVALUATION, *SCORES)
# Runs that differ only in these settings were trained in the same way.
NOT_OF_RECIPE = INCIDENTAL - {"start_from"}
MOST_RUNS, MOST_PAIRS = 60, 120


def run(settings: CompareSettings) -> Path:
    """Compare the runs on the patients that they share, and return the folder of the results."""
    with TemporaryDirectory() as scratch:
        runs, left_out = on_shared_patients(_read_runs(settings.runs, Path(scratch)))
    pairs, metrics = pairs_of(runs), _metrics(runs[0], settings.metric)
    if len(pairs) > MOST_PAIRS:
        raise UserError(
            f"runs: these make {len(pairs)} pairs, and the limit is {MOST_PAIRS}. Give fewer runs."
        )
    # A measure of agreement across patients, such as an ICC, has no value for one of them.
    of_each = values_by(runs[0].tallies, runs[0].scorer, runs[0].tallies.patients)
    ranking = Glossary(runs[0].tallies.counts).of_one_patient([name for name in metrics if name in of_each])
    comparison = Comparison(
        runs, pairs, comparison_table(pairs, metrics), patient_table(pairs, ranking), left_out
    )
    summary, sections = comparison_summary(comparison), comparison_sections(comparison)
    warnings, synthetic = comparison_warnings(comparison), any(run.synthetic for run in runs)

    key = digest([run.settings for run in runs], metrics[0])
    out = Path(settings.out or study_root() / "comparisons" / key[:8])
    names = dict.fromkeys(side.name for pair in pairs for side in pair)
    title = " against ".join(names) if len(names) == 2 else f"Comparison of {listed(names, 4)}"
    with writing_results(out, "compare") as staged:
        write_document(staged, title, synthetic, summary, sections, warnings)
    say(f"{summary}\nSynthetic data." if synthetic else summary)
    for warning in warnings:
        say(warning, style="yellow")
    say(f"Results  {out} (open report.html)")
    _track(title, comparison, synthetic, out)
    return out


def _metrics(run: ScoredRun, chosen: str | None) -> list[str]:
    """The metrics to compare, with the main one first."""
    known = estimate(run.tallies, run.scorer)
    if chosen and chosen not in known:
        raise UserError(f"metric: these runs have no '{chosen}'. Choose from: {listed(known, 40)}.")
    return list(dict.fromkeys([chosen or main_metric(run.headline, known), *run.headline]))


def _track(name: str, comparison: Comparison, synthetic: bool, out: Path) -> None:
    key, tags = digest_files([out / "comparison.csv"]), {"synthetic": str(synthetic).lower()}
    with Tracker(tracking_root(), EXPERIMENT).run(key, name, tags) as tracked:
        tracked.log_params(
            {"runs": [run.source for run in comparison.runs], "metric": comparison.main["metric"].iloc[0]}
        )
        tracked.log_results(out, Output(out, "compare").files)


# Finding the runs that the user names.


def _read_runs(sources: Sequence[str], scratch: Path) -> list[ScoredRun]:
    """Read the runs of the setting `runs`. Files from MLflow and DVC are copied into `scratch`."""
    found = [each for source in sources for each in _find_runs(source, scratch)]
    if not 2 <= len(found) <= MOST_RUNS:
        raise UserError(f"runs: give from 2 to {MOST_RUNS} runs, as in runs=[A,B]. These are {len(found)}.")
    runs = []
    for source, folder in found:
        if not (folder / "metrics.json").exists():
            raise UserError(f"runs: {source} hasn't finished. Repeat the command that started it.")
        try:
            runs.append(_read(folder, source))
        except (OSError, EOFError, ValueError, LookupError, TypeError, BadZipFile, yaml.YAMLError) as error:
            raise UserError(
                f"runs: {source} is incomplete or damaged ({error}). Restore it, or repeat the command that made it."
            ) from error
    return _named_apart(runs)


def _find_runs(source: str, scratch: Path) -> list[tuple[str, Path]]:
    """The runs that one entry of `runs` stands for: how to name each in `runs`, and the folder with its files."""
    path = Path(source)
    if _record_in(path):
        return [(source, path)]
    if inside := sorted(filter(_record_in, path.glob("*/"))):
        # A sweep's folder. Runs that were moved aside for newer ones count only when they are named.
        return [(str(folder), folder) for folder in inside if not re.search(r"\.earlier-\d+$", folder.name)]
    if re.fullmatch("[0-9a-f]{32}", source):
        return [(source, _from_mlflow(source, scratch))]
    if (tracking_root() / ".dvc").is_dir() and (found := _from_dvc(source, scratch)):
        return found
    raise UserError(
        f"runs: {source} is neither the folder of a run or an evaluation, an MLflow run's id, "
        "nor a DVC experiment with a run in results/. "
        "Give the folder that `lobule train` or `lobule evaluate` printed, or a name from `dvc exp list -A`."
    )


def _record_in(folder: Path) -> Path | None:
    """The file that says what a folder's results are."""
    return next(filter(Path.is_file, (folder / RECORD, folder / EVALUATION)), None)


def _from_dvc(source: str, scratch: Path) -> list[tuple[str, Path]]:
    """Copy out the runs in results/ of a DVC experiment or git revision, or the one that `NAME:FOLDER` picks."""
    from dvc.api import DVCFileSystem
    from dvc.exceptions import DvcException
    from dvc.scm import RevError

    revision, _, chosen = source.partition(":")
    found = []
    try:
        with closing(DVCFileSystem(str(tracking_root()), rev=revision)) as stored:
            inside = stored.ls("/results", detail=False) if not chosen and stored.isdir("/results") else []
            candidates = [f"/{chosen.strip('/')}"] if chosen else sorted(inside)
            runs = [run for run in candidates if stored.exists(f"{run}/{RECORD}")]
            for run in runs:
                name = f"{revision}-{Path(run).name}" if chosen or len(runs) > 1 else revision
                folder = Path(mkdtemp(dir=scratch)) / file_stem(name)
                folder.mkdir()
                for file in NEEDED:
                    # Runs of earlier releases lack some of these, and `_read` says if it needs one.
                    if stored.exists(f"{run}/{file}"):
                        (folder / file).write_bytes(stored.read_bytes(f"{run}/{file}"))
                found.append((f"{revision}:{run.lstrip('/')}", folder))
    except RevError:
        return []
    except (DvcException, OSError) as error:
        raise UserError(
            f"runs: DVC can't get the files of {source} ({error}). Fetch them with `dvc exp pull` or `dvc fetch -A`."
        ) from error
    return found


@explained()
def _from_mlflow(run_id: str, scratch: Path) -> Path:
    """The run's folder if the study still has it, since that has pictures too; or else its files in MLflow."""
    from mlflow.exceptions import MlflowException

    client = Tracker(tracking_root(), EXPERIMENT).client
    try:
        run = client.get_run(run_id)
    except MlflowException as error:
        raise UserError(
            f"runs: MLflow has no run {run_id}. Check the id, and MLFLOW_TRACKING_URI."
        ) from error
    name, root = file_stem(run.info.run_name or run_id), study_root()
    for folder in (root / run.data.params.get("out", ""), *root.glob(f"runs/*/{name}")):
        if (record := _record_in(folder)) and json.loads(record.read_bytes()).get("id") == run.data.tags.get(
            KEY_TAG
        ):
            return folder
    folder = scratch / run_id / name
    folder.mkdir(parents=True, exist_ok=True)
    # Artifact locations are relative to the study.
    with chdir(tracking_root()):
        files = {file.path for file in client.list_artifacts(run_id)}
        needed = NEEDED_OF_EVALUATION if EVALUATION in files else NEEDED
        if not files.issuperset(needed):
            raise UserError(
                f"runs: MLflow's run {run_id} ({name}) holds no patients' results. "
                "Give the id of a finished run rather than of one of its folds, or give its folder."
            )
        for file in needed:
            client.download_artifacts(run_id, file, str(folder))
    return folder


# Reading a run's folder.


def _read(folder: Path, source: str) -> ScoredRun:
    path = _record_in(folder) or folder / RECORD
    record = json.loads(path.read_bytes())
    refuse_newer(path, record["version"], FORMAT_VERSION)
    config, tags = record.get("recipe") or yaml.safe_load((folder / CONFIG).read_bytes()), record["tags"]
    settings = flattened({key: value for key, value in config.items() if key not in NOT_OF_RECIPE})
    settings.setdefault("train_fraction", 1.0)
    settings["tuned_on"] = f"{len(config.get('tuned_on', []))} patients"
    whole = folder / TALLIES_FILE
    parts = [whole] if whole.exists() else sorted(folder.glob("tallies/[!.]*.npz"))
    return ScoredRun(
        name=record.get("name", folder.resolve().name),
        source=source,
        settings=settings | {key: tags[key] for key in ("data_hash", "split_hash", "version.lobule")},
        tallies=Tallies.joined([Tallies.load(part) for part in parts or [whole]]),
        truths=Truths.load(folder / TRUTH_FILE) if (folder / TRUTH_FILE).exists() else None,
        synthetic=tags["synthetic"] == "true",
        overlays=_overlays(folder),
        training_patients=record.get("training_patients"),
        **_scoring(record["plan"], record.get("settings", config)),
    )


def _scoring(stored: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    if not task_specs(stored["task"])[0].reads_pixels:
        target = target_of(stored)
        rules = {"task": "outcome", "classes": stored["classes"], "horizon": stored.get("horizon")}
        return {"scoring": rules, "scorer": target.scorer, "headline": target.headline, "legend": ""}
    task, class_map = (
        load_task(stored["task"], stored.get("labels", "")),
        ClassMap.from_json(stored["class_map"]),
    )
    in_microns = stored["in_microns"] if "in_microns" in stored else stored["scale"]["mpp"]
    rules = {
        "task": stored["task"],
        "labels": task.label_kind,
        "classes": list(class_map.names),
        "renamed labels": {
            label: name for label, name in class_map.targets.items() if label != label_key(name)
        },
        "units of area": task.scores_areas and ("microns" if in_microns else "pixels"),
        "match_um": task.matches_points and config["match_um"],
    }
    scorer = task.scorer(class_map)
    return {"scoring": rules, "scorer": scorer, "headline": task.headline, "legend": task.legend}


def _overlays(folder: Path) -> dict[str, Path]:
    """The picture of each patient's first slide, if the folder has pictures."""
    pictures = {path.stem: path for path in folder.glob("overlays/*/*.jpg")}
    manifest = folder / "predictions/cohort.csv"
    if not (pictures and manifest.exists()):
        return {}
    rows = read_table(manifest).frame[["patient_id", "slide_id"]].to_numpy()[::-1]
    return {
        match_key(patient): pictures[file_stem(slide)]
        for patient, slide in rows
        if file_stem(slide) in pictures
    }


def _named_apart(runs: list[ScoredRun]) -> list[ScoredRun]:
    """Number the runs whose folders have the same name."""
    uses = Counter(run.name for run in runs)
    return [
        run if uses[run.name] == 1 else replace(run, name=f"{run.name} #{number}")
        for number, run in enumerate(runs, 1)
    ]

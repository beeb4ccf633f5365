"""`lobule view`: a cohort, a folder of predictions, a run or an evaluation in a browser."""

import json
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from lobule.annotations import ClassMap
from lobule.cohort.cases import ReadOptions
from lobule.cohort.identifiers import file_stem
from lobule.cohort.inventory import image_inventory
from lobule.cohort.ledger import cohort_ledger, cohort_name
from lobule.cohort.manifest import Cohort, Entry, read_manifest
from lobule.cohort.splits import note_test_scoring
from lobule.commands.inputs import ensure_demo
from lobule.commands.study_choice import choose_study, recorded_settings
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.evaluation.pairing import matched_rows
from lobule.inference.maps import PROBABILITIES, UNCERTAINTY
from lobule.inference.measurements import MEASUREMENTS
from lobule.inference.predictions import OWN_COLUMNS
from lobule.settings import Side, ViewSettings
from lobule.study import recorded_path, study_root
from lobule.tables import read_table
from lobule.tasks import load_task, task_specs
from lobule.tasks.base import Scoring
from lobule.viewer.server import HOST, Viewer
from lobule.viewer.slides import Collection, Judge, Row

MANIFEST, ATTENTION = "cohort.csv", ".attention.csv"
Cells = dict[str, dict[str, str]]


def run(settings: ViewSettings) -> None:
    """Serve the slides until Ctrl+C."""
    collection, place = collect(settings), ""
    if settings.slide:
        ids = [row.entry.slide_id for row in collection.rows]
        if settings.slide not in ids:
            raise UserError(
                f"slide={settings.slide}: {collection.title} has no such slide. It has {listed(ids)}."
            )
        place = "#" + urlencode({"slide": settings.slide})
    viewer = Viewer(collection, settings.port)
    if collection.note:
        say(collection.note, style="yellow")
    say(f"Open     {viewer.address}{place}")
    tunnel = f"ssh -N -L {viewer.port}:{HOST}:{viewer.port} {socket.gethostname()}"
    say(f"Tunnel   from another machine, first run: {tunnel}")
    say("Whoever has that address and an account here can see the slides. Ctrl+C stops the viewer.")
    with suppress(KeyboardInterrupt):
        viewer.run()


def collect(settings: ViewSettings) -> Collection:
    """The slides that the settings name, with their predictions and scores unless their patients are sealed."""
    results = Path(settings.run) if settings.run else None
    plan, stored = _recorded(results) if results else ({}, {})
    manifest, predictions = _manifests(settings, results, stored)
    cohort = read_manifest(manifest)
    if not (entries := [entry for entry in cohort.entries if entry.has_image]):
        raise UserError(
            f"{manifest} has no slides to show. Give a manifest with a column `image` as `cohort`."
        )
    masks = settings.masks.value if settings.masks else stored.get("masks", "auto")
    reading = ReadOptions(
        settings.mpp or stored.get("mpp"), stored.get("icc", False), masks, stored.get("unmarked")
    )
    source = read_manifest(predictions) if predictions else cohort
    predicted = {
        entry: replace(entry, annotations=own.annotations, label=own.label, extra=own.extra)
        for entry, own in (matched_rows(cohort, source) if predictions else ())
    }
    judge, note = _judge(plan, stored, bool(predicted))
    scores = _scores(results, judge) if results else {}
    measured = _cells(source.path.with_name(MEASUREMENTS), "slide_id")
    tables = sorted(results.glob(f"predictions/*/*{ATTENTION}"), reverse=True) if results else []
    attention = {path.name.removesuffix(ATTENTION): path for path in tables}

    judged = set(scores) | {entry.patient_id for entry in predicted}
    # An evaluation of the test set may have been copied away from its study's ledger.
    tested = set(scores) if stored.get("split") == Side.test.value else set()
    withheld = _withheld(settings, cohort, reading, judged, tested) if judged else set()
    if withheld:
        note = f"Without split=test, the sealed patients' predictions are left out. {note}"
    rows = []
    for entry in entries:
        if not predictions:
            entry = replace(entry, annotations=entry.annotations + entry.proposed_regions)
        cells = {"patient_id": entry.patient_id, "slide_id": entry.slide_id, "label": entry.label or ""}
        cells |= {"site": entry.site or "", "split": entry.split or "", **_other_cells(entry)}
        if entry.patient_id in withheld:
            rows.append(Row(entry, cells | {"split": "test"}, withheld=True))
            continue
        if own := predicted.get(entry):
            # Beside shapes, `label` is only a copy of the cohort's.
            cells |= _other_cells(own) | {"predicted": "" if own.annotations else own.label or ""}
        cells |= measured.get(entry.slide_id, {}) | scores.get(entry.patient_id, {})
        columns = (own or entry).extra.items()
        maps = {
            name: (source if own else cohort).resolve(cell)
            for name, cell in columns
            if cell and _is_map(name)
        }
        rows.append(Row(entry, cells, own, maps, attention.get(file_stem(entry.slide_id))))
    title = results.resolve().name if results else cohort_name(manifest)
    return Collection(title, rows, reading, judge, note)


def _recorded(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The plan and the settings of a run or an evaluation. A folder of predictions has neither."""
    if (folder / "run.json").is_file():
        stored = recorded_settings(folder)
        if not stored.get("cohort") and (preset := stored.get("data")):
            stored |= {
                "cohort": preset["manifest"],
                "readers": stored.get("readers") or preset.get("readers"),
            }
        return json.loads((folder / "run.json").read_bytes())["plan"], stored
    if (folder / "evaluation.json").is_file():
        record = json.loads((folder / "evaluation.json").read_bytes())
        stored, recipe = record["settings"], record["recipe"]
        preset = recipe.get("data", {}).get("manifest") if stored["split"] == Side.test.value else None
        return record["plan"], {"cohort": preset, "icc": recipe.get("icc", False)} | stored
    if not any((folder / name).is_file() for name in (MANIFEST, "predictions.csv")):
        raise UserError(f"run={folder} has no results. Give a folder that train, evaluate or predict wrote.")
    return {}, {}


def _manifests(
    settings: ViewSettings, results: Path | None, stored: dict[str, Any]
) -> tuple[Path, Path | None]:
    """The manifest of the slides, and any other that has their predictions."""
    cohort, predictions = (Path(text) if text else None for text in (settings.cohort, settings.predictions))
    if results:
        own = (results / "predictions" / MANIFEST, results / MANIFEST)
        predictions = next((path for path in own if path.is_file()), None)
        if stored.get("predictions"):
            predictions = recorded_path(stored["predictions"])
        if not cohort and stored.get("cohort"):
            cohort = recorded_path(stored["cohort"])
        if not (cohort.exists() if cohort else predictions and not stored):
            raise UserError(f"The slides of {results} can't be found. Give their manifest as cohort=FILE.")
    paths = [path / MANIFEST if path.is_dir() else path for path in (cohort, predictions) if path]
    first, *others = paths or [ensure_demo(study_root() / "data" / "demo")]
    return first, next(iter(others), None)


def _judge(plan: dict[str, Any], stored: dict[str, Any], has_predictions: bool) -> tuple[Judge | None, str]:
    """How the results were scored, or else why no errors can be drawn."""
    if not has_predictions:
        return None, ""
    if not plan:
        return None, "To see errors too, run `lobule evaluate` with out=DIR, and then view run=DIR."
    if stored.get("readers") and "readers" in task_specs(plan["task"])[0].settings:
        return None, "Errors are not drawn, since the truth is the readers' consensus. The report has them."
    task, class_map = load_task(plan["task"], plan.get("labels")), ClassMap.from_json(plan["class_map"])
    return Judge(task, class_map, Scoring(True, stored["match_um"])), ""


def _withheld(
    settings: ViewSettings, cohort: Cohort, reading: ReadOptions, judged: set[str], tested: set[str]
) -> set[str]:
    """The sealed patients among the `judged`. With split=test there are none, and the study's ledger records that."""
    study = choose_study(ViewSettings(cohort=str(cohort.path)))
    inventory = image_inventory(cohort, reading, study)
    with cohort_ledger(inventory, study, save=False) as (_, places):
        sealed = tested | {patient for patient, place in places.items() if place.test}
    sealed |= {entry.patient_id for entry in cohort.entries if entry.split == Side.test.value}
    if settings.split != Side.test:
        return sealed & judged
    if not sealed & judged:
        raise UserError("split=test: no sealed patient has predictions here. Leave it out.")
    times = note_test_scoring(inventory, study, f"view of {settings.run or settings.predictions}")
    say(f"This counts as scoring number {times} of the study's test patients.", style="yellow")
    return set()


def _scores(results: Path, judge: Judge | None) -> Cells:
    """Each patient's headline metrics, or their predicted outcome."""
    for name in ("predictions/out_of_fold.csv", "predictions.csv"):
        if outcomes := _cells(results / name, "patient_id"):
            return outcomes
    headline = judge.task.headline if judge else ()
    return _cells(results / "patients.csv", "patient_id", ("fold", *headline))


def _cells(path: Path, key: str, wanted: Sequence[str] = ()) -> Cells:
    """A table's other cells, for each value of `key` that has just one row. Empty if there is no such table."""
    if not path.is_file() or key not in (frame := read_table(path).frame):
        return {}
    frame = frame.drop_duplicates(key, keep=False).set_index(key)
    columns = frame.columns.intersection(wanted or frame.columns).drop("slide_id", errors="ignore")
    return dict(zip(frame.index, frame[columns].to_dict("records"), strict=False))


def _other_cells(entry: Entry) -> dict[str, str]:
    return {name: str(cell) for name, cell in entry.extra.items() if not OWN_COLUMNS.fullmatch(name)}


def _is_map(column: str) -> bool:
    return column.startswith((PROBABILITIES, UNCERTAINTY)) and bool(OWN_COLUMNS.fullmatch(column))

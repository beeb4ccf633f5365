"""Lobule removes or replaces only a file that it wrote and that is unchanged since."""

import json
import os
import shutil
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from lobule import UserError, api
from lobule.cohort.manifest import read_manifest
from lobule.files import write_text
from lobule.outputs import Output, claim_folder, writing_results
from lobule.study import shipped
from lobule.training import network_learner
from tests.cohorts import write_cohort

NAMES = ["report.html", "metrics.json", "figures/a.svg", "figures/b.svg", "models/x/model.json"]


class Pixelwise(nn.Conv2d):
    def __init__(self, outputs):
        super().__init__(3, outputs, 1)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".records" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def write(folder, files, command="analyse"):
    with writing_results(folder, command) as staged:
        for name, text in files.items():
            write_text(staged / name, text)


def test_own_files_are_replaced_and_stale_ones_go(tmp_path):
    write(tmp_path, {"a.csv": "1", "figures/old.svg": "1"})
    write(tmp_path, {"a.csv": "2"})
    assert contents(tmp_path) == {"a.csv": "2"}
    assert not (tmp_path / "figures").exists()


def test_an_edited_file_blocks_new_results_whole_but_not_a_repeat(tmp_path):
    write(tmp_path, {"a.csv": "1", "b.csv": "1"})
    (tmp_path / "b.csv").write_text("mine")
    write(tmp_path, {"a.csv": "1", "b.csv": "1"})
    with pytest.raises(UserError, match=r"b\.csv was edited"):
        write(tmp_path, {"a.csv": "2", "b.csv": "2"})
    assert contents(tmp_path) == {"a.csv": "1", "b.csv": "mine"}


@pytest.mark.parametrize("obstacle", ["another command", "folder", "broken link"])
def test_whatever_else_has_the_name_is_refused(tmp_path, obstacle):
    if obstacle == "another command":
        write(tmp_path, {"report.html": "theirs"}, "check")
    else:
        (tmp_path / "report.html").mkdir() if obstacle == "folder" else (tmp_path / "report.html").symlink_to(
            "gone"
        )
    with pytest.raises(UserError, match="written by something else"):
        write(tmp_path, {"report.html": "new"})


def test_files_of_lobule_0_3_are_renamed_since_nobody_knows_if_they_were_edited(tmp_path):
    for name, text in {
        ".lobule-analyse": "patients.csv\nfigures",
        "patients.csv": "edited",
        "figures/mine.svg": "m",
    }.items():
        write_text(tmp_path / name, text)
    write(tmp_path, {"patients.csv": "new", "figures/a.svg": "a"})
    kept = {"patients.earlier-1.csv": "edited", "figures/mine.svg": "m", "patients.csv": "new"}
    assert kept.items() <= contents(tmp_path).items()


def test_a_command_sweeps_only_its_own_leftovers_and_keeps_a_twin_out(tmp_path, monkeypatch):
    monkeypatch.setattr("lobule.outputs.LOCK_SECONDS", 0)
    for name in (".partial-1-train/weights", ".partial-2-check/report.html"):
        write_text(tmp_path / ".records" / name, "")
    with claim_folder(tmp_path, "train"):
        assert [path.name for path in tmp_path.glob(".records/.partial-*")] == [".partial-2-check"]
        with pytest.raises(UserError, match="Another process"), claim_folder(tmp_path, "train"):
            pass


WRITES = st.tuples(
    st.sampled_from(["write", "killed"]),
    st.dictionaries(st.sampled_from(NAMES), st.sampled_from("abc")),
    st.integers(0, 6),
)
EDITS = st.tuples(st.sampled_from(["edit", "delete"]), st.sampled_from(NAMES), st.none())


@settings(max_examples=150)
@given(st.lists(WRITES | EDITS | st.just(("remove", None, None)), max_size=12))
def test_no_sequence_of_writes_kills_and_removals_touches_a_users_file(actions):
    with TemporaryDirectory() as name:
        folder, mine, move = Path(name), {}, shutil.move
        for number, (action, what, moves) in enumerate(actions):
            if action == "edit":
                mine[what] = f"mine {number}"
                write_text(folder / what, mine[what])
            elif action == "delete":
                mine.pop(what, None)
                (folder / what).unlink(missing_ok=True)
            elif action == "remove":
                Output(folder, "analyse").remove()
                assert contents(folder) == mine
            else:
                effects = [*[move] * (moves if action == "killed" else len(NAMES) + 2), None]
                with (
                    suppress(InterruptedError),
                    patch("shutil.move", lambda *paths, left=effects: (left.pop(0) or interrupt)(*paths)),
                ):
                    try:
                        write(folder, what)
                        assert contents(folder) == what | mine
                    except UserError:
                        assert mine.keys() & what.keys()
            assert mine.items() <= contents(folder).items()


def interrupt(*_):
    raise InterruptedError


def small_study(folder):
    write_cohort(folder / "data", 4, side=64)
    model = {"name": "small", "network": {"_target_": f"{__name__}.Pixelwise"}}
    recipe = yaml.safe_dump({"model": model, "patch": 64, "batch_size": 2, "steps": 1, "folds": 2})
    write_text(folder / "conf/model/small.yaml", f"# @package _global_\n{recipe}")
    write_text(
        folder / "table.csv",
        "patient_id,group,size\n" + "".join(f"P{n},{'ab'[n % 2]},{n}\n" for n in range(8)),
    )


def train(out, seed=0, overwrite=True):
    return api.train(model="small", cohort="data/cohort.csv", out=out, seed=seed, overwrite=overwrite)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    with (
        chdir(folder),
        patch.object(network_learner, "export_onnx"),
        patch.dict(os.environ, MLFLOW_TRACKING_URI=""),
    ):
        small_study(folder)
        for seed in (0, 1):
            train(f"base_{seed}", seed)
        yield folder


COHORT = {"cohort": "data/cohort.csv"}
COMMANDS = {
    "train": lambda out, n: train(out, n, overwrite=False),
    "overwrite": lambda out, n: train(out, n),
    "predict": lambda out, n: api.predict(run=f"base_{n}", **COHORT, out=f"{out}/predictions"),
    "evaluate": lambda out, n: api.evaluate(
        **COHORT, predictions=f"base_{n}/predictions/cohort.csv", out=out
    ),
    "check": lambda out, n: api.check(**COHORT, folds=2 + n, out=out),
    "split": lambda out, n: api.split(**COHORT, folds=2 + n, out=out),
    "compare": lambda out, n: api.compare(runs=[f"base_{n}", f"base_{1 - n}"], out=out),
    "tune": lambda out, n: api.tune(model="small", **COHORT, trials=1, seed=n, overwrite=True, out=out),
    "convert": lambda out, n: api.convert(
        annotations=f"data/P0{n}_mask.png", out=f"{out}/a.geojson", overwrite=True
    ),
}
USERS_NAMES = [
    "figures/mine.svg",
    "tables/mine.csv",
    "models/notes.txt",
    "predictions/fold_0/copy.geojson",
    "patients.csv",
]


@settings(max_examples=10)
@given(
    st.lists(st.sampled_from(list(COMMANDS)), min_size=1, max_size=2),
    st.lists(
        st.tuples(st.integers(0, 1), st.integers(0, 1), st.integers(0, 99), st.sampled_from(USERS_NAMES)),
        min_size=2,
        max_size=3,
    ),
)
@example(
    ["overwrite", "predict"],
    [(0, 0, 7, USERS_NAMES[0]), (1, 0, 30, USERS_NAMES[2]), (0, 1, 3, USERS_NAMES[3])],
)
@example(["convert"], [(0, 0, 0, USERS_NAMES[0]), (0, 1, 0, USERS_NAMES[0])])
@example(["tune"], [(0, 0, 0, USERS_NAMES[0]), (0, 1, 0, USERS_NAMES[0])])
def test_after_any_commands_every_file_that_the_user_added_or_edited_is_in_place(trained, commands, turns):
    with TemporaryDirectory(dir=trained) as parent:
        out, mine = Path(parent, "out"), {}
        for number, (command, variant, edited, added) in enumerate(turns):
            try:
                COMMANDS[commands[command % len(commands)]](out, variant)
            except UserError as error:
                assert number and "edited" in str(error)
            assert {path: path.read_bytes() for path in mine} == mine
            visible = [path for path in sorted(out.rglob("*.*")) if "/." not in str(path.relative_to(parent))]
            # Optuna's journal is appended to, never replaced.
            written = [path for path in visible if path.is_file() and "journal" not in path.name]
            for path in (written[edited % len(written)], out / added):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    file.write(b" ")
                mine[path] = path.read_bytes()


@pytest.mark.parametrize("overwrite", [True, False])
def test_a_new_run_works_round_corrected_predictions(trained, overwrite):
    run = train(f"corrected_{overwrite}")
    corrected = next(run.glob("predictions/fold_0/*.geojson"))
    mine = {
        corrected: "corrected",
        corrected.with_name("copy.geojson"): "copy",
        run / "figures/mine.svg": "<svg/>",
    }
    for path, text in mine.items():
        path.write_text(text)
    before = json.loads((run / "run.json").read_text())["id"]
    train(run, 1, overwrite)
    assert {path: path.read_text() for path in mine} == mine
    assert json.loads((run / "run.json").read_text())["id"] != before
    listed = [entry.annotations[0] for entry in read_manifest(run / "predictions/cohort.csv").entries]
    assert {path.parent.name for path in listed} == {"fold_0.2", "fold_1"}
    assert Path(f"{run}.earlier-1").exists() != overwrite


def test_a_run_of_lobule_0_3_is_set_aside_whole_even_with_overwrite(trained):
    run = Path(shutil.copytree("base_0", "old", ignore=shutil.ignore_patterns(".records", "*.hardware.json")))
    shapes = next(run.glob("predictions/fold_0/*.geojson"))
    for path in (shapes, run / "figures/mine.svg", run / "models/notes.txt", run / "patients.csv"):
        path.write_text("mine")
    before = {path.relative_to(run): path.read_bytes() for path in run.rglob("*") if path.is_file()}
    train(run, 1)
    assert [path.read_text() for path in (shapes, run / "figures/mine.svg", run / "models/notes.txt")] == [
        "mine"
    ] * 3
    del before[Path("models/notes.txt")]
    assert {name: ("old.earlier-1" / name).read_bytes() for name in before} == before


@pytest.mark.parametrize(
    "path",
    [shipped("dvc.yaml"), *sorted(shipped("studies").glob("*/dvc.yaml"))],
    ids=lambda path: path.parent.name,
)
def test_dvc_deletes_no_output_before_its_stage(path):
    for stage in yaml.safe_load(path.read_text())["stages"].values():
        stage = stage.get("do", stage)
        for output in (*stage["outs"], *stage.get("metrics", ()), *stage.get("plots", ())):
            assert isinstance(output, dict) and all(options["persist"] for options in output.values()), output

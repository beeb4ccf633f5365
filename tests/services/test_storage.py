import json
import subprocess
import sys

import pytest
import yaml

from lobule import api
from tests.cohorts import write_cohort
from tests.services.daemons import program
from tests.terminal import Terminal
from tests.training.test_launchers import QUICK

# Fills the disk to leave more room each time, so that the run meets its end at one write after another.
ON_A_SMALL_DISK = """
import contextlib, io, json, pathlib, shutil, sys
from lobule.cli.main import main

def train(*more):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        return main(["train", *sys.argv[1:], *more]), errors.getvalue()

def contents(run, pattern="*"):
    return {path.relative_to(run): path.read_bytes() for path in pathlib.Path(run).rglob(pattern) if path.is_file()}

shutil.copytree("../data", "data")
assert train("out=earlier")[0] == 0
earlier, filler, tries = contents("earlier"), pathlib.Path("filler"), []
for room in (0, 100_000, 2_000_000, 9_000_000):
    filler.write_bytes(bytes(shutil.disk_usage(".").free - room))
    tries.append(train("out=later"))
    filler.unlink()
assert train("out=later")[0] == 0
assert contents("earlier") == earlier
assert contents("later", "*.safetensors") == contents("earlier", "*.safetensors")
print(json.dumps(tries))
"""


def test_a_full_disk_is_named_and_the_same_command_completes_once_there_is_room(study):
    write_cohort(study / "data", 4)
    (study / "small").mkdir()
    # The mount exists only for this command.
    mount = 'mount -t tmpfs -o size=64m tmpfs small && cd small && exec "$@"'
    private = [program("unshare", "util-linux"), "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("this machine doesn't let a user mount a small disk")
    done = subprocess.run(
        [*private, sys.executable, "-c", ON_A_SMALL_DISK, *QUICK], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for status, error in json.loads(done.stdout):
        assert status == 2
        assert "is full" in error or "No space left" in error
        assert "Traceback" not in error


def test_a_fresh_clone_pulls_the_same_metrics_from_s3_and_has_nothing_to_rerun(
    s3, study, monkeypatch, capsys
):
    pytest.importorskip("dvc_s3")
    folder = api.init(out="ours").absolute()
    write_cohort(folder / "data" / "mine", 4)
    params = yaml.safe_load((folder / "params.yaml").read_text())
    params |= {"inputs": "data/mine", "generate": [], "common": {"cohort": "data/mine/cohort.csv"}}
    params["split"] |= {"folds": 2}
    params["train"] |= {"steps": 2, "patch": 64, "model": {"network": {"width": 2}}}
    (folder / "params.yaml").write_text(yaml.safe_dump(params))
    terminal, clone = Terminal(monkeypatch, capsys), study / "theirs"
    terminal(
        "cd ours", f"dvc remote add -d team s3://study/dvc && dvc remote modify team endpointurl {s3.uri}"
    )
    terminal("dvc add data/mine && dvc repro && git add -A && git commit -m first && dvc push")

    terminal("git clone . ../theirs", "cd ../theirs")
    assert not (clone / "results/imnet/models").exists()
    assert "Running stage" not in terminal("dvc pull && dvc repro")
    for name in ("metrics.json", "models/fold_1/weights.safetensors"):
        assert (clone / "results/imnet" / name).read_bytes() == (folder / "results/imnet" / name).read_bytes()

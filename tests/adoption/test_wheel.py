"""The wheel, installed and used outside the checkout. benchmarks/installs.py also installs its dependencies."""

import ast
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import yaml
from mlflow import MlflowClient
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.cohorts import read_csv, write_cohort
from tests.manual import REPOSITORY

SHIPPED = [
    path.relative_to(REPOSITORY).as_posix()
    for pattern in (
        "conf/**/*.yaml",
        "pretrained/breast_*/*",
        "studies/*/dvc.yaml",
        "studies/*/params.yaml",
        "dvc.yaml",
        "params.yaml",
        "train.py",
    )
    for path in REPOSITORY.glob(pattern)
]
SOURCE = [
    path.relative_to(REPOSITORY).as_posix()
    for path in REPOSITORY.glob("src/lobule/**/*")
    if path.is_file() and "__pycache__" not in path.parts
]
PATIENTS_FILES = [
    "data/dcis/private.csv",
    "studies/grading/inputs/private.csv",
    "studies/grading/results/private.csv",
]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """From a copy of the checkout in which someone has worked on a cohort."""
    tree = tmp_path_factory.mktemp("tree")
    for name in (*SOURCE, *SHIPPED, *PATIENTS_FILES, "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_bytes(b"P01" if name in PATIENTS_FILES else (REPOSITORY / name).read_bytes())
    run(sys.executable, "-m", "hatchling", "build", cwd=tree)
    return next(tree.glob("dist/*.whl")), next(tree.glob("dist/*.tar.gz"))


def test_the_packages_hold_all_of_lobules_files_and_no_patients(built):
    with zipfile.ZipFile(built[0]) as wheel, tarfile.open(built[1]) as sdist:
        in_wheel = {name for name in wheel.namelist() if ".dist-info/" not in name}
        in_sdist = {name.partition("/")[2] for name in sdist.getnames()}
    assert in_wheel == {name.removeprefix("src/") for name in SOURCE} | {
        f"lobule/shipped/{n}" for n in SHIPPED
    }
    assert {*SOURCE, *SHIPPED} <= in_sdist
    assert in_sdist.isdisjoint(PATIENTS_FILES)


def test_every_library_that_is_imported_is_a_declared_dependency():
    imported = set()
    for path in REPOSITORY.glob("src/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    declared = {canonicalize_name(Requirement(text).name) for text in project["dependencies"]}
    providers = packages_distributions()
    libraries = imported - sys.stdlib_module_names - {"lobule"}
    assert {
        name for name in libraries if declared.isdisjoint(map(canonicalize_name, providers[name]))
    } == set()


def test_a_study_runs_from_the_wheel_and_still_works_after_it_is_moved(built, study, monkeypatch):
    environment = study / "environment"
    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", built[0])
    # This lends the dependencies. Python doesn't read .pth files in a lent folder, so the checkout stays unseen.
    (next(environment.glob("lib/*/site-packages")) / "lent.pth").write_text(sysconfig.get_path("purelib"))
    folders = python.parent, Path(sys.executable).parent, os.environ["PATH"]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert Path(shutil.which("lobule")).parent == python.parent
    assert run(python, "-c", "import lobule; print(lobule.__file__)").startswith(str(environment))

    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        write_cohort(study / "empty", 1)
        run(
            "lobule",
            "predict",
            "run=breast_nuclei",
            "images=P00.png",
            "mpp=0.5",
            "out=nuclei",
            cwd=study / "empty",
        )
    assert int(read_csv("empty/nuclei/measurements.csv")["nucleus_count"][0]) > 0

    first = study / "first"
    first.mkdir()
    run("lobule", "init", "studies=[grading]", cwd=first)
    assert [path.parent.name for path in first.glob("studies/*/inputs")] == ["grading"]
    write_cohort(first / "data" / "mine", 4)
    params = yaml.safe_load((first / "params.yaml").read_text())
    params |= {"inputs": "data/mine", "generate": [], "common": {"cohort": "data/mine/cohort.csv"}}
    params["split"] |= {"folds": 2}
    params["train"] |= {"steps": 2, "patch": 64, "only_fold": 0, "model": {"network": {"width": 2}}}
    (first / "params.yaml").write_text(yaml.safe_dump(params))
    assert "Running stage 'train@imnet'" in run("dvc", "repro", cwd=first)

    (study / "archive").mkdir()
    monkeypatch.chdir(first.rename(study / "archive" / "Müller (2)"))
    assert "Running stage" not in run("dvc", "repro")
    new = write_cohort(Path("data/new"), 5).parent / "P04.png"
    run("lobule", "predict", "run=results/imnet", f"images={new}", "mpp=0.5", "out=predicted")
    assert read_csv("predicted/cohort.csv")["annotations"].tolist() == ["P04.geojson"]
    client = MlflowClient(f"sqlite:///{Path.cwd()}/mlflow.db")
    (experiment,) = client.search_experiments(filter_string="name = 'mine'")
    parent, fold = client.search_runs([experiment.experiment_id], order_by=["start_time"])
    assert "report.html" in [file.path for file in client.list_artifacts(parent.info.run_id)]
    assert "model" in [file.path for file in client.list_artifacts(fold.info.run_id)]

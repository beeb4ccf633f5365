"""The six pipelines as DVC reads them. Running them takes too long for a test."""

import shlex
from pathlib import Path

import pytest
import yaml
from dvc.repo import Repo

from lobule import UserError, api
from lobule.cli.main import main
from tests.cohorts import write_cohort

STUDIES = ["ecology", "inertia", "grading", "involution", "morphometry", "outcome"]


@pytest.fixture
def project(study, monkeypatch):
    monkeypatch.chdir(api.init(out="project", studies=STUDIES).absolute())
    return Path.cwd()


def test_a_new_study_has_only_the_pipelines_asked_for_and_more_can_be_added(study):
    assert main(["init"]) == 0
    assert not Path("studies").exists()
    Path("params.yaml").write_text("edited")
    assert main(["init", "studies=grading"]) == 0
    Path("studies/grading/params.yaml").write_text("edited")
    for names, message in (("grading", "already has studies/grading"), ("gradign", "Choose from: ecology")):
        with pytest.raises(UserError, match=message):
            api.init(studies=["inertia", names])
    assert [path.name for path in Path("studies").iterdir()] == ["grading"]
    assert {Path(name).read_text() for name in ("params.yaml", "studies/grading/params.yaml")} == {"edited"}


def test_every_stage_composes_and_follows_the_stages_that_it_reads(project, monkeypatch, capsys):
    stages = [stage for stage in Repo().index.stages if "studies" in stage.relpath]
    assert {Path(stage.wdir).name for stage in stages} == set(STUDIES)
    for stage in stages:
        monkeypatch.chdir(stage.wdir)
        capsys.readouterr()
        assert main([*shlex.split(stage.cmd)[1:], "--cfg", "job"]) == 0
        settings = yaml.safe_load(capsys.readouterr().out)
        named = [value for key, value in settings.items() if key != "out"] + settings.get("run", [])
        read = {"/".join(text.split("/")[:2]) for text in named if str(text).startswith("results/")}
        assert read <= {dependency.def_path for dependency in stage.deps}


def test_a_stage_takes_common_settings_and_refuses_files_that_dvc_does_not_watch(
    project, monkeypatch, capsys
):
    monkeypatch.chdir("studies/inertia")
    params = yaml.safe_load(Path("params.yaml").read_text())
    params["common"]["folds"] = 5
    params["compartments"]["cohort"] = str(write_cohort(project / "elsewhere", 2))
    Path("params.yaml").write_text(yaml.safe_dump(params))
    assert main(["predict", "--section", "predictions", "--cfg", "job"]) == 0
    assert main(["train", "--section", "compartments", "--cfg", "job"]) == 0
    assert "folds: 5" in capsys.readouterr().out
    assert main(["train", "--section", "compartments", "--inputs", "inputs"]) == 2
    assert "would miss a change to" in capsys.readouterr().err

"""Hydra's flags, a study's own conf/, and the way from the command line to training."""

import logging
import re
import traceback
from pathlib import Path

import pytest
import yaml

import lobule
from lobule import UserError, api
from lobule.cli.main import main
from lobule.study import shipped
from tests.cli.test_settings import shown
from tests.cohorts import TINY, write_cohort


def save(name, text):
    path = Path("conf", f"{name}.yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


@pytest.fixture
def printed(study, capsys):
    def run(line, status=0):
        assert main(line.split()) == status
        return "".join(capsys.readouterr())

    return run


def test_package_prints_one_part(printed):
    network = printed("train model=unet -c job -p model.network")
    assert network.startswith("# @package model.network\n")
    assert yaml.safe_load(network) == yaml.safe_load(printed("train model=unet -c job"))["model"]["network"]
    assert printed("train --package steps steps=7 --cfg job") == "7\n"
    assert "no 'model.nett'. Choose from: " in printed("train -c job -p model.nett", 2)


def test_interpolations_are_resolved_only_on_request(printed):
    line = "train seed=4 split_seed=${seed} -c job -p split_seed"
    assert (printed(line), printed(f"{line} --resolve")) == ("${seed}\n", "4\n")


@pytest.mark.parametrize("flags", ["--resolve", "-p model", "--info -c job"])
def test_a_flag_that_would_do_nothing_is_refused(printed, flags):
    assert "--cfg" in printed(f"train {flags}", 2)


def test_info_says_where_settings_come_from_and_runs_nothing(study, printed):
    save("model/mine", "name: mine\nnetwork: {_target_: mine.Net}")
    logger = logging.getLogger()
    before = logger.level, list(logger.handlers)
    tree = printed("train model=mine --info defaults-tree")
    assert re.search(r"lobule_defaults.*model: mine.*demo: segmentation.*experiment: null", tree, re.DOTALL)
    folders = re.findall(r"file://(\S+)", printed("train -i searchpath"))
    assert folders == [str(study / "conf"), str(shipped("conf"))]
    whole = printed("tune --info classes=[duct] storage=postgresql://ann:secret@example.org/db")
    assert (whole.count("Defaults List"), "secret" in whole) == (1, False)
    assert yaml.safe_load(whole.rpartition("******\n")[2])["classes"] == ["duct"]
    assert "lobule_schema" in printed("export run=a --info defaults")
    assert ((logger.level, logger.handlers), [path.name for path in study.iterdir()]) == (before, ["conf"])


def test_config_name_takes_the_place_of_config_yaml(study, capsys):
    def chosen(*arguments):
        settings = shown(capsys, *arguments)
        return settings["model"]["name"], settings["lr"], settings["folds"]

    save("config", "defaults: [{model: micronet}]\nfolds: 7")
    save("quick", "defaults: [{model: unet}, _self_]\nlr: 0.5")
    save("extending", "defaults: [config, {override model: unet}]\nlr: 0.5")
    save("below", "defaults: [_self_, {model: unet}]\nlr: 0.5\nfolds: 4")
    assert chosen()[::2] == chosen("-cn", "config")[::2] == ("micronet", 7)
    assert chosen("--config-name", "quick") == ("unet", 0.5, 3)
    assert chosen("--config-name=quick.yaml", "model=imnet", "lr=0.25") == ("imnet", 0.25, 3)
    assert chosen("-cn", "extending") == ("unet", 0.5, 7)
    assert chosen("-cn", "below", "cohort=c.csv") == ("unet", 0.01, 4)
    save("slides", "run: [a, b]\nflips: true")
    assert shown(capsys, "-cn", "slides", command="predict")["run"] == ["a", "b"]


def test_mistakes_in_a_named_config_are_explained(printed):
    save("typo", "stpes: 5")
    save("own", "model: {name: own, network: {_target_: own.Net}}")
    assert "Choose from: config, own, typo" in printed("train -cn missing", 2)
    assert "conf/typo.yaml: stpes" in printed("train -cn typo", 2)
    assert yaml.safe_load(printed("train -cn own -c job -p model.network")) == {"_target_": "own.Net"}
    assert "another model" in printed("train -cn own model=unet", 2)


@pytest.mark.parametrize(
    ("group", "text", "remedy"),
    [
        ("experiment", "steps: 5", "Make `# @package _global_` its very first line"),
        ("experiment", "# Mine.\n# @package _global_\nsteps: 5", "its very first line"),
        ("model", "model: {name: mine, network: {_target_: mine.Net}}", "# @package _global_"),
        ("data", "data: {name: mine, manifest: c.csv}\nscale: 2", "# @package _global_"),
        ("experiment", "\ufeff# @package _global_\nsteps: 5", "without BOM"),
        ("model", "name: mine\nnetwrok: {}", "netwrok"),
        ("experiment", "# @package _global_\nstpes: 5", "stpes"),
    ],
)
def test_a_file_without_its_package_line_is_explained(printed, group, text, remedy):
    save(f"{group}/mine", text)
    message = printed(f"train {group}=mine", 2)
    assert f"conf/{group}/mine.yaml" in message
    assert remedy in message
    assert ("Hydra put" in message) == (remedy not in ("netwrok", "stpes"))


def test_a_new_studys_conf_lists_every_default_and_fixes_none(study, capsys):
    without = shown(capsys, "cohort=c.csv")
    api.init()
    capsys.readouterr()
    text = Path("conf/config.yaml").read_text()
    assert (yaml.safe_load(text), shown(capsys, "cohort=c.csv")) == (None, without)
    uncommented = re.sub(r"(?m)^# ", "", text.partition("\n\n")[2])
    assert uncommented == (shipped("conf") / "config.yaml").read_text()
    save("config", text.replace("# folds: 3", "folds: 5"))
    assert shown(capsys, "cohort=c.csv") == without | {"folds": 5}

    save("quick", "steps: 5")
    for line in re.findall(r"\| `lobule (.+)` \|", Path("conf/README.md").read_text()):
        assert main(line.split() if "--info" in line else [*line.split(), "-c", "job"]) == 0


def test_at_most_six_files_lie_between_the_command_line_and_a_training_step(study, monkeypatch):
    from lobule.training import module

    package, files = Path(lobule.__file__).parent, []

    def note_stack(*_):
        paths = [Path(frame.filename) for frame in traceback.extract_stack()] + [Path(module.__file__)]
        files.extend(path.relative_to(package).as_posix() for path in paths if path.is_relative_to(package))
        raise UserError("Far enough.")

    monkeypatch.setattr(module.FoldModule, "training_step", note_stack)
    assert main(["train", *TINY, f"cohort={write_cohort(study / 'data', 4)}", "folds=2", "steps=1"]) == 2
    assert files[0] == "cli/main.py"
    assert len(set(files)) <= 6, files

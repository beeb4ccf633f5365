import re
import shlex
import subprocess
import sys

import pytest
import yaml

from lobule.analyses import analysis_names
from lobule.cli.catalogue import COMMANDS
from lobule.cli.main import main
from lobule.study import shipped


def shown(capsys, *arguments, command="train"):
    assert main([command, *arguments, "--cfg", "job"]) == 0
    return yaml.safe_load(capsys.readouterr().out)


@pytest.mark.parametrize("command", [*COMMANDS, *(f"analyse analysis={name}" for name in analysis_names())])
def test_help_lists_real_settings_and_a_valid_example(study, capsys, command):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    page = capsys.readouterr().out
    _, name, *example = shlex.split(page.splitlines()[-1])
    settings = shown(capsys, *example, command=name)
    key, value = example[-1].split("=")
    taken = settings[key]
    assert (f"[{','.join(taken)}]" if isinstance(taken, list) else str(taken)) == value
    lines = page.partition("main settings:\n")[2].partition("\n\n")[0].splitlines()
    listed = {key for line in lines for key in re.findall(r"(\w+)[\w.]*=", line[:31])}
    assert listed and listed <= {*settings, "experiment"}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("stpes=5", "There is no setting 'stpes'. Did you mean steps?"),
        ("crops=5", "`crops` would have no effect: only the grading task uses it. Leave it out."),
    ],
)
def test_a_mistaken_key_is_refused_before_anything_slow_is_imported(study, mistake, message):
    (study / "c.csv").touch()
    command = ["train", "cohort=c.csv", mistake]
    code = f"import sys; from lobule.cli.main import main; print(main({command}), *sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    status, *modules = done.stdout.split()
    assert (status, done.stderr) == ("2", f"Error: {message}\n")
    assert not {"torch", "mlflow", "numpy", "pandas"} & set(modules)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model=imnett", "no model 'imnett'. Choose from: abmil"),
        ("data=nothing", "no data 'nothing'"),
        ("width=4", "Did you mean model.network.width?"),
        ("model.network.widht=4", "Did you mean model.network.width"),
        ("augment.stian=0", "Did you mean augment.stain"),
        ("+stpes=5", "no setting 'stpes'. Did you mean steps?"),
        ("+augment.hue=0.1", "no setting 'augment.hue'"),
        ("steps=many", "steps: Value 'many'"),
        ("steps=0", "steps=0 is out of range"),
        ("folds=1", "from 2 to"),
        ("patch=100", "a multiple of 32"),
        ("scale=20x", "microns per pixel"),
        ("unmarked=yes", "background, unknown"),
        ("seed=0,1", "add -m"),
        ("steps", "key=value"),
        ("--steps 5", "key=value"),
        ("classes={a:b:c}", "Can't read classes"),
        ("cohort=missing.csv", "missing.csv"),
        ("data=tnbc", "lobule import source=tnbc"),
    ],
)
def test_mistakes_end_in_status_2_and_a_remedy(study, capsys, arguments, message):
    assert main(["train", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "path", ["Müller/c.csv", "data (1)/c.csv", "a,b/c=d.csv", "007", "it's ${x}.csv", r"D:\a\c.csv"]
)
def test_paths_are_taken_as_typed(study, capsys, path):
    assert shown(capsys, f"cohort={path}")["cohort"] == path


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("[duct,nest]", ["duct", "nest"]),
        ("duct", ["duct"]),
        (
            "{Tumör cell: CD8+, #ff0000:ignore,1:duct}",
            {"Tumör cell": "CD8+", "#ff0000": "ignore", "1": "duct"},
        ),
        ("{'layer 1':\"ROI: a, b\",no:skip}", {"layer 1": "ROI: a, b", "no": "skip"}),
    ],
)
def test_labels_are_taken_as_typed(study, capsys, text, classes):
    assert shown(capsys, f"classes={text}")["classes"] == classes


def test_only_the_demo_shrinks_a_run(study, capsys):
    assert shown(capsys)["steps"] > 0
    assert shown(capsys, "cohort=c.csv")["steps"] is None
    assert shown(capsys, "data=tnbc")["steps"] is None


DEMO_MODELS = {
    "points": ["model=drdin"],
    "classification": ["model=classifier"],
    "boxes": ["model=faster_rcnn"],
    "grading": ["model=densenet_grader"],
    "outcome": ["model=abmil"],
}


@pytest.mark.parametrize(
    "path",
    sorted(
        set(shipped("conf").glob("*/*.yaml"))
        - {*shipped("conf").glob("search/*"), *shipped("conf").glob("launcher/*")}
    ),
    ids=lambda path: path.stem,
)
def test_every_shipped_file_composes(study, capsys, path):
    context = DEMO_MODELS.get(path.stem, []) + ["cohort=c.csv"] * (path.parent.name == "model")
    own = {
        key: value
        for key, value in yaml.safe_load(path.read_text()).items()
        if not isinstance(value, dict | list)
    }
    assert own.items() <= shown(capsys, *context, f"{path.parent.name}={path.stem}").items()


def test_a_studys_own_config_need_not_have_every_setting(study, capsys):
    (study / "conf").mkdir()
    (study / "conf" / "config.yaml").write_text("folds: 7\n")
    settings = shown(capsys, "cohort=c.csv")
    assert (settings["folds"], settings["set_aside"]) == (7, 0.15)


@pytest.mark.parametrize("typed", ["options.output_stride=16", "options={output_stride:16}"])
def test_a_new_option_for_timm_is_shown_the_way_in(typed, capsys):
    assert main(["train", "model=resnet50", f"model.network.{typed}", "--cfg", "job"]) == 2
    assert "+model.network.options.NAME=VALUE" in " ".join(capsys.readouterr().err.split())
    network = shown(capsys, "model=resnet50", f"+model.network.{typed}")["model"]["network"]
    assert network["options"] == {"output_stride": 16}


def test_a_studys_own_conf_wins(tmp_path, monkeypatch, capsys):
    folder = tmp_path / "Müller (1)" / "conf" / "model"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder.parents[1])
    (folder / "imnet.yaml").write_text(
        (shipped("conf") / "model/imnet.yaml").read_text().replace("0.01", "0.125")
    )
    assert shown(capsys, "model=imnet", "cohort=c.csv")["lr"] == 0.125
    assert shown(capsys, "model=unet", "cohort=c.csv")["lr"] != 0.125


def test_a_sweep_gives_each_job_its_own_folder(study, capsys):
    assert main(["train", "-m", "model=imnet,unet", "seed=0,1", "out=sweep", "--cfg", "job"]) == 0
    folders = [line for line in capsys.readouterr().out.splitlines() if line.startswith("out:")]
    assert folders == [
        f"out: sweep/model-{model}_seed-{seed}" for model in ("imnet", "unet") for seed in (0, 1)
    ]


def test_params_reach_only_their_own_and_later_stages(study, capsys):
    (study / "params.yaml").write_text(
        "common: {cohort: data (1)/c.csv}\nsplit: {folds: 5}\ntiles: {classes: {1: duct}, scale: null}\n"
        "train: {steps: 7, augment: {stain: 0}}\n"
    )
    train, split = (shown(capsys, "--params", "params.yaml", command=name) for name in ("train", "split"))
    assert (train["cohort"], train["folds"], train["classes"]) == ("data (1)/c.csv", 5, {"1": "duct"})
    assert (train["steps"], train["augment"]["stain"], split["steps"]) == (7, 0, None)

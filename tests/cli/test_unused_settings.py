"""Every setting that is given takes effect or is refused."""

import json
import shlex
import subprocess
import sys

import pytest
import yaml

from lobule import UserError, api
from lobule.analyses import analysis_names, load_analysis
from lobule.cli.catalogue import COMMANDS
from lobule.cli.compose import compose_settings
from lobule.cli.main import main
from lobule.cli.planning import plan_jobs
from lobule.cli.unused import refuse_unused, uses_of
from lobule.cli.uses import TASKS, TRAIN, conditions_of
from lobule.settings import Settings
from lobule.settings_text import flattened, plain
from lobule.tasks import task_specs, task_variants
from tests.cohorts import read_csv, settings, write_cohort

NEEDED = {
    "import": "source=folder",
    "convert": "annotations=a.xml",
    "predict": "run=[r]",
    "export": "run=r",
    "propose": "run=r cohort=c.csv",
    "merge": "proposals=p",
    "compare": "runs=[a,b]",
    "agreement": "table=t.csv",
    "groups": "table=t.csv value=[v] group=g",
    "survival": "table=t.csv time=t event=e",
}
GROUPS = {"model", "data", "experiment", "demo", "launcher", "search"}


def composed(name):
    if name in COMMANDS:
        return name, compose_settings(COMMANDS[name].schema, NEEDED.get(name, "").split())
    given = [f"analysis={name}", *NEEDED.get(name, "").split()]
    return "analyse", compose_settings(load_analysis(name).SETTINGS, given)


@pytest.mark.parametrize("name", [*(name for name in COMMANDS if name != "analyse"), *analysis_names()])
def test_every_setting_says_when_it_takes_effect(study, name):
    command, chosen = composed(name)
    table, tree = uses_of(command, chosen), plain(chosen)
    keys = {*flattened(tree), *(f"launcher.{key}" for key in tree.get("launcher", ()))}
    unlisted = {key for key in keys if conditions_of(key, table) is None}
    # These two name files in conf/ as well, and must not stand in for the settings under them.
    if command != "evaluate":
        unlisted |= {".".join(key.split(".")[:2]) for key in keys if key.startswith("model.")} - table.keys()
    unlisted |= {key for key in keys if key.startswith("launcher.")} - table.keys()
    assert not unlisted, "Add these to lobule.cli.uses or lobule.cli.unused."
    assert {key.partition(".")[0] for key in table} <= {*tree, *GROUPS}
    for key in keys:
        for condition in conditions_of(key, table):
            assert condition.reason
            condition.reads_cohort or condition.holds(chosen)


def test_the_command_line_and_each_task_agree_on_its_settings():
    of_pixels = {"boxes", "classification", "grading", "points", "segmentation"}
    assert set(TASKS) == {*of_pixels, "outcome", "tabular"}
    for name in of_pixels:
        assert task_specs(name) == tuple(task.spec for task in task_variants(name))
        assert {key for spec in task_specs(name) for key in spec.settings} <= TRAIN.keys()


def test_checking_a_tasks_settings_imports_nothing_slow():
    code = """
import sys
from lobule.cli.uses import TASKS, task_specs
list(map(task_specs, TASKS))
sys.exit("numpy" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


# From the manual: what each task has no use for, as its model is shipped.
OF_SEGMENTATION = "loss.dice loss.boundary loss.boundary_weight border.of"
OF_POINTS = "match_um loss.hausdorff"
OF_GRADING = "margin_um crops"
OF_TABLES = "table target event features covariates permutations"
OF_NETWORKS = (
    "unmarked masks mpp icc predicted_truth check_alignment scale tiles tile_budget model.mean model.std "
    "model.standardise model.flips start_from steps passes most_steps set_aside patch batch_size optimizer lr lr_decay "
    "weight_decay workers checkpoint_minutes launcher.devices augment.flips augment.rotation "
    "augment.scale augment.distortion augment.stain augment.blur augment.noise augment.colour augment.jpeg"
)
OWN = {
    "imnet": f"{OF_NETWORKS} {OF_SEGMENTATION} threshold",
    "drdin": f"{OF_NETWORKS} {OF_POINTS} threshold",
    "ssd": f"{OF_NETWORKS} threshold",
    "classifier": f"{OF_NETWORKS} labels readers largest_tile",
    "densenet_grader": f"{OF_NETWORKS} {OF_GRADING} labels readers threshold",
    "odx_classifier": OF_TABLES,
}
# These wait for another setting.
DEPENDENT = (
    "event_value horizon momentum consensus loss.agreement border.um patient_column "
    "launcher.partition launcher.account launcher.minutes launcher.memory_gb launcher.setup"
)


@pytest.mark.parametrize("model", OWN)
def test_each_task_refuses_exactly_the_settings_of_the_others(study, model):
    chosen = settings(f"model={model}")
    expected = {*" ".join([*OWN.values(), DEPENDENT]).split()} - {*OWN[model].split()}
    for command in ("split", "tiles", "train"):
        refused = set()
        for key in flattened(plain(chosen)):
            try:
                refuse_unused(command, ["model", key], [chosen], read_cohort=False)
            except UserError:
                refused.add(key)
        assert refused == expected


@pytest.fixture
def runs(study):
    for task in ("segmentation", "points"):
        (folder := study / task / "models/fold_0").mkdir(parents=True)
        (folder / "model.json").write_text(json.dumps({"plan": {"task": task}, "icc": task == "points"}))
        (study / task / "config.yaml").write_text("{cohort: c.csv, masks: binary}")
    (study / "tabular/models/fold_0").mkdir(parents=True)
    (study / "tabular/models/fold_0/tabular.json").touch()


# A line, the setting that it doesn't read, and what makes it read that.
CASES = [
    ("train", "momentum=0.5", "optimizer=sgd"),
    ("train", "launcher.partition=gpu", "launcher=slurm"),
    ("train", "passes=3", "cohort=c.csv"),
    ("train", "border.um=2", "border.of=duct"),
    ("train", "model.network.width=4 crops=3", None),
    ("train", "augment={stain:0} loss={hausdorff:1}", "model=drdin"),
    ("train model=classifier", "target=grade", "model=odx_classifier"),
    ("train model=odx_classifier", "augment.stain=0.1", "model=imnet"),
    ("train model=odx_classifier", "launcher.devices=2", None),
    ("train model=drdin", "+loss.function._target_=monai.losses.DiceLoss", "model=imnet"),
    ("train model=ssd", "model.flips=true", None),
    ("train model=sccnn", "largest_tile=2", "labels=areas"),
    ("train model=densenet_grader cohort=c.csv", "consensus=mean", "readers=r.csv"),
    ("train model=vgg19 model.network.weights=random", "model.network.frozen=3", "model.network.weights=hub"),
    ("train start_from=run", "model.mean=[0,0,0]", "start_from=null"),
    ("train model=vgg19 start_from=run", "model.network.weights=lab.safetensors", "start_from=null"),
    ("train", "hydra.run.dir=results", None),
    ("train split_by=site", "folds=5", "split_by=kfold"),
    ("train splits=s.csv", "split_seed=1", "test_fraction=0.2"),
    ("split model=imnet", "crops=3", "model=densenet_grader"),
    ("check", "momentum=0.5", "optimizer=sgd"),
    ("tune", "momentum=0.5", "search.optimizer=[adamw,sgd]"),
    ("tune", "'search.momentum=0.1 to 0.9'", "optimizer=sgd"),
    ("tune", "final=true", "nested=true"),
    ("predict run=points", "launcher.minutes=5", "launcher=slurm"),
    ("evaluate predictions=p.csv", "steps=5", None),
    ("evaluate predictions=p.csv", "model=cellnet", None),
    ("evaluate predictions=p.csv", "match_um=5", "task=points"),
    ("evaluate predictions=p.csv", "device=cpu", None),
    ("evaluate run=segmentation", "match_um=5", "run=points"),
    ("evaluate run=segmentation", "task=points", "run=points"),
    ("evaluate run=points split=test", "masks=auto", "cohort=external.csv"),
    ("evaluate run=segmentation", "labels=points", "run=points"),
    ("evaluate run=segmentation", "icc=true", "run=points"),
    ("evaluate run=points", "target=risk", "run=tabular"),
    ("evaluate run=tabular", "mpp=0.5", "run=points"),
    ("import source=demo", "pattern={patient}", "source=folder"),
    ("convert annotations=a.png", "mpp=0.5", "image=a.svs"),
    ("convert annotations=a.xml", "masks=binary", "annotations=a.png"),
    ("analyse analysis=ecology ducts=false", "min_ducts=2", "ducts=true"),
    ("analyse analysis=ecology cohort=c.csv", "aligned=true", "ihc=i.csv"),
    ("analyse analysis=ecology group=none", "strata=[site]", "group=label"),
    ("analyse analysis=grading", "folds=5", None),
    ("analyse analysis=inertia", "classes=[stroma]", None),
    ("analyse analysis=involution cohort=c.csv", "age=years", "patients=p.csv"),
    ("analyse analysis=involution cohort=c.csv", "seed=1", "readers=r.csv"),
    ("analyse analysis=morphometry", "second_patients=p.csv", "second_cohort=c.csv"),
    ("analyse analysis=groups table=t.csv value=v group=g paired=true", "resamples=5", "paired=false"),
]


@pytest.mark.parametrize(("line", "unused", "enabling"), CASES, ids=[" ".join(case[:2]) for case in CASES])
def test_a_setting_is_refused_until_it_would_take_effect(runs, capsys, line, unused, enabling):
    arguments = shlex.split(f"{line} {unused}")
    assert main(arguments) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith(f"Error: `{arguments[-1].partition('=')[0].lstrip('+')}")
    assert "would have no effect" in message
    if enabling:
        assert main([*arguments, enabling, "--cfg", "job"]) == 0


def test_python_calls_are_refused_alike(study):
    with pytest.raises(UserError, match=r"`augment\.stain` would have no effect"):
        api.train(model="odx_classifier", augment={"stain": 0}, readers=None)


@pytest.mark.parametrize(
    "line",
    [
        "check model=densenet_grader crops=3 steps=5 lr=0.1",
        "split crops=3",
        "train -m model=imnet,densenet_grader crops=3",
        "train -m optimizer=adamw,sgd momentum=0.5",
        "train experiment=narayanan_unet optimizer=adamw",
        "evaluate experiment=narayanan_unet predictions=p.csv",
        "train experiment=run/experiment.yaml",
    ],
)
def test_a_line_or_a_preset_may_serve_several_runs(study, line):
    (study / "run").mkdir()
    (study / "run/experiment.yaml").write_text(yaml.safe_dump(plain(compose_settings(Settings, []))))
    assert main([*line.split(), "--cfg", "job"]) == 0


@pytest.mark.parametrize("chosen", ["model=unet", "data=tnbc"])
def test_a_choice_that_a_runs_experiment_would_overrule_is_refused(study, chosen):
    (study / "experiment.yaml").write_text(yaml.safe_dump(plain(settings("model=imnet"))))
    with pytest.raises(UserError, match=f"{chosen}: the experiment was made with another"):
        settings("experiment=experiment.yaml", chosen)
    assert settings("experiment=experiment.yaml", "model=imnet").model.name == "imnet"


def test_a_pipelines_setting_must_serve_one_of_its_models(study, capsys):
    params = {"models": ["unet", "densenet_grader"], "tiles": {"margin_um": 10}}
    params["train"] = {"model": {"network": {"width": 2}}}
    (study / "params.yaml").write_text(yaml.safe_dump(params))
    train = ["train", "--params", "params.yaml", "model=unet", "--cfg", "job"]
    assert (main(["tiles", "-m", "--params", "params.yaml", "--cfg", "job"]), main(train)) == (0, 0)
    (study / "params.yaml").write_text(yaml.safe_dump(params | {"models": ["unet", "imnet"]}))
    assert main(train) == 2
    assert "`margin_um` would have no effect" in capsys.readouterr().err


def test_a_setting_that_the_cohort_overrules_is_refused(study):
    manifest = write_cohort(
        study / "data", 4, fold=lambda n: n % 2, label=lambda n: "ab"[n // 2], annotations=lambda _: ""
    )
    with pytest.raises(UserError, match="`folds` would have no effect: your own folds"):
        api.split(cohort=manifest, folds=4)
    assert read_csv(api.split(cohort=manifest, folds=2))["fold"].tolist() == list("0101")
    for given in ("labels=points", "largest_tile=2", "mpp=0.25"):
        with pytest.raises(UserError, match="would have no effect"):
            plan_jobs("train", [f"cohort={manifest}", "model=classifier", given])
    assert plan_jobs("train", [f"cohort={manifest}", "model=vgg19", "labels=images", "mpp=0.5"])
    write_cohort(study / "data", 4, mpp=lambda n: 0.5 if n < 3 else "")
    assert plan_jobs("train", [f"cohort={manifest}", "mpp=0.25"])

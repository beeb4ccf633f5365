"""Every network through the command line, on a small demo cohort, with nothing downloaded."""

import json

import pytest

from lobule.cli.main import main
from lobule.demo import generate_cohort
from lobule.study import pretrained_names, shipped
from tests.cohorts import read_csv, settings

MODELS = {
    path.stem: settings(f"model={path.stem}").model for path in sorted(shipped("conf").glob("model/*.yaml"))
}
# tests/inference/test_pretrained.py trains the networks of the pretrained models.
NETWORKS = [
    name
    for name, model in MODELS.items()
    if model.task not in ("tabular", "outcome") and name not in pretrained_names()
]


@pytest.fixture(scope="module")
def small_demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    generate_cohort(folder / "data" / "demo", patients=6, side_um=448, mpp=1)
    return folder


@pytest.mark.parametrize(
    ("name", "others"),
    [(name, []) for name in NETWORKS]
    + [(name, ["data.manifest=data/demo/ihc.csv"]) for name in ("drdin", "sccnn")],
)
def test_it_trains_is_scored_and_predicts(name, others, small_demo, monkeypatch, tmp_path):
    monkeypatch.chdir(small_demo)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    # The contract test runs each real encoder.
    small = ["model.network.encoder=test_resnet", "model.network.weights=random"] * (
        "encoder" in MODELS[name].network
    )
    short = ["steps=2", "batch_size=2", "folds=2", "only_fold=0"]
    assert main(["train", f"model={name}", *small, *short, *others, f"out={tmp_path}/run"]) == 0
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert (tmp_path / "run/models/fold_0/model.onnx").exists() == (MODELS[name].task != "boxes")
    row = read_csv(tmp_path / "run" / "predictions" / "cohort.csv").iloc[0]
    given = ["annotations", str(tmp_path / "run/predictions" / row["annotations"])] * bool(row["annotations"])
    image = (tmp_path / "run" / "predictions" / row["image"]).resolve()
    (tmp_path / "one.csv").write_text(
        f"patient_id,image,{','.join(given[:1])}\nnew,{image},{','.join(given[1:])}\n"
    )
    assert main(["predict", f"run={tmp_path}/run", f"cohort={tmp_path}/one.csv", f"out={tmp_path}/out"]) == 0
    assert (tmp_path / "out" / read_csv(tmp_path / "out" / "cohort.csv")["overlay"][0]).is_file()

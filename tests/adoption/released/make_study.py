"""Make the tiny synthetic study that test_released_study.py opens. Run it with Lobule 0.3.0:

    git worktree add ../released 3cd7583 && make -C ../released install
    PYTHONPATH=../released ../released/.venv/bin/python tests/adoption/released/make_study.py

The archive has the study's files as that release wrote them. `expected.json` has values that it computed from them.
"""

import hashlib
import json
import tarfile
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import shapely
from PIL import Image
from scipy import ndimage

import lobule
from lobule import api

from lobule.tiles.store import PatientTiles  # isort: skip
from tests.cohorts import write_cohort, write_outlines

ARCHIVE = Path(__file__).absolute().with_name("study-0.3.0.tar.xz")
PATIENTS, SEALED, SIDE = 8, 2, 96
QUICK = {"folds": 2, "patch": 64, "batch_size": 2, "scale": 0.5, "launcher": {"jobs": 1}}
SMALL = ("model=nuclei_cnn", "model.network.width=4")
SCCNN = ("model=sccnn", "model.network.width=2")
# Caches and MLflow's store, which hold absolute paths and which no later command needs.
LEFT_OUT = (".lobule", "mlflow.db", "mlruns")
WHOLE = ("runs/discs/", "predictions/", "search/", "runs/forest/predictions")


def draw_cohort():
    """Discs as masks, as classified points and as graded outlines, and a table of features."""
    write_cohort(Path("data"), PATIENTS, SIDE, split=lambda n: "test" if n >= PATIENTS - SEALED else "train")
    manifest = pd.read_csv("data/cohort.csv")
    for patient in manifest["patient_id"]:
        mask = np.asarray(Image.open(f"data/{patient}_mask.png"))
        pieces, count = ndimage.label(mask)
        centres = [shapely.Point(x, y) for y, x in ndimage.center_of_mass(mask, pieces, range(1, count + 1))]
        cells = [("ab"[n % 2], centre) for n, centre in enumerate(centres)]
        lesions = [(str(n % 3 + 1), centre.buffer(9, 2)) for n, centre in enumerate(centres)]
        write_outlines(Path(f"data/{patient}_cells.geojson"), cells)
        write_outlines(Path(f"data/{patient}_grades.geojson"), lesions)
    for name in ("cells", "grades"):
        files = manifest["patient_id"] + f"_{name}.geojson"
        manifest.assign(annotations=files).to_csv(f"data/{name}.csv", index=False)
    random, high = np.random.default_rng(0), np.arange(6 * PATIENTS) % 2
    features = {name: (random.normal(size=len(high)) + high).round(3) for name in ("a", "b", "c", "d")}
    rows = {"patient_id": np.repeat(manifest["patient_id"], 6), "risk": np.where(high, "high", "low")}
    pd.DataFrame(rows | features).to_csv("data/features.csv", index=False)


def run_commands():
    masks, cells = {"cohort": "data/cohort.csv", **QUICK}, {"cohort": "data/cells.csv", **QUICK}
    table = {"cohort": "data/cohort.csv", "table": "data/features.csv", "target": "risk", "folds": 2}
    api.train(*SMALL, **masks, steps=60, lr=0.02, out="runs/discs")
    api.train("model=unet", "model.network.width=1", **masks, steps=20, out="runs/unet")
    api.train(*SMALL, "model.task=points", **cells, steps=100, lr=0.02, out="runs/points")
    api.train(*SCCNN, **cells, steps=20, out="runs/cells")
    api.train(
        *SCCNN,
        "model.task=grading",
        "labels=areas",
        **cells | {"cohort": "data/grades.csv"},
        steps=20,
        out="runs/grades",
    )
    api.train("model=involution_forest", "model.network.n_estimators=3", **table, out="runs/forest")
    api.train(
        "model=odx_classifier",
        "model.network.ranker=wilcoxon",
        "model.network.classifier=lda",
        **table,
        out="runs/ranked",
    )
    api.tune(*SMALL, **masks, steps=2, trials=2, out="search")
    api.predict(run="runs/discs", cohort="data/cohort.csv", probabilities=True, out="predictions")
    api.predict(run=["runs/points", "runs/cells"], cohort="data/cohort.csv", out="chained")
    api.predict(run="runs/grades", cohort="data/grades.csv", out="graded")
    api.evaluate(run="runs/discs", split="test", out="test")
    api.evaluate(run="runs/forest", split="test", out="forest-test")
    api.compare(runs=["runs/discs", "runs/unet"], out="comparison")


def expected_values():
    pixels, table = np.asarray(Image.open("data/P07.png"))[:64, :64], pd.read_csv("data/features.csv")
    scores = {
        name: lobule.load_model(f"runs/{name}/models/fold_0").scores(pixels).ravel()[::37].tolist()
        for name in ("discs", "unet", "points", "cells", "grades")
    }
    tabular = {
        name: lobule.load_tabular(f"runs/{name}/models/fold_0").predict(table)["p_high"].tolist()
        for name in ("forest", "ranked")
    }
    tiles = {
        path.as_posix(): [hashlib.sha256(part.tobytes()).hexdigest() for part in PatientTiles(path).decode(0)]
        for path in sorted(Path("tiles").rglob("*.arrow"))
    }
    return {"scores": scores, "tabular": tabular, "tiles": tiles}


def kept(member):
    """To keep the archive small, only a few folders keep their pictures, pages and out-of-fold predictions."""
    if member.name.endswith((".jpg", ".svg", ".html")) and not member.name.startswith(WHOLE):
        return None
    if (
        member.name.startswith("runs/")
        and "/predictions" in member.name
        and not member.name.startswith(WHOLE)
    ):
        return None
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def write_archive():
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for path in sorted(Path().iterdir()):
            if not path.name.startswith(LEFT_OUT):
                archive.add(path, filter=kept)


if __name__ == "__main__":
    assert version("lobule") == "0.3.0"
    with TemporaryDirectory() as folder, chdir(folder):
        draw_cohort()
        run_commands()
        Path("expected.json").write_text(json.dumps(expected_values()))
        write_archive()

"""Train one of the models that come with Lobule, and put it beside this file.

python pretrained/build.py NAME BRCA_M2C_DIR [TNBC_DIR] [--check]

Run it in a study folder of its own. NAME is breast_cells, or breast_nuclei, which needs both data sets. With --check it
only measures the recipe on the sites and patients that it leaves out, for the model's card.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import shapely
import torch
from safetensors.torch import save
from self_training import outlines_from_points

from lobule import api
from lobule.annotations import write_geojson
from lobule.cli.compose import compose_settings
from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.manifest import Entry, read_manifest, write_manifest
from lobule.commands.train import open_learner
from lobule.evaluation.metrics import match_points
from lobule.inference.card import ONNX, WEIGHTS
from lobule.inference.export import export_onnx
from lobule.inference.model import Model
from lobule.settings import Settings
from lobule.tables import write_table
from lobule.training.run_folder import final_fold

CELLS = "model=breast_cells", "data=brca_m2c", "split_by=site"
# Strong augmentation makes the network travel, and a milder stage afterwards lets it fit real images more closely.
STRONG = "lr=0.005", "seed=0"
MILD = "lr=0.0015", "seed=1", "augment={scale:0.15,stain:0.3,colour:0.25,blur:0,jpeg:0.1}"
CELL_STEPS, CHECKED_CELL_STEPS = (4400, 1000), (700, 160)
# The recipes were chosen with site A7 left out, so only the other two give an honest score.
CHECKED_SITES = "A8", "AC"
NUCLEI = "model=breast_nuclei", "augment.stain=0.7"
TEACHER = *NUCLEI, "data=tnbc", "folds=4", "only_fold=0", "steps=600", "lr=0.004"
STUDENT = *NUCLEI, "classes={foreground:nucleus}", "lr=0.005", "set_aside=0"
STUDENT_STEPS, CHECKED_STUDENT_STEPS = 2400, 800
# Any more images with the teacher's outlines would drown TNBC's drawn ones.
SELF_TRAINED_PATIENTS = 45


def breast_cells(check: bool) -> Model | None:
    strong, mild = (f"steps={count}" for count in (CHECKED_CELL_STEPS if check else CELL_STEPS))
    if not check:
        if not (first := Path("runs/cells_strong")).exists():
            final_model(*CELLS, *STRONG, strong).save(first)
        return final_model(*CELLS, *MILD, mild, f"start_from={first}")
    for site in CHECKED_SITES:
        first = api.train(*CELLS, *STRONG, strong, only_fold=site, out=f"runs/without_{site}")
        api.train(*CELLS, *MILD, mild, only_fold=site, start_from=first, out=f"runs/without_{site}_mild")
    return None


def breast_nuclei(check: bool) -> Model | None:
    """A teacher learns TNBC's outlines. A student goes on from there, with the teacher's outlines of BRCA-M2C too."""
    teacher = api.train(*TEACHER, out="runs/nuclei_teacher")
    tnbc, cells = (read_manifest(f"data/{name}/cohort.csv") for name in ("tnbc", "brca_m2c"))
    patients = sorted(cells.patients, key=lambda patient: (patient[8:], patient))[:SELF_TRAINED_PATIENTS]
    predicted = read_manifest(api.predict(run=teacher, cohort=cells.path, out="predictions/teacher"))
    outlines = {entry.slide_id: entry for entry in predicted.entries}
    rows = [self_labelled(entry, outlines[entry.slide_id]) for entry in cells.only(patients).entries]
    write_manifest(cohort := Path("data/nuclei/cohort.csv"), [*tnbc.entries, *rows])

    # The teacher's held-out patients, and one site that neither network has seen.
    folds = pd.read_csv(teacher / "splits.csv", dtype=str).set_index("patient_id")["fold"]
    folds = {**folds, **{row.patient_id: "0" if row.site == CHECKED_SITES[0] else "1" for row in rows}}
    write_table(
        splits := cohort.with_name("folds.csv"),
        pd.Series(folds, name="fold").rename_axis("patient_id").reset_index(),
    )
    student = *STUDENT, f"cohort={cohort}", f"splits={splits}", f"start_from={teacher}"
    if not check:
        return final_model(*student, f"steps={STUDENT_STEPS}")
    run = api.train(*student, steps=CHECKED_STUDENT_STEPS, only_fold=0, out="runs/nuclei_student")
    site = [entry for entry in cells.entries if entry.site == CHECKED_SITES[0]]
    write_manifest(left_out := Path("data/left_out/cohort.csv"), site)
    for name, model in (("teacher", teacher), ("student", run)):
        found = read_manifest(
            api.predict(run=model, cohort=left_out, same_patients=False, out=f"predictions/{name}_site")
        )
        print(f"F1 of the {name}'s nuclei against the site's points: {centre_f1(site, found.entries):.3f}")
    return None


def shapes_of(entry: Entry) -> np.ndarray:
    return Case(entry, ReadOptions()).annotations.shapes["geometry"].to_numpy()


def self_labelled(points: Entry, outlines: Entry) -> Entry:
    """A row of BRCA-M2C with model-labelled outlines in place of its points. They are trained on, but never scored."""
    path = Path("data/nuclei/outlines", f"{points.slide_id}.geojson").absolute()
    write_geojson(path, outlines_from_points(shapes_of(outlines), shapes_of(points), points.mpp))
    return replace(points, annotations=(path,), split=None)


def centre_f1(truth: list[Entry], predicted: tuple[Entry, ...]) -> float:
    """How well outlines' centres match marked cells, within 3 µm."""
    matches = total = 0
    for true, found in zip(truth, predicted, strict=True):
        xy = [shapely.get_coordinates(shapely.centroid(shapes_of(entry))) for entry in (true, found)]
        matches, total = matches + (match_points(*xy, 3 / true.mpp) >= 0).sum(), total + sum(map(len, xy))
    return 2 * matches / total


def final_model(*overrides: str) -> Model:
    """The model that `final=true` gives, without the folds that would be trained beside it."""
    learner = open_learner(compose_settings(Settings, list(overrides)))
    work = Path("runs", f"{learner.settings.model.name}-{learner.record['fingerprint'][:8]}")
    return learner.fit(
        final_fold(learner.split), work, lambda progress: print(progress.curves[-1], flush=True)
    )


def store(model: Model, folder: Path) -> None:
    """Write the model at a quarter of its usual size: in half precision, with a graph that reads the same weights."""
    state = model.network.state_dict()
    halves = {
        name: (each.half() if each.is_floating_point() else each).contiguous() for name, each in state.items()
    }
    model.network.load_state_dict(halves)
    folder.mkdir(exist_ok=True)
    model.card.write(folder)
    (folder / WEIGHTS).write_bytes(stored := save(halves))
    export_onnx(model, folder / ONNX, folds_constants=False)
    graph = onnx.load(folder / ONNX)
    del graph.metadata_props[:]
    for tensor in graph.graph.initializer:
        weights = halves.get(tensor.name.removeprefix("models.0.network."))
        if weights is not None and weights.dtype == torch.float16:
            name, tensor.name = tensor.name, f"{tensor.name}.half"
            tensor.data_type, tensor.raw_data = onnx.TensorProto.FLOAT16, weights.numpy().tobytes()
            onnx.external_data_helper.set_external_data(
                tensor, WEIGHTS, stored.index(tensor.raw_data), len(tensor.raw_data)
            )
            tensor.ClearField("raw_data")
            graph.graph.node.insert(
                0, onnx.helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)
            )
    (folder / ONNX).write_bytes(graph.SerializeToString())


if __name__ == "__main__":
    recipes = {"breast_cells": breast_cells, "breast_nuclei": breast_nuclei}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", choices=recipes)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--check", action="store_true")
    options = parser.parse_args()
    for source, path in zip(("brca_m2c", "tnbc"), options.data, strict=False):
        api.import_cohort(source=source, path=path)
    if trained := recipes[options.name](options.check):
        store(trained, Path(__file__).parent / options.name)

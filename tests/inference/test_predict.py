import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import shapely
import tifffile
from PIL import Image

from lobule import UserError, api, load_model, open_slide, read_annotations
from lobule.cli.main import main
from lobule.cohort.manifest import read_manifest
from tests.cohorts import read_csv, write_outlines
from tests.inference.models import SPOTS, draw, saved

KILLED_AT_A_RENAME = """
import itertools, os, signal, sys
from lobule.cli.main import main
renames, replace = itertools.count(), os.replace
last = int(sys.argv[1])
os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL) if next(renames) == last else replace(*paths)
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return {kind: saved(folder / kind, kind) for kind in ("ducts", "cells", "cell_classes", "images")}


@pytest.fixture
def slides(study):
    Path("slides").mkdir()
    return [draw(study / "slides" / f"{name}.png", shift) for shift, name in enumerate("abc")]


def predict(run, **settings):
    return api.predict(run=run, **{"images": "slides/*.png", "mpp": 0.5, "out": "out"} | settings)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def test_every_output_holds_the_same_shapes(runs, slides):
    manifest = predict([runs["ducts"], runs["cells"]], probabilities=True, uncertainty=True)
    row = read_csv(manifest).iloc[0]
    assert [Path(name).name for name in row["model"].split("; ")] == ["ducts", "cells"]
    from_json, from_table = (
        read_annotations(f"out/{row[column]}").shapes for column in ("annotations", "shapes")
    )
    assert from_json["label"].value_counts().to_dict() == {"cell": len(SPOTS), "duct": 4}
    assert shapely.equals(from_json["geometry"].to_numpy(), from_table["geometry"].to_numpy()).all()
    assert sorted(shapely.get_num_interior_rings(from_json["geometry"][:4].to_numpy())) == [0, 0, 0, 1]
    assert set(from_json["origin"]) == {"predicted"}
    labels = tifffile.imread(f"out/{row['label_map_1_ducts']}")
    assert (labels == (np.array(Image.open(slides[0]))[..., 0] == 0)).all()
    assert from_json["area_um2"].sum() == labels.sum() * 0.25
    assert open_slide(f"out/{row['label_map_1_ducts']}").mpp == 0.5
    assert tifffile.imread(f"out/{row['uncertainty_map_2_cells']}").shape == (450, 500)
    assert Image.open(f"out/{row['overlay']}").width == 500


def test_measurements_count_every_class_over_the_area_that_was_searched(runs, slides):
    regions = {"a": shapely.box(0, 0, 110, 450), "b": shapely.box(400, -50, 500, 50)}
    for name, region in regions.items():
        write_outlines(Path(f"{name}.geojson"), [("ROI", region)])
    Path("cohort.csv").write_text(
        "patient_id,image,annotations\n1,slides/a.png,a.geojson\n2,slides/b.png,b.geojson\n"
    )
    predict(
        [runs[kind] for kind in ("ducts", "cells", "cell_classes")],
        images=None,
        cohort="cohort.csv",
        within="ROI",
    )
    table = read_csv("out/measurements.csv").set_index(["patient_id", "slide_id"])
    with_shapes, without = table.pop("uncertainty")
    assert (0 <= float(with_shapes) < 0.5, without) == (True, "")
    table = table.astype(float)
    pixel, dark = 0.0005**2, (np.array(Image.open(slides[0]))[:, :110, 0] == 0).sum()
    tissue = 110 * 450 * pixel
    expected = {
        "tissue_mm2": tissue,
        "duct_area_mm2": dark * pixel,
        "duct_area_fraction": dark * pixel / tissue,
    }
    for name, count in {"duct": 3, "red": 3, "blue": 3}.items():
        expected |= {f"{name}_count": count, f"{name}_per_mm2": count / tissue}
    assert table.loc["1", "a"].to_dict() == pytest.approx(expected, rel=1e-5)
    assert table.loc["2", "b"].to_dict() == dict.fromkeys(expected, 0) | {"tissue_mm2": 0.00125}


def test_only_what_changed_is_predicted_again(runs, slides, study, capsys):
    predict(runs["ducts"])
    draw(slides[1], shift=9)
    Path("out/c.parquet").unlink()
    predict(runs["ducts"])
    assert "2 to predict, 1 done earlier" in capsys.readouterr().out
    predict(runs["ducts"], out="fresh")
    assert contents("out") == contents("fresh")
    predict(saved(study / "coarse", "cells"))
    assert "3 to predict" in capsys.readouterr().out.splitlines()[-2]
    assert not list(Path("out").glob("*.labels.*"))


def test_an_edited_file_is_never_overwritten_and_its_edit_counts(runs, slides):
    manifest = predict(runs["ducts"])
    corrected = write_outlines(Path("out/a.geojson"), [("duct", shapely.box(0, 0, 9, 9))]).read_bytes()
    entry = read_manifest(predict(runs["ducts"])).entries[0]
    assert len(read_annotations(entry.annotations, open_slide(entry.image))) == 1
    with pytest.raises(UserError, match=r"1 of 3 slides[\s\S]*a\.geojson was edited"):
        predict(runs["cells"])
    assert Path("out/a.geojson").read_bytes() == corrected
    manifest.write_text(manifest.read_text() + "mine\n")
    with pytest.raises(UserError, match=r"cohort\.csv was edited"):
        predict(runs["cells"])


def test_a_users_file_of_the_same_name_is_kept(runs, slides):
    Path("slides/b.geojson").write_text("mine")
    with pytest.raises(UserError, match=r"b\.geojson was edited, or written by something else"):
        predict(runs["ducts"], out="slides")
    assert Path("slides/b.geojson").read_text() == "mine"


def test_bad_slides_are_listed_after_the_others_are_done(runs, slides, capsys):
    slides[0].write_bytes(slides[0].read_bytes()[:300])
    Path("cohort.csv").write_text(
        "patient_id,image,mpp\n1,slides/a.png,0.5\n2,slides/b.png,\n3,slides/c.png,0.5\n4,slides/gone.png,0.5\n"
    )
    assert main(["predict", f"run={runs['ducts']}", "cohort=cohort.csv", "out=out"]) == 2
    error = capsys.readouterr().err
    assert "3 of 4 slides" in error
    assert [name in error for name in ("a.png", "b.png", "c.png", "gone.png")] == [True, True, False, True]
    assert read_csv("out/cohort.csv")["slide_id"].tolist() == ["c"]


def test_killed_at_several_moments_a_job_ends_with_the_same_files(runs, slides):
    predict(runs["ducts"], out="whole")
    predict(runs["cells"])
    command = ["predict", f"run={runs['ducts']}", "images=slides/*.png", "mpp=0.5", "out=out"]
    # Each start keeps the slides that are finished, so these add up to fewer renames than the job has.
    for rename in (1, 2, 3, 5, 2):
        assert (
            subprocess.run([sys.executable, "-c", KILLED_AT_A_RENAME, str(rename), *command]).returncode == -9
        )
    assert main(command) == 0
    assert contents("out") == contents("whole")
    assert not list(Path("out").glob("**/.partial-*"))


def test_workers_give_what_one_process_does(runs, slides):
    predict(runs["ducts"], out="here")
    predict(runs["ducts"], launcher={"jobs": 2})
    assert contents("out") == contents("here")


def test_given_points_keep_their_ids_and_regions_limit_the_search(runs, slides):
    marks = [("dot", shapely.Point(x + 0.5, y + 0.5)) for x, y in SPOTS[:2]]
    write_outlines(Path("a.geojson"), [*marks, ("ROI", shapely.box(0, 400, 110, 450))])
    Path("cohort.csv").write_text("patient_id,image,annotations,label\n1,slides/a.png,a.geojson,pure\n")
    assert read_csv(predict(runs["cell_classes"], images=None, cohort="cohort.csv"))["label"].tolist() == [
        "pure"
    ]
    ids = read_annotations("a.geojson").shapes["id"]
    assert read_annotations("out/a.geojson").shapes[["id", "label"]].to_numpy().tolist() == [
        [ids[0], "red"],
        [ids[1], "blue"],
    ]
    predict(runs["cells"], images=None, cohort="cohort.csv", within="roi")
    assert read_annotations("out/a.geojson").shapes["label"].tolist() == ["ROI", *["cell"] * 6]
    with pytest.raises(UserError, match="needs points to work on"):
        predict(runs["cell_classes"], out="none")


def test_other_slides_get_another_folder_and_keep_the_given_pixel_size(runs, slides):
    first, second = (predict(runs["ducts"], images=f"slides/{name}.png", out=None) for name in "ab")
    assert [read_csv(each)[["slide_id", "mpp"]].to_numpy().tolist() for each in (first, second)] == [
        [["a", "0.5"]],
        [["b", "0.5"]],
    ]


def test_images_of_one_name_are_told_apart(runs, study):
    for folder, blue in (("x", 0), ("y (2)", 255)):
        Path(folder).mkdir()
        Image.new("RGB", (50, 50), (99, 99, blue)).save(f"{folder}/tile.png")
    rows = read_csv(predict(runs["images"], images="*/tile.png"))
    assert dict(zip(rows["slide_id"], rows["label"], strict=True)) == {
        "x_tile.png": "red",
        "y (2)_tile.png": "blue",
    }


def test_a_notebook_and_the_exported_graph_agree_with_the_command(runs, slides):
    predict(runs["ducts"])
    written, pixels = read_annotations("out/a.parquet").shapes, np.array(Image.open(slides[0]))
    for image in (pixels, Image.open(slides[0])):
        found = load_model(runs["ducts"]).predict(image)
        assert shapely.equals(found["geometry"].to_numpy(), written["geometry"].to_numpy()).all()
    with pytest.raises(UserError, match="microns per pixel"):
        load_model(runs["ducts"]).predict(slides[0])
    session = onnxruntime.InferenceSession(api.export(run=runs["ducts"], out="export"))
    (scores,) = session.run(None, {"pixels": pixels[None, :448, :480]})
    assert ((scores[0, 0] > 0.5) == tifffile.imread("out/a.labels.ome.tif")[:448, :480]).all()
    assert json.loads(session.get_modelmeta().custom_metadata_map["lobule"])["plan"]["scale"]["mpp"] == 0.5


def test_a_model_of_format_1_still_predicts(study, slides):
    folder = saved(study / "old", "images")
    (folder / "model.onnx").unlink()
    card = json.loads((folder / "model.json").read_text()) | {"version": 1}
    del card["settings"]["flips"], card["plan"]["labels"], card["plan"]["options"]
    (folder / "model.json").write_text(json.dumps(card))
    assert load_model(folder).card.settings.flips
    assert read_csv(predict(folder))["label"].tolist() == ["blue"] * 3

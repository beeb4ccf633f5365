"""What the viewer serves, where it draws it, and what it keeps back."""

import hashlib
import json
import shutil
from urllib.error import HTTPError
from urllib.request import urlopen

import numpy as np
import pandas as pd
import psutil
import pytest
import shapely
import tifffile
from PIL import Image

from lobule import UserError, api
from lobule.annotations import ClassMap
from lobule.cohort.cases import Case, ReadOptions, write_header
from lobule.cohort.manifest import Entry
from lobule.frame import Window
from lobule.palette import FALSE, RIGHT, WRONG, colour_of
from lobule.slides.pyramids import MapWriter
from lobule.tasks import load_task
from lobule.tasks.base import Scoring
from lobule.viewer.layers import FADING, SOLID, Attention, ShapeClass, Shapes, StoredMap
from tests.cohorts import TINY, discs, write_cohort, write_outlines
from tests.slides.synthetic import write_bounded_slide, write_svs
from tests.viewer.conftest import CLASS, NAME

PINK = (230, 170, 200)


def status(address):
    try:
        with urlopen(address) as response:
            return response.status
    except HTTPError as error:
        with error:
            return error.code


def manifest(folder, **columns):
    pd.DataFrame([{"patient_id": "P", **columns}]).to_csv(folder / "cohort.csv", index=False)
    return str(folder / "cohort.csv")


def test_it_listens_on_loopback_and_answers_only_with_its_token(serve, study):
    write_cohort(study / "data", 1)
    client, other = serve(cohort="data/cohort.csv"), serve(cohort="data")
    listening = [each for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
    assert [each.laddr.ip for each in listening if each.laddr.port == client.port] == ["127.0.0.1"]
    bare = f"http://127.0.0.1:{client.port}/"
    for start in (bare, client.address[:-2] + "/", bare + other.address.split("/", 3)[3], bare + "%C3%A9/"):
        for path in ("", "cohort", "slides/0/pixels/0/0/0", "leaflet/leaflet.js"):
            assert status(start + path) == 403
    assert status(client.address[:-1]) == status(client.address + "slides/0/pixels/0/0/0") == 200
    for path in ("data/P00.png", "../server.py", "%2e%2e/server.py", "slides/1", "slides/0/layers/1/0/0/0"):
        assert status(client.address + path) == 404
    for tile in ("0/1/0", "0/0/-1", "4/0/0", "99999/0/0"):
        assert status(f"{client.address}slides/0/pixels/{tile}") == 404
    with pytest.raises(UserError, match=f"port={client.port} is taken"):
        api.view(cohort="data", port=client.port)

    # The hash of Leaflet's own release 1.9.3.
    script = hashlib.sha256(client.get("leaflet/leaflet.js")).hexdigest()
    assert script == "5819285cec137b229c94e1ee5ad73e8b6b84345a4367d60f75fe477fe0fb7b03"


def test_no_zoom_shows_the_label_or_another_core(serve, study):
    rgb = np.full((2048, 2048, 3), PINK, np.uint8)
    write_svs(study / "whole.svs", rgb)
    rgb[:, 1200:] = rgb[1200:] = (0, 255, 0)
    write_svs(study / "array.svs", rgb)
    for row in ({"image": "whole.svs"}, {"image": "array.svs", "region": "100,100,900,900"}):
        client = serve(cohort=manifest(study, **row))
        slide = client.json("slides/0")
        assert slide.keys() == {"x", "y", "width", "height", "mpp", "tile", "zooms"}
        for closer in range(1 - slide["zooms"][0]):
            last = 2**closer - 1
            tile = client.picture(f"slides/0/pixels/{closer}/{last}/{last}")
            assert np.abs(tile[0, 0] - np.array(PINK)).max() < 8
            assert tile[..., 0].min() > 200


def test_shapes_and_maps_lie_on_their_pixels_in_a_slide_that_starts_off_the_corner(serve, study):
    rgb = np.full((1000, 1500, 3), PINK, np.uint8)
    rgb[512:640, 768:896] = 0
    bounds = write_bounded_slide(study / "slide.scn", rgb)
    # QuPath's coordinates count from the scanned bounds.
    write_outlines(study / "slide.geojson", [("duct", shapely.box(768, 512, 896, 640))])
    grid, path = bounds.window(0.5), study / "slide.probabilities.tif"
    writer = MapWriter(path, grid, 2, 256, smooth=True)
    writer.add(1536, 1024, np.full((256, 256, 2), (0, 200), np.uint8))
    writer.finish(0.5, ["fat", "duct"])
    write_header(path, grid, ["fat", "duct"])
    client = serve(
        cohort=manifest(study, image="slide.scn", annotations="slide.geojson", probabilities=path.name)
    )
    assert list(client.layers(0)) == ["Probability: fat", "Probability: duct", "Truth"]

    for tile, (left, top, side) in {"0/0/0": (96, 64, 16), "3/3/2": (0, 0, 128)}.items():
        expected = np.zeros((256, 256), bool)
        expected[top : top + side, left : left + side] = True
        assert np.array_equal(client.picture(f"slides/0/pixels/{tile}")[..., 0] < 115, expected)
        fat, duct, truth = (client.picture(f"slides/0/layers/{layer}/{tile}") for layer in range(3))
        assert not fat[..., 3].any()
        assert np.array_equal((duct == FADING[200]).all(axis=2), expected)
        middle = top + side // 2
        across = np.flatnonzero(truth[middle, :, 3] > 100)
        assert abs(across[0] - left) <= 2 >= abs(across[-1] - (left + side))
        assert np.abs(truth[middle, across[-1], :3] - np.array(colour_of(0))).max() < 8


def test_a_map_of_version_1_has_its_classes_in_one_page(tmp_path):
    tifffile.imwrite(
        tmp_path / "old.tif",
        np.full((64, 64, 3), (10, 20, 30), np.uint8),
        photometric="minisblack",
        planarconfig="contig",
    )
    picture = StoredMap(tmp_path / "old.tif", 2, Window(0, 0, 64, 64, 2), 1).draw(Window(0, 0, 256, 256), ())
    assert picture[127, 127:129].tolist() == FADING[[30, 0]].tolist()


def test_cells_are_density_from_afar_and_outlines_near_by():
    crowd = shapely.buffer(shapely.points([(x, y) for x in range(8, 128, 16) for y in range(8, 128, 16)]), 6)
    lone = shapely.points([(1000, 1000)])
    layer = Shapes([ShapeClass("crowd", RIGHT, crowd), ShapeClass("lone", WRONG, lone)], cell=16)
    far = layer.draw(Window(0, 0, 256, 256, 32), ())
    assert np.count_nonzero(far[..., 3]) == 2 * 4 * 4
    assert tuple(far[0, 0]) == (*RIGHT, 255)
    assert 40 < far[31, 31, 3] < 60
    assert np.abs(far[31, 31, :3] - np.array(WRONG)).max() < 5
    assert not layer.draw(Window(0, 0, 256, 256, 32), {0})[0, 0].any()
    near = layer.draw(Window(0, 0, 256, 256, 0.25), ())[32, :, 3]
    assert near[55:57].max() > 150 > near[32] > near[64] == 0


def test_attention_has_the_reports_scale_and_the_highest_patch_shows_from_afar():
    patches = pd.DataFrame({"attention": [9, 1, 0], "x": [0, 10, 20], "y": 10, "size": 10})
    near, far = (Attention(patches, 4).draw(Window(0, 0, 256, 256, step), ()) for step in (1, 64))
    assert near[15, [9, 10, 29, 30]].tolist() == SOLID[[255, 128, 1, 0]].tolist()
    assert np.count_nonzero(near[..., 3]) == 300
    assert far[0, 0].tolist() == SOLID[255].tolist()


def test_errors_are_those_that_were_scored(serve, in_evaluated):
    client = serve(run="scored")
    layers = client.layers(0)
    assert list(layers) == ["Truth", "Predictions", "Errors"]
    assert [each["name"] for each in layers["Truth"]["classes"]] == [CLASS, "other"]
    counts = {each["name"]: each["count"] for each in layers["Errors"]["classes"]}
    assert counts == {"found": 1, "the wrong class": 1, "false": 1, "missed": 1}
    assert float(client.rows()["f1"][NAME]) == pytest.approx(2 / 3)
    errors = client.picture("slides/0/layers/2/0/0/0")
    assert [tuple(errors[y, x, :3]) for x, y in ((22, 20), (70, 70))] == [RIGHT, FALSE]
    # A missed cell is a ring.
    assert errors[60, 20, 3] == 0 < errors[60, 24:26, 3].max()
    assert "lobule view run=" in (in_evaluated / "scored" / "report.html").read_text()


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("boxes", {"found": [0], "false, or the wrong class": [30, 60], "missed": [30, 60]}),
        ("grading", {"right": [0], "one step off": [30], "further off, or not graded": [60]}),
    ],
)
def test_the_verdicts_on_boxes_and_lesions(study, task, expected):
    Image.fromarray(discs(0)[0]).save("a.png")
    cases, boxes = [], [shapely.box(left, 10, left + 20, 30) for left in (0, 30, 60)]
    for grades in ("111", "123"):
        outlines = write_outlines(study / f"{grades}.geojson", zip(grades, boxes, strict=True))
        cases.append(Case(Entry("P", "a", study / "a.png", (outlines,), mpp=1), ReadOptions()))
    judged = load_task(task, "areas").judged_shapes(*cases, ClassMap.build([1, 2, 3]), Scoring(True, 3))
    assert {verdict.name: sorted(shapely.bounds(each)[:, 0]) for verdict, each in judged.items()} == expected


def test_a_sealed_patients_predictions_need_split_test_which_is_logged(serve, evaluated, study, monkeypatch):
    root = shutil.copytree(evaluated, study / "copy")
    (ledger,) = root.glob("splits/*/ledger.json")
    # From outside the study, too.
    for settings in (
        {"run": "copy/scored"},
        {"cohort": "copy/cohort.csv", "predictions": "copy/predicted.csv"},
    ):
        client = serve(**settings)
        assert "Predictions" in client.layers(2)
        assert list(client.layers(3)) == ["Truth"]
        assert "split=test" in client.json("slides/3/layers")["notes"][0]
        assert status(client.address + "slides/3/layers/1/0/0/0") == 404
    assert json.loads(ledger.read_text())["test_scorings"] == []
    monkeypatch.chdir(root)
    assert "Errors" in serve(run="scored", split="test").layers(3)
    assert [each["what"] for each in json.loads(ledger.read_text())["test_scorings"]] == ["view of scored"]

    # An evaluation of the test set says so itself, ledger or none.
    record = json.loads((root / "scored" / "evaluation.json").read_text())
    record["settings"]["split"] = "test"
    (root / "scored" / "evaluation.json").write_text(json.dumps(record))
    ledger.unlink()
    client = serve(run="scored")
    assert list(client.layers(0)) == ["Truth"]
    assert "f1" not in client.rows()


def test_a_run_and_its_folder_of_predictions(serve, study):
    cohort = write_cohort(study / "data", 4, side=64)
    run = api.train(*TINY, cohort=cohort, folds=2, steps=2, threshold=0.01, out="run")
    pd.DataFrame({"attention": [2], "x": 0, "y": 0, "size": 8}).to_csv(
        run / "predictions/fold_0/P00.attention.csv"
    )
    client = serve(run="run")
    assert list(client.layers(0)) == [
        "Probability: foreground",
        "Attention",
        "Truth",
        "Predictions",
        "Errors",
    ]
    errors = client.picture("slides/0/layers/4/0/0/0")[:64, :64, :3]
    found, false, missed = ((errors == colour).all(axis=2) for colour in (RIGHT, FALSE, WRONG))
    assert np.array_equal(found | missed, discs(0, 64)[1] > 0)
    dice = 2 * found.sum() / (2 * found.sum() + false.sum() + missed.sum())
    assert 0 < dice == pytest.approx(float(client.rows()["dice"]["P00"]))

    Image.fromarray(discs(99)[0]).save("new.png")
    api.predict(run=run, images="new.png", mpp=0.5, uncertainty=True, out="predicted")
    for setting in ("run", "cohort", "predictions"):
        client = serve(**{setting: "predicted"})
        layers = client.layers(0)
        assert list(layers) == ["Uncertainty", "Predictions"]
        assert layers["Predictions"]["classes"][0]["count"] == int(client.rows()["foreground_count"]["new"])


def test_a_damaged_file_is_named_and_spares_the_rest(serve, study):
    write_cohort(study / "data", 2)
    client = serve(cohort="data")
    (study / "data" / "P00_mask.png").write_text("no image")
    (study / "data" / "P01.png").write_text("no image")
    assert "P00_mask.png" in client.json("slides/0/layers")["notes"][0]
    assert client.picture("slides/0/pixels/0/0/0").shape == (256, 256, 3)
    with pytest.raises(HTTPError) as refusal:
        client.get("slides/1")
    assert b"P01.png" in refusal.value.read()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"run": "splits"}, "has no results"),
        ({"run": "scored", "slide": "z"}, "has no such slide"),
        ({"run": "scored", "predictions": "predicted.csv"}, "brings its own"),
        ({"cohort": "cohort.csv", "split": "test"}, "split"),
        ({"port": 70000}, "out of range"),
    ],
)
def test_mistakes_are_refused(in_evaluated, settings, message):
    with pytest.raises(UserError, match=message):
        api.view(**settings)

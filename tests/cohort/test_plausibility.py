"""Synthetic cohorts with one planted mistake each."""

import json

import cv2
import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image

from lobule import UserError, api
from lobule.annotations import ClassMap
from lobule.cohort.alignment import SCALES, TURNS
from lobule.cohort.cases import ReadOptions
from lobule.cohort.inventory import take_inventory
from lobule.cohort.manifest import read_manifest
from lobule.cohort.plausibility import alignment_problems, pixel_size_problems, stored_alignment
from lobule.frame import Box, Window
from lobule.slides import write_pyramid
from lobule.training.preparation import prepare
from tests.cohorts import discs, settings, write_cohort, write_outlines

WIDTH, HEIGHT = 320, 240


def scattered(seed, count=25, radius=8, width=WIDTH, height=HEIGHT):
    """Dark discs on pink: the image, their mask and their centres."""
    random = np.random.default_rng(seed)
    centres = random.integers(radius, [width - radius, height - radius], (count, 2))
    mask = np.zeros((height, width), np.uint8)
    for centre in centres.tolist():
        cv2.circle(mask, centre, radius, 255, -1)
    colours = np.where(mask[..., None], (90, 50, 140), (235, 180, 210))
    return (colours + random.integers(-12, 13, colours.shape)).astype(np.uint8), mask, centres + 0.5


def write_rows(folder, rows):
    table = pd.DataFrame(rows, columns=["image", "annotations"])
    table.assign(patient_id=[f"P{n}" for n in table.index], mpp=0.5).to_csv(
        folder / "cohort.csv", index=False
    )
    return folder / "cohort.csv"


def with_shapes(folder, move, form="outlines", wrong=(1,), images=3, count=25, radius=8):
    rows = []
    for n in range(images):
        image, _, centres = scattered(n, count, radius)
        Image.fromarray(image).save(folder / f"{n}.png")
        shapes = (
            shapely.points(centres) if form == "points" else shapely.buffer(shapely.points(centres), radius)
        )
        if n in wrong:
            shapes = shapely.transform(shapes, lambda xy: np.column_stack(move(*xy.T)))
        write_outlines(folder / f"{n}.geojson", [("nucleus", shape) for shape in shapes])
        rows.append((f"{n}.png", f"{n}.geojson"))
    return write_rows(folder, rows)


def with_masks(folder, change, wrong=(1,), make=scattered):
    for n in range(3):
        image, mask, *_ = make(n)
        Image.fromarray(image).save(folder / f"{n}.png")
        Image.fromarray(change(mask) if n in wrong else mask).save(folder / f"{n}_mask.png")
    return write_rows(folder, [(f"{n}.png", f"{n}_mask.png") for n in range(3)])


def misaligned(manifest, classes=("foreground",), masks="auto"):
    inventory = take_inventory(read_manifest(manifest), ReadOptions(masks=masks), manifest.parent)
    assert not inventory.unreadable
    found = alignment_problems(manifest, stored_alignment(inventory), ClassMap.build(classes), masks)
    return {problem.slide_id: problem.message for problem in found}


@pytest.mark.parametrize("form", ["outlines", "points"])
@pytest.mark.parametrize(
    ("cause", "move"),
    [
        ("flipped left to right", lambda x, y: (WIDTH - x, y)),
        ("flipped top to bottom", lambda x, y: (x, HEIGHT - y)),
        ("turned by 180 degrees", lambda x, y: (WIDTH - x, HEIGHT - y)),
        ("x and y swapped", lambda x, y: (y, x)),
        ("at 1/2 of", lambda x, y: (x / 2, y / 2)),
        ("at 1/4 of", lambda x, y: (x / 4, y / 4)),
        ("at 2 times", lambda x, y: (x * 2, y * 2)),
    ],
)
def test_the_one_misplaced_file_is_named_with_its_cause(tmp_path, form, cause, move):
    found = misaligned(with_shapes(tmp_path, move, form))
    assert list(found) == ["1"]
    assert cause in found["1"] and "row 3" in found["1"] and "1.geojson" in found["1"]


@pytest.mark.parametrize(
    ("cause", "turn"),
    [
        ("90 degrees clockwise", Image.Transpose.ROTATE_270),
        ("90 degrees anticlockwise", Image.Transpose.ROTATE_90),
        ("90 degrees and flipped", Image.Transpose.TRANSVERSE),
    ],
)
def test_a_turned_mask_is_named_as_pillow_names_the_turn(tmp_path, cause, turn):
    manifest = with_masks(
        tmp_path,
        lambda mask: np.array(Image.fromarray(mask).transpose(turn)),
        make=lambda n: scattered(n, width=HEIGHT),
    )
    assert [cause in message for message in misaligned(manifest).values()] == [True]


@pytest.mark.parametrize("placement", [*TURNS.values(), *SCALES.values()])
def test_a_placement_moves_pictures_as_it_moves_points(placement):
    frame, target = Box(40, 24, 640, 512), Window(72, 88, 20, 12, 4)
    source = placement.source(target, frame)
    picture = np.zeros((source.height, source.width))
    picture[3, 7] = 1
    point = np.array([[source.x + 7.5 * source.downsample, source.y + 3.5 * source.downsample]])
    row, column = np.argwhere(placement.turn(picture))[0]
    assert placement.apply(point, frame)[0] == pytest.approx([72 + 4 * column + 2, 88 + 4 * row + 2])


def test_files_with_a_few_shapes_each_are_judged_together(tmp_path):
    manifest = with_shapes(tmp_path, lambda x, y: (x, HEIGHT - y), "points", range(8), 8, count=3)
    found = misaligned(manifest)
    assert len(found) == 8 and all("top to bottom" in message for message in found.values())


def test_coordinates_in_microns_are_recognised(tmp_path):
    manifest = with_shapes(tmp_path, lambda x, y: (x * 0.345, y * 0.345))
    pd.read_csv(manifest).assign(mpp=0.345).to_csv(manifest, index=False)
    assert "in microns, not pixels" in misaligned(manifest)["1"]


def test_shifted_cells_are_refused_where_the_other_rows_fit(tmp_path):
    found = misaligned(with_shapes(tmp_path, lambda x, y: (x + 31, y + 23), images=5, count=40))
    assert list(found) == ["1"] and "follow nothing" in found["1"]


def test_annotations_of_things_that_cant_be_seen_are_not_refused(tmp_path):
    random = np.random.default_rng(0)
    manifest = with_shapes(tmp_path, lambda x, y: (x, y), images=8)
    for n in range(8):
        corners = random.uniform(0, 170, (4, 2))
        write_outlines(tmp_path / f"{n}.geojson", [("tumour", shapely.box(*xy, *xy + 60)) for xy in corners])
    assert misaligned(manifest) == {}


def test_cells_in_a_small_part_of_a_whole_slide_are_judged_at_their_own_scale(tmp_path):
    image, _, centres = scattered(0, 60, width=400, height=400)
    slide = np.full((3072, 3072, 3), 244, np.uint8)
    slide[2000:2400, 1200:1600] = image
    write_pyramid(tmp_path / "slide.tif", slide, 0.5)
    manifest, found = write_rows(tmp_path, [("slide.tif", "a.geojson")]), {}
    for shrunk in (1, 4):
        points = shapely.points(np.add(centres, [1200, 2000]) / shrunk)
        write_outlines(tmp_path / "a.geojson", [("cell", point) for point in points])
        found[shrunk] = misaligned(manifest)
    assert found[1] == {} and "at 1/4 of" in found[4]["slide"]


def test_loosely_drawn_regions_are_judged_too(tmp_path):
    for flipped in (False, True):
        for n in range(3):
            image, _, centres = scattered(n, 4, 110, 1024, 1024)
            Image.fromarray(image).save(tmp_path / f"{n}.png")
            places = centres * [1, -1] + [0, 1024] if flipped else centres
            outlines = shapely.get_parts(shapely.union_all(shapely.buffer(shapely.points(places), 130)))
            write_outlines(tmp_path / f"{n}.geojson", [("tumour", outline) for outline in outlines])
        found = misaligned(write_rows(tmp_path, [(f"{n}.png", f"{n}.geojson") for n in range(3)]))
        assert ["top to bottom" in message for message in found.values()] == ([True] * 3 if flipped else [])


def crowded(seed):
    """So much of it is objects that only the image can tell which side of its mask they are."""
    return scattered(seed, 70, 14)


def test_a_black_on_white_mask_is_refused_unless_the_pale_part_is_the_class(tmp_path):
    manifest = with_masks(tmp_path, lambda mask: 255 - mask, make=crowded)
    assert list(misaligned(manifest)) == ["1"] and "1_mask.png is inverted" in misaligned(manifest)["1"]
    manifest = with_masks(tmp_path, lambda mask: 255 - mask, range(3), crowded)
    assert len(misaligned(manifest)) == 3
    assert misaligned(manifest, {"foreground": "stroma"}) == misaligned(manifest, masks="binary") == {}


def test_pale_objects_are_not_taken_for_an_inverted_mask(tmp_path):
    def lumens(seed):
        image, mask, _ = scattered(seed)
        return np.where(mask[..., None], 245, image).astype(np.uint8), mask

    assert misaligned(with_masks(tmp_path, None, (), lumens)) == {}


def test_every_command_refuses_misplaced_outlines_unless_told_not_to_check(study):
    manifest = with_shapes(study, lambda x, y: (x / 4, y / 4))
    for command in (api.check, api.train, api.tune):
        with pytest.raises(UserError, match=r"row 3.*1/4 of.*check_alignment=false"):
            command(cohort=manifest)
    with pytest.raises(UserError, match=r"row 3.*1/4 of"):
        api.evaluate(cohort=manifest, predictions=manifest)
    assert len(prepare(manifest, settings("check_alignment=false")).tiles) == 3
    assert api.check(cohort=manifest, check_alignment=False).is_dir()


def test_another_tools_predictions_at_the_wrong_scale_are_refused(study):
    (study / "theirs").mkdir()
    given = {
        "cohort": with_shapes(study, None, wrong=()),
        "predictions": with_shapes(study / "theirs", lambda x, y: (x / 2, y / 2)),
    }
    with pytest.raises(UserError, match=r"theirs/cohort\.csv, row 3.*1/2 of"):
        api.evaluate(**given)
    metrics = json.loads((api.evaluate(**given, check_alignment=False) / "metrics.json").read_text())
    assert 0.5 < metrics["dice"]["value"] < 0.9


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ([0.25, 0.25, 40, 0.25], "row 4: a pixel size of 40 µm looks like the magnification 40x"),
        ([20] * 4, "row 2, 3, 4, 5: a pixel size of 20 µm looks like the magnification"),
        ([0.25, 2.5, 0.25, 0.25], "row 3: a pixel size of 2.5 µm is far from the 0.25"),
        ([0.5, 0.5, 0.5, 0.05], "row 5: a pixel size of 0.05 µm is far from the 0.5"),
        ([0.00025] * 4, "can't be right"),
        ([252] * 4, "can't be right"),
        ([0.25, 0.5, 0.2527, 1], None),
        ([16] * 4, None),
    ],
)
def test_pixel_sizes(tmp_path, sizes, words):
    cohort = read_manifest(write_cohort(tmp_path, 4, 64, mpp=sizes.__getitem__))
    found = [
        problem.message for problem in pixel_size_problems(take_inventory(cohort, ReadOptions(), tmp_path))
    ]
    assert [words in message for message in found] == ([True] if words else [])


def test_every_command_refuses_a_magnification_given_as_the_setting(study):
    manifest = write_cohort(study, 3, 64, mpp=lambda n: "")
    for command in (
        api.check,
        api.train,
        api.tune,
        lambda **given: api.evaluate(predictions=manifest, **given),
    ):
        with pytest.raises(UserError, match=r"magnification 40x\. In the setting `mpp`"):
            command(cohort=manifest, mpp=40)


def findings(**given):
    problems = json.loads((api.check(**given) / "check.json").read_text())["problems"]
    return [(each["slide_id"], each["severity"]) for each in problems if each["kind"] == "no tissue"]


def test_a_blank_slide_is_named_before_any_training(study):
    glass = np.random.default_rng(0).integers(238, 243, (512, 512, 1), np.uint8).repeat(3, axis=2)
    for n in range(5):
        write_pyramid(study / f"S{n}.tif", glass if n == 2 else discs(n, 512)[0], 0.5)
    table = pd.DataFrame({"patient_id": list("ABCDE"), "image": [f"S{n}.tif" for n in range(5)]})
    table.assign(label=list("ababa")).to_csv("cohort.csv", index=False)
    for command in (api.check, api.train):
        with pytest.raises(UserError, match=r"row 4: no tissue was found on S2\.tif"):
            command(cohort="cohort.csv", model="classifier")
    table.assign(label=["a", "b", "", "b", "a"]).to_csv("cohort.csv", index=False)
    assert findings(cohort="cohort.csv") == [("S2", "warning")]


def test_blank_tiles_among_labelled_tiles_are_ordinary(study):
    manifest = write_cohort(study, 4, 64, annotations=lambda n: "", label=lambda n: "ab"[n % 2])
    Image.new("RGB", (64, 64), (243, 243, 243)).save("P01.png")
    assert findings(cohort=manifest) == []

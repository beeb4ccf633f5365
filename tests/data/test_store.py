import copy
import os
import shutil

import numpy as np
import pytest
from PIL import Image
from shapely import Point, box

from lobule import UserError, api
from lobule.annotations import IGNORE
from lobule.data.sampling import crop
from lobule.data.store import PatientTiles
from lobule.slides import write_pyramid
from tests.cohorts import discs, write_cohort, write_outlines


def rebuilt(manifest, action, **settings):
    before = {path: path.stat().st_ino for path in api.tiles(cohort=manifest).values()}
    action()
    after = api.tiles(cohort=manifest, **settings)
    return [patient for patient, path in after.items() if before.get(path) != path.stat().st_ino]


def test_a_crop_across_chunks_is_lossless_and_decodes_only_what_it_covers(study, monkeypatch):
    tiles = PatientTiles(api.tiles(cohort=write_cohort(study, 3, side=600))["P01"])
    asked, decode = [], tiles.decode
    monkeypatch.setattr(tiles, "decode", lambda index: asked.append(index) or decode(index))
    pixels, targets = crop(tiles, 0, 200, 500, 300, 600)
    image, mask = discs(1, 600)
    assert (pixels[..., :3] == image[500:600, 200:300]).all()
    assert (targets[..., 0] == mask[500:600, 200:300] // 255).all()
    assert (len(asked), len(tiles.places)) == (4, 9)


def test_tiles_are_byte_identical_when_rebuilt_elsewhere(study):
    first = api.tiles(cohort=write_cohort(study / "one", 3))
    shutil.copytree(study / "one", study / "two")
    second = api.tiles(cohort=study / "two" / "cohort.csv", out="elsewhere")
    assert first["P00"] != second["P00"]
    assert [path.read_bytes() for path in first.values()] == [path.read_bytes() for path in second.values()]


def test_only_a_patient_whose_inputs_changed_is_rebuilt(study):
    manifest = write_cohort(study, 3, annotations=lambda n: f"{n}.geojson")
    for n in range(3):
        write_outlines(study / f"{n}.geojson", [("duct", box(10, 10, 30, 30))])

    def edit_keeping_size_and_date():
        before = (study / "1.geojson").stat()
        write_outlines(study / "1.geojson", [("duct", box(40, 40, 60, 60))])
        os.utime(study / "1.geojson", ns=(before.st_atime_ns, before.st_mtime_ns))

    assert (
        rebuilt(manifest, (study / "P00.png").touch, steps=7, lr=1, loss={"boundary": "edges"}, patch=64)
        == []
    )
    assert rebuilt(manifest, edit_keeping_size_and_date) == ["P01"]
    assert rebuilt(manifest, lambda: Image.fromarray(discs(9)[0]).save(study / "P02.png")) == ["P02"]
    assert rebuilt(manifest, lambda: None, scale=1) == ["P00", "P01", "P02"]
    assert rebuilt(manifest, lambda: None, classes={"duct": "lesion"}) == ["P00", "P01", "P02"]


def test_a_truncated_file_is_built_again(study):
    manifest = write_cohort(study, 3)
    path = api.tiles(cohort=manifest)["P00"]
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    assert api.tiles(cohort=manifest)["P00"].read_bytes() == whole


def whole_slide_cohort(study, shapes):
    manifest = write_cohort(
        study,
        3,
        image=lambda n: f"P{n:02}.png" if n else "slide.tif",
        annotations=lambda n: "shapes.geojson" if not n else f"P{n:02}_mask.png",
    )
    write_pyramid(study / "slide.tif", np.tile(discs(0, 512)[0], (6, 6, 1)), 0.5)
    write_outlines(study / "shapes.geojson", shapes)
    return manifest


def test_only_reviewed_tissue_is_stored(study):
    manifest = whole_slide_cohort(
        study, [("ROI", box(1100, 1100, 1400, 1200)), ("foreground", box(1110, 1110, 1130, 1130))]
    )
    tiles = PatientTiles(api.tiles(cohort=manifest)["P00"])
    assert tiles.places == [(0, 1024, 1024), (0, 1280, 1024)]
    assert tiles.class_pixels.sum(axis=0).tolist() == [30000 - 400, 400]
    assert (crop(tiles, 0, 900, 900, 1100, 1100)[1][..., 0] == IGNORE).all()


@pytest.mark.parametrize(("budget", "chunks"), [(1, 16), (2, 32), (64, 144)])
def test_the_budget_is_spent_on_objects_first(study, budget, chunks):
    manifest = whole_slide_cohort(study, [("foreground", box(2500, 1500, 2520, 1520))])
    tiles = PatientTiles(api.tiles(cohort=manifest, unmarked="background", tile_budget=budget)["P00"])
    assert (len(tiles.places), tiles.class_pixels[:, 1].sum()) == (chunks, 400)


@pytest.mark.parametrize("region", [[], [("ROI", box(0, 0, 96, 96))]])
def test_a_slide_with_only_cells_is_not_free_of_ducts(study, capsys, region):
    manifest = write_cohort(study, 3, annotations=lambda n: f"P{n:02}_mask.png" if n else "cells.geojson")
    write_outlines(study / "cells.geojson", [("cell", Point(20, 20)), *region])
    assert not PatientTiles(api.tiles(cohort=manifest)["P00"]).class_pixels.any()
    assert "Nothing counts as reviewed for these classes on P00." in capsys.readouterr().out


def test_a_mask_per_class_is_not_merged(study):
    manifest = write_cohort(study, 3, annotations=lambda n: "P00_mask.png;P01_mask.png")
    with pytest.raises(UserError, match="names don't say which"):
        api.tiles(cohort=manifest)


def test_a_cores_annotations_must_be_in_the_slides_frame(study):
    columns = {"image": lambda n: "P00.png", "region": lambda n: f"{32 * n} 0 32 96"}
    with pytest.raises(UserError, match="whole slide's frame"):
        api.tiles(cohort=write_cohort(study, 3, **columns))
    files = api.tiles(cohort=write_cohort(study, 3, annotations=lambda n: "P00_mask.png", **columns))
    pixels, targets = crop(PatientTiles(files["P01"]), 0, 0, 0, 32, 96)
    image, mask = discs(0)
    assert (pixels[..., :3] == image[:, 32:64]).all()
    assert (targets[..., 0] == mask[:, 32:64] // 255).all()


def test_open_tiles_are_not_changed_by_another_run(study):
    manifest = write_cohort(study, 3)
    tiles = PatientTiles(api.tiles(cohort=manifest)["P00"])
    Image.fromarray(discs(9)[1]).save(study / "P00_mask.png")
    api.tiles(cohort=manifest)
    assert (tiles.decode(0)[1][..., 0] == discs(0)[1] // 255).all()
    with pytest.raises(UserError, match="Another run rebuilt"):
        copy.copy(tiles)

"""Synthetic paletted masks, as they are before and after an image optimiser has renumbered them."""

import numpy as np
import pytest
from PIL import Image

from lobule.annotations import ClassMap
from lobule.cohort.cases import ReadOptions
from lobule.cohort.checks import label_problems
from lobule.cohort.inventory import take_inventory
from lobule.cohort.manifest import Cohort, Entry

BLACK, RED, GREEN = (0, 0, 0), (255, 0, 0), (0, 255, 0)


def paletted(path, palette, rows):
    """`rows` says how many rows of 32 pixels each colour fills."""
    indices = np.repeat([palette.index(colour) for colour in rows], list(rows.values()))
    mask = Image.fromarray(np.tile(indices[:, None], 32).astype(np.uint8))
    mask.putpalette([level for colour in palette for level in colour])
    mask.save(path)
    return path


def inventory_of(folder, files_by_row, masks="auto"):
    entries = []
    for number, files in enumerate(files_by_row):
        Image.new("RGB", (32, 32), (200, 100 + number, 180)).save(image := folder / f"P{number}.png")
        entries.append(Entry(f"P{number}", f"P{number}", image, tuple(files), row=number + 2))
    return take_inventory(Cohort(folder / "cohort.csv", tuple(entries)), ReadOptions(masks=masks), folder)


def conflicts(inventory):
    problems = label_problems(inventory, ClassMap.build([]), "areas")
    return [problem.message for problem in problems if problem.kind == "palettes differ"]


@pytest.mark.parametrize(
    ("palette", "rows"),
    [
        ([BLACK, GREEN, RED], {BLACK: 20, RED: 4, GREEN: 8}),
        ([BLACK, GREEN], {BLACK: 24, GREEN: 8}),
        ([GREEN, RED], {RED: 24, GREEN: 8}),
        ([GREEN], {GREEN: 32}),
    ],
    ids=["reordered", "an unused colour dropped", "unused black dropped", "one colour left"],
)
def test_palettes_that_disagree_are_refused(tmp_path, palette, rows):
    files = [
        [paletted(tmp_path / "a.png", [BLACK, RED, GREEN], {BLACK: 20, RED: 4, GREEN: 8})],
        [paletted(tmp_path / "b.png", palette, rows)],
    ]
    (message,) = conflicts(inventory_of(tmp_path, files))
    assert "row 3" in message and "in b.png" in message and "masks=colour" in message
    assert not conflicts(inventory_of(tmp_path, files, "index"))

    by_colour = inventory_of(tmp_path, files, "colour")
    shapes = by_colour.case(by_colour.cohort.entries[1]).annotations.shapes
    assert not conflicts(by_colour)
    assert shapes["geometry"][shapes["label"] == "green"].item().area == 32 * rows[GREEN]


def test_one_palette_may_be_used_in_part(tmp_path):
    files = [
        [paletted(tmp_path / f"{number}.png", [BLACK, RED, GREEN], rows)]
        for number, rows in enumerate([{BLACK: 20, RED: 12}, {GREEN: 32}, {BLACK: 32}, {RED: 8, GREEN: 24}])
    ]
    assert not conflicts(inventory_of(tmp_path, files))


def test_masks_of_one_class_each_may_have_their_own_colours(tmp_path):
    tumour = paletted(tmp_path / "P0_tumour.png", [BLACK, RED], {BLACK: 20, RED: 12})
    stroma = paletted(tmp_path / "P0_stroma.png", [BLACK, GREEN], {GREEN: 12, BLACK: 20})
    inventory = inventory_of(tmp_path, [[tumour, stroma]])
    assert inventory.facts["P0"].labels["areas"] == {"stroma": 1, "tumour": 1}
    assert not conflicts(inventory)

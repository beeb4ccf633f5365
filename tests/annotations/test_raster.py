import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from lobule.annotations import IGNORE, AreaRaster, ClassMap, ObjectStitcher, shape_table
from lobule.annotations.stitching import outline_pixels
from lobule.frame import Window
from tests.annotations.samples import centres_inside, drawn

CLASSES = ClassMap.build(["duct", "lumen"], [])


@given(st.integers(0, 10**6), st.sampled_from([0.5, 1, 2, 2.71]), st.booleans())
def test_pixels_are_those_whose_centres_lie_inside(seed, downsample, whole_numbers):
    vertices = np.random.default_rng(seed).uniform(-10, 60, (12, 2))
    shape = shapely.make_valid(shapely.Polygon(vertices), method="structure") - shapely.box(20, 20, 27, 31)
    shape = shapely.set_precision(shape, 1) if whole_numbers else shape
    window = Window(-3, 2, 37, 29, downsample)
    classes, _ = AreaRaster(drawn([("duct", shape)]).shapes, CLASSES).render(window)
    assert np.array_equal(classes, centres_inside(shape, window))


def test_long_outlines_are_cut_up_without_a_trace(monkeypatch):
    monkeypatch.setattr("lobule.annotations.geometry.MOST_VERTICES", 20)
    ring = shapely.Point(50, 50).buffer(45, quad_segs=64) - shapely.Point(45, 50).buffer(20)
    window = Window(1, 1, 50, 50, 2)
    _, objects = AreaRaster(drawn([("duct", ring)]).shapes, CLASSES).render(window)
    assert np.array_equal(objects, centres_inside(ring, window))


def test_ignore_wins_and_then_the_smaller_shape():
    rows = [
        ("lumen", (2, 0, 4, 1)),
        ("duct", (0, 0, 8, 1)),
        ("ignore", (7, 0, 99, 1)),
        ("background", (5, 0, 6, 1)),
    ]
    raster = AreaRaster(drawn([*rows, ("ROI", (0, 0, 1, 1)), ("cell", shapely.Point(0, 0))]).shapes, CLASSES)
    classes, objects = raster.render(Window(0, 0, 9, 1))
    assert classes[0].tolist() == [1, 1, 2, 2, 1, 0, 1, IGNORE, IGNORE]
    assert objects[0].tolist() == [2, 2, 1, 1, 2, 0, 2, 0, 0]
    assert raster.objects["class_index"].tolist() == [2, 1]
    assert (classes.dtype, objects.dtype) == (np.uint8, np.int32)


def stitched(mask, classes, grid, side, structure=None):
    stitcher, padded = ObjectStitcher(grid), np.pad(mask, ((0, 1), (0, 1)))
    for column, row, block in grid.blocks(side):
        own = np.s_[row : row + block.height, column : column + block.width]
        if mask[own].any():
            seen = padded[row : row + block.height + 1, column : column + block.width + 1]
            stitcher.add(column, row, ndimage.label(seen, structure)[0], classes[own])
    return stitcher.take(last=True)


@given(st.integers(0, 10**6), st.integers(4, 17))
def test_stitching_equals_labelling_the_whole_image(seed, side):
    rng = np.random.default_rng(seed)
    mask = rng.random((19, 23)) < 0.55
    # Each block has its own opinion of an object's class.
    classes = rng.integers(1, 4, (6, 6), np.uint8).repeat(side, 0).repeat(side, 1)[:19, :23]
    grid = Window(100, 50.5, 23, 19, 2.5)
    geometries, indices = stitched(mask, classes, grid, side)
    expected, count = ndimage.label(mask)
    assert len(geometries) == count
    assert shapely.is_valid(geometries).all()
    _, objects = AreaRaster(shape_table(geometries, "duct", origin="predicted"), CLASSES).render(grid)
    for number, (geometry, index) in enumerate(zip(geometries, indices, strict=True), 1):
        pixels = objects == number
        assert np.array_equal(pixels, expected == expected[pixels][0])
        assert geometry.area == pytest.approx(pixels.sum() * 2.5**2)
        assert index == np.bincount(classes[pixels]).argmax()
    assert shapely.equals_exact(geometries, stitched(mask, classes, grid, 99)[0]).all()


def test_an_object_crosses_a_corner_between_skipped_blocks():
    diagonal = np.eye(8, dtype=bool)
    geometries, _ = stitched(diagonal, diagonal.astype(np.uint8), Window(0, 0, 8, 8), 4, np.ones((3, 3)))
    assert shapely.area(geometries).tolist() == [8]


def pixel_squares(mask):
    y, x = np.nonzero(mask)
    return shapely.union_all(shapely.box(x, y, x + 1, y + 1))


@given(st.integers(0, 10**6), st.sampled_from([0.3, 0.6, 0.85]))
def test_outlines_are_the_union_of_their_pixels(seed, density):
    rng = np.random.default_rng(seed)
    values = (rng.random((11, 13)) < density) * rng.choice([7, 9], (11, 13), p=[0.9, 0.1])
    outlines, found = outline_pixels(values, Window(0, 0, 13, 11))
    assert shapely.is_valid(outlines).all()
    assert (shapely.get_type_id(outlines) == shapely.GeometryType.POLYGON).all()
    for value in (7, 9):
        assert (found == value).sum() == ndimage.label(values == value)[1]
        assert shapely.union_all(outlines[found == value]).equals(pixel_squares(values == value))
    mask = values > 0
    joined, _ = stitched(mask, mask.astype(np.uint8), Window(0, 0, 13, 11), 5, np.ones((3, 3)))
    assert shapely.is_valid(joined).all()
    assert shapely.area(joined).sum() == mask.sum()
    assert shapely.union_all(joined).equals(pixel_squares(mask))

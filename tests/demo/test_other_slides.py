import numpy as np
import pandas as pd
import pytest
import shapely
from rasterio.features import rasterize
from scipy.ndimage import binary_dilation, binary_erosion

from lobule.slides import open_slide


def brown(pixels):
    return pixels[..., 0].astype(int) - pixels[..., 2] > 10


def test_dab_is_on_the_positive_cells_and_no_others(small):
    for section, shapes, region in small.annotations("ihc"):
        stain, slide = small.manifest("ihc").loc[section, ["stain", "section_of"]]
        cells = small.nuclei[
            (small.nuclei["slide"] == slide) & shapely.contains(region, small.nuclei["centre"])
        ]
        assert shapes["label"].to_dict() == cells["label"].mask(cells["ihc"] == stain, "positive").to_dict()
        stained = brown(small.pixels(section, "ihc"))
        rims = shapely.line_interpolate_point(
            shapely.boundary(cells["geometry"].to_numpy())[:, None], np.arange(16) / 16, normalized=True
        )
        x, y = shapely.get_coordinates(rims).astype(int).T
        assert ((stained[y, x].reshape(-1, 16).mean(axis=1) > 0.4) == (cells["ihc"] == stain)).mean() > 0.99
        positive = small.nuclei.query("slide == @slide and ihc == @stain")
        assert stained[small.mask(shapely.buffer(positive["geometry"], 6))].sum() > 0.99 * stained.sum()
        x, y = shapely.get_coordinates(positive["centre"]).astype(int).T
        assert stained[y, x].mean() == pytest.approx(float(stain == "foxp3"), abs=0.15)


def test_the_counterstain_shows_every_nucleus_in_blue(small):
    pixels = small.pixels("P002-1-cd8", "ihc")
    nuclei = small.mask(small.nuclei.query("slide == 'P002-1' and ihc != 'cd8'")["geometry"])
    red, green, blue = pixels[nuclei].mean(axis=0)
    assert blue > 30 + max(red, green)
    assert red < pixels[small.mask(small.outlines("P002-1", "tissue")) & ~nuclei, 0].mean() - 60


def test_the_planted_compartment_effects_come_back_from_the_annotations_alone(full):
    found = []
    for section, shapes, _ in full.annotations("truth_ihc"):
        duct, invasive = (
            shapely.union_all(shapes["geometry"][shapes["label"] == name]) for name in ("duct", "invasive")
        )
        cells = shapes[shapes["label"].isin(["lymphocyte", "positive"])]
        inside, near = shapely.contains(invasive, cells["geometry"]), duct.buffer(30 / full.mpp)
        place = np.select(
            [inside, shapely.contains(near, cells["geometry"])], ["invasive", "periductal"], "stroma"
        )
        found.append(
            cells.assign(place=place, stain=section.split("-")[-1], share=cells["label"] == "positive")
        )
    shares = pd.concat(found).groupby(["place", "stain"])["share"].mean()
    assert len(shares) == 9
    for (place, stain), share in shares.items():
        assert share == pytest.approx(full.planted["ihc_shares_by_compartment"][place][stain], abs=0.05)


def test_marked_copies_label_the_tissue_that_is_free_of_ink(small):
    for slide, shapes, region in small.annotations("tissue"):
        pixels = small.pixels(slide, "tissue").astype(int)
        assert open_slide(small.folder / small.manifest("tissue").loc[slide, "image"]).mpp == pytest.approx(4)
        assert region.area == pixels[..., 0].size
        tissue = rasterize(shapes["geometry"].tolist(), pixels.shape[:2]) > 0
        (whole,) = small.outlines(slide, "tissue")
        assert 0.85 < tissue.sum() * 4**2 / (whole.area * small.mpp**2) < 0.995

        red, green, blue = np.moveaxis(pixels, -1, 0)
        inks = [(red < 50) & (blue > green + 60), (red < 60) & (green > blue + 25), pixels.max(axis=-1) < 55]
        strokes = [binary_erosion(ink, iterations=2) for ink in inks]
        assert sum(stroke.any() for stroke in strokes) >= 2  # One stroke can hide another.
        assert not (np.any(strokes, axis=0) & tissue).any()
        eosin = red > green + 15
        assert eosin[tissue].mean() > 0.6
        assert binary_dilation(tissue)[eosin].mean() > 0.99

"""A shape in each format, on a slide with scanned bounds and a fractional level, through to the stored tiles."""

import json

import numpy as np
import pandas as pd
import pytest
import shapely

from lobule import api, open_slide
from lobule.annotations.readers import ndpa
from lobule.data.sampling import crop
from lobule.data.store import PatientTiles
from lobule.slides.slide import Slide
from tests.annotations.samples import WRITERS, slide_like
from tests.slides.synthetic import write_bounded_slide

ORIGIN, WIDTH, HEIGHT = (300, 200), 800, 600
SHAPE = (522, 348, 864, 710)


def extent(mask):
    rows, columns = np.nonzero(mask)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


def annotate(writer, folder, slide):
    folder.mkdir()
    left, top, right, bottom = SHAPE
    if writer == "imagescope":
        # ImageScope shows a Leica slide's scanned bounds, turned a quarter clockwise.
        x, y = ORIGIN[0], ORIGIN[1] + HEIGHT
        left, top, right, bottom = y - bottom, left - x, y - top, right - x
    path = WRITERS[writer](folder, [shapely.box(left, top, right, bottom)], slide)
    if writer in ("coco", "labelme"):
        # These state the size of the picture that they were drawn on.
        stated = json.loads(path.read_text())
        for image in stated.get("images", ()):
            image.update(width=slide.width, height=slide.height)
        if "imageWidth" in stated:
            stated.update(imageWidth=slide.width, imageHeight=slide.height)
        path.write_text(json.dumps(stated))
    return path


@pytest.mark.parametrize("scale", [0.5, 1.25, 3.3])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_shape_lands_on_its_pixels(study, monkeypatch, writer, scale):
    if writer == "ndpa":
        # No test can write an NDPI file, so the slide is lent a Hamamatsu scanner's properties.
        opened = Slide.__init__

        def as_hamamatsu(slide, *arguments):
            opened(slide, *arguments)
            slide.properties = slide_like().properties

        assert set(ndpa.OFFSETS) <= set(slide_like().properties)
        monkeypatch.setattr(Slide, "__init__", as_hamamatsu)
    expected = np.array(SHAPE) - ORIGIN * 2
    rows = []
    for patient in range(2):
        rgb = np.full((HEIGHT, WIDTH, 3), (230, 170 + patient, 200), np.uint8)
        rgb[expected[1] : expected[3], expected[0] : expected[2]] = (40, 20, 90)
        write_bounded_slide(study / f"{patient}.scn", rgb, origin=ORIGIN)
        annotations = annotate(writer, study / str(patient), open_slide(study / f"{patient}.scn"))
        rows.append({"patient_id": patient, "image": f"{patient}.scn", "annotations": annotations})
    pd.DataFrame(rows).to_csv(study / "cohort.csv", index=False)

    tiles = PatientTiles(api.tiles(cohort="cohort.csv", scale=scale, folds=2, unmarked="background")["0"])
    pixels, targets = crop(tiles, 0, 0, 0, tiles.slides[0]["width"], tiles.slides[0]["height"])
    for found in (extent(targets[..., 0] == 1), extent(pixels[..., 0] < 135)):
        assert np.abs(found - expected * 0.5 / scale).max() <= 0.6

"""A demo cohort as it lies on disk, read without the code that wrote it."""

import json

import numpy as np
import openslide
import pandas as pd
import shapely
from rasterio.features import rasterize


class Demo:
    def __init__(self, folder):
        self.folder = folder
        self.truth = json.loads((folder / "truth" / "truth.json").read_text())
        self.planted, self.mpp = self.truth["planted"], self.truth["mpp"]
        self.slides = pd.read_csv(folder / "cohort.csv").set_index("slide_id")
        self.patients = pd.read_csv(folder / "patients.csv").set_index("patient_id")
        self.structures, self.nuclei = self._shapes("structures"), self._shapes("nuclei")

    def _shapes(self, kind):
        tables = [
            pd.read_parquet(self.folder / "truth" / f"{name}.{kind}.parquet").assign(
                slide=name, patient=patient
            )
            for name, patient in self.slides["patient_id"].items()
        ]
        table = pd.concat(tables).set_index("id")
        outlines = shapely.from_wkb(table["geometry"].to_numpy())
        diameter = 2 * np.sqrt(shapely.area(outlines) / np.pi) * self.mpp
        return table.assign(geometry=outlines, centre=shapely.centroid(outlines), diameter_um=diameter)

    def outlines(self, slide, *labels):
        return self.structures.query("slide == @slide and label in @labels")["geometry"].tolist()

    def pixels(self, slide):
        with openslide.OpenSlide(self.folder / self.slides.loc[slide, "image"]) as image:
            return np.asarray(image.read_region((0, 0), 0, image.dimensions))[..., :3]

    def mask(self, outlines):
        side = round(self.truth["side_um"] / self.mpp)
        return rasterize(list(outlines), (side, side)) > 0

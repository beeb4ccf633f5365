"""A demo cohort as it lies on disk, read without the code that wrote it."""

import json

import numpy as np
import openslide
import pandas as pd
import shapely
from rasterio.features import rasterize

from lobule.annotations import read_annotations
from lobule.demo import ensure_manifest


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

    def pixels(self, slide, manifest="cohort"):
        with openslide.OpenSlide(self.folder / self.manifest(manifest).loc[slide, "image"]) as image:
            return np.asarray(image.read_region((0, 0), 0, image.dimensions))[..., :3]

    def mask(self, outlines):
        side = round(self.truth["side_um"] / self.mpp)
        return rasterize(list(outlines), (side, side)) > 0

    def manifest(self, name):
        return pd.read_csv(ensure_manifest(self.folder, name)).set_index("slide_id")

    def annotations(self, name):
        """Each slide's shapes, and the union of its regions of interest."""
        for slide, path in self.manifest(name)["annotations"].items():
            read = read_annotations(self.folder / path)
            assert read.notes == []
            shapes = read.shapes.set_index("id")
            is_region = shapes["label"] == "ROI"
            yield slide, shapes[~is_region], shapely.union_all(shapes.loc[is_region, "geometry"])

"""Tiny synthetic cohorts: dark discs on pink, with masks or outlines."""

import json

import cv2
import numpy as np
import pandas as pd
import shapely
from PIL import Image

from lobule.cli.compose import compose_settings
from lobule.settings import Settings

TINY = ["model=imnet", "model.network.width=2", "patch=64", "batch_size=2"]


def settings(*overrides):
    return compose_settings(Settings, ["cohort=cohort.csv", *overrides])


def discs(seed, side=96, radius=9):
    random = np.random.default_rng(seed)
    mask = np.zeros((side, side), np.uint8)
    for y in range(16, side - 8, 32):
        for x in range(16, side - 8, 32):
            if random.random() < 0.7 or x == y:
                cv2.circle(
                    mask, (x + int(random.integers(-4, 5)), y + int(random.integers(-4, 5))), radius, 255, -1
                )
    colours = np.where(mask[..., None], (90, 50, 140), (235, 180, 210))
    return (colours + random.integers(-12, 13, colours.shape)).astype(np.uint8), mask


def write_cohort(folder, patients=6, side=96, **columns):
    """A column is a function of the patient's number."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(patients):
        image, mask = discs(number, side)
        name = f"P{number:02}"
        if not (folder / f"{name}.png").exists():
            Image.fromarray(image).save(folder / f"{name}.png")
            Image.fromarray(mask).save(folder / f"{name}_mask.png")
        row = {"patient_id": name, "image": f"{name}.png", "annotations": f"{name}_mask.png", "mpp": 0.5}
        rows.append(row | {column: value(number) for column, value in columns.items()})
    pd.DataFrame(rows).to_csv(folder / "cohort.csv", index=False)
    return folder / "cohort.csv"


def read_csv(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def write_outlines(path, shapes):
    """`shapes` are (label, geometry) pairs."""
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(shape),
            "properties": {"classification": {"name": label}},
        }
        for label, shape in shapes
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path

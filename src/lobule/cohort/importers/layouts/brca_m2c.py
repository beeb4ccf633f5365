"""Abousamra et al.'s BRCA-M2C: TCGA images, a file of `y x class` rows for each, and lists of images."""

import re
from pathlib import Path

import pandas as pd

from lobule.cohort.importers.published import apply_published_lists
from lobule.cohort.importers.source import Found, Request, files_under
from lobule.cohort.manifest import Entry
from lobule.errors import UserError
from lobule.tables import read_text

MPP = 0.5
CLASSES = {"1": "lymphocyte", "2": "epithelial", "3": "stromal"}

_IMAGE = re.compile(r"(?P<patient>TCGA-(?P<site>\w\w)-\w{4}).*\.png")
_LIST = re.compile(r"brca_ds_(\w+)\.txt")
_CELL = re.compile(r"\s*(\d+(?:\.\d+)?)\s+(\d+(?:\.\d+)?)\s+([123])\s*")


def find(request: Request) -> Found:
    """List the images, convert their labels to tables of points, and follow the published split."""
    found, lists = Found(), {}
    for file in files_under(request.path):
        if name := _LIST.fullmatch(file.name):
            lists[name[1]] = read_text(file).split()
        elif file.parent.name == "images" and (barcode := _IMAGE.fullmatch(file.name)):
            labels = file.parent.with_name("labels") / f"{file.stem}_gt_class_coords.txt"
            converted = (
                {request.out / "points" / f"{file.stem}.csv": _points(labels)} if labels.is_file() else {}
            )
            found.tables |= converted
            found.entries.append(
                Entry(barcode["patient"], "", file, tuple(converted), site=barcode["site"], mpp=MPP)
            )
    if not found.entries:
        raise UserError(f"{request.path} has no images/TCGA-*.png. Give the folder of Dataset-BRCA-M2C.")
    found.report(
        "Images without labels", (entry.image.name for entry in found.entries if not entry.annotations)
    )
    apply_published_lists(found, lists)
    return found


def _points(labels: Path) -> pd.DataFrame:
    points = []
    for number, line in enumerate(read_text(labels).splitlines(), start=1):
        if cell := _CELL.fullmatch(line):
            y, x, kind = cell.groups()
            # From a pixel's index to its centre.
            points.append((float(x) + 0.5, float(y) + 0.5, CLASSES[kind]))
        elif line.strip():
            raise UserError(
                f"{labels}, line {number}: {line[:40]!r} is not y, x and a class from 1 to 3. "
                "Correct it, or fetch the file again."
            )
    return pd.DataFrame(points, columns=["x", "y", "label"])

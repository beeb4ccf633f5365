"""One table of shapes, a reader per format, and the rules for what counts as reviewed."""

from lobule.annotations.areas import AreaRaster, LabelledAreas, classified, find_review
from lobule.annotations.classes import IGNORE, SKIP, ClassMap, is_region, reading_order
from lobule.annotations.readers.coco import annotated_images
from lobule.annotations.reading import read_annotations
from lobule.annotations.source import named_image
from lobule.annotations.stitching import ObjectStitcher
from lobule.annotations.table import Annotations, shape_table
from lobule.annotations.writing import write_geojson, write_shapes

__all__ = [
    "IGNORE",
    "SKIP",
    "Annotations",
    "AreaRaster",
    "ClassMap",
    "LabelledAreas",
    "ObjectStitcher",
    "annotated_images",
    "classified",
    "find_review",
    "is_region",
    "named_image",
    "read_annotations",
    "reading_order",
    "shape_table",
    "write_geojson",
    "write_shapes",
]

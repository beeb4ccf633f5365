"""One table of shapes, a reader per format, and the rules for what counts as reviewed."""

from lobule.annotations.areas import LabelledAreas
from lobule.annotations.classes import IGNORE, SKIP, ClassMap
from lobule.annotations.labels import FOREGROUND, UNLABELLED, is_region
from lobule.annotations.masks.kinds import MASK_KINDS
from lobule.annotations.raster import AreaRaster, classified
from lobule.annotations.readers import QUPATH_SCRIPT, all_suffixes
from lobule.annotations.reading import read_annotations
from lobule.annotations.review import UNMARKED, Review, find_review
from lobule.annotations.stitching import ObjectStitcher
from lobule.annotations.table import Annotations, shape_table
from lobule.annotations.writing import write_geojson, write_shapes

ANNOTATION_SUFFIXES = all_suffixes()

__all__ = [
    "ANNOTATION_SUFFIXES",
    "FOREGROUND",
    "IGNORE",
    "MASK_KINDS",
    "QUPATH_SCRIPT",
    "SKIP",
    "UNLABELLED",
    "UNMARKED",
    "Annotations",
    "AreaRaster",
    "ClassMap",
    "LabelledAreas",
    "ObjectStitcher",
    "Review",
    "classified",
    "find_review",
    "is_region",
    "read_annotations",
    "shape_table",
    "write_geojson",
    "write_shapes",
]

"""Pixels at a requested scale, from whole slides, plain images and label images."""

from lobule.slides.formats import SLIDE_SUFFIXES
from lobule.slides.pyramids import Raster, open_raster, write_pyramid
from lobule.slides.slide import Slide, open_slide
from lobule.slides.tissue import Tissue, find_tissue

__all__ = [
    "SLIDE_SUFFIXES",
    "Raster",
    "Slide",
    "Tissue",
    "find_tissue",
    "open_raster",
    "open_slide",
    "write_pyramid",
]

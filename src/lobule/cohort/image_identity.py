"""Knowing an image again, whatever it is called."""

from typing import NamedTuple

import xxhash

from lobule.digests import digest, digest_files
from lobule.frame import Window
from lobule.slides import Slide, open_slide

LARGEST_READ_WHOLE = 4096
SAMPLED_SIDE = 512


class ImageIdentity(NamedTuple):
    of_files: str
    of_pixels: str
    """The same for an image that is saved again in another lossless format."""
    blank: bool


def identify_image(slide: Slide) -> ImageIdentity:
    as_stored = open_slide(slide.path) if slide.icc else slide
    of_files, hasher, blank = digest_files(slide.files), xxhash.xxh3_128(), True
    for window in _samples(slide):
        rgb = as_stored.read_window(window).ravel()
        hasher.update(rgb.data)
        blank = blank and bool((rgb[3:] == rgb[:-3]).all())  # Each pixel is like the one before.
    if blank and slide.whole_slide:  # The samples missed its tissue.
        return ImageIdentity(of_files, of_files, blank=False)
    return ImageIdentity(of_files, digest(hasher.hexdigest(), slide.width, slide.height), blank)


def _samples(slide: Slide) -> list[Window]:
    """A large slide is known by a few squares of its pixels, which survive relabelling and anonymising."""
    if max(slide.width, slide.height) <= LARGEST_READ_WHOLE:
        return [Window(0, 0, slide.width, slide.height)]
    x, y, width, height = slide.bounds
    return [
        Window(x + width * across // 4, y + height * down // 4, SAMPLED_SIDE, SAMPLED_SIDE)
        for across in (1, 2, 3)
        for down in (1, 2, 3)
    ]

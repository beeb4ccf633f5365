"""Laying shapes on their image when they were drawn on a picture of another size, or turned by an EXIF tag.

A camera stores its pixels as the sensor saw them, and adds an EXIF orientation that says how to turn them for
display. Some tools apply it and some don't. Lobule's frame is always the stored pixels, so it is the shapes that turn.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely

from lobule.annotations.classes import is_region
from lobule.annotations.geometry import PolygonPainter, polygon_parts
from lobule.annotations.source import Source
from lobule.annotations.table import GEOMETRY_COLUMNS, geometry_array
from lobule.frame import Box
from lobule.slides import Slide
from lobule.slides.picture import exif_orientation

# For each EXIF orientation, the matrix that takes a stored (x, y) about the picture's centre to the displayed one.
TURNS = {
    number: np.reshape(matrix, (2, 2))
    for number, matrix in {
        1: (1, 0, 0, 1),
        2: (-1, 0, 0, 1),
        3: (-1, 0, 0, -1),
        4: (1, 0, 0, -1),
        5: (0, 1, 1, 0),
        6: (0, -1, 1, 0),
        7: (0, -1, -1, 0),
        8: (0, 1, -1, 0),
    }.items()
}

# When the image's content settles the orientation: with this many shapes, whose colour differs from the image's mean
# by this many standard deviations one way round, and by this many times less the other way round.
FEWEST_SHAPES, CLEAR_CONTRAST, CLEAR_RATIO = 3, 0.8, 3
THUMBNAIL_SIDE = 1024


class Placement(NamedTuple):
    """How a picture of `size` lies on the image: turned by `turn`, and stretched over `extent`."""

    size: tuple[int, int]
    turn: np.ndarray
    extent: Box

    def apply(self, geometries: np.ndarray) -> np.ndarray:
        """From the picture's pixels to level-0 pixels."""
        size, sides = np.array(self.size), np.array(self.extent[2:])
        # A turn about the centre, written so that whole numbers stay exact.
        matrix = self.turn * (sides / (np.abs(self.turn) @ size))[:, None]
        offset = self.extent[:2] + sides * (self.turn.sum(axis=1) < 0)
        if (matrix == TURNS[1]).all() and not offset.any():
            return geometries
        return shapely.transform(geometries, lambda vertices: vertices @ matrix.T + offset)


def placed(shapes: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Move a file's valid shapes into level-0 pixels, by what `source` says of the picture they were drawn on."""
    slide = source.slide
    if slide is None:
        return shapes
    as_stored = TURNS[1]
    as_shown = TURNS[1 if slide.whole_slide else exif_orientation(slide.path)].T @ TURNS[source.orientation]
    unturned = (as_shown == as_stored).all() or source.frame == "stored"
    turns = [as_stored] if unturned else [as_shown, as_stored]
    if source.canvas is None and unturned:
        return shapes

    fitting = [placement for turn in turns if (placement := _fitted(turn, slide, source))]
    if not fitting:
        assert source.canvas is not None
        raise source.error(
            f"it was made for a picture of {source.canvas[0]} × {source.canvas[1]} pixels, and its image is "
            f"{slide.width} × {slide.height}, which is another shape. Pair it with the right image, "
            "or export it uncropped."
        )
    is_known = len(fitting) == 1 or source.frame == "shown" or shapes.empty
    placement = fitting[0] if is_known else _settled(fitting, shapes, slide, source)
    if placement.turn is not as_stored:
        source.note(
            "turned to the image's stored pixels, since it was drawn with an EXIF orientation applied"
        )
    if source.cover:
        source.cover = source.cover._replace(extent=placement.extent)
    columns = shapes.columns.intersection(GEOMETRY_COLUMNS)
    return shapes.assign(**{name: placement.apply(geometry_array(shapes[name])) for name in columns})


def _fitted(turn: np.ndarray, slide: Slide, source: Source) -> Placement | None:
    """Stretch the picture over the image, or its scanned bounds as QuPath does. None if it fits neither."""
    image = Box(0, 0, slide.width, slide.height)
    if source.canvas is None:
        width, height = np.abs(turn) @ image[2:]
        return Placement((width, height), turn, image)
    width, height = (np.abs(turn) @ source.canvas).tolist()

    def misfit(box: Box) -> float:
        """How far each side must have been rounded, in the picture's pixels, for one scale to fit both."""
        return abs(width * box.height - height * box.width) / (box.width + box.height)

    candidates = [box for box in dict.fromkeys([image, slide.bounds]) if misfit(box) < 1]
    exact = [box for box in candidates if (box.width, box.height) == (width, height)]
    if len(candidates) > 1 and not exact:
        source.note("stretched over the whole image, though it would fit the scanned bounds too")
    return Placement(source.canvas, turn, (exact or candidates)[0]) if candidates else None


def _settled(both: list[Placement], shapes: pd.DataFrame, slide: Slide, source: Source) -> Placement:
    """The one placement that keeps the shapes on the image, or else the one that clearly puts them on something."""
    shapes = shapes if (regions := shapes["label"].map(is_region)).all() else shapes[~regions]
    laid = [placement.apply(geometry_array(shapes["geometry"])) for placement in both]
    image = shapely.box(0, 0, slide.width, slide.height)
    on_image = [bool(shapely.intersects(image, geometries).all()) for geometries in laid]
    if sum(on_image) == 1:
        return both[on_image.index(True)]
    if shapely.equals(*laid).all():
        return both[0]
    if len(shapes) >= FEWEST_SHAPES:
        contrasts = [_contrast(geometries, shapes["label"], slide) for geometries in laid]
        if max(contrasts) >= max(CLEAR_CONTRAST, CLEAR_RATIO * min(contrasts)):
            return both[int(np.argmax(contrasts))]
    tagged = slide.path.name if source.orientation == 1 else "this mask"
    raise source.error(
        f"{tagged} has an EXIF orientation, which some tools apply and others ignore, and nothing shows which way "
        "round this was drawn. If it was drawn on the picture as photo viewers show it, turn the pixels for good, as "
        f"`mogrify -auto-orient FILE` does. If not, remove the tag from {tagged}, as "
        "`exiftool -Orientation= FILE` does."
    )


def _contrast(geometries: np.ndarray, labels: pd.Series, slide: Slide) -> float:
    """How far the mean colour under each label is from the image's, in standard deviations."""
    rgb, window = slide.thumbnail(THUMBNAIL_SIDE)
    areas, spots = geometries.copy(), shapely.area(geometries) == 0
    areas[spots] = shapely.buffer(geometries[spots], 2 * window.downsample)
    parts, owners = polygon_parts(areas)
    painted = np.append(0, pd.factorize(labels)[0][owners] + 1)[PolygonPainter(parts).paint(window)].ravel()
    colours = rgb.reshape(-1, 3).astype(np.float32)
    colours -= colours.mean(axis=0, dtype=np.float64)
    counts = np.bincount(painted)[1:]
    sums = np.array([np.bincount(painted, channel)[1:] for channel in colours.T])
    spread = colours.var(axis=0, dtype=np.float64).sum() * counts.sum()
    return float(np.sqrt((sums**2 / counts.clip(min=1)).sum() / spread)) if spread else 0.0

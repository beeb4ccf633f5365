"""A lobule as it looks, beside its tissue classes."""

import numpy as np
import shapely
from skimage.segmentation import find_boundaries

from lobule.analyses.involution.tissues import EPITHELIUM, FAT, LUMEN, OUTSIDE, STROMA, VESSEL, Tissues
from lobule.annotations.geometry import moved
from lobule.annotations.scanline import PolygonPainter
from lobule.frame import Box
from lobule.slides import Slide

SIDE, MARGIN_UM = 420, 25
# As in de Bel et al., figure 1.
COLOURS = {
    EPITHELIUM: (255, 225, 0),
    STROMA: (0, 190, 70),
    OUTSIDE: (60, 130, 255),
    LUMEN: (130, 0, 200),
    FAT: (255, 130, 0),
    VESSEL: (255, 60, 170),
}
LEGEND = (
    "Yellow: epithelium. Purple: lumen. Green: intralobular stroma. Blue: extralobular stroma. "
    "Orange: fat. Pink: small vessel. Black: the lobule's outline."
)


def draw_lobule(slide: Slide, tissues: Tissues, outline: shapely.Geometry) -> np.ndarray:
    """`outline` is in level-0 pixels."""
    mpp = slide.require_mpp()
    frame = shapely.buffer(shapely.envelope(outline), MARGIN_UM / mpp)
    plain, window = slide.thumbnail(SIDE, Box.around(frame.bounds))
    near = tissues.near(moved(frame, 0, mpp))[::-1]
    painted = PolygonPainter(moved(tissues.polygons[near], 0, 1 / mpp)).paint(window)
    colours = np.array([(0, 0, 0), *(COLOURS[label] for label in tissues.labels[near])])
    tinted = np.where(painted[..., None] > 0, 0.5 * plain + 0.5 * colours[painted], plain).astype(np.uint8)
    tinted[find_boundaries(PolygonPainter(np.array([outline])).paint(window))] = 0
    return np.hstack([plain, tinted])

"""Invasive regions, from the epithelial cells that lie outside ducts. Lengths are in microns."""

import cv2
import numpy as np
import shapely
from scipy.spatial import KDTree

from lobule.analyses.ecology.lookup import members
from lobule.annotations.stitching import outline_pixels
from lobule.errors import UserError
from lobule.frame import Window

# A misclassified cell is alone, or outnumbered as in a lymphoid cluster. Carcinoma is neither.
NEIGHBOURS, REACH_UM = 5, 40.0
SURVEYED_CELLS, LEAST_EPITHELIAL_SHARE = 8, 0.5
# Normal epithelial cells are small, so their nuclei stand closer than the carcinoma's on the same slide.
SURVEYED_SPACINGS, NORMAL_SPACING_UM, NORMAL_SPACING_RATIO = 15, 7.5, 0.8
GRID_UM, WIDEST_GAP_UM, MARGIN_UM = 5.0, 80.0, 10.0
FEWEST_CELLS = 20
WIDEST_SLIDE_MM = 80
MOST_SPACINGS_MEASURED = 20_000
CELLS_AT_ONCE = 200_000


def carcinoma_cells(xy: np.ndarray, stray: np.ndarray, in_situ: np.ndarray | None) -> np.ndarray:
    """The positions of the `stray` cells that stand in sheets or nests.

    `xy` holds all cells outside ducts. Given the positions of `in_situ` cells, normal epithelium is left out.
    """
    candidates = xy[stray]
    if len(candidates) < FEWEST_CELLS:
        return candidates[:0]
    everyone, strays = _tree(xy), _tree(candidates)
    spacing = _spacing(strays, candidates)
    normal_below = 0.0
    if in_situ is not None and len(in_situ) > 1:
        sample = in_situ[:: len(in_situ) // MOST_SPACINGS_MEASURED + 1]
        normal_below = min(
            NORMAL_SPACING_UM, NORMAL_SPACING_RATIO * np.median(_spacing(_tree(in_situ), sample))
        )
    found = []
    for part in np.array_split(candidates, len(candidates) // CELLS_AT_ONCE + 1):
        distances, nearest = strays.query(part, SURVEYED_SPACINGS)
        crowded = distances[:, NEIGHBOURS] <= REACH_UM
        dominant = stray[everyone.query(part, SURVEYED_CELLS)[1]].mean(axis=1) >= LEAST_EPITHELIAL_SHARE
        found.append(part[crowded & dominant & (np.median(spacing[nearest], axis=1) >= normal_below)])
    return np.concatenate(found)


def field_around(cells: np.ndarray) -> shapely.Geometry:
    """The nests with the stroma between them, without the pieces that hold few cells."""
    if not len(cells):
        return shapely.MultiPolygon()
    if (span := np.ptp(cells, axis=0).max() / 1000) > WIDEST_SLIDE_MM:
        raise UserError(
            f"the cells span {span:,.0f} mm, and the limit is {WIDEST_SLIDE_MM}. Check the slide's mpp."
        )
    corner = (cells.min(axis=0) - WIDEST_GAP_UM) // GRID_UM * GRID_UM
    columns, rows = ((cells - corner) // GRID_UM).astype(int).T
    padding = round(WIDEST_GAP_UM / GRID_UM)
    mask = np.zeros((rows.max() + padding, columns.max() + padding), np.uint8)
    mask[rows, columns] = 1
    mask = cv2.erode(cv2.dilate(mask, _disc(WIDEST_GAP_UM / 2 + MARGIN_UM)), _disc(WIDEST_GAP_UM / 2))
    window = Window(corner[0], corner[1], mask.shape[1], mask.shape[0], GRID_UM)
    pieces = shapely.get_parts(outline_pixels(mask.astype(np.int32), window)[0])
    held = np.array([len(rows) for rows in members(pieces, cells[np.argsort(cells[:, 0])])])
    return shapely.MultiPolygon(list(pieces[held >= FEWEST_CELLS]))


def _tree(xy: np.ndarray) -> KDTree:
    return KDTree(xy, balanced_tree=False, compact_nodes=False)


def _spacing(tree: KDTree, members: np.ndarray) -> np.ndarray:
    return tree.query(members, [2])[0][:, 0]


def _disc(radius_um: float) -> np.ndarray:
    reach = round(radius_um / GRID_UM)
    return (np.hypot(*np.ogrid[-reach : reach + 1, -reach : reach + 1]) <= reach + 0.25).astype(np.uint8)

"""The plane of the two inertias with its ROC curves, and clusters laid over the tissue."""

import cv2
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from lobule.analyses.inertia import InertiaSettings
from lobule.analyses.inertia.colours import nearest
from lobule.analyses.inertia.detection import Detection
from lobule.analyses.inertia.measuring import Measured, pixel_grid, tile_maps
from lobule.analyses.inertia.tile_map import COMPARTMENTS, TileMap
from lobule.cohort.cases import Case
from lobule.frame import Window
from lobule.palette import PALETTE
from lobule.report.figures import new_figure

SIDE, MOST_FOLDS_DRAWN = 640, 10
LEGEND = (
    "In the tile maps, epithelium is green, stroma yellow and other tissue blue; the box is the field beside "
    "it. Clusters run from the darkest to the lightest: green, yellow, light blue, orange, dark blue."
)


def detection_figure(patients: pd.DataFrame, columns: list[str], detection: Detection) -> Figure:
    figure, (plane, curves) = new_figure(columns=2)
    for group, rows in patients.groupby("group"):
        marker = "^" if rows["cancer"].any() else "o"
        plane.scatter(rows[columns[1]], rows[columns[0]], s=18, marker=marker, label=group)
    plane.set(xlabel=columns[1], ylabel=columns[0], title="Patients, and each fold's thresholds")
    plane.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    for position, rule in enumerate(detection.thresholds.head(MOST_FOLDS_DRAWN).itertuples()):
        colour = f"C{(position + patients['group'].nunique()) % 10}"
        for line, limit in ((plane.axhline, rule.epithelium), (plane.axvline, rule.stroma)):
            if np.isfinite(limit):
                line(limit, linestyle=":", color=colour)
        if np.isfinite(rule.auc_held_out):
            rows = detection.scored[detection.scored["fold"] == rule.fold]
            false, true, _ = roc_curve(rows["cancer"], rows["score"])
            curves.plot(
                false, true, color=colour, alpha=0.8, label=f"fold {rule.fold}: {rule.auc_held_out:.2f}"
            )
    curves.plot([0, 1], [0, 1], color="grey", linewidth=0.6, label="chance")
    curves.set(xlabel="1 - specificity", ylabel="sensitivity", title="Held-out patients")
    curves.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    figure.set_figwidth(11)
    return figure


def overlays(case: Case, measured: Measured, settings: InertiaSettings) -> list[tuple[str, np.ndarray]]:
    """The tile map of the slide, and each compartment's clusters in one field at the scale of the analysis."""
    _, tiles = tile_maps(case, settings)
    field = _field(tiles, pixel_grid(case, settings))
    whole, window = case.slide.thumbnail(SIDE, case.extent)
    classes = tiles.under(window)
    whole = _tinted(whole, classes > 0, classes[classes > 0] - 1)
    corners = (np.reshape(field.corners, (2, 2)) - window[:2]) / window.downsample
    top_left, bottom_right = corners.round().astype(int).tolist()
    cv2.rectangle(whole, top_left, bottom_right, (0, 0, 0), 2)
    pictures = [("tile map", whole)]

    rgb, classes = case.slide.read_window(field), tiles.under(field)
    for name, index in COMPARTMENTS.items():
        part, inside = measured.compartments[name], classes == index
        if part.halves is not None:
            inside[inside] = nearest(rgb[inside], part.halves) == 0
        clusters = nearest(rgb[inside], part.clusters[settings.clusters].centres)
        pictures.append((f"clusters of {name}", _tinted(rgb, inside, clusters)))
    return pictures


def _tinted(rgb: np.ndarray, inside: np.ndarray, tints: np.ndarray) -> np.ndarray:
    picture = cv2.cvtColor(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    picture[inside] = (picture[inside] + np.array(PALETTE)[tints]) // 2
    return picture


def _field(tiles: TileMap, pixels: Window) -> Window:
    """Where there is most of the compartment that there is less of."""
    scale = tiles.grid.downsample / pixels.downsample
    side = max(1, round(SIDE / scale))
    epithelium, stroma = (
        cv2.blur((tiles.classes == index).astype(np.float32), (side, side), borderType=cv2.BORDER_CONSTANT)
        for index in COMPARTMENTS.values()
    )
    row, column = divmod(int(np.minimum(epithelium, stroma).argmax()), tiles.grid.width)
    width, height = min(SIDE, pixels.width), min(SIDE, pixels.height)
    left = min(max(0, round(column * scale - width / 2)), pixels.width - width)
    top = min(max(0, round(row * scale - height / 2)), pixels.height - height)
    return pixels.part(left, top, width, height)

"""Where a model of bags looked: each patch's attention as a table and a heatmap, and the patches that had the most."""

from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from matplotlib import colormaps
from PIL import Image

from lobule.cohort.bags import read_coordinates
from lobule.cohort.identifiers import file_stem
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Entry
from lobule.frame import Box
from lobule.report.document import Section
from lobule.report.tables import cell_text
from lobule.tables import write_table
from lobule.tabular.model import probability_columns
from lobule.tasks.outcome.targets import Target

SIDE = 640
# The heatmap's colours span from this many times less than the patient's average patch to as many times more.
SPAN, OPACITY = 4, 0.55
TOP_PATCHES, PATIENTS_SHOWN = 6, 6


def attention_files(folder: Path, fold: str, entry: Entry) -> tuple[Path, Path]:
    """Where a slide's table and picture of attention lie in a folder of results."""
    stem = file_stem(entry.slide_id)
    return folder / "predictions" / fold / f"{stem}.attention.csv", folder / "overlays" / fold / f"{stem}.jpg"


def write_attention(
    folder: Path, fold: str, inventory: Inventory, entry: Entry, attention: np.ndarray
) -> None:
    """Write a slide's attention, and draw it if the bag has coordinates. Even attention, as in a mean, is left out."""
    if np.allclose(attention, 1, atol=1e-3):
        return
    table_path, picture_path = attention_files(folder, fold, entry)
    table = pd.DataFrame({"patch": np.arange(len(attention)), "attention": attention.astype(float).round(4)})
    if (corners := read_coordinates(Path(str(entry.embeddings)))) is not None:
        size = inventory.bags[entry.slide_id].header.patch_size or _spacing(corners)
        table = table.assign(x=corners[:, 0], y=corners[:, 1], size=size)
        picture_path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(_picture(table, inventory, entry)).save(picture_path, quality=88)
    write_table(table_path, table)


def _spacing(corners: np.ndarray) -> float:
    """CLAM's bags don't state their patches' size. It is the usual step between neighbours in a row or a column."""
    along = [corners[np.lexsort(corners.T[::order])] for order in (1, -1)]
    steps = np.concatenate([np.abs(np.diff(each, axis=0)).sum(axis=1) for each in along])
    return float(np.median(steps)) if steps.any() else 1.0


def _picture(table: pd.DataFrame, inventory: Inventory, entry: Entry) -> np.ndarray:
    """The tissue beside its heatmap, above the patches with the most attention. With no image, the heatmap alone."""
    corners, size = table[["x", "y"]].to_numpy(), int(np.ceil(table["size"].iloc[0]))
    box = Box(
        *corners.min(axis=0).astype(int).tolist(), *(np.ptp(corners, axis=0).astype(int) + size).tolist()
    )
    window = box.window(max(box.width, box.height) / SIDE)
    slide = inventory.case(entry).slide if entry.has_image else None
    tissue = slide.read_window(window) if slide else np.full((window.height, window.width, 3), 255, np.uint8)
    levels = (np.log(table["attention"].clip(1 / SPAN, SPAN)) / np.log(SPAN) + 1) / 2
    colours, painted = colormaps["viridis"](levels, bytes=True)[:, :3].tolist(), tissue.copy()
    near, far = (((corners + step - box[:2]) / window.downsample).astype(int).tolist() for step in (0, size))
    # The highest last, so that they show even where several patches share a pixel.
    order = np.argsort(table["attention"].to_numpy(), kind="stable")
    for patch in order:
        cv2.rectangle(painted, near[patch], far[patch], colours[patch], cv2.FILLED)
    if not slide:
        return painted
    side = 2 * window.width // TOP_PATCHES
    strip = np.full((side, 2 * window.width, 3), 255, np.uint8)
    for place, patch in enumerate(order[::-1][:TOP_PATCHES] if side > 4 else ()):
        pixels = slide.read_window(
            Box(int(corners[patch, 0]), int(corners[patch, 1]), size, size).window(max(1, size / side))
        )
        strip[4:, place * side + 2 : (place + 1) * side - 2] = cv2.resize(pixels, (side - 4, side - 4))
    return np.vstack([np.hstack([tissue, cv2.addWeighted(painted, OPACITY, tissue, 1 - OPACITY, 0)]), strip])


def attention_sections(
    folder: Path, folds: pd.Series, rows: pd.DataFrame, inventory: Inventory, target: Target
) -> list[Section]:
    """The pictures of the patients with the most extreme scores, if there are any.

    Args:
        folder: Where `write_attention` wrote.
        folds: The name of each row's fold there.
        rows: One for each patient, with their truth and prediction.
    """
    columns = probability_columns(target.classes) or ["risk" if "risk" in rows else "predicted"]
    orders = [(column, False) for column in columns] + ([] if target.classes else [(columns[0], True)])
    pictures = []
    for column, ascending in orders[:PATIENTS_SHOWN]:
        extremes = rows.sort_values(column, ascending=ascending, kind="stable")
        for index, row in extremes.head(
            min(max(1, PATIENTS_SHOWN // len(orders)), len(rows) // 2)
        ).iterrows():
            files = {
                e.slide_id: attention_files(folder, folds[index], e)
                for e in inventory.cohort.patients[row["patient_id"]]
            }
            peaks = {
                slide: pd.read_csv(table)["attention"].max()
                for slide, (table, jpg) in files.items()
                if jpg.exists()
            }
            if peaks:
                slide = max(peaks, key=peaks.__getitem__)
                truth = ", ".join(
                    f"{name} {cell_text(row[name])}"
                    for name in ("label", "value", "time", "event")
                    if name in row
                )
                caption = f"Patient {row['patient_id']} ({truth}): {column} {row[column]:.2f}. Slide {slide}."
                with Image.open(files[slide][1]) as picture:
                    pictures.append((caption, np.array(picture)))
    text = (
        f"The patients with the most extreme scores. Yellow patches weigh {SPAN} times the patient's average patch or "
        f"more, and dark blue ones 1/{SPAN} of it or less. Below a slide are its patches with the most attention. "
        "Attention shows what counted, but not whether it raised or lowered the score. overlays/ has every slide. "
        "To zoom in on one, run `lobule view run=DIR slide=SLIDE`, where DIR is this report's folder."
    )
    return [Section("Attention", text, pictures=pictures)] if pictures else []

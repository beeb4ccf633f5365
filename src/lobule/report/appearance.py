"""The stain and scale of a cohort's images, beside those that a model was trained on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case
from lobule.cohort.inventory import Inventory, class_name
from lobule.cohort.manifest import Entry
from lobule.data.sampling import UNMIX
from lobule.data.tiling import Scale
from lobule.frame import Window
from lobule.jobs.running import process_map
from lobule.report.document import TABLES, Section, new_figure
from lobule.report.methods import in_words
from lobule.slides.glass import estimate_glass

TITLE, STEM = "Stain and scale", f"{TABLES}/appearance"
MOST_PATIENTS, MOST_IMAGES, PATCHES = 48, 3, 6
THUMBNAIL_SIDE, PATCH_SIDE = 256, 96
MEASURES = {
    "haematoxylin": "Haematoxylin",
    "eosin": "Eosin",
    "mpp": "Pixel size (µm)",
    "object_size": "Object size (model's pixels)",
}
# The training patients' range is widened by this share, since one scanner's pixel size has no spread at all.
MARGIN = 0.1
MEANING = (
    "Stains are optical densities in patches of tissue: haematoxylin's 90th percentile and eosin's median. An "
    "object's size is the median diameter of the annotated outlines as the model sees them, so it also reveals a wrong "
    f"pixel size. Up to {MOST_PATIENTS} patients of a cohort are measured."
)


def measure_appearance(
    inventory: Inventory, entries: Sequence[Entry], scale: Scale, class_map: ClassMap
) -> pd.DataFrame:
    """A row for each of some of the patients, with the `MEASURES` of a few of their images."""
    by_patient = defaultdict(list)
    for entry in entries:
        by_patient[entry.patient_id].append(entry)
    patients = _evenly(sorted(by_patient), MOST_PATIENTS)
    parts = [inventory.of_rows(_evenly(by_patient[patient], MOST_IMAGES)) for patient in patients]
    rows = process_map(partial(_measure, scale, class_map), parts, "Measuring the stain")
    return pd.DataFrame(rows, patients, list(MEASURES), float).rename_axis("patient_id").reset_index()


def _evenly(items: list, most: int) -> list:
    count = min(most, len(items))
    return [items[int((place + 0.5) * len(items) / count)] for place in range(count)]


def _measure(scale: Scale, class_map: ClassMap, patient: Inventory) -> list[float]:
    rows = patient.rows()
    pixels = [part for entry, _ in rows for part in _tissue(patient.case(entry), scale, PATCHES // len(rows))]
    tissue = np.concatenate([np.empty((0, 3)), *pixels])
    haematoxylin, eosin, _ = map(pd.Series, UNMIX @ -np.log(tissue.clip(min=1) / 255).T)
    sizes = [
        diameter / scale.downsample_at(facts.mpp)
        for _, facts in rows
        for label, diameters in facts.diameters.items()
        if class_name(class_map, label)
        for diameter in diameters
    ]
    mpp, size = (pd.Series(values, dtype=float).median() for values in ([f.mpp for _, f in rows], sizes))
    return [haematoxylin.quantile(0.9), eosin.median(), mpp, size]


def _tissue(case: Case, scale: Scale, patches: int) -> Iterator[np.ndarray]:
    """The stained pixels of some patches at the model's scale, so that slides and small images are measured alike."""
    thumbnail, frame = case.slide.thumbnail(THUMBNAIL_SIDE, case.extent)
    glass, step = estimate_glass(thumbnail), scale.downsample(case.slide)
    stained = np.argwhere(glass.tinted(thumbnail))[:, ::-1]
    for spot in np.random.default_rng(0).permutation(stained)[:patches]:
        x, y = frame[:2] + (spot + 0.5) * frame.downsample - PATCH_SIDE * step / 2
        patch = case.slide.read_window(Window(x, y, PATCH_SIDE, PATCH_SIDE, step))
        yield patch[glass.tinted(patch)]


def training_appearance(measured: pd.DataFrame) -> Section:
    """A run's record of its patients, with which `appearance_beside` later compares other cohorts."""
    return Section(TITLE, MEANING, {STEM: measured}, folded=True, headers=MEASURES)


def appearance_beside(measured: pd.DataFrame, run: Path) -> tuple[Section, list[str]]:
    """The section that compares scored patients with a run's own, and a warning if most of them are unlike those."""
    stored = run / f"{STEM}.csv"
    if not stored.is_file():
        section = training_appearance(measured)
        section.text += (
            f" There is nothing to compare with, since {run.name} has no {STEM}.csv. A model's own folder has none, "
            "and nor have the runs of earlier versions."
        )
        return section, []
    trained, rows = pd.read_csv(stored), []
    names = [name for name in MEASURES if measured[name].notna().any() and trained[name].notna().any()]
    for name in names:
        here, (low, high) = measured[name].dropna(), trained[name].agg(["min", "max"])
        outside = ~here.between(low - MARGIN * abs(low), high + MARGIN * abs(high))
        rows.append((MEASURES[name], _spread(here), _spread(trained[name]), outside.sum(), len(here)))
    table = pd.DataFrame(rows, columns=["measure", "here", "training", "outside", "measured"])
    unlike = [
        name.partition(" (")[0].lower() for name in table["measure"][table["outside"] > table["measured"] / 2]
    ]
    verdict = (
        f"Most of these patients lie outside the training patients' range of {in_words(unlike)}."
        if unlike
        else "In each measure, at least half of these patients lie within the training patients' range."
    )
    section = Section(
        TITLE,
        f"{verdict} That range is widened by {MARGIN:.0%} at each end. {MEANING}",
        {STEM: measured, f"{STEM}_shift": table},
        {"appearance": _figure(measured, trained, names)} if names else {},
        shown={STEM: pd.DataFrame()},
        headers={
            "here": "These patients: median (range)",
            "training": "Training patients: median (range)",
            "outside": "Patients outside that range",
            "measured": "Patients measured",
        },
    )
    return section, [verdict] if unlike else []


def _spread(values: pd.Series) -> str:
    return f"{values.median():.3g} ({values.min():.3g} to {values.max():.3g})"


def _figure(measured: pd.DataFrame, trained: pd.DataFrame, names: list[str]) -> Figure:
    figure, _ = new_figure(len(names))
    figure.set_size_inches(2.7 * len(names), 2.8)
    for axes, name in zip(figure.axes, names, strict=True):
        for place, table in enumerate((trained, measured)):
            axes.plot(place + np.linspace(-0.15, 0.15, len(table)), table[name], "o", alpha=0.6)
        axes.axhline(0, visible=False)
        axes.set_xticks([0, 1], ["Training", "These patients"])
        axes.set(ylabel=MEASURES[name], xlim=(-0.5, 1.5))
    return figure

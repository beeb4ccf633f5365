"""The associations, figures and sections of an involution report."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats
from skimage.segmentation import find_boundaries

from lobule.analyses.findings import Excluded
from lobule.analyses.involution import InvolutionSettings
from lobule.analyses.involution.lobules import tissues_of
from lobule.analyses.involution.measures import (
    EPITHELIUM,
    FAT,
    LUMEN,
    OUTSIDE,
    STROMA,
    TITLES,
    VESSEL,
    Tissues,
)
from lobule.analyses.slides import OpenCohort
from lobule.analyses.statistics import false_discovery
from lobule.analyses.statistics.comparison import LEVEL
from lobule.annotations.geometry import PolygonPainter, moved
from lobule.errors import UserError, listed
from lobule.frame import Box
from lobule.report.document import Section, new_figure
from lobule.slides import Slide
from lobule.tables import column_name

# Patients' mean measures, as van der Waerden scores, regressed on each clinical variable.

MOST_CATEGORIES = 10
FEWEST_SPARE_PATIENTS = 2


class Fit(NamedTuple):
    """A variable of three categories or more has a p value, but no slope."""

    patients: int
    slope: float = math.nan
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan


def van_der_waerden(values: pd.DataFrame) -> pd.DataFrame:
    """The normal quantile of rank / (n + 1) in each column. Ties share a rank, and gaps stay gaps."""
    return (values.rank() / (values.count() + 1)).apply(stats.norm.ppf)


def testable(values: pd.Series) -> bool:
    """It varies, and is not a name or a remark."""
    kinds = values.nunique()
    is_number = pd.api.types.is_numeric_dtype(values)
    return kinds > 1 and (is_number or kinds <= min(MOST_CATEGORIES, values.count() / 2))


def associations(
    scores: pd.DataFrame, clinical: pd.DataFrame, variables: Sequence[str], age: str | None
) -> pd.DataFrame:
    """A row per variable and measure. Both tables have a row per patient, in one order."""
    rows = []
    for variable in variables:
        for measure in scores:
            score, values = scores[measure], clinical[variable]
            row = {"variable": variable, "contrast": _contrast(values), "measure": measure}
            row |= regress(score, values)._asdict()
            if age:
                adjusted = regress(score, values, clinical[age])
                row |= {f"{name}_adjusted": value for name, value in adjusted._asdict().items()}
            rows.append(row)
    table = pd.DataFrame(rows)
    for suffix in ("", "_adjusted") if age else ("",):
        after = list(table.columns).index(f"p{suffix}") + 1
        table.insert(after, f"q{suffix}", false_discovery(table[f"p{suffix}"]))
    return table


def regress(score: pd.Series, variable: pd.Series, *covariates: pd.Series) -> Fit:
    """Least squares on the patients who have every value, with an F test of the variable's terms."""
    complete = pd.concat([score, variable, *covariates], axis="columns").notna().all(axis="columns")
    y, given = score[complete].to_numpy(float), variable[complete]
    is_number = pd.api.types.is_numeric_dtype(given)
    terms = (given.to_frame() if is_number else pd.get_dummies(given, drop_first=True)).to_numpy(float)
    base = np.column_stack([np.ones(len(y)), *(covariate[complete] for covariate in covariates)])
    spare = len(y) - base.shape[1] - terms.shape[1]
    if spare < FEWEST_SPARE_PATIENTS or not np.ptp(y):
        return Fit(len(y))
    # What the covariates leave of each side has the same slope and residuals as the whole model.
    scale = np.linalg.norm(terms, axis=0)
    y, terms = (part - base @ np.linalg.lstsq(base, part)[0] for part in (y, terms))
    if not (terms.size and scale.all()) or np.linalg.svd(terms / scale, compute_uv=False).min() < 1e-9:
        return Fit(len(y))
    slopes = np.linalg.lstsq(terms, y)[0]
    explained, variance = np.square(terms @ slopes).sum(), np.square(y - terms @ slopes).sum() / spare
    p = stats.f.sf(explained / len(slopes) / variance, len(slopes), spare) if variance else 0.0
    if not is_number and variable.nunique() > 2:
        return Fit(len(y), p=p)
    margin = stats.t.ppf(0.975, spare) * math.sqrt(variance / np.square(terms).sum())
    return Fit(len(y), slopes[0], slopes[0] - margin, slopes[0] + margin, p)


def _contrast(values: pd.Series) -> str:
    if pd.api.types.is_numeric_dtype(values):
        return "per unit"
    first, *others = sorted(values.dropna().unique())
    return f"{others[0]} v {first}" if len(others) == 1 else f"any of {len(others) + 1} categories"


# The figures of an involution study.

# Of -log10 p: the colour is at its darkest from here.
DARKEST = 4


def scatter_matrix(scores: pd.DataFrame, correlations: pd.DataFrame) -> Figure:
    """Patients' scores below the diagonal and their correlations above it. One axes is far quicker than 81."""
    figure, axes = new_figure()
    figure.set_size_inches(9, 8)
    size, values = scores.shape[1], correlations.to_numpy()
    above = np.where(np.triu(np.ones((size, size)), 1) > 0, values, np.nan)
    image = axes.imshow(above, cmap="RdBu_r", vmin=-1, vmax=1)
    placed = (0.42 * scores / scores.abs().max().replace(0, 1)).to_numpy()
    for row, column in product(range(size), repeat=2):
        if row > column:
            axes.plot(column + placed[:, column], row - placed[:, row], ".", color="C0", markersize=2.5)
        elif np.isfinite(above[row, column]):
            colour = "white" if abs(values[row, column]) > 0.6 else "black"
            axes.text(column, row, f"{values[row, column]:.2f}", ha="center", va="center", color=colour)
    names = [TITLES[name] for name in scores]
    _label_cells(axes, names, names)
    figure.colorbar(image, label="Correlation of van der Waerden scores", shrink=0.6)
    return figure


def heat_map(table: pd.DataFrame, age: str | None) -> Figure:
    """p values, adjusted for age in every row but its own."""
    shown = table[["slope", "p", "q"]].copy()
    if age:
        others = table["variable"] != age
        shown[others] = table.loc[others, [f"{name}_adjusted" for name in shown]].to_numpy()
    rows = table.drop_duplicates("variable")
    slope, p, q = (shown[name].to_numpy().reshape(len(rows), -1) for name in shown)
    strength = -np.log10(p.clip(10.0**-DARKEST))
    figure, axes = new_figure()
    figure.set_size_inches(10, 2 + 0.45 * len(rows))
    axes.imshow(np.where(np.isnan(slope), strength, np.nan), "Greys", vmin=0, vmax=DARKEST, aspect="auto")
    image = axes.imshow(np.sign(slope) * strength, "RdBu_r", vmin=-DARKEST, vmax=DARKEST, aspect="auto")
    for row, column in zip(*np.nonzero(np.isfinite(p)), strict=True):
        text = "<0.001" if p[row, column] < 0.001 else f"{p[row, column]:.3f}"
        colour = "white" if strength[row, column] > 0.6 * DARKEST else "black"
        text += "*" * bool(q[row, column] < LEVEL)
        axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)
    names = [
        variable if contrast == "per unit" else f"{variable}: {contrast}"
        for variable, contrast in zip(rows["variable"], rows["contrast"], strict=True)
    ]
    _label_cells(axes, [TITLES[name] for name in table["measure"].unique()], names)
    figure.colorbar(image, label="Direction × -log10 p")
    return figure


def measures_against(table: pd.DataFrame, measures: list[str], column: str, label: str) -> Figure:
    """A panel per measure, and a dot per row."""
    figure, panels = new_figure(3, -(-len(measures) // 3))
    figure.set_size_inches(10, 2.5 * len(figure.axes) / 3)
    for axes, measure in zip(panels.flat, measures, strict=False):
        axes.plot(table[column], table[measure], "o", alpha=0.5, markersize=4)
        axes.set_ylabel(TITLES[measure] + " (µm²)" * measure.endswith("_um2"))
        axes.set_xlabel(label)
    for axes in panels.flat[len(measures) :]:
        axes.set_axis_off()
    return figure


def _label_cells(axes: Axes, columns: list[str], rows: list[str]) -> None:
    axes.set_xticks(range(len(columns)), columns, rotation=35, ha="right")
    axes.set_yticks(range(len(rows)), rows)
    axes.hlines(np.arange(len(rows) + 1) - 0.5, -0.5, len(columns) - 0.5, "0.85", linewidth=0.8)
    axes.vlines(np.arange(len(columns) + 1) - 0.5, -0.5, len(rows) - 0.5, "0.85", linewidth=0.8)
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


# A lobule as it looks, beside its tissue classes.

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


# The parts of an involution report.

PICTURES = 6
MOST_VARIABLES = 200


def gallery(lobules: pd.DataFrame, cohort: OpenCohort, settings: InvolutionSettings) -> Section:
    ranked = lobules.sort_values("acini_count", ascending=False, kind="stable")
    shown = ranked.iloc[np.unique(np.linspace(0, len(ranked) - 1, PICTURES).round().astype(int))]
    entries, pictures = {entry.slide_id: entry for entry in cohort.entries}, []
    for row in shown.to_dict("records"):
        case = cohort.inventory.case(entries[row["slide_id"]])
        caption = f"{row['slide_id']}, {row['object_id']}: {row['acini_count']} acini"
        caption += "" if pd.isna(row.get("level")) else f", level {row['level']}"
        pictures.append((caption, draw_lobule(case.slide, tissues_of(case, settings), row["outline"])))
    return Section("Lobules", f"At even steps from the most acini to the fewest. {LEGEND}", pictures=pictures)


def correlations(scores: pd.DataFrame) -> Section:
    table = scores.corr()
    return Section(
        "How the measures go together",
        "Each patient's mean of each measure is turned into a van der Waerden score, the normal quantile of its "
        "rank. A dot is a patient.",
        tables={"correlations": table.rename_axis("measure").reset_index()},
        figures={"correlations": scatter_matrix(scores, table)},
    )


def clinical_associations(
    means: pd.DataFrame, scores: pd.DataFrame, cohort: OpenCohort, settings: InvolutionSettings
) -> Section | None:
    if cohort.clinical is None:
        return None
    absent = list(scores.index.difference(cohort.clinical.index))
    if len(absent) == len(scores):
        raise UserError(
            f"{settings.patients} has none of the patients {listed(absent, 3)}. Check its patient_id."
        )
    cohort.excluded += [Excluded(name, "", "not in `patients`, so in no association") for name in absent]
    clinical = cohort.clinical.reindex(scores.index)
    age = _age_column(clinical, settings)
    asked = _asked(clinical, settings)
    variables = [name for name in asked if testable(clinical[name])]
    if not variables:
        return Section("Clinical variables", f"None of {listed(asked)} varies enough to be tested.")
    table = associations(scores, clinical, variables, age)
    adjusted = (
        f", adjusted for {age} in the other variables' rows" if age else "; there is no age to adjust for"
    )
    text = (
        "Each measure's score is regressed on each variable, with a row per patient. The heat map has the p "
        f"values{adjusted}. Red is a rising measure, blue a falling one, and grey a test of several categories. "
        f"A star marks a false discovery rate q under {LEVEL} over all the tests."
    )
    if untested := [name for name in asked if name not in variables and name != "synthetic"]:
        text += f" Not tested, being constant or having too many categories: {listed(untested)}."
    figures = {"associations": heat_map(table, age)}
    if age:
        figures["measures_by_age"] = measures_against(
            means.assign(_age=clinical[age]), list(scores), "_age", age
        )
    return Section("Clinical variables", text, tables={"associations": table}, figures=figures)


def _asked(clinical: pd.DataFrame, settings: InvolutionSettings) -> list[str]:
    asked = list(dict.fromkeys(map(column_name, settings.variables or clinical.columns)))
    if unknown := [name for name in asked if name not in clinical]:
        raise UserError(
            f"variables: there is no column {listed(unknown)}. Choose from: {listed(clinical, 30)}."
        )
    if len(asked) > MOST_VARIABLES:
        raise UserError(
            f"{settings.patients} has over {MOST_VARIABLES} variables. Choose some as `variables`."
        )
    return asked


def _age_column(clinical: pd.DataFrame, settings: InvolutionSettings) -> str | None:
    name = column_name(settings.age)
    if name in clinical and pd.api.types.is_numeric_dtype(clinical[name]):
        return name
    alike = [column for column in clinical if "age" in column.split("_")]
    if name in clinical or (name and (alike or name != "age")):
        raise UserError(
            f"age: {settings.patients or 'the table of patients'} has no column {settings.age} that holds only "
            f"numbers. Name one as age=COLUMN ({listed(alike or clinical)}), or adjust for nothing with age=\"''\"."
        )
    return None

"""Comparing a measurement between groups of patients, or within patients: tests, effect sizes and box plots."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import stdtrit

from lobule.analyses.statistics.significance import false_discovery, p_text, rank_test, signed_rank_test
from lobule.errors import UserError, listed
from lobule.evaluation.estimates import CONFIDENCE, Estimate, interval
from lobule.report.document import new_figure

EFFECTS = [f"{name}{end}" for name in ("cohens_d", "cohens_d_patient") for end in ("", "_low", "_high")]
COMPARISON_COLUMNS = ["value", "patients", "slides", "higher", "p_patient", "q_patient", "p_slide", *EFFECTS]
PAIRED_COLUMNS = [
    "value",
    "first",
    "second",
    "patients",
    "mean_first",
    "mean_second",
    "cohens_dz",
    "p_patient",
]
MOST_LINES = 1000
JITTER = 0.15


def group_names(cells: pd.Series) -> list:
    """The groups in a column: in its own order if it is categorical, and otherwise sorted, with 2 before 10."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return list(cells.cat.remove_unused_categories().cat.categories)
    found = [name for name in cells.dropna().unique() if name != ""]
    if pd.api.types.is_numeric_dtype(cells):
        return sorted(found)
    # Not `reading_order`, which ignores spaces: the first group is the reference, and sets each effect's sign.
    return sorted(found, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), str(name).casefold()))


def refuse_mixed_patients(table: pd.DataFrame, group: str, patient: str, source: str = "group") -> None:
    """Raise `UserError` if a patient has rows in more than one group. The message starts with `source`."""
    grouped = table[table[group].isin(group_names(table[group]))]
    counts = grouped.groupby(patient)[group].nunique()
    if mixed := list(counts.index[counts > 1]):
        names = group_names(grouped.loc[grouped[patient] == mixed[0], group])
        raise UserError(
            f"{source}: patient {listed(mixed)} is in more than one group of '{group}' ({listed(names)}), and "
            "the tests need independent groups. Give each patient one group, or compare within patients "
            "with analysis=groups paired=true."
        )


@dataclass(frozen=True)
class Sample:
    """The rows of a table that have both a value and a group, sorted by patient.

    Patients and groups are numbered from 0, and `names` has the groups' names.
    """

    values: np.ndarray
    patient_of_row: np.ndarray
    group_of_row: np.ndarray
    names: list

    @classmethod
    def of(cls, table: pd.DataFrame, value: str, group: str, patient: str) -> "Sample":
        """Take a sample from the named columns of a table."""
        names = group_names(table[group])
        groups = pd.Index(names, dtype=object).get_indexer(table[group].astype(object))
        values = table[value].to_numpy(float, na_value=np.nan)
        patients = pd.factorize(table[patient], sort=True)[0]
        kept = np.flatnonzero((groups >= 0) & (patients >= 0) & np.isfinite(values))
        # Sorted, so that neither sums nor random draws depend on the order of the table's rows.
        kept = kept[np.lexsort((values[kept], patients[kept]))]
        return cls(values[kept], pd.factorize(patients[kept])[0], groups[kept], names)

    @cached_property
    def rows_of_patient(self) -> np.ndarray:
        return np.bincount(self.patient_of_row)

    @cached_property
    def first_rows(self) -> np.ndarray:
        return np.cumsum(self.rows_of_patient) - self.rows_of_patient

    @cached_property
    def means(self) -> np.ndarray:
        # Summing can leave two equal means a last bit apart, which would break their tie.
        means = np.bincount(self.patient_of_row, self.values) / self.rows_of_patient
        fraction, exponent = np.frexp(means)
        return np.ldexp(fraction.round(13), exponent)

    @property
    def group_of_patient(self) -> np.ndarray:
        return self.group_of_row[self.first_rows]

    def rows_by_group(self) -> list[np.ndarray]:
        """The values of each group's rows."""
        return [self.values[self.group_of_row == index] for index in range(len(self.names))]

    def by_group(self, per_patient: np.ndarray) -> list[np.ndarray]:
        """Split an array with a value per patient into an array per group."""
        return [per_patient[self.group_of_patient == index] for index in range(len(self.names))]


def compare_groups(table: pd.DataFrame, values: Sequence[str], group: str, patient: str) -> pd.DataFrame:
    """Test whether independent groups of patients differ, and return a row of results per value.

    The result has `COMPARISON_COLUMNS` and `mean/GROUP`. `cohens_d` is over rows and `cohens_d_patient` over
    patient means. Both are the second group minus the first, and NaN unless there are two groups. `higher` is the
    group with the highest mean.

    Args:
        table: A row per slide or per patient. A row that lacks a value or a group is left out of that test.
        values: The columns to compare.
        group: The column that gives each row's group.
        patient: The column that gives each row's patient.
    """
    refuse_mixed_patients(table, group, patient)
    rows = [{"value": value, **_compare(Sample.of(table, value, group, patient))} for value in values]
    found = pd.DataFrame(rows)
    found = found.reindex(
        columns=[*COMPARISON_COLUMNS, *(name for name in found if name not in COMPARISON_COLUMNS)]
    )
    return found.assign(q_patient=false_discovery(found["p_patient"]))


def patient_means(table: pd.DataFrame, values: Sequence[str], patient: str, *traits: str) -> pd.DataFrame:
    """Reduce a table to a row per patient: the mean of each value, and the number of rows as `slides`.

    `traits` are further columns that are constant within a patient, and are carried over.
    """
    by_patient = table.groupby(patient)
    parts = [
        by_patient[list(traits)].first(),
        by_patient.size().rename("slides"),
        by_patient[list(values)].mean(),
    ]
    joined = pd.concat(parts, axis="columns")
    return joined.loc[:, ~joined.columns.duplicated(keep="last")].reset_index()


def _compare(sample: Sample) -> dict[str, object]:
    by_group = sample.by_group(sample.means)
    means = {name: part.mean() for name, part in zip(sample.names, by_group, strict=True) if len(part)}
    row: dict[str, object] = {
        "patients": len(sample.means),
        "slides": len(sample.values),
        "higher": max(means, key=means.__getitem__) if len(set(means.values())) > 1 else None,
        "p_patient": rank_test(by_group),
        "p_slide": rank_test(sample.rows_by_group()),
        **{f"mean/{name}": means.get(name, math.nan) for name in sample.names},
    }
    if len(sample.names) == len(means) == 2:
        over_rows = _cohens_d(sample.values, sample.patient_of_row, sample.group_of_patient)
        over_patients = _cohens_d(sample.means, np.arange(len(sample.means)), sample.group_of_patient)
        row |= zip(EFFECTS, (*over_rows, *over_patients), strict=True)
    return row


def _cohens_d(values: np.ndarray, patient_of_row: np.ndarray, group_of_patient: np.ndarray) -> list[float]:
    """Cohen's d with the pooled standard deviation, and the ends of its jackknife interval over patients."""
    centred = values - values.mean()
    moments = np.stack([np.bincount(patient_of_row, centred**power) for power in range(3)])
    own = moments[:, None, :] * (group_of_patient == np.arange(2)[:, None])
    whole = own.sum(axis=2, keepdims=True)
    count, total, squares = np.concatenate([whole, whole - own], axis=2)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = total / count
        within = (squares - total * mean).sum(axis=0)
        within[within <= 1e-12 * squares.sum(axis=0)] = np.nan
        d = (mean[1] - mean[0]) / np.sqrt(within / (count.sum(axis=0) - 2))
    size = len(d) - 1
    margin = stdtrit(size - 2, (1 + CONFIDENCE) / 2) * math.sqrt((size - 1) * d[1:].var())
    return [d[0], d[0] - margin, d[0] + margin]


def means_by_condition(table: pd.DataFrame, value: str, condition: str, patient: str) -> pd.DataFrame:
    """The means of one value, with a row per patient and a column per condition."""
    means = table.groupby([patient, condition], observed=True)[value].mean().unstack()
    return means.reindex(columns=group_names(table[condition]))


def compare_paired(table: pd.DataFrame, values: Sequence[str], condition: str, patient: str) -> pd.DataFrame:
    """Test whether values differ between conditions within patients, by the signed-rank test.

    The result has a row per value and pair of conditions, over the patients who have both. Effects are the second
    condition minus the first.
    """
    rows = []
    for value in values:
        wide = means_by_condition(table, value, condition, patient)
        for first, second in combinations(wide.columns, 2):
            both = wide[[first, second]].dropna()
            change = both[second] - both[first]
            effect = change.mean() / change.std() if change.nunique() > 1 else float("nan")
            rows.append((value, first, second, len(both), *both.mean(), effect, signed_rank_test(change)))
    found = pd.DataFrame(rows, columns=PAIRED_COLUMNS)
    return found.assign(q_patient=false_discovery(found["p_patient"]))


def resampled_p(sample: Sample, draws: int, seed: int) -> pd.DataFrame:
    """The rank test's p on random subsamples, with a row per draw.

    The column `one_slide` takes one row of each patient, and `size_matched` cuts every group to the size of the
    smallest. They show whether a difference survives when patients, or groups, have equal weight.
    """
    rng = np.random.default_rng(seed)
    means = [part for part in sample.by_group(sample.means) if len(part)]
    smallest = min(map(len, means), default=0)

    def one_slide() -> float:
        rows = sample.first_rows + rng.integers(sample.rows_of_patient)
        return rank_test(sample.by_group(sample.values[rows]))

    def size_matched() -> float:
        return rank_test([rng.choice(part, smallest, replace=False) for part in means])

    return pd.DataFrame({draw.__name__: [draw() for _ in range(draws)] for draw in (one_slide, size_matched)})


def group_figure(table: pd.DataFrame, value: str, group: str, patient: str, title: str = "") -> Figure:
    """Box plots of patient means by group, with a second panel of slides if any patient has several."""
    sample = Sample.of(table, value, group, patient)
    panels = {"Patients": sample.by_group(sample.means)}
    if len(sample.values) > len(sample.means):
        panels["Slides"] = sample.rows_by_group()
    figure, _ = new_figure(columns=len(panels))
    for axes, (unit, parts) in zip(figure.axes, panels.items(), strict=True):
        dotted_boxes(axes, parts, sample.names)
        p = rank_test(parts)
        axes.set_title(unit if np.isnan(p) else f"{unit}, {p_text(p)}")
        axes.set_ylabel(title or value)
    return figure


def paired_figure(panels: dict[str, pd.DataFrame], measure: str) -> Figure:
    """Box plots with a line that joins each patient's values.

    Args:
        panels: By title, a table with a row per patient and a column per condition.
        measure: The label of the vertical axis.
    """
    figure, _ = new_figure(columns=len(panels))
    for axes, (title, wide) in zip(figure.axes, panels.items(), strict=True):
        values = wide.to_numpy(float)
        _boxes(axes, [column[np.isfinite(column)] for column in values.T], list(wide.columns))
        shown = values[:: len(values) // MOST_LINES + 1]
        axes.plot(shown.T, marker="o", markersize=3, color="C0", alpha=0.4, linewidth=0.8)
        axes.set_title(title)
        axes.set_ylabel(measure)
    return figure


def dotted_boxes(axes: Axes, parts: Sequence[np.ndarray], names: Sequence[object]) -> None:
    """Draw a box plot of each named sample, with a dot for each value."""
    _boxes(axes, parts, names)
    rng = np.random.default_rng(0)
    for position, part in enumerate(parts):
        axes.scatter(position + rng.uniform(-JITTER, JITTER, len(part)), part, s=14, alpha=0.7, zorder=3)


def _boxes(axes: Axes, parts: Sequence[np.ndarray], names: Sequence[object]) -> None:
    if parts:
        axes.boxplot(
            parts, positions=range(len(parts)), widths=0.5, showfliers=False, medianprops={"color": "k"}
        )
    labels = [f"{name}\nn = {len(part)}" for name, part in zip(names, parts, strict=True)]
    axes.set_xticks(range(len(parts)), labels, rotation=90 if len(parts) > 6 else 0)


def estimate_of(value: float, low: float = math.nan, high: float = math.nan) -> Estimate:
    """A number and its interval as metrics.json holds them, with None for what isn't finite."""
    return Estimate(*(float(number) if math.isfinite(number) else None for number in (value, low, high)))


def mean_estimate(per_patient: pd.Series, highest: float = math.inf) -> Estimate:
    """The mean over patients who have a value, with Student's interval clipped to 0 and `highest`."""
    defined = per_patient.dropna().astype(float)
    return interval(float(defined.mean()), defined.sem() ** 2, len(defined) - 1, (0.0, highest))

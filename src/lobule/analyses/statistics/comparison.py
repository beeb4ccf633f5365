"""Whether groups of patients differ, by how much, and box plots that show it."""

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
from numpy.typing import ArrayLike
from scipy import stats
from scipy.special import stdtrit

from lobule.errors import UserError, listed
from lobule.evaluation.estimates import CONFIDENCE, Estimate, interval
from lobule.report.document import new_figure

# Whether groups of patients differ, and by how much.

# Numbers in the form that metrics.json holds.


def estimate_of(value: float, low: float = math.nan, high: float = math.nan) -> Estimate:
    return Estimate(*(float(number) if math.isfinite(number) else None for number in (value, low, high)))


def mean_estimate(per_patient: pd.Series, highest: float = math.inf) -> Estimate:
    """The mean of the defined values, with Student's interval cut to the range from 0 to `highest`."""
    defined = per_patient.dropna().astype(float)
    return interval(float(defined.mean()), defined.sem() ** 2, len(defined) - 1, (0.0, highest))


# Rank tests that give NaN, not an error or a warning, where there is nothing to test.

LEVEL = 0.05
# The exact null distribution costs time that grows with the square of the larger group.
EXACT_SMALLER, EXACT_LARGER = 8, 200
EXACT_PAIRS = 50
PERMUTATIONS = 9999
FEWEST_FOR_T = 10


def rank_test(samples: Sequence[np.ndarray]) -> float:
    """Two-sided p of the rank-sum test, or of Kruskal and Wallis's for more than two samples."""
    samples = [sample for sample in samples if len(sample)]
    if len(samples) < 2:
        return math.nan
    distinct = len(np.unique(np.concatenate(samples)))
    if distinct == 1:
        return 1.0
    if len(samples) > 2:
        return float(stats.kruskal(*samples).pvalue)
    smaller, larger = sorted(map(len, samples))
    exact = smaller <= EXACT_SMALLER and larger <= EXACT_LARGER and distinct == smaller + larger
    return float(stats.mannwhitneyu(*samples, method="exact" if exact else "asymptotic").pvalue)


def signed_rank_test(differences: ArrayLike) -> float:
    """Two-sided p of Wilcoxon's test, over the differences that are defined."""
    defined = np.asarray(differences, float)
    defined = defined[np.isfinite(defined)]
    if len(defined) < 2:
        return math.nan
    changed = defined[defined != 0]
    if len(changed) > EXACT_PAIRS:
        return float(stats.wilcoxon(changed, method="asymptotic", correction=True).pvalue)
    # SciPy's exact method is wrong for ties, and its permutations take seconds. Doubled ranks are whole.
    ranks = (2 * stats.rankdata(np.abs(changed))).astype(int)
    null = np.ones(1)
    for rank in ranks:
        null = (np.pad(null, (0, rank)) + np.pad(null, (rank, 0))) / 2
    smaller = min(ranks[changed > 0].sum(), ranks[changed < 0].sum())
    return float(min(1, 2 * null[: smaller + 1].sum()))


def correlation(first: ArrayLike, second: ArrayLike) -> tuple[float, float]:
    """Spearman's rho and its two-sided p, over the pairs that are defined."""
    pairs = np.column_stack([first, second]).astype(float)
    pairs = pairs[np.isfinite(pairs).all(axis=1)]
    if len(pairs) < 3 or (np.ptp(pairs, axis=0) == 0).any():
        return math.nan, math.nan
    rho, p = stats.spearmanr(pairs)
    if len(pairs) < FEWEST_FOR_T:  # the usual t approximation gives three patients in order a p of 0
        x, y = stats.rankdata(pairs, axis=0).T
        p = stats.permutation_test(
            (x,),
            lambda shuffled, axis: shuffled @ y,
            permutation_type="pairings",
            vectorized=True,
            n_resamples=PERMUTATIONS,
            rng=0,
        ).pvalue
    return float(rho), float(p)


def false_discovery(p: ArrayLike) -> np.ndarray:
    """Benjamini and Hochberg's q, in the shape of `p`. A test that wasn't made is NaN and doesn't count."""
    q = np.array(p, float)
    made = np.isfinite(q)
    if made.any():
        q[made] = stats.false_discovery_control(q[made])
    return q


# One measurement, with the patient and the group of each row.


def group_names(cells: pd.Series) -> list:
    """The groups that occur: a categorical column's in its order, else sorted with 2 before 10."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return list(cells.cat.remove_unused_categories().cat.categories)
    found = [name for name in cells.dropna().unique() if name != ""]
    if pd.api.types.is_numeric_dtype(cells):
        return sorted(found)
    # Not `reading_order`, which ignores spaces: the first group is the reference, and sets each effect's sign.
    return sorted(found, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), str(name).casefold()))


def refuse_mixed_patients(table: pd.DataFrame, group: str, patient: str, source: str = "group") -> None:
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
    """Rows that have a value and a group. Patients and groups are numbered from 0."""

    values: np.ndarray
    patient_of_row: np.ndarray
    group_of_row: np.ndarray
    names: list

    @classmethod
    def of(cls, table: pd.DataFrame, value: str, group: str, patient: str) -> "Sample":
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
        return [self.values[self.group_of_row == index] for index in range(len(self.names))]

    def by_group(self, per_patient: np.ndarray) -> list[np.ndarray]:
        return [per_patient[self.group_of_patient == index] for index in range(len(self.names))]


# Whether groups of patients differ, and by how much.

EFFECTS = [f"{name}{end}" for name in ("cohens_d", "cohens_d_patient") for end in ("", "_low", "_high")]
COLUMNS = ["value", "patients", "slides", "higher", "p_patient", "q_patient", "p_slide", *EFFECTS]


def compare_groups(table: pd.DataFrame, values: Sequence[str], group: str, patient: str) -> pd.DataFrame:
    """A row per value, with `COLUMNS` and `mean/GROUP`. Rows without the value or a group are left out of it.

    `cohens_d` is over rows and `cohens_d_patient` over patient means. Both are the second of `group_names`
    less the first, and NaN unless there are two groups. `higher` is the group with the highest mean.
    """
    refuse_mixed_patients(table, group, patient)
    rows = [{"value": value, **_compared(Sample.of(table, value, group, patient))} for value in values]
    found = pd.DataFrame(rows)
    found = found.reindex(columns=[*COLUMNS, *(name for name in found if name not in COLUMNS)])
    return found.assign(q_patient=false_discovery(found["p_patient"]))


def patient_means(table: pd.DataFrame, values: Sequence[str], patient: str, *traits: str) -> pd.DataFrame:
    """A row per patient: the first of each trait, the number of rows as `slides`, and each value's mean."""
    by_patient = table.groupby(patient)
    parts = [
        by_patient[list(traits)].first(),
        by_patient.size().rename("slides"),
        by_patient[list(values)].mean(),
    ]
    joined = pd.concat(parts, axis="columns")
    return joined.loc[:, ~joined.columns.duplicated(keep="last")].reset_index()


def _compared(sample: Sample) -> dict[str, object]:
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
    """With the pooled standard deviation, and an interval from a jackknife over patients."""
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


# Differences within patients.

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


def side_by_side(table: pd.DataFrame, value: str, condition: str, patient: str) -> pd.DataFrame:
    """Means, with a row per patient and a column per condition."""
    means = table.groupby([patient, condition], observed=True)[value].mean().unstack()
    return means.reindex(columns=group_names(table[condition]))


def compare_within(table: pd.DataFrame, values: Sequence[str], condition: str, patient: str) -> pd.DataFrame:
    """A row per value and pair of conditions, over the patients who have both. Effects are second less first."""
    rows = []
    for value in values:
        wide = side_by_side(table, value, condition, patient)
        for first, second in combinations(wide.columns, 2):
            both = wide[[first, second]].dropna()
            change = both[second] - both[first]
            effect = change.mean() / change.std() if change.nunique() > 1 else float("nan")
            rows.append((value, first, second, len(both), *both.mean(), effect, signed_rank_test(change)))
    found = pd.DataFrame(rows, columns=PAIRED_COLUMNS)
    return found.assign(q_patient=false_discovery(found["p_patient"]))


# Whether a difference survives when every patient, or every group, is given the same weight.


def resampled_p(sample: Sample, draws: int, seed: int) -> pd.DataFrame:
    """A row per draw. `one_slide` takes a row of each patient; `size_matched` cuts groups to the smallest."""
    rng = np.random.default_rng(seed)
    means = [part for part in sample.by_group(sample.means) if len(part)]
    smallest = min(map(len, means), default=0)

    def one_slide() -> float:
        rows = sample.first_rows + rng.integers(sample.rows_of_patient)
        return rank_test(sample.by_group(sample.values[rows]))

    def size_matched() -> float:
        return rank_test([rng.choice(part, smallest, replace=False) for part in means])

    return pd.DataFrame({draw.__name__: [draw() for _ in range(draws)] for draw in (one_slide, size_matched)})


# Box plots that show every patient.

MOST_LINES = 1000
JITTER = 0.15


def group_figure(table: pd.DataFrame, value: str, group: str, patient: str) -> Figure:
    """Patient means by group, and beside them the rows where a patient has several."""
    sample = Sample.of(table, value, group, patient)
    panels = {"Patients": sample.by_group(sample.means)}
    if len(sample.values) > len(sample.means):
        panels["Slides"] = sample.rows_by_group()
    figure, _ = new_figure(columns=len(panels))
    rng = np.random.default_rng(0)
    for axes, (unit, parts) in zip(figure.axes, panels.items(), strict=True):
        _boxes(axes, parts, sample.names)
        for position, part in enumerate(parts):
            spread = position + rng.uniform(-JITTER, JITTER, len(part))
            axes.scatter(spread, part, s=14, alpha=0.7, zorder=3)
        p = rank_test(parts)
        axes.set_title(unit if np.isnan(p) else f"{unit}, p = {p:.2g}")
        axes.set_ylabel(value)
    return figure


def paired_figure(panels: dict[str, pd.DataFrame], measure: str) -> Figure:
    """A panel for each table of a row per patient and a column per condition. Lines join a patient's values."""
    figure, _ = new_figure(columns=len(panels))
    for axes, (title, wide) in zip(figure.axes, panels.items(), strict=True):
        values = wide.to_numpy(float)
        _boxes(axes, [column[np.isfinite(column)] for column in values.T], list(wide.columns))
        shown = values[:: len(values) // MOST_LINES + 1]
        axes.plot(shown.T, marker="o", markersize=3, color="C0", alpha=0.4, linewidth=0.8)
        axes.set_title(title)
        axes.set_ylabel(measure)
    return figure


def _boxes(axes: Axes, parts: Sequence[np.ndarray], names: Sequence[object]) -> None:
    if parts:
        axes.boxplot(
            parts, positions=range(len(parts)), widths=0.5, showfliers=False, medianprops={"color": "k"}
        )
    labels = [f"{name}\nn = {len(part)}" for name, part in zip(names, parts, strict=True)]
    axes.set_xticks(range(len(parts)), labels, rotation=90 if len(parts) > 6 else 0)

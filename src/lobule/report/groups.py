"""Who the scored patients are: by site, and by the clinical table's columns."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from lobule.cohort.identifiers import match_key
from lobule.cohort.manifest import Cohort

MOST_LEVELS = 8
MISSING, SITE = "not given", "site"


def patient_variables(patients: Sequence[str], cohort: Cohort, clinical: pd.DataFrame | None) -> pd.DataFrame:
    """Of these patients alone, so that nothing of a sealed patient shapes the page."""
    keys = list(map(match_key, patients))
    table = (pd.DataFrame() if clinical is None else clinical.rename(index=match_key)).reindex(keys)
    table = table.set_axis(list(patients)).drop(columns="synthetic", errors="ignore")
    # Names, dates and notes would identify people, and make no groups.
    table = table[[name for name in table if _is_measured(table[name]) or _has_groups(table[name])]]
    sites = [
        " + ".join(sorted({e.site for e in cohort.patients[name] if e.site})) or None for name in patients
    ]
    if any(sites):
        table = table.drop(columns=SITE, errors="ignore")
        table.insert(0, SITE, sites)
    return table


def groups_of(values: pd.Series) -> Iterator[tuple[str, list[str]]]:
    """Each group's name and patients. A measurement is cut at its median."""
    if _is_measured(values):
        median = values.median()
        # With most patients at the top value, nobody would be above the median.
        cut = median if median < values.max() else values[values < median].max()
        groups = {f"≤ {cut:g}": values <= cut, f"> {cut:g}": values > cut}
    else:
        levels = sorted(values.dropna().unique())
        groups = {
            f"{level:g}" if isinstance(level, float) else str(level): values == level for level in levels
        }
    for name, members in [*groups.items(), (MISSING, values.isna())]:
        if members.any():
            yield name, values.index[members].tolist()


def characteristics(variables: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for name, values in variables.items():
        measured = _is_measured(values)
        if measured:
            low, median, high = np.nanquantile(values, [0.25, 0.5, 0.75])
            rows.append(
                (name, "median (quartiles)", values.count(), f"{median:.4g} ({low:.4g} to {high:.4g})")
            )
        rows += [
            (name, group, len(patients), f"{len(patients) / len(values):.0%}")
            for group, patients in groups_of(values)
            if not measured or group == MISSING
        ]
    return pd.DataFrame(rows, columns=["variable", "group", "patients", "summary"])


def _has_groups(values: pd.Series) -> bool:
    return 0 < values.nunique() <= min(MOST_LEVELS, values.count() / 2)


def _is_measured(values: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(values) and values.nunique() > 1 and not _has_groups(values)

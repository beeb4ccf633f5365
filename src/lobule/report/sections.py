"""The parts of a page that say who the patients were, and how to repeat the run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lobule.cohort.identifiers import match_key
from lobule.cohort.manifest import Cohort, Entry
from lobule.report.document import TABLES, Section
from lobule.report.glossary import counted

# Who the scored patients are: by site, and by the clinical table's columns.

MOST_LEVELS = 8
MISSING, SITE = "not given", "site"


def patient_variables(patients: Sequence[str], cohort: Cohort, clinical: pd.DataFrame | None) -> pd.DataFrame:
    """These patients' sites and clinical variables. Nothing of a sealed patient shapes the table."""
    keys = list(map(match_key, patients))
    table = (pd.DataFrame() if clinical is None else clinical.rename(index=match_key)).reindex(keys)
    table = table.set_axis(list(patients)).drop(columns="synthetic", errors="ignore")
    # Names, dates and notes would identify people, and make no groups.
    table = table[[name for name in table if is_measured(table[name]) or _has_groups(table[name])]]
    sites = [
        " + ".join(sorted({e.site for e in cohort.patients[name] if e.site})) or None for name in patients
    ]
    if any(sites):
        table = table.drop(columns=SITE, errors="ignore")
        table.insert(0, SITE, sites)
    return table


def groups_of(values: pd.Series) -> Iterator[tuple[str, list[str]]]:
    """Each group's name and patients. A measurement is cut at its median."""
    if is_measured(values):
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
    """The usual first table of a paper: each variable's median and quartiles, or its groups' shares."""
    rows = []
    for name, values in variables.items():
        measured = is_measured(values)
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


def is_measured(values: pd.Series) -> bool:
    """Whether a variable is a measurement, rather than a few groups."""
    return pd.api.types.is_numeric_dtype(values) and values.nunique() > 1 and not _has_groups(values)


# The flow of patients from the manifest to the results, and who they are.


class Step(NamedTuple):
    """A box of the patient flow diagram."""

    step: str
    patients: int
    images: int


def patient_flow(cohort: Cohort, left_out: Mapping[str, Iterable[Entry]]) -> list[Step]:
    """The steps from a cohort to its scored rows. A row counts under its first reason, and a patient under the last."""
    remaining = {entry.slide_id: entry.patient_id for entry in cohort.entries}
    steps = [Step("In the cohort", len(cohort.patients), len(remaining))]
    for reason, entries in left_out.items():
        gone = [remaining.pop(entry.slide_id) for entry in entries if entry.slide_id in remaining]
        if gone:
            steps.append(Step(reason, len(set(gone).difference(remaining.values())), len(gone)))
    return [*steps, Step("Scored", len(set(remaining.values())), len(remaining))]


def patients_section(flow: Sequence[Step], variables: pd.DataFrame, unit: str = "image") -> Section:
    """The flow of patients to the results, and the characteristics of those who were scored.

    Args:
        variables: From `patient_variables`.
        unit: What a step counts besides patients.
    """
    table = characteristics(variables)
    shown = table.assign(variable=table["variable"].mask(table["variable"].duplicated(), ""))
    steps = pd.DataFrame(flow, columns=["step", "patients", f"{unit}s"])
    return Section(
        "Patients",
        "The table describes the patients who were scored. The others are only counted."
        if len(table)
        else "",
        {f"{TABLES}/flow": steps, f"{TABLES}/characteristics": table},
        {"flow": _diagram(flow, unit)},
        shown={f"{TABLES}/flow": pd.DataFrame(), f"{TABLES}/characteristics": shown},
    )


def _diagram(steps: Sequence[Step], unit: str) -> Figure:
    figure = Figure(figsize=(6, 0.7 * len(steps) + 0.2))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 1), ylim=(len(steps) - 0.5, -0.5))
    axes.set_axis_off()
    trunk, last = 0.2, len(steps) - 1
    for row, (step, patients, images) in enumerate(steps):
        aside = 0 < row < last
        axes.annotate(
            f"{step}\n{counted(patients, 'patient')}, {counted(images, unit)}",
            (trunk, row if aside else last - 0.3),
            (0.65 if aside else trunk, row),
            ha="center",
            va="center",
            bbox={
                "boxstyle": "round,pad=0.5",
                "facecolor": "white" if aside else "#e3eef8",
                "edgecolor": "grey",
            },
            arrowprops={"arrowstyle": "<-" if aside else "->", "shrinkB": 0} if row < last else None,
        )
    return figure


# What every run's page says of its test set, and of how to get the run again.

EXPERIMENT = "experiment.yaml"


def sealed_set_sentence(sealed: int, scorings: int) -> str:
    """Whether the cohort has a test set, and how often that has been scored."""
    if not sealed and not scorings:
        return "The cohort has no sealed test set."
    history = f"had been scored {counted(scorings, 'time')}" if scorings else "had never been scored"
    return f"When this page was written, the study's sealed test set {history}."


def reproduction_section(record: dict[str, Any], inputs: str) -> Section:
    """The command that repeats a run, and the versions and hashes that it had. `inputs` names its data."""
    name = f"rerun_{record['fingerprint'][:8]}"
    command = "tune" if "tuning" in record else "train"
    return Section(
        "How to reproduce it",
        f"Run this in the study, with this run's folder for RUN. Its {EXPERIMENT} is under All settings below. "
        f"With the same {inputs} and folds, the new run has the same data_hash and split_hash.",
        {f"{TABLES}/provenance": pd.DataFrame(record["tags"].items(), columns=["record", "value"])},
        code=f"lobule {command} experiment=RUN/{EXPERIMENT} out={name}",
    )

"""The part of a page that says how good some predictions are, whoever made them."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import pandas as pd

from lobule.cohort.manifest import Cohort
from lobule.errors import listed
from lobule.evaluation import Estimate, Scorer, Tallies, estimate
from lobule.evaluation.comparison import LEVEL
from lobule.evaluation.estimates import metric_range, values_by
from lobule.report.document import TABLES, Section
from lobule.report.glossary import FEWEST_PATIENTS, Glossary, counted, main_metric, too_few, with_interval
from lobule.report.measures import measure_sections
from lobule.report.plots import error_plots, forest, score_plots
from lobule.report.sections import groups_of, patient_variables

MOST_METRICS_SHOWN, MOST_GROUPS = 4, 60
# An interval that spans more than this share of a metric's range says next to nothing.
WIDEST_TELLING = 0.5
WITHIN_FOLDS = {"auc", "ap", "froc", "c_index"}


class Scored(Protocol):
    """Anything that names its headline metrics, such as a task."""

    @property
    def headline(self) -> tuple[str, ...]: ...


def score_sections(
    tallies: Tallies,
    scorer: Scorer,
    task: Scored,
    classes: Sequence[str],
    cohort: Cohort,
    clinical: pd.DataFrame | None,
) -> list[Section]:
    """The headline metrics, then the plots of errors and the subgroups, where there are any."""
    metrics, words = estimate(tallies, scorer), Glossary(tallies.counts)
    sections = [_headline(metrics, task.headline, classes, words)]
    totals = {name: count.sum(axis=0) for name, count in tallies.counts.items()}
    if plots := [*score_plots(tallies, totals, classes), *error_plots(totals, classes)]:
        tables = {f"{TABLES}/{plot.name}": plot.table for plot in plots}
        sections.append(
            Section(
                "Kinds of error",
                " ".join(plot.explanation for plot in plots),
                tables,
                {plot.name: plot.figure for plot in plots},
                shown=dict.fromkeys(tables, pd.DataFrame()),
            )
        )
    sections += measure_sections(tallies, scorer, metrics, classes)
    variables = patient_variables(np.unique(tallies.patients).tolist(), cohort, clinical)
    # A site or a subgroup may have only one class, and so no AUC or kappa.
    metric = words.of_one_patient(task.headline)
    if groups := _groups(variables):
        sections.append(_subgroups(tallies, scorer, groups, metrics, task.headline, metric))
    return sections


def score_finding(
    tallies: Tallies,
    metrics: dict[str, Estimate],
    headline: Sequence[str],
    noun: str,
    chance_p: float | None = None,
) -> str:
    """The main result in one sentence, or that the patients are too few.

    Args:
        noun: One of the patients, such as "test patient".
        chance_p: From permuting the labels. Whether the result beats guessing is otherwise read off its interval.
    """
    name, patients = main_metric(headline, metrics), len(set(tallies.patients))
    term, (value, low, high) = Glossary(tallies.counts).term(name), metrics[name]
    result, (lowest, highest) = f"{term.title} is {with_interval(metrics[name])}", metric_range(name)
    is_vague = low is None or high is None or high - low > WIDEST_TELLING * (highest - lowest)
    if patients < FEWEST_PATIENTS or (is_vague and value is not None):
        return too_few(patients, f"how good the predictions are: {result}", noun)
    result += f" on {counted(patients, noun)}"
    if low is None or high is None:
        return f"{result}."
    if term.chance is None:
        return f"{result}, where {term.scale}." if term.scale else f"{result}."
    if chance_p is not None:
        verdict = "can't be told from" if chance_p > LEVEL else "is better than"
        return f"{result}, which {verdict} guessing (permutation p = {chance_p:.2g})."
    if low <= term.chance <= high:
        return f"{result}, which can't be told from guessing ({term.chance:g})."
    return f"{result}, where {term.chance:g} is guessing and 1 is perfect."


def _headline(
    metrics: dict[str, Estimate], headline: Sequence[str], classes: Sequence[str], words: Glossary
) -> Section:
    def numbers(names: Sequence[str]) -> pd.DataFrame:
        return pd.DataFrame([(name, *metrics[name]) for name in names], columns=["metric", *Estimate._fields])

    section = Section(
        "Results",
        "Each interval says how far another sample of patients could move the result for these fitted models. "
        "It leaves out the spread between one training and the next.",
        {"headline": numbers(headline)},
    )
    section.shown["headline"] = pd.DataFrame(
        [(words.title(name), metrics[name].text, words.meaning(name)) for name in headline],
        columns=["Metric", "Value (95% interval)", "What it means"],
    )
    by_class = [
        name
        for name in dict.fromkeys([*headline, "recall", "precision"])
        if classes and f"{name}/{classes[0]}" in metrics
    ]
    by_class = by_class[:MOST_METRICS_SHOWN]
    if len(classes) > 1 and by_class:
        key = f"{TABLES}/classes"
        section.tables[key] = numbers([name for name in metrics if "/" in name])
        section.shown[key] = pd.DataFrame(
            [(label, *(metrics[f"{name}/{label}"].text for name in by_class)) for label in classes],
            columns=["Class", *(words.title(name).removeprefix("Detection ") for name in by_class)],
        )
    return section


def _groups(variables: pd.DataFrame) -> dict[str, list[tuple[str, list[str]]]]:
    groups = {str(name): list(groups_of(values)) for name, values in variables.items()}
    return {name: parts for name, parts in groups.items() if len(parts) > 1}


def _subgroups(
    tallies: Tallies,
    scorer: Scorer,
    groups: dict[str, list[tuple[str, list[str]]]],
    overall: dict[str, Estimate],
    headline: Sequence[str],
    drawn: str,
) -> Section:
    words, names = Glossary(tallies.counts), list(dict.fromkeys([drawn, *headline]))
    everyone = [(variable, *part) for variable, parts in groups.items() for part in parts]
    rows, shown = [], []
    for variable, group, patients in everyone[:MOST_GROUPS]:
        own = tallies.only(patients)
        metrics, used = estimate(own, scorer), _patients_compared(own, scorer)
        size, cells = len(patients), []
        for name in names:
            rests_on = used.get(name, size)
            rows.append((variable, group, size, name, *metrics[name], rests_on))
            cells.append(metrics[name].text + (f", from {rests_on} of {size}" if 0 < rests_on < size else ""))
        shown.append((variable, group, size, *cells[:MOST_METRICS_SHOWN]))
    columns = ["variable", "group", "patients", "metric", *Estimate._fields, "patients_used"]
    table = pd.DataFrame(rows, columns=columns)
    short = set(table["metric"][table["patients_used"] < table["patients"]])
    partial = [words.title(name) for name in names[:MOST_METRICS_SHOWN] if name in short]
    labels = [f"{variable}: {group} ({patients})" for variable, group, patients, *_ in shown]
    beyond = listed(dict.fromkeys(variable for variable, *_ in everyone[MOST_GROUPS:]))
    return Section(
        "By site and subgroup",
        "The number of patients is in brackets, and the dotted line is everyone's result. Measurements are cut at "
        "their median. These groups are not tested: among many small ones, some stand out by chance."
        + (
            f" {listed(partial)} compares only patients who share a fold, so it leaves out a fold in which the group "
            "has nobody to compare, as with one class. The table says how many patients remain."
            if partial
            else ""
        )
        + (
            f" Only the first {MOST_GROUPS} are shown, which leaves out groups of {beyond}." if beyond else ""
        ),
        {f"{TABLES}/subgroups": table},
        {
            "subgroups": forest(
                labels, table[table["metric"] == drawn], overall[drawn].value, words.title(drawn)
            )
        },
        shown={
            f"{TABLES}/subgroups": pd.DataFrame(
                shown,
                columns=["Variable", "Group", "Patients", *map(words.title, names[:MOST_METRICS_SHOWN])],
            )
        },
    )


def _patients_compared(tallies: Tallies, scorer: Scorer) -> dict[str, int]:
    """For each metric that ranks patients within folds, the number of them in the folds that define it."""
    compared: dict[str, set[str]] = {}
    for fold in np.unique(tallies.folds):
        rows = tallies.folds == fold
        counts = {name: count[rows] for name, count in tallies.counts.items()}
        own = Tallies(tallies.patients[rows], tallies.folds[rows], counts)
        values = {name: value[0] for name, value in values_by(own, scorer, own.folds).items()}
        values |= {name: value for name, (value, _) in scorer.jointly(own).items()}
        for name in values.keys() & WITHIN_FOLDS:
            compared.setdefault(name, set()).update(own.patients if np.isfinite(values[name]) else ())
    return {name: len(patients) for name, patients in compared.items()}

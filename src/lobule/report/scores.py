"""The part of a page that says how good some predictions are, whoever made them."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import pandas as pd

from lobule.cohort.manifest import Cohort
from lobule.errors import listed
from lobule.evaluation import Estimate, Scorer, Tallies, estimate
from lobule.report.document import TABLES, Section
from lobule.report.glossary import Glossary, counted, main_metric
from lobule.report.plots import error_plots, forest, score_plots
from lobule.report.sections import groups_of, patient_variables

MOST_METRICS_SHOWN, MOST_GROUPS = 4, 60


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
    variables = patient_variables(np.unique(tallies.patients).tolist(), cohort, clinical)
    # A site or a subgroup may have only one class, and so no AUC or kappa.
    metric = words.of_one_patient(task.headline)
    if groups := _groups(variables):
        sections.append(_subgroups(tallies, scorer, groups, metrics, task.headline, metric))
    return sections


def score_sentence(tallies: Tallies, metrics: dict[str, Estimate], headline: Sequence[str]) -> str:
    """The main result, with its interval and the number of patients, as one sentence."""
    name = main_metric(headline, metrics)
    (value, low, high), words = metrics[name], Glossary(tallies.counts)
    among = counted(len(set(tallies.patients)), "patient")
    if value is None:
        return f"{words.title(name)} is undefined for these {among}."
    interval = "" if low is None else f" (95% interval {low:.2f} to {high:.2f})"
    return f"{words.title(name)} is {value:.2f}{interval} over {among}."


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
        if f"{name}/{classes[0]}" in metrics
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
        metrics = estimate(tallies.only(patients), scorer)
        rows += [(variable, group, len(patients), name, *metrics[name]) for name in names]
        shown.append(
            (variable, group, len(patients), *(metrics[name].text for name in names[:MOST_METRICS_SHOWN]))
        )
    table = pd.DataFrame(rows, columns=["variable", "group", "patients", "metric", *Estimate._fields])
    labels = [f"{variable}: {group} ({patients})" for variable, group, patients, *_ in shown]
    beyond = listed(dict.fromkeys(variable for variable, *_ in everyone[MOST_GROUPS:]))
    return Section(
        "By site and subgroup",
        "The number of patients is in brackets, and the dotted line is everyone's result. Measurements are cut at "
        "their median. These groups are not tested: among many small ones, some stand out by chance."
        + (" A group's AUC compares only its own patients who share a fold." if "auc" in names else "")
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

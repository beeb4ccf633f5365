"""The comparison of independent groups, plain and adjusted, as metrics and sections of a report."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
import pandas as pd

from lobule.analyses.groups import Design
from lobule.analyses.groups.columns import PATIENT, Grouping
from lobule.analyses.statistics import compare_groups, estimate_of, false_discovery, group_figure, group_names
from lobule.analyses.statistics.comparison import Sample, resampled_p
from lobule.analyses.statistics.confounding import confounding_warning
from lobule.analyses.statistics.significance import (
    ALPHA,
    logistic_model,
    p_text,
    rank_test,
    stratified_rank_test,
)
from lobule.cohort.identifiers import file_stem
from lobule.errors import listed
from lobule.evaluation import Estimate
from lobule.report.document import Section
from lobule.report.glossary import too_few

# Figures and resamplings are for the first values only, so that hundreds stay quick to test.
MOST_DETAILED = 8
METRICS = (
    *("p_patient", "q_patient", "p_slide", "cohens_d", "cohens_d_patient", "patients", "slides"),
    *("one_slide_significant", "one_slide_median_p", "size_matched_significant", "size_matched_median_p"),
)
STRATA_COLUMNS = [
    "stratum",
    "level",
    "value",
    "patients",
    "higher",
    "cohens_d",
    "cohens_d_patient",
    "p_patient",
]


@dataclass
class GroupComparison:
    """What a comparison of groups adds to the findings: its sentences, metrics and sections."""

    finding: str
    lines: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    metrics: dict[str, Estimate] = field(default_factory=dict)
    sections: list[Section] = field(default_factory=list)

    def record(self, table: pd.DataFrame, names: tuple[str, ...]) -> None:
        """Add the columns `names` of a table with a row per value to the metrics, as NAME/VALUE.

        The first value's metrics are also added under the bare names.
        """
        for position, row in enumerate(table.to_dict("records")):
            for name in (name for name in names if name in row):
                found = estimate_of(
                    *(row[key] for key in (name, f"{name}_low", f"{name}_high") if key in row)
                )
                self.metrics[f"{name}/{row['value']}"] = found
                if position == 0:
                    self.metrics[name] = found


def contrast_groups(
    measured: pd.DataFrame, grouping: Grouping, design: Design, titles: Mapping[str, str] | None = None
) -> GroupComparison:
    """Compare the groups on each column of `measured`, which has some or all of the rows of `grouping`.

    The first column gives the finding. `titles` has words for the columns' names.
    """
    titles = {name: name for name in measured} | dict(titles or {})
    values, group, names = list(measured.columns), str(grouping.groups.name), grouping.names
    rows = pd.concat(
        [measured, grouping.groups, grouping.patients.rename(PATIENT)], axis="columns", join="inner"
    )
    tests = compare_groups(rows, values, group, PATIENT)
    detailed = values[:MOST_DETAILED]
    tests = tests.join(
        pd.DataFrame([_resampled(Sample.of(rows, value, group, PATIENT), design) for value in detailed])
    )

    sizes = rows.dropna(subset=[values[0], group]).groupby(group)[PATIENT].nunique()
    found = GroupComparison(_finding(tests.iloc[0], titles[values[0]], sizes))
    found.record(tests, METRICS)
    if len(values) > 1:
        passed = (tests["q_patient"] < ALPHA).sum()
        found.lines.append(
            f"{passed} of {len(values)} values differ at a false-discovery rate of {ALPHA:.0%}."
        )
    method = "Kruskal-Wallis test. Tests of each pair of groups follow."
    if len(names) == 2:
        method = f"rank-sum test. Cohen's d is {names[1]} minus {names[0]}."
    found.sections.append(
        Section(
            f"Groups by {group}",
            f"Patients' means are compared by the {method} The p over slides treats a patient's slides as "
            "independent, which they are not, and is given only for comparison with published figures.\n\n"
            f"The test is repeated on {design.resamples} draws of one slide from each patient, and on as many of "
            "groups cut to the size of the smallest.",
            {"comparisons": tests}
            | ({"pairs": _pairs(rows, values, group, names)} if len(names) > 2 else {}),
            {
                f"groups_{file_stem(value)}": group_figure(rows, value, group, PATIENT, titles[value])
                for value in detailed
            },
        )
    )
    _adjust(found, rows, values, grouping)
    found.finding += "."
    return found


def _adjust(found: GroupComparison, rows: pd.DataFrame, values: list[str], grouping: Grouping) -> None:
    """Add the logistic models, and tests within the strata that were asked for and within any confounding batch."""
    group = str(grouping.groups.name)
    patients = rows.dropna(subset=group).dropna(subset=values, how="all").groupby(PATIENT)
    means, groups = patients[values].mean(), patients[group].first()
    confounders = grouping.batches.confounders(groups)
    strata = grouping.strata.assign(**grouping.batches.table[confounders])
    if len(strata.columns):
        table = _strata_table(rows, means, groups, strata)
        text = "The level 'all' is van Elteren's test, which ranks patients only within their stratum."
        found.sections.append(Section("Strata", text, {"strata": table}))
        for column, part in table[table["level"] == "all"].groupby("stratum"):
            name = f"p_stratified/{column}"
            found.record(part.rename(columns={"p_patient": name}), (name,))
    for name in confounders:
        within = found.metrics.get(f"p_stratified/{name}", estimate_of(np.nan)).value
        tested = f", and within it {p_text(within)}" if within else ""
        found.finding += f"; but {name} tracks the groups{tested}"
        remedy = "Rely on the tests under Strata. If no stratum holds two groups, nothing can tell the causes apart."
        found.warnings.append(confounding_warning(name, "the groups", remedy))
    if len(grouping.covariates.columns):
        table = _logistic_table(means, groups, grouping.covariates)
        text = (
            f"A model for each measure, with a row per patient, of the odds of {listed(grouping.names[1:])} against "
            f"{grouping.names[0]}. The covariates' own terms are shown for the first measure. SD is the standard "
            "deviation."
        )
        if notes := table["note"].str.split("; ").explode().loc[lambda note: note != ""].unique().tolist():
            text += f" Notes on some terms: {'; '.join(notes)}."
        shown = table[(table["term"] == table["value"]) | (table["value"] == values[0])]
        shown = shown.drop(columns=["note", "p_wald", *(["group"] if len(grouping.names) == 2 else [])])
        found.sections.append(Section("Logistic model", text, {"logistic": table}, shown={"logistic": shown}))
        if len(grouping.names) == 2:
            names = {"p_likelihood_ratio": "p_logistic", "low": "odds_ratio_low", "high": "odds_ratio_high"}
            found.record(
                table[table["term"] == table["value"]].rename(columns=names), ("p_logistic", "odds_ratio")
            )
            found.lines.append(_adjusted_sentence(table.iloc[0], grouping.covariates.columns))


def _resampled(sample: Sample, design: Design) -> dict[str, float]:
    summary = {}
    for name, p in resampled_p(sample, design.resamples, design.seed).items():
        summary[f"{name}_significant"] = (p.dropna() < ALPHA).mean()
        summary[f"{name}_median_p"] = p.dropna().median()
    return summary


def _pairs(rows: pd.DataFrame, values: list[str], group: str, names: list[str]) -> pd.DataFrame:
    table = pd.concat(
        compare_groups(rows[rows[group].isin(pair)], values, group, PATIENT).assign(
            first=pair[0], second=pair[1]
        )
        for pair in combinations(names, 2)
    )
    shown = ["value", "first", "second", "patients", "higher", "cohens_d", "cohens_d_patient", "p_patient"]
    return table[shown].assign(q_patient=false_discovery(table["p_patient"]))


def _finding(test: pd.Series, title: str, sizes: pd.Series) -> str:
    """The result of one value's test as a sentence, without its full stop. `sizes` counts each group's patients."""
    # Not even groups that didn't overlap at all would differ.
    if not rank_test(np.split(np.arange(sizes.sum()), sizes.cumsum().to_numpy())) < ALPHA:
        counts = " and ".join(f"{size} in {name}" for name, size in sizes.items()) or "none has a value"
        return too_few(sizes.sum(), f"whether the groups differ ({counts})").removesuffix(".")
    means = pd.Series({name: test[f"mean/{name}"] for name in sizes.index}).sort_values(ascending=False)
    highest, *others = means.index
    numbers = f"{p_text(test['p_patient'])} in {test['patients']} patients"
    if len(others) == 1:
        numbers = f"means {means.iloc[0]:.3g} and {means.iloc[1]:.3g}; {numbers}"
    if not test["p_patient"] < ALPHA:
        return f"{title} does not differ clearly between {listed([highest, *others[:-1]])} and {others[-1]} ({numbers})"
    claim = f"is higher in {highest} than in {others[0]}" if len(others) == 1 else f"is highest in {highest}"
    return f"{title} {claim} ({numbers})"


def _adjusted_sentence(own: pd.Series, covariates: pd.Index) -> str:
    """What becomes of a value's test in its logistic model. `own` is the value's row of that model."""
    others = listed(name.replace("_", " ") for name in covariates.drop(own["value"], errors="ignore"))
    result = "no test" if pd.isna(own["p_likelihood_ratio"]) else p_text(own["p_likelihood_ratio"])
    note = f" ({own['note']})" if own["note"] else ""
    return f"The logistic model of {own['value']}, adjusted for {others or 'nothing'}, gives {result}{note}."


def _strata_table(
    rows: pd.DataFrame, means: pd.DataFrame, groups: pd.Series, strata: pd.DataFrame
) -> pd.DataFrame:
    """The tests within each level of each stratum, and over all levels. Only `rows` has a row per slide."""
    names, found = group_names(groups), []
    for column in strata:
        levels = strata[column].reindex(means.index)
        for level in group_names(levels):
            within = rows[rows[PATIENT].map(levels) == level]
            tests = compare_groups(within, list(means.columns), str(groups.name), PATIENT)
            found += tests.assign(stratum=column, level=level).to_dict("records")
        if len(names) == 2:
            found += [
                {
                    "stratum": column,
                    "level": "all",
                    "value": value,
                    "patients": (means[value].notna() & levels.notna()).sum(),
                    "p_patient": stratified_rank_test(means[value], groups == names[1], levels),
                }
                for value in means
            ]
    table = pd.DataFrame(found, columns=STRATA_COLUMNS)
    return table.assign(q_patient=false_discovery(table["p_patient"]))


def _logistic_table(means: pd.DataFrame, groups: pd.Series, covariates: pd.DataFrame) -> pd.DataFrame:
    """A logistic model for each value and each group but the first, which is the reference."""
    (reference, *others), models = groups.cat.categories, []
    for value in means:
        predictors = means[[value]].join(covariates.drop(columns=value, errors="ignore"))
        for name in others:
            model = logistic_model(groups == name, predictors[groups.isin([reference, name])])
            models.append(pd.DataFrame({"value": value, "group": name, **model}))
    table = pd.concat(models, ignore_index=True)
    tested = table["p_likelihood_ratio"].where(table["term"] == table["value"])
    table.insert(len(table.columns) - 1, "q", false_discovery(tested))
    return table

"""The comparison of independent groups, plain and adjusted, as metrics and sections of a report."""

from dataclasses import dataclass, field
from itertools import combinations

import pandas as pd

from lobule.analyses.groups import Design
from lobule.analyses.groups.columns import PATIENT, Grouping
from lobule.analyses.statistics import compare_groups, estimate_of, false_discovery, group_figure, group_names
from lobule.analyses.statistics.comparison import Sample, resampled_p
from lobule.analyses.statistics.significance import ALPHA, is_confounded, logistic_model, stratified_rank_test
from lobule.cohort.identifiers import file_stem
from lobule.evaluation import Estimate
from lobule.report.document import Section

# Figures, resamplings and summary lines are for the first values only, so that hundreds stay quick to test.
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
    """What a comparison of groups adds to the findings: lines of the summary, metrics and sections."""

    lines: list[str] = field(default_factory=list)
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


def contrast_groups(measured: pd.DataFrame, grouping: Grouping, design: Design) -> GroupComparison:
    """Compare the groups on each column of `measured`, which has some or all of the rows of `grouping`."""
    values, group, names = list(measured.columns), str(grouping.groups.name), grouping.names
    rows = pd.concat(
        [measured, grouping.groups, grouping.patients.rename(PATIENT)], axis="columns", join="inner"
    )
    tests = compare_groups(rows, values, group, PATIENT)
    detailed = values[:MOST_DETAILED]
    tests = tests.join(
        pd.DataFrame([_resampled(Sample.of(rows, value, group, PATIENT), design) for value in detailed])
    )

    found = GroupComparison([_sentence(row) for row in tests.head(MOST_DETAILED).to_dict("records")])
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
            f"p_patient compares patient means by the {method} p_slide treats a patient's slides as independent, "
            "which they are not, and is given only for comparison with published figures.\n\n"
            f"one_slide_significant is the share of {design.resamples} draws of one slide per patient with "
            f"p < {ALPHA}. size_matched_significant is the same for groups cut to the size of the smallest.",
            {"comparisons": tests}
            | ({"pairs": _pairs(rows, values, group, names)} if len(names) > 2 else {}),
            {f"groups_{file_stem(value)}": group_figure(rows, value, group, PATIENT) for value in detailed},
        )
    )
    _adjust(found, rows, values, grouping)
    return found


def _adjust(found: GroupComparison, rows: pd.DataFrame, values: list[str], grouping: Grouping) -> None:
    """Add the warnings about batches, the stratified tests and the logistic models."""
    group = str(grouping.groups.name)
    patients = rows.dropna(subset=group).dropna(subset=values, how="all").groupby(PATIENT)
    means, groups = patients[values].mean(), patients[group].first()
    warnings, counts = _batch_warnings(groups, grouping)
    if warnings:
        found.lines += warnings
        found.sections.append(Section("Sites and scanners", "\n\n".join(warnings), {"batches": counts}))
    if len(grouping.strata.columns):
        table = _strata_table(rows, means, groups, grouping.strata)
        text = "The level 'all' is van Elteren's test, which ranks patients only within their stratum."
        found.sections.append(Section("Strata", text, {"strata": table}))
        for column, part in table[table["level"] == "all"].groupby("stratum"):
            name = f"p_stratified/{column}"
            found.record(part.rename(columns={"p_patient": name}), (name,))
    if len(grouping.covariates.columns):
        table = _logistic_table(means, groups, grouping.covariates)
        text = (
            f"A model for each value, with a row per patient. Odds are those of the group named against "
            f"{grouping.names[0]}. The column unit says what each odds ratio compares; SD is the standard deviation."
        )
        found.sections.append(Section("Logistic model", text, {"logistic": table}))
        if len(grouping.names) == 2:
            names = {"p_likelihood_ratio": "p_logistic", "low": "odds_ratio_low", "high": "odds_ratio_high"}
            found.record(
                table[table["term"] == table["value"]].rename(columns=names), ("p_logistic", "odds_ratio")
            )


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


def _sentence(row: dict) -> str:
    if pd.isna(row["p_patient"]):
        return f"{row['value']}: not tested, since fewer than two groups have it."
    effect = "" if pd.isna(row["cohens_d"]) else f", Cohen's d = {row['cohens_d']:.2f}"
    higher = "" if pd.isna(row["higher"]) else f"; the mean is highest in {row['higher']}"
    return (
        f"{row['value']}: p = {row['p_patient']:.3g} over {row['patients']} patients "
        f"(over {row['slides']} slides, p = {row['p_slide']:.3g}{effect}){higher}."
    )


def _batch_warnings(groups: pd.Series, grouping: Grouping) -> tuple[list[str], pd.DataFrame]:
    """A warning for each batch column that is confounded with the groups, and its counts of patients."""
    warnings, rows = [], []
    for name in grouping.batches:
        counts = pd.crosstab(grouping.batches[name].reindex(groups.index), groups.astype("str"))
        if is_confounded(counts):
            rows += [(name, level, group, count) for (level, group), count in counts.stack().items()]
            remedy = (
                "Rely on the tests within its strata."
                if name in grouping.strata
                else f"Compare within it, by strata={name}."
            )
            warnings.append(
                f"Warning: {name} tracks the groups, so a difference may come from staining or scanning and "
                f"not from the tissue. {remedy}"
            )
    return warnings, pd.DataFrame(rows, columns=["column", "level", "group", "patients"])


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

"""Allowing for what else differs between the groups. `means` and `groups` have a row per patient."""

import pandas as pd

from lobule.analyses.groups.columns import PATIENT
from lobule.analyses.statistics import compare_groups, false_discovery, group_names
from lobule.analyses.statistics.confounding import stratified_rank_test, tracks
from lobule.analyses.statistics.logistic import logistic_model

STRATA = ["stratum", "level", "value", "patients", "higher", "cohens_d", "cohens_d_patient", "p_patient"]


def batch_warnings(groups: pd.Series, batches: pd.DataFrame) -> tuple[list[str], pd.DataFrame]:
    """A warning for each column that tracks the groups, and its patients' counts."""
    warnings, rows = [], []
    for name in batches:
        counts = pd.crosstab(batches[name].reindex(groups.index), groups.astype("str"))
        if tracks(counts):
            rows += [(name, level, group, count) for (level, group), count in counts.stack().items()]
            warnings.append(
                f"Warning: {name} tracks the groups, so a difference may come from staining or scanning and "
                f"not from the tissue. Compare within it, by strata={name}."
            )
    return warnings, pd.DataFrame(rows, columns=["column", "level", "group", "patients"])


def strata_table(
    rows: pd.DataFrame, means: pd.DataFrame, groups: pd.Series, strata: pd.DataFrame
) -> pd.DataFrame:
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
    table = pd.DataFrame(found, columns=STRATA)
    return table.assign(q_patient=false_discovery(table["p_patient"]))


def logistic_table(means: pd.DataFrame, groups: pd.Series, covariates: pd.DataFrame) -> pd.DataFrame:
    """Each later group against the first, with one value at a time."""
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

"""The report's sections on the first cohort."""

import pandas as pd

from lobule.analyses.morphometry import MorphometrySettings
from lobule.analyses.morphometry.consensus import can_cluster, consensus_clusters
from lobule.analyses.morphometry.contrasts import Contrast, training_size
from lobule.analyses.morphometry.features import family_of
from lobule.analyses.morphometry.figures import auc_figure, chosen_figure, consensus_figure, spoken
from lobule.analyses.morphometry.risk import CONTRASTS, higher_risk
from lobule.analyses.statistics import correlation, false_discovery, group_figure, rank_test
from lobule.report.document import Section

CLUSTERED = ("high_vs_low", "high_vs_intermediate", "intermediate_vs_low")
FAVOURITES_SHOWN = 5


def contrast_section(
    contrasts: dict[str, Contrast], skipped: dict[str, str], settings: MorphometrySettings
) -> Section:
    rows = {name: _contrast_row(contrast) for name, contrast in contrasts.items()}
    rows |= {name: {"not_run": reason} for name, reason in skipped.items()}
    table = pd.DataFrame([{"contrast": name, **rows[name]} for name in CONTRASTS]).convert_dtypes()
    section = Section(
        "Telling the risk groups apart",
        f"In each of {settings.rounds} splits, equal numbers of patients from both sides are used to scale the "
        f"features, rank them, and fit a classifier to the best {settings.top}. The other patients are scored.\n\n"
        "Report the nested AUC, for which each split picks its ranker and classifier within its own training "
        "patients. The best of the twelve is picked on the test patients, so it is optimistic.",
        {"contrasts": table},
    )
    if contrasts:
        pairs = stacked({name: contrast.pairs for name, contrast in contrasts.items()})
        cells = pairs.assign(
            text=[f"{mean:.2f} ± {sd:.2f}" for mean, sd in pairs[["auc", "auc_sd"]].to_numpy()]
        )
        wide = cells.pivot(index=["ranker", "classifier"], columns="contrast", values="text")[list(contrasts)]
        distances = {
            name: contrast.splits.drop_duplicates(["split", "ranker"])
            .groupby("ranker")["bhattacharyya"]
            .agg(["mean", "std", "median"])
            .rename(columns={"std": "sd"})
            for name, contrast in contrasts.items()
        }
        section.tables |= {"classifiers": pairs, "bhattacharyya": stacked(distances)}
        section.shown = {"classifiers": wide.reset_index()}
        section.figures = {"auc": auc_figure(contrasts)}
    return section


def chosen_section(contrasts: dict[str, Contrast], signature: list[str], patients: pd.DataFrame) -> Section:
    ordered = {
        name: each.chosen.assign(share=each.favourites)
        .loc[each.favourites.index]
        .query("share > 0")
        .rename_axis("feature")
        for name, each in contrasts.items()
    }
    figures = {f"chosen_{name}": chosen_figure(name, contrast) for name, contrast in contrasts.items()}
    figures |= {feature: group_figure(patients, feature, "risk", "patient_id") for feature in signature}
    table = stacked(ordered)
    return Section(
        "The features that were kept",
        f"The signature is: {', '.join(signature) or 'empty'}. The box plots' p-values take no account of how "
        "these features were picked; feature_tests.csv has q-values.",
        {"chosen": table},
        figures,
        shown={"chosen": table.groupby("contrast").head(FAVOURITES_SHOWN)},
    )


def feature_tests(features: pd.DataFrame, risks: pd.DataFrame) -> pd.DataFrame:
    """Each feature against the score, and across each contrast. Each column of p has its own q."""
    rho, p = zip(*(correlation(values, risks["score"]) for _, values in features.items()), strict=True)
    table = pd.DataFrame(
        {"feature": features.columns, "family": features.columns.map(family_of), "rho": rho, "p": p}
    )
    table["q"] = false_discovery(p)
    for name in CONTRASTS:
        labels = higher_risk(risks["risk"], name)
        lower, higher = (features.loc[labels.index[labels == label]].to_numpy().T for label in (0, 1))
        table[f"p_{name}"] = [
            rank_test([a[pd.notna(a)], b[pd.notna(b)]]) for a, b in zip(lower, higher, strict=True)
        ]
        table[f"q_{name}"] = false_discovery(table[f"p_{name}"])
    return table.sort_values("p", kind="stable")


def tests_section(tests: pd.DataFrame) -> Section:
    columns = ["feature", "rho", "q", *(f"q_{name}" for name in CONTRASTS)]
    return Section(
        "Each feature on its own",
        "The three features of each family that follow the score most closely (Spearman's rho), with the "
        "rank-sum test of each contrast. Each q is corrected over all the features.",
        {"feature_tests": tests},
        shown={"feature_tests": tests.groupby("family").head(3)[columns]},
    )


def cluster_section(features: pd.DataFrame, risks: pd.DataFrame, settings: MorphometrySettings) -> Section:
    groups = {"all": risks.index} | {name: higher_risk(risks["risk"], name).index for name in CLUSTERED}
    section = Section(
        "Clusters, without the labels",
        f"Consensus clustering in two, on the first {settings.components} principal components of all the features. "
        "p is the rank-sum test of the score between the clusters.",
    )
    counts, members = {}, {}
    for name, patients in groups.items():
        known = risks.loc[patients]
        if can_cluster(features.loc[patients]) and (name == "all" or known["risk"].nunique() == 2):
            found = consensus_clusters(
                features.loc[patients], settings.components, settings.distance, settings.seed
            )
            p = rank_test([scores.to_numpy() for _, scores in known["score"].groupby(found.cluster)])
            counts[name] = (
                pd.crosstab(found.cluster, known["risk"], dropna=False).rename(columns=str).assign(p=p)
            )
            members[name] = found.cluster
            section.figures[f"clusters_{name}"] = consensus_figure(spoken(name), found, known["risk"])
    if counts:
        section.tables = {
            "cluster_counts": stacked(counts),
            "clusters": pd.DataFrame(members, dtype="Int64").reset_index(),
        }
        section.shown = {"clusters": pd.DataFrame()}
    else:
        section.text = "Clustering needs 6 to 2,000 patients whose features differ."
    return section


def stacked(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=["contrast"]).reset_index()


def _contrast_row(contrast: Contrast) -> dict[str, object]:
    aucs, nested = contrast.pairs["auc"], contrast.nested
    return {
        "higher": contrast.sizes[1],
        "lower": contrast.sizes[0],
        "trained_on_each": training_size(min(contrast.sizes)),
        "auc_nested": nested.value,
        "auc_low": nested.low,
        "auc_high": nested.high,
        "auc_best_optimistic": aucs.max(),
        "best": " ".join(aucs.idxmax()),
    }

"""The figures and sections of a morphometry report."""

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from scipy.stats import fisher_exact

from lobule.analyses.findings import Excluded, Findings
from lobule.analyses.morphometry import MorphometrySettings
from lobule.analyses.morphometry.features import family_of, survey
from lobule.analyses.morphometry.signature import (
    CONTRASTS,
    Consensus,
    Contrast,
    SecondCohort,
    can_cluster,
    consensus_clusters,
    high_risk_scores,
    higher_risk,
    outcome_auc,
    training_size,
)
from lobule.analyses.statistics import compare_groups, correlation, false_discovery, group_figure, rank_test
from lobule.evaluation import Estimate
from lobule.report.document import Section, new_figure

# The study's charts.

FEATURES_SHOWN = 8
GROUP_COLOURS = {"low": "C0", "intermediate": "C1", "high": "C3", "no": "C0", "yes": "C3"}


def auc_figure(contrasts: dict[str, Contrast]) -> Figure:
    figure, axes = new_figure(columns=2)
    for row, contrast in enumerate(contrasts.values()):
        aucs, nested = contrast.pairs["auc"], contrast.nested
        marks = [
            axes[0].scatter(aucs, np.full(len(aucs), row - 0.2), s=14, color="0.6"),
            axes[0].scatter(aucs.max(), row - 0.2, s=50, facecolors="none", edgecolors="C3"),
            axes[0].scatter(nested.value, row + 0.1, color="C0"),
        ]
        if nested.low is not None:
            axes[0].plot([nested.low, nested.high], [row + 0.1] * 2, color="C0")
    distances = [
        each.splits.drop_duplicates(["split", "ranker"])["bhattacharyya"].dropna()
        for each in contrasts.values()
    ]
    axes[1].boxplot(distances, positions=range(len(contrasts)), orientation="horizontal", showfliers=False)
    for each, names in zip(axes, (map(spoken, contrasts), [""] * len(contrasts)), strict=True):
        each.set_yticks(range(len(contrasts)), list(names))
        each.set_ylim(len(contrasts) - 0.5, -0.5)
    axes[0].axvline(0.5, color="0.6", linestyle=":")
    axes[0].set(xlim=(-0.02, 1.02), xlabel="AUC")
    axes[1].set_xlabel("Bhattacharyya distance in the test patients")
    names = ["each of the twelve", "their best (optimistic)", "nested, with 95% interval"]
    figure.legend(marks, names, loc="outside upper center", ncols=3, frameon=False)
    return figure


def chosen_figure(name: str, contrast: Contrast) -> Figure:
    figure, axes = new_figure()
    figure.set_figwidth(6.4)
    shown = contrast.chosen.loc[contrast.favourites.index[:FEATURES_SHOWN]]
    left = np.zeros(len(shown))
    for ranker, shares in (shown / shown.shape[1]).items():
        axes.barh(shown.index, shares, left=left, label=ranker)
        left += shares.to_numpy()
    axes.invert_yaxis()
    axes.set(xlabel="Share of rankings that kept it", title=spoken(name))
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def consensus_figure(title: str, found: Consensus, groups: pd.Series) -> Figure:
    """`groups` is categorical, and has the patients whose group is known."""
    figure, (plane, matrix) = new_figure(columns=2)
    known = groups.astype(object).reindex(found.cluster.index).fillna("unknown")
    points = np.pad(found.components, ((0, 0), (0, 1)))
    for group in [*groups.cat.categories, "unknown"]:
        for cluster, marker in ((1, "o"), (2, "^")):
            if (members := ((known == group) & (found.cluster == cluster)).to_numpy()).any():
                colour, label = GROUP_COLOURS.get(group, "0.6"), f"{group}, cluster {cluster}"
                plane.scatter(*points[members, :2].T, color=colour, marker=marker, label=label)
    plane.set(xlabel="Component 1", ylabel="Component 2", title=title)
    figure.legend(loc="outside left center", fontsize="small", frameon=False)
    shown = matrix.imshow(found.matrix[np.ix_(found.order, found.order)], vmin=0, vmax=1, cmap="Blues")
    colours = [GROUP_COLOURS.get(group, "0.6") for group in known.iloc[found.order]]
    end, top = len(known) - 0.5, -0.5 - 0.05 * len(known)
    matrix.imshow(to_rgba_array(colours)[None], extent=(-0.5, end, -0.5, top), interpolation="nearest")
    matrix.set(xticks=[], yticks=[], xlabel="Patients", ylim=(end, top))
    figure.colorbar(shown, label="Share of runs together")
    return figure


def spoken(contrast: str) -> str:
    return contrast.replace("_", " ")


# The report's sections on the first cohort.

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


# The report's section on the second cohort.


def add_second_cohort(
    findings: Findings,
    second: SecondCohort,
    first: pd.DataFrame,
    risks: pd.Series,
    settings: MorphometrySettings,
) -> None:
    """`first` has the signature's columns, for the first cohort's patients in `risks`."""
    found, signature = survey(second.cohort, settings), list(first.columns)
    findings.excluded += second.excluded
    unknown = found.measured.index.difference(second.events.index)
    findings.excluded += [Excluded(patient, "", "second cohort: no outcome") for patient in unknown]
    findings.synthetic |= second.cohort.synthetic
    events = pd.Series(pd.Categorical.from_codes(second.events, ["no", "yes"]), second.events.index)
    table = found.features.assign(event=events.reindex(found.features.index))
    section = Section("The second cohort", "There is no signature to apply, so only its features are given.")
    findings.sections.append(section)
    if signature:
        values = found.measured[signature]
        scores = high_risk_scores(first, risks, values)
        table = table.assign(high_risk_score=scores)
        findings.metrics["auc/second_cohort"] = auc = outcome_auc(scores, second.events)
        verdict = f"In the second cohort the signature's AUC for {second.event_name} is {auc.text}."
        findings.summary += f" {verdict}"
        section.text = (
            f"{verdict} The signature and its weights come from the first cohort alone. "
            f"The event is {second.event_name}."
        )
        if can_cluster(values):
            clusters = consensus_clusters(values, len(signature), settings.distance, settings.seed)
            table = table.assign(cluster=clusters.cluster.astype("Int64"))
            section.figures["second_clusters"] = consensus_figure("Event", clusters, events)
        if table["event"].nunique() == 2:
            _add_tests(findings, section, table.reset_index(), signature)
    findings.files |= {"second_patients": table.reset_index(), "second_slides": found.slides}


def _add_tests(findings: Findings, section: Section, table: pd.DataFrame, signature: list[str]) -> None:
    tests = compare_groups(table, signature, "event", "patient_id")
    section.tables["second_signature"] = tests[["value", "p_patient", "q_patient", "cohens_d_patient"]]
    section.figures |= {
        f"second_{name}": group_figure(table, name, "event", "patient_id") for name in signature
    }
    if "cluster" in table:
        counts = pd.crosstab(table["cluster"], table["event"]).rename(columns=str)
        section.tables["second_clusters"] = counts.reset_index()
        if counts.shape == (2, 2):
            p = float(fisher_exact(counts).pvalue)
            findings.metrics["p_clusters/second_cohort"] = Estimate(p, None, None)
            section.text += f" Fisher's test of the two clusters against the event gives p = {p:.2g}."

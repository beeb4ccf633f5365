"""The report's section on the second cohort."""

import pandas as pd
from scipy.stats import fisher_exact

from lobule.analyses.findings import Excluded, Findings
from lobule.analyses.morphometry import MorphometrySettings
from lobule.analyses.morphometry.consensus import can_cluster, consensus_clusters
from lobule.analyses.morphometry.figures import consensus_figure
from lobule.analyses.morphometry.second_cohort import SecondCohort, high_risk_scores, outcome_auc
from lobule.analyses.morphometry.survey import survey
from lobule.analyses.statistics import compare_groups, group_figure
from lobule.evaluation import Estimate
from lobule.report.document import Section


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

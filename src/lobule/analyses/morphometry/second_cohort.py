"""External validation: applying the signature, which is fixed on the first cohort, to other patients."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.stats import fisher_exact

from lobule.analyses.characteristics import cohort_columns
from lobule.analyses.findings import Excluded, Findings
from lobule.analyses.morphometry import MorphometrySettings
from lobule.analyses.morphometry.clustering import can_cluster, consensus_clusters, consensus_figure
from lobule.analyses.morphometry.contrasts import (
    FEWEST_IN_CLASS,
    ContrastResult,
    clinical_column,
    higher_risk,
    read_risks,
)
from lobule.analyses.morphometry.features import survey
from lobule.analyses.slides import OpenCohort, open_cohort
from lobule.analyses.statistics import compare_groups, group_figure
from lobule.analyses.statistics.confounding import confounding_warning
from lobule.cohort.identifiers import match_key
from lobule.errors import UserError, listed
from lobule.evaluation import Estimate
from lobule.evaluation.estimates import Jackknife, metric_interval
from lobule.evaluation.metrics import ratio
from lobule.report.document import Section
from lobule.tabular.ranked import scaled, scaling

SIGNATURE_CONTRASTS = ("high_vs_low", "high_vs_intermediate", "high_vs_rest")


@dataclass(frozen=True)
class SecondCohort:
    """The patients on whom the signature is validated, and the event that it should predict."""

    cohort: OpenCohort
    events: pd.Series
    """1 or 0 for the patients whose outcome is known."""
    event_name: str

    @property
    def excluded(self) -> list[Excluded]:
        return [each._replace(reason=f"second cohort: {each.reason}") for each in self.cohort.excluded]


def open_second(first: OpenCohort, settings: MorphometrySettings) -> SecondCohort:
    """Open the second cohort and read its outcomes. It may share no patient or image with the first."""
    path = settings.second_patients
    cohort = open_cohort(replace(settings, cohort=settings.second_cohort, patients=path, splits=None))
    _refuse_shared(first, cohort)
    if cohort.clinical is None or not settings.outcome:
        risks = read_risks(cohort.clinical, settings.score if path else None, path)
        return SecondCohort(cohort, higher_risk(risks["risk"], "high_vs_rest"), "high risk")
    cells = clinical_column(cohort.clinical, settings.outcome, path)
    outcomes = cells.map(lambda cell: match_key(cell if isinstance(cell, str) else f"{cell:g}"))
    found = sorted(set(outcomes))
    if len(found) != 2 or match_key(settings.event) not in found:
        raise UserError(
            f"{path}: {settings.outcome} holds {listed(found) or 'nothing'}. It needs two values, and event= must "
            f"name the one that high risk should predict; it is now {settings.event}."
        )
    events = (outcomes == match_key(settings.event)).astype(int)
    return SecondCohort(cohort, events, f"{settings.outcome} = {settings.event}")


def learnt_signature(contrasts: dict[str, ContrastResult], top: int) -> list[str]:
    """The features most often kept in the contrasts that set high risk apart."""
    kept = (contrasts[name].favourites.index[:top] for name in SIGNATURE_CONTRASTS if name in contrasts)
    return list(dict.fromkeys(feature for features in kept for feature in features))


def _high_risk_scores(first: pd.DataFrame, risks: pd.Series, second: pd.DataFrame) -> pd.Series:
    """Score the second cohort's patients by a weighted sum of their scaled features.

    A feature's weight is the gap between high-risk patients and the rest in the first cohort. Covariance is
    ignored, since a signature's features say much the same, and a few dozen patients can't estimate it.
    """
    labels = higher_risk(risks, "high_vs_rest")
    if np.bincount(labels, minlength=2).min() < FEWEST_IN_CLASS:
        return pd.Series(np.nan, second.index)
    known, high = first.loc[labels.index].to_numpy(), labels.to_numpy(bool)
    centre, spread = scaling(known)
    known = scaled(known, centre, spread)
    weights = known[high].mean(axis=0) - known[~high].mean(axis=0)
    return pd.Series(scaled(second.to_numpy(), centre, spread) @ weights, second.index)


def outcome_auc(scores: pd.Series, events: pd.Series) -> Estimate:
    """The AUC of the scores for the events, with a jackknife interval over patients."""
    known = pd.DataFrame({"score": scores, "event": events}).dropna()
    if known["event"].nunique() < 2:
        return Estimate(None, None, None)
    # Tallies would need a bin for each patient's score, and so memory that grows with the square of the cohort.
    event = known["event"].to_numpy(bool)
    others = np.where(event, (~event).sum(), event.sum())
    beaten = (known["score"].rank() - known.groupby("event")["score"].rank()).to_numpy()
    rightly_ordered, pairs = np.where(event, beaten, others - beaten), event.sum() * (~event).sum()
    total = beaten[event].sum()
    auc = Jackknife(float(total / pairs), ratio(total - rightly_ordered, pairs - others))
    return metric_interval(auc, (0.0, 1.0), lambda: int(min(event.sum(), (~event).sum())))


def _refuse_shared(first: OpenCohort, second: OpenCohort) -> None:
    ours, theirs = first.inventory, second.inventory
    names = set(map(match_key, ours.cohort.patients))
    if shared := [patient for patient in theirs.cohort.patients if match_key(patient) in names]:
        raise UserError(
            f"{theirs.cohort.path}: patient {listed(shared)} is also in {ours.cohort.path}. Remove them from one "
            "cohort, or give them other ids if they are other people."
        )
    images = {(facts.content, *facts.extent): entry for entry, facts in ours.rows() if not facts.blank}
    for entry, facts in theirs.rows():
        if twin := images.get((facts.content, *facts.extent)):
            raise UserError(
                f"{theirs.cohort.path}, row {entry.row}: {entry.image} has the same pixels as {twin.image}, of "
                f"patient {twin.patient_id} in {ours.cohort.path}. Remove that patient from one cohort."
            )


def add_second_cohort(
    findings: Findings,
    second: SecondCohort,
    first: pd.DataFrame,
    risks: pd.Series,
    settings: MorphometrySettings,
) -> None:
    """Measure the second cohort, apply the signature, and add the results to `findings`.

    `first` has the signature's features for the first cohort's patients, and `risks` their risk groups.
    """
    found, signature = survey(second.cohort, settings), list(first.columns)
    findings.excluded += second.excluded
    unknown = found.measured.index.difference(second.events.index)
    findings.excluded += [Excluded(patient, "", "second cohort: no outcome") for patient in unknown]
    findings.synthetic |= second.cohort.synthetic
    events = pd.Series(pd.Categorical.from_codes(second.events, ["no", "yes"]), second.events.index)
    table = found.features.assign(event=events.reindex(found.features.index))
    findings.warnings += [
        confounding_warning(name, "the second cohort's outcomes", "Its AUC doesn't allow for that.")
        for name in cohort_columns(second.cohort)
        .batches()
        .confounders(events[events.index.isin(found.measured.index)])
    ]
    section = Section("The second cohort", "There is no signature to apply, so only its features are given.")
    findings.sections.append(section)
    if signature:
        values = found.measured[signature]
        scores = _high_risk_scores(first, risks, values)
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

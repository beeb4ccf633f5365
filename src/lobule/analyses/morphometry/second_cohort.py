"""The signature, fixed on the first cohort, applied to other patients."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from lobule.analyses.findings import Excluded
from lobule.analyses.morphometry import MorphometrySettings
from lobule.analyses.morphometry.contrasts import FEWEST_IN_CLASS, Contrast
from lobule.analyses.morphometry.risk import clinical_column, higher_risk, read_risks
from lobule.analyses.slides import OpenCohort, open_cohort
from lobule.cohort.identifiers import match_key
from lobule.errors import UserError, listed
from lobule.evaluation.estimates import Estimate, Jackknife, interval
from lobule.evaluation.ratios import ratio
from lobule.tabular.ranked import scaled, scaling

SIGNATURE_CONTRASTS = ("high_vs_low", "high_vs_intermediate", "high_vs_rest")


@dataclass(frozen=True)
class SecondCohort:
    cohort: OpenCohort
    events: pd.Series
    """1 or 0 for the patients whose outcome is known."""
    event_name: str

    @property
    def excluded(self) -> list[Excluded]:
        return [each._replace(reason=f"second cohort: {each.reason}") for each in self.cohort.excluded]


def open_second(first: OpenCohort, settings: MorphometrySettings) -> SecondCohort:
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


def learnt_signature(contrasts: dict[str, Contrast], top: int) -> list[str]:
    """The features most often kept in the contrasts that set high risk apart."""
    kept = (contrasts[name].favourites.index[:top] for name in SIGNATURE_CONTRASTS if name in contrasts)
    return list(dict.fromkeys(feature for features in kept for feature in features))


def high_risk_scores(first: pd.DataFrame, risks: pd.Series, second: pd.DataFrame) -> pd.Series:
    """The sum of scaled features, each weighted by how far the first cohort's high risk lay from its rest.

    A signature's features say much the same, and a few dozen patients can't estimate their covariance.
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
    return interval(auc.value, auc.variance, auc.freedom, (0.0, 1.0))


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

"""From features to risk: Li's protocol, consensus clustering, and the signature on a second cohort."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import leaves_list, linkage, to_tree
from scipy.spatial.distance import pdist, squareform
from sklearn.decomposition import PCA

from lobule.analyses.findings import Excluded
from lobule.analyses.morphometry import Distance, MorphometrySettings
from lobule.analyses.slides import OpenCohort, open_cohort
from lobule.cohort.identifiers import match_key
from lobule.errors import UserError, listed
from lobule.evaluation import Estimate
from lobule.evaluation.estimates import Jackknife, interval
from lobule.evaluation.metrics import mean_of_defined, ratio
from lobule.tables import column_name, read_table
from lobule.tabular.ranked import CLASSIFIERS, RANKERS, best_pair, mean_auc, scaled, scaling, trials

# Oncotype DX DCIS scores, their risk groups, and the contrasts between those.

LOW, INTERMEDIATE, HIGH = RISKS = ("low", "intermediate", "high")
CUTS = (39, 55)
# The groups of higher risk, and those of lower.
CONTRASTS = {
    "high_vs_low": ([HIGH], [LOW]),
    "high_vs_intermediate": ([HIGH], [INTERMEDIATE]),
    "intermediate_vs_low": ([INTERMEDIATE], [LOW]),
    "rest_vs_low": ([HIGH, INTERMEDIATE], [LOW]),
    "high_vs_rest": ([HIGH], [INTERMEDIATE, LOW]),
}


def read_risks(clinical: pd.DataFrame | None, score: str | None, path: str | None) -> pd.DataFrame:
    """`score` and `risk` of the patients who have one. With groups alone, `score` is just their order."""
    clinical = pd.DataFrame() if clinical is None else clinical
    if score or "score" in clinical:
        scores = _scores(clinical, score or "score", path)
        codes = np.searchsorted(CUTS, scores, side="right")
    else:
        named = clinical["risk"].dropna().astype(str).map(match_key) if "risk" in clinical else pd.Series()
        if unknown := sorted(set(named) - set(RISKS)):
            raise UserError(
                f"{path}: risk is {listed(unknown)}. Use {listed(RISKS)}, or give a score column."
            )
        codes = pd.Index(RISKS).get_indexer(named)
        scores = pd.Series(codes, named.index, float)
    return pd.DataFrame({"score": scores, "risk": pd.Categorical.from_codes(codes, RISKS)}, scores.index)


def higher_risk(risks: pd.Series, contrast: str) -> pd.Series:
    """1 or 0 for each patient in the contrast."""
    higher, lower = CONTRASTS[contrast]
    return risks[risks.isin(higher + lower)].isin(higher).astype(int)


def clinical_column(clinical: pd.DataFrame, name: str, path: str | None) -> pd.Series:
    if column_name(name) not in clinical:
        raise UserError(f"{path} has no column '{name}'. Choose from: {listed(clinical.columns, 30)}.")
    return clinical[column_name(name)].dropna()


def _scores(clinical: pd.DataFrame, column: str, path: str | None) -> pd.Series:
    if clinical.columns.empty and not path:
        raise UserError(f"score={column} names a column of the patients' table. Give that as patients=FILE.")
    scores = clinical_column(clinical, column, path)
    if len(scores) and not pd.api.types.is_numeric_dtype(scores):
        read_table(str(path), (column_name(column),)).numbers(column)  # names the row that is not a number
    scores = scores.astype(float)
    if wrong := list(scores.index[~scores.between(0, 100)]):
        raise UserError(
            f"{path}: {column} of patient {listed(wrong)} is outside 0 to 100. Leave an unknown score blank."
        )
    return scores


# Li's protocol for one contrast: twelve rankers and classifiers over repeated balanced splits.

PAIRS = list(product(RANKERS, CLASSIFIERS))
# Three to train on, and two to give a variance when testing.
FEWEST_IN_CLASS = 5
TRAINING_SHARE = 2 / 3


@dataclass(frozen=True)
class Contrast:
    sizes: tuple[int, int]
    """Patients of lower and of higher risk."""
    splits: pd.DataFrame
    """A row per split, ranker and classifier: `auc`, `bhattacharyya`, and whether inner folds `picked` it."""
    chosen: pd.DataFrame
    """The share of splits in which each ranker (columns) kept each feature (rows)."""

    @property
    def pairs(self) -> pd.DataFrame:
        return self.splits.groupby(["ranker", "classifier"], sort=False).agg(
            auc=("auc", "mean"), auc_sd=("auc", "std"), picked=("picked", "mean")
        )

    @property
    def nested(self) -> Estimate:
        """With Nadeau and Bengio's interval: splits share patients, so more of them hardly narrows it."""
        aucs, smaller = self.splits.loc[self.splits["picked"], "auc"], min(self.sizes)
        trained = training_size(smaller)
        variance = aucs.var() * (1 / len(aucs) + (smaller - trained) / trained)
        if not variance > 0:
            return Estimate(float(aucs.mean()), None, None)
        return interval(float(aucs.mean()), variance, min(len(aucs), smaller) - 1, (0.0, 1.0))

    @property
    def favourites(self) -> pd.Series:
        """The share of all rankings that kept each feature, the most often kept first."""
        return self.chosen.mean(axis="columns").sort_values(ascending=False, kind="stable")


def training_size(smaller: int) -> int:
    """Of each class."""
    return round(TRAINING_SHARE * smaller)


def run_contrast(
    table: pd.DataFrame, labels: np.ndarray, rounds: int, top: int, seed: int, nested: bool = True
) -> Contrast:
    features, random = table.to_numpy(float), np.random.default_rng(seed)
    classes = [np.flatnonzero(labels == label) for label in (0, 1)]
    size = training_size(min(map(len, classes)))
    rows, chosen = [], {ranker: np.zeros(features.shape[1]) for ranker in RANKERS}
    for split in range(rounds):
        train = np.concatenate([random.choice(members, size, replace=False) for members in classes])
        test = np.setdiff1d(np.arange(len(labels)), train)
        tried = trials(features[train], labels[train], features[test], PAIRS, top)
        picked = best_pair(features[train], labels[train], PAIRS, top, seed) if nested else None
        for ranker in RANKERS:
            columns = tried[ranker, CLASSIFIERS[0]].columns
            chosen[ranker][columns] += 1
            distance = float(mean_of_defined(bhattacharyya(features[np.ix_(test, columns)], labels[test])))
            for pair in product([ranker], CLASSIFIERS):
                rows.append(
                    (split + 1, *pair, mean_auc(tried[pair].logits, labels[test]), distance, pair == picked)
                )
    splits = pd.DataFrame(rows, columns=["split", "ranker", "classifier", "auc", "bhattacharyya", "picked"])
    return Contrast((len(classes[0]), len(classes[1])), splits, pd.DataFrame(chosen, table.columns) / rounds)


def bhattacharyya(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each feature, between normal curves fitted to the two classes. NaN if a class has no spread."""
    (mean, variance), (other_mean, other_variance) = (
        _normal(features[labels == label].T) for label in (0, 1)
    )
    total = variance + other_variance
    unequal = ratio(total, 2 * np.sqrt(variance * other_variance))
    return ratio((mean - other_mean) ** 2, 4 * total) + np.log(unequal) / 2


def _normal(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = mean_of_defined(values)
    variance = ratio(np.nansum((values - mean[:, None]) ** 2, axis=1), np.isfinite(values).sum(axis=1) - 1)
    return mean, np.where(np.sqrt(variance) > 1e-12 * np.abs(mean), variance, np.nan)


# Two groups of patients, found without their labels, and how stable they are.

RUNS, SHARE_DRAWN = 50, 0.8
FEWEST_PATIENTS, MOST_PATIENTS = 6, 2000


@dataclass(frozen=True)
class Consensus:
    cluster: pd.Series
    """1 or 2 for each patient; 1 is the larger."""
    matrix: np.ndarray
    """How often two patients fell together, of the times that both were drawn."""
    order: np.ndarray
    components: np.ndarray


def can_cluster(table: pd.DataFrame) -> bool:
    return FEWEST_PATIENTS <= len(table) <= MOST_PATIENTS and bool(
        np.isfinite(scaling(table.to_numpy())[1]).any()
    )


def consensus_clusters(table: pd.DataFrame, components: int, distance: Distance, seed: int) -> Consensus:
    values, count = table.to_numpy(float), len(table)
    projected = PCA(min(components, *values.shape), svd_solver="full").fit_transform(
        scaled(values, *scaling(values))
    )
    # Two numbers correlate by +1 or -1 and nothing between.
    pearson = distance == Distance.pearson and projected.shape[1] > 2
    apart = squareform(np.nan_to_num(pdist(projected, "correlation" if pearson else "euclidean"), nan=1.0))
    together, drawn = np.zeros((2, count, count))
    random = np.random.default_rng(seed)
    for _ in range(RUNS):
        some = random.choice(count, round(SHARE_DRAWN * count), replace=False)
        pairs = np.ix_(some, some)
        half = _halves(apart[pairs])[0]
        together[pairs] += half[:, None] == half
        drawn[pairs] += 1
    matrix = together / np.maximum(drawn, 1)
    half, order = _halves(1 - matrix)
    cluster = np.where(half == np.bincount(half).argmax(), 1, 2)
    return Consensus(pd.Series(cluster, table.index, name="cluster"), matrix, order, projected)


def _halves(apart: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    tree = linkage(squareform(apart, checks=False), "average")
    # The root's two branches. `cut_tree` gives the same, but works through every other number of clusters first.
    root, order = to_tree(tree), leaves_list(tree)
    on_left = np.isin(np.arange(len(order)), order[: root.get_left().get_count()])
    return (on_left != on_left[0]).astype(int), order


# The signature, fixed on the first cohort, applied to other patients.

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

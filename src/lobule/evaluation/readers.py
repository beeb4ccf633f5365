"""Agreement between readers. Reads are an array (case, reader) of label indices, with -1 for a missing one."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from lobule.evaluation.metrics import kappa, mean_of_defined, ratio
from lobule.evaluation.tallies import Counts, Metrics, Scorer
from lobule.settings import Consensus

MISSING = -1
WEIGHTINGS = {"kappa": 0, "kappa_linear": 1, "kappa_quadratic": 2}


def votes(reads: np.ndarray, labels: int) -> np.ndarray:
    """How many readers gave each label to each case."""
    return (reads[..., None] == np.arange(labels)).sum(axis=-2)


def consensus(reads: np.ndarray, labels: int, rule: Consensus | None) -> np.ndarray:
    """The label that most readers gave. If several tie, the median or mean of all reads, rounded up.

    With three readers and grades, the median is Wetstein's "2 when all differ". The mean is de Bel's rule.
    Labels with no order have no `rule`, and a tie has no consensus.
    """
    counts = votes(reads, labels)
    total, agreed = counts.sum(axis=1), (counts == counts.max(axis=1, keepdims=True)).sum(axis=1) == 1
    settled = np.full(len(reads), MISSING)
    if rule == Consensus.median:
        ranked = counts.cumsum(axis=1)
        lower, upper = ((ranked <= rank[:, None]).sum(axis=1) for rank in ((total - 1) // 2, total // 2))
        settled = (lower + upper + 1) // 2
    elif rule == Consensus.mean:
        settled = -(-(counts @ np.arange(labels)) // np.maximum(total, 1))
    return np.where(total == 0, MISSING, np.where(agreed, counts.argmax(axis=1), settled))


def reader_counts(
    reads: np.ndarray, patients: np.ndarray, labels: int, voters: np.ndarray, rule: Consensus | None
) -> Counts:
    """Counts for each patient, given each case's as an index. Only `voters` enter consensus and Fleiss' kappa."""
    size, readers = patients.max() + 1, range(reads.shape[1])

    def confusion(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        both = (first != MISSING) & (second != MISSING)
        cells = (patients[both] * labels + first[both]) * labels + second[both]
        return np.bincount(cells, minlength=size * labels**2).reshape(size, labels, labels)

    others = [consensus(reads[:, voters & (np.array(readers) != reader)], labels, rule) for reader in readers]
    counts = votes(reads[:, voters], labels)
    total = counts.sum(axis=1, keepdims=True)
    agreeing = ratio((counts * (counts - 1)).sum(axis=1, keepdims=True), total * (total - 1))
    by_case = np.hstack([np.ones_like(total), agreeing, ratio(counts, total)])
    fleiss = np.zeros((size, by_case.shape[1]))
    np.add.at(fleiss, patients, np.where(total > 1, by_case, 0))
    return {
        "pairs": np.stack([confusion(reads[:, a], reads[:, b]) for a, b in combinations(readers, 2)], axis=1),
        "others": np.stack([confusion(reads[:, reader], others[reader]) for reader in readers], axis=1),
        "fleiss": fleiss,
    }


def reader_scorer(names: Sequence[str], voters: np.ndarray, ordered: bool) -> Scorer:
    """`kappa/A v B` for a pair, `kappa/A` against the others' consensus, and `kappa` for the voters' mean pair.

    With a reader who has no vote, `kappa_model` is the mean of the other pairs.
    """
    pairs = list(combinations(range(len(names)), 2))
    voting_pairs = np.array([voters[a] and voters[b] for a, b in pairs])

    def pooled(counts: Counts) -> Metrics:
        shares = ratio(counts["fleiss"][:, 1:], counts["fleiss"][:, :1])
        chance = (shares[:, 1:] ** 2).sum(axis=1)
        metrics = {"kappa_fleiss": ratio(shares[:, 0] - chance, 1 - chance)}
        for metric, power in list(WEIGHTINGS.items())[: None if ordered else 1]:
            paired, alone = kappa(counts["pairs"], power), kappa(counts["others"], power)
            metrics[metric] = mean_of_defined(paired[:, voting_pairs])
            if not voters.all():
                metrics[f"{metric}_model"] = mean_of_defined(paired[:, ~voting_pairs])
                metrics[f"{metric}_model_less_people"] = metrics[f"{metric}_model"] - metrics[metric]
            metrics |= {f"{metric}/{name}": alone[:, index] for index, name in enumerate(names)}
            metrics |= {
                f"{metric}/{names[a]} v {names[b]}": paired[:, index] for index, (a, b) in enumerate(pairs)
            }
        return metrics

    return Scorer(pooled)

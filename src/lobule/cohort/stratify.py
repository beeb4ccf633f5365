"""Dealing patients to folds and to the test set, evenly across strata, around those already placed."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from lobule.cohort.identifiers import match_key
from lobule.cohort.manifest import Cohort
from lobule.digests import digest


class Stratum(NamedTuple):
    outcome: tuple[bool, tuple[str, ...]]
    """Whether the patient is annotated, and their labels."""
    sites: tuple[str, ...]


def strata(cohort: Cohort) -> dict[str, Stratum]:
    return {
        patient: Stratum(
            (any(e.annotations for e in entries), tuple(sorted({e.label for e in entries if e.label}))),
            tuple(sorted({e.site for e in entries if e.site})),
        )
        for patient, entries in cohort.patients.items()
    }


def deal(
    patients: Mapping[str, Stratum], placed: Mapping[str, int], folds: int, seed: object
) -> dict[str, int]:
    """Give each patient a fold. Outcomes are balanced first, then fold sizes, then sites."""
    assigned = {patient: placed[patient] for patient in patients if patient in placed}
    counts: Counter = Counter()

    def traits(patient: str) -> tuple:
        stratum = patients[patient]
        return ("outcome", stratum.outcome), "everyone", ("stratum", stratum), ("sites", stratum.sites)

    for patient, fold in assigned.items():
        counts.update((trait, fold) for trait in traits(patient))
    for patient in _shuffled_within_strata(patients, seed):
        if patient not in assigned:
            crowding = [[counts[trait, fold] for trait in traits(patient)] for fold in range(folds)]
            assigned[patient] = crowding.index(min(crowding))
            counts.update((trait, assigned[patient]) for trait in traits(patient))
    return assigned


def draw(candidates: Mapping[str, Stratum], count: int, seed: object) -> set[str]:
    """Take `count` patients at even steps through the strata."""
    order = _shuffled_within_strata(candidates, seed)
    count = min(count, len(order))
    return {order[int((index + 0.5) * len(order) / count)] for index in range(count)}


def _shuffled_within_strata(patients: Mapping[str, Stratum], seed: object) -> list[str]:
    return sorted(patients, key=lambda patient: (patients[patient], digest(seed, match_key(patient))))

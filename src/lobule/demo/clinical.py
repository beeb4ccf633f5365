"""Synthetic patients, the effects that their clinical variables have on their tissue, and their outcomes."""

from dataclasses import dataclass

import numpy as np

SITES = ("north", "south")
GROUPS = ("pure", "adjacent")
IHC_SUBTYPES = ("cd4", "cd8", "foxp3", "negative")
# Patients come in blocks that hold each combination of site, group and grade once.
BLOCK = np.array([(place % 2, (place + 1) // 2 % 2, place % 3 + 1) for place in range(12)])
PLACES_WITH_TWO_SLIDES = (0, 5, 7, 10)
FOLLOW_UP_MONTHS = (60, 120)
# Times to recurrence follow Weibull's distribution of shape 2, which has this scale at a hazard ratio of 1.
RECURRENCE_SCALE_MONTHS = 330


@dataclass(frozen=True)
class Effects:
    """The effects that are planted in the tissue. Those of age and score are linear between the two given ends."""

    lymphocyte_share_by_group: dict[str, float]
    periductal_share_by_group: dict[str, float]
    nuclear_diameter_um_by_grade: dict[int, float]
    nuclear_log_diameter_sd_by_grade: dict[int, float]
    acini_by_age: dict[int, float]
    orientation_sd_degrees_by_score: dict[int, float]
    ihc_shares_by_compartment: dict[str, dict[str, float]]
    hazard_ratio_by_group: dict[str, float]
    """Of recurrence. On a slide, the group `adjacent` shows as a field of invasive nests."""
    hazard_ratio_by_grade: dict[int, float]


PLANTED = Effects(
    lymphocyte_share_by_group={"pure": 0.28, "adjacent": 0.18},
    periductal_share_by_group={"pure": 0.10, "adjacent": 0.75},
    nuclear_diameter_um_by_grade={1: 6.6, 2: 8.2, 3: 10.4},
    nuclear_log_diameter_sd_by_grade={1: 0.05, 2: 0.11, 3: 0.19},
    acini_by_age={35: 48, 80: 6},
    orientation_sd_degrees_by_score={5: 8, 85: 50},
    ihc_shares_by_compartment={
        "periductal": dict(zip(IHC_SUBTYPES, (0.35, 0.20, 0.30, 0.15), strict=True)),
        "invasive": dict(zip(IHC_SUBTYPES, (0.30, 0.45, 0.10, 0.15), strict=True)),
        "stroma": dict(zip(IHC_SUBTYPES, (0.40, 0.25, 0.10, 0.25), strict=True)),
    },
    # Far stronger than in life, so that a model can learn them from the 16 patients of a fold.
    hazard_ratio_by_group={"pure": 1, "adjacent": 30},
    hazard_ratio_by_grade={1: 1, 2: 3, 3: 9},
)


@dataclass(frozen=True)
class Patient:
    """A synthetic patient: their clinical variables, and the values that their slides are drawn with."""

    id: str
    site: str
    group: str
    grade: int
    age: int
    score: int
    null_marker: float
    slides: int
    lymphocyte_share: float
    periductal_share: float
    months: float
    recurred: bool

    @property
    def acini_per_lobule(self) -> float:
        return _interpolate(PLANTED.acini_by_age, self.age)

    @property
    def orientation_sd_degrees(self) -> float:
        return _interpolate(PLANTED.orientation_sd_degrees_by_score, self.score)

    def clinical_row(self) -> dict[str, object]:
        """The patient's row of patients.csv."""
        return {
            "patient_id": self.id,
            "site": self.site,
            "group": self.group,
            "age": self.age,
            "grade": self.grade,
            "score": self.score,
            "risk": "low" if self.score < 39 else "intermediate" if self.score < 55 else "high",
            "null_marker": self.null_marker,
            "months": self.months,
            "recurrence": "yes" if self.recurred else "no",
            "synthetic": "true",
        }


def draw_patient(seed: int, index: int) -> Patient:
    """The patient at position `index` of the cohort. It doesn't depend on how many patients there are."""
    block, place = divmod(index, len(BLOCK))
    age, score, null, luck = _unconfounded(np.random.default_rng([seed, 0, block]), 4)[place]
    rng = np.random.default_rng([seed, 1, index])
    group, grade = GROUPS[BLOCK[place, 1]], int(BLOCK[place, 2])
    hazard_ratio = PLANTED.hazard_ratio_by_group[group] * PLANTED.hazard_ratio_by_grade[grade]
    recurrence = RECURRENCE_SCALE_MONTHS * float(np.sqrt(-np.log1p(-luck) / hazard_ratio))
    follow_up = np.random.default_rng([seed, 9, index]).uniform(*FOLLOW_UP_MONTHS)
    return Patient(
        id=f"P{index + 1:03}",
        site=SITES[BLOCK[place, 0]],
        group=group,
        grade=grade,
        age=_at_fraction(PLANTED.acini_by_age, age),
        score=_at_fraction(PLANTED.orientation_sd_degrees_by_score, score),
        null_marker=round(float(10 * null), 2),
        slides=2 if place in PLACES_WITH_TWO_SLIDES else 1,
        lymphocyte_share=PLANTED.lymphocyte_share_by_group[group] * rng.lognormal(0, 0.15),
        periductal_share=PLANTED.periductal_share_by_group[group] + rng.uniform(-0.08, 0.08),
        months=round(min(recurrence, follow_up), 1),
        recurred=recurrence <= follow_up,
    )


def _unconfounded(rng: np.random.Generator, count: int) -> np.ndarray:
    """Columns spread over 0 to 1, ordered to correlate least with the block's factors and each other.

    Independent draws would correlate by chance in so small a cohort, and one effect would pass for another.
    """
    columns = BLOCK.astype(float)
    for _ in range(count):
        spread = (np.arange(len(BLOCK)) + rng.random(len(BLOCK))) / len(BLOCK)
        orders = rng.permuted(np.tile(spread, (2000, 1)), axis=1)
        covariance = orders @ ((columns - columns.mean(axis=0)) / columns.std(axis=0))
        columns = np.c_[columns, orders[np.abs(covariance).max(axis=1).argmin()]]
    return columns[:, -count:]


def _interpolate(ends: dict[int, float], value: int) -> float:
    return float(np.interp(value, list(ends), list(ends.values())))


def _at_fraction(ends: dict[int, float], fraction: float) -> int:
    low, high = ends
    return round(low + fraction * (high - low))

"""Simulated times to an event: how often intervals hold the truth, how often noise is called a finding, and speed.

python -m benchmarks.survival [coverage] [noise] [speed]
"""

import sys
import time

import numpy as np
import pandas as pd

from lobule.analyses.survival.hazards import OUT_OF_FOLD_INFLATION, cox_model, log_rank
from lobule.evaluation import Tallies, estimate
from lobule.evaluation.survival import survival_scorer, survival_tallies
from lobule.tabular.cox import RidgeCox

SCORER, FOLDS, COHORTS = survival_scorer(1.0), 3, 500


def cohort(size: int, effect: float, random: np.random.Generator) -> pd.DataFrame:
    """Exponential times whose log hazard is `effect` times the score. About half are censored."""
    risk = random.normal(size=size)
    event_time, end = random.exponential(2 * np.exp(-effect * risk)), random.uniform(0, 3, size)
    outcome = {"time": np.minimum(event_time, end), "event": event_time <= end}
    return pd.DataFrame(outcome | {"risk": risk, "probability": -np.expm1(-np.exp(risk) / 2)})


def tallies_of(rows: pd.DataFrame) -> Tallies:
    parts = (rows.iloc[fold::FOLDS] for fold in range(FOLDS))
    return Tallies.joined(
        [survival_tallies(str(n), own.index.astype(str), **own) for n, own in enumerate(parts)]
    )


def coverage(random: np.random.Generator) -> None:
    for effect in (0.0, 1.0):
        truth = {
            name: found[0]
            for name, found in SCORER.jointly(tallies_of(cohort(200_000, effect, random))).items()
        }
        for size in (24, 100, 500):
            found = [estimate(tallies_of(cohort(size, effect, random)), SCORER) for _ in range(COHORTS)]
            held = {
                name: np.mean(
                    [one[name].low <= value <= one[name].high for one in found if one[name].low is not None]
                )
                for name, value in truth.items()
            }
            print(
                f"effect {effect}, {size} patients:", *(f"{name} {share:.1%}" for name, share in held.items())
            )


def noise(random: np.random.Generator) -> None:
    for size in (24, 200):
        found = []
        for _ in range(COHORTS):
            rows = cohort(size, 0.0, random).assign(stratum=0)
            features, fold, score = random.normal(size=(size, 30)), np.arange(size) % FOLDS, np.zeros(size)
            for held_out in (fold == number for number in range(FOLDS)):
                model = RidgeCox(1000).fit(features[~held_out], rows.loc[~held_out, ["time", "event"]])
                score[held_out] = model.predict(features[held_out])
            by_fold, score = rows.assign(stratum=fold), pd.DataFrame({"score": score})
            found.append(
                {
                    "log-rank": log_rank(rows, rows["risk"] > 0),
                    "Cox": cox_model(rows, rows[["risk"]]).p,
                    "out-of-fold score, usual test": cox_model(by_fold, score).p,
                    "with twice the variance": cox_model(by_fold, score, OUT_OF_FOLD_INFLATION).p,
                }
            )
        p = pd.DataFrame(found)
        print(
            f"p < 0.05 for noise, {size} patients:", *(f"{name} {(p[name] < 0.05).mean():.1%};" for name in p)
        )


def speed(random: np.random.Generator) -> None:
    from lifelines import CoxPHFitter

    large, small = cohort(20_000, 1.0, random), cohort(550, 1.0, random)[["time", "event"]]
    tallies, features = tallies_of(large), pd.DataFrame(random.normal(size=(550, 1000)))
    for name, work in {
        "five metrics with intervals, 20,000 patients": lambda: estimate(tallies, SCORER),
        "RidgeCox, 550 by 1,000": lambda: RidgeCox().fit(features, small),
        "RidgeCox, 550 by 200": lambda: RidgeCox().fit(features.iloc[:, :200], small),
        "lifelines, 550 by 200, one penalty": lambda: CoxPHFitter(penalizer=1.0).fit(
            small.join(features.iloc[:, :200]), "time", "event"
        ),
    }.items():
        start = time.process_time()
        work()
        print(f"{name}: {time.process_time() - start:.2f} CPU s")


if __name__ == "__main__":
    for part in (coverage, noise, speed):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part(np.random.default_rng(0))

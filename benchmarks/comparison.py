"""How often `lobule compare` calls two recipes different, in simulated studies with training noise.

    python -m benchmarks.comparison [STUDIES]

Beside it is a permutation of patients alone, with one seed of each recipe. That test is about the two fitted models,
so it is right only where training adds no noise.
"""

import sys

import numpy as np

from lobule.evaluation.comparison import LEVEL, compare_models, compare_recipes
from tests.evaluation.training_noise import SCORER, Noise, two_recipes

# Patients, seeds, noise, and the second recipe's true gain in skill.
STUDIES = {
    "no training noise": (24, 3, Noise(seed=0), 0),
    "small cohort": (11, 3, Noise(), 0),
    "usual noise": (24, 3, Noise(), 0),
    "identical recipes": (24, 3, Noise(suits=0), 0),
    "noisy training": (60, 3, Noise(seed=0.3), 0),
    "five seeds": (60, 5, Noise(seed=0.3), 0),
    "planted, small": (24, 3, Noise(), 0.15),
    "planted": (24, 3, Noise(), 0.3),
    "planted, noisy": (60, 5, Noise(seed=0.3), 0.4),
}
METRICS = ("dice", "auc")


def main(repeats: int) -> None:
    print(f"Share of {repeats} studies with p <= {LEVEL}, for {' and '.join(METRICS)}")
    print(f"{'':20}{'patients':>9}{'seeds':>6}{'Dice gain':>10}{'recipes':>16}{'patients alone':>16}")
    for number, (name, (patients, seeds, noise, gain)) in enumerate(STUDIES.items()):
        random, rejected, gains = np.random.default_rng(number), [], []
        for _ in range(repeats):
            first, second = two_recipes(random, patients, seeds, noise, gain)
            tests = compare_recipes(first, second, SCORER), compare_models(first[0], second[0], SCORER)
            rejected.append([[test[metric].p <= LEVEL for metric in METRICS] for test in tests])
            gains.append(tests[0]["dice"].change.value)
        shares = "".join(f"{dice:9.1%}{auc:7.1%}" for dice, auc in np.mean(rejected, axis=0))
        print(f"{name:20}{patients:9}{seeds:6}{np.mean(gains):10.3f}{shares}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)

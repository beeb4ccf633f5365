"""Wall time of the demo's cross-validation with its folds at once, and in turn.

python benchmarks/launchers.py [OVERRIDES...]    # in a study, on an idle machine
"""

import subprocess
import sys
import time
from tempfile import TemporaryDirectory

LOBULE = [sys.executable, "-m", "lobule"]


def seconds(*overrides: str) -> float:
    with TemporaryDirectory() as out:
        start = time.perf_counter()
        subprocess.run([*LOBULE, "train", *overrides, f"out={out}"], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


if __name__ == "__main__":
    given = sys.argv[1:]
    # Draws the demo, cuts its tiles and makes MLflow's tables, which neither side should pay for.
    seconds(*given, "steps=1")
    in_turn, at_once = seconds(*given, "launcher.jobs=1"), seconds(*given)
    print(f"in turn {in_turn:.0f} s, at once {at_once:.0f} s: {in_turn / at_once:.2f} times as fast")

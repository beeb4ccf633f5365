"""Wall time until `lobule train` has the Dice of monai_baseline.py on TNBC, as whole processes on idle cores.

python benchmarks/time_to_result.py DIR [BASELINE_STEPS]

Lobule gets a quarter, a half and then all of the baseline's steps, each time in a new study with no tiles.
The baseline also runs for half its steps, to show what it would lose by stopping sooner.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

LOBULE = sys.executable, "-m", "lobule"


def timed(folder: str, *command: object) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), cwd=folder, check=True, text=True, stdout=subprocess.PIPE)
    return time.perf_counter() - start, done.stdout


def baseline(data: Path, steps: int) -> tuple[float, float]:
    with TemporaryDirectory() as study:
        timed(study, *LOBULE, "import", "source=tnbc", f"path={data}")
        timed(study, *LOBULE, "split", "data=tnbc", "out=folds")
        script = Path(__file__).resolve().with_name("monai_baseline.py")
        seconds, printed = timed(study, sys.executable, script, data, "folds/splits.csv", steps)
    return seconds, float(printed.split()[-1])


def lobule(data: Path, steps: int) -> tuple[float, float]:
    with TemporaryDirectory() as study:
        importing, _ = timed(study, *LOBULE, "import", "source=tnbc", f"path={data}")
        training, _ = timed(study, *LOBULE, "train", "model=unet", "data=tnbc", f"steps={steps}", "out=run")
        return importing + training, json.loads(Path(study, "run/metrics.json").read_text())["dice"]["value"]


def main(data: Path, steps: int) -> None:
    for peer_steps in (steps // 2, steps):
        peer_seconds, peer_dice = baseline(data, peer_steps)
        print(f"MONAI, {peer_steps} steps: Dice {peer_dice:.4f} in {peer_seconds:.0f} s", flush=True)
    for share in (4, 2, 1):
        seconds, dice = lobule(data, steps // share)
        print(
            f"Lobule, {steps // share} steps: Dice {dice:.4f} in {seconds:.0f} s, "
            f"{peer_seconds / seconds:.2f} times as fast",
            flush=True,
        )
        if dice >= peer_dice:
            break


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), int(sys.argv[2]) if sys.argv[2:] else 700)

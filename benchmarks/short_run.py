"""The time around the training steps: IM-Net on TNBC for a few steps, beside another version of Lobule.

python benchmarks/short_run.py TNBC_DIR OTHER_CHECKOUT [STEPS] [REPEATS]

Each run is a whole command in a new study, with no tiles and no MLflow database. The two versions take turns.
"""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory


def timed_run(checkout: Path, data: Path, steps: int) -> tuple[float, float]:
    """The command's seconds by the clock, and on the CPU."""
    with TemporaryDirectory() as study:
        variables = os.environ | {"PYTHONPATH": str(checkout / "src"), "XDG_STATE_HOME": f"{study}/.state"}

        def lobule(*arguments: str) -> None:
            command = [sys.executable, "-m", "lobule", *arguments]
            subprocess.run(command, cwd=study, env=variables, check=True, stdout=subprocess.DEVNULL)

        lobule("import", "source=tnbc", f"path={data}")
        start, used = time.perf_counter(), cpu_seconds()
        lobule("train", "model=imnet", "data=tnbc", f"steps={steps}")
        return time.perf_counter() - start, cpu_seconds() - used


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main(data: Path, other: Path, steps: int = 10, repeats: int = 3) -> None:
    checkouts = {"other": other, "this": Path(__file__).resolve().parents[1]}
    turns = [{name: timed_run(path, data, steps) for name, path in checkouts.items()} for _ in range(repeats)]
    clock = {name: median(turn[name][0] for turn in turns) for name in checkouts}
    for name in checkouts:
        each = ", ".join(f"{turn[name][0]:.1f}" for turn in turns)
        print(f"{name:6}{clock[name]:.1f} s ({each}); {median(turn[name][1] for turn in turns):.1f} CPU s")
    print(f"This version takes {clock['this'] / clock['other']:.2f} of the other's time.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), *map(int, sys.argv[3:]))

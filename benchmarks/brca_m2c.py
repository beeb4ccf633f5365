"""Cells of BRCA-M2C, holding out every fifth patient in sorted order, from the first.

python benchmarks/brca_m2c.py DIR [key=value ...]         cellnet
python benchmarks/brca_m2c.py DIR chain [key=value ...]   drdin finds the cells, and sccnn classifies them
"""

import sys
import time
from pathlib import Path

import pandas as pd

from lobule import api
from lobule.cohort.manifest import read_manifest, write_manifest
from lobule.tables import write_table


def main() -> None:
    folder, *overrides = sys.argv[1:]
    start = time.perf_counter()
    manifest = api.import_cohort(source="brca_m2c", path=Path(folder))
    cohort, fifths = read_manifest(manifest), manifest.with_name("fifths.csv")
    patients = sorted(cohort.patients)
    write_table(fifths, pd.DataFrame({"patient_id": patients, "fold": [n % 5 for n in range(len(patients))]}))
    shared = "data=brca_m2c", f"splits={fifths}", "only_fold=0"
    if overrides[:1] == ["chain"]:
        runs = [api.train(f"model={name}", *shared, *overrides[1:]) for name in ("drdin", "sccnn")]
        write_manifest(held_out := manifest.with_name("fifth.csv"), cohort.only(patients[::5]).entries)
        api.evaluate(data="brca_m2c", predictions=api.predict(run=runs, cohort=held_out), task="points")
    else:
        api.train("model=cellnet", *shared, *overrides)
    print(f"{(time.perf_counter() - start) / 60:.1f} minutes")


if __name__ == "__main__":
    main()

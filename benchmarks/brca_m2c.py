"""`cellnet` on BRCA-M2C, holding out every fifth patient in sorted order, from the first.

python benchmarks/brca_m2c.py DIR [key=value ...]
"""

import sys
import time
from pathlib import Path

import pandas as pd

from lobule import api
from lobule.cohort.manifest import read_manifest
from lobule.tables import write_table


def main() -> None:
    folder, *overrides = sys.argv[1:]
    start = time.perf_counter()
    manifest = api.import_cohort(source="brca_m2c", path=Path(folder))
    patients = sorted(read_manifest(manifest).patients)
    fifths = manifest.with_name("fifths.csv")
    write_table(fifths, pd.DataFrame({"patient_id": patients, "fold": [n % 5 for n in range(len(patients))]}))
    api.train("model=cellnet", "data=brca_m2c", f"splits={fifths}", "only_fold=0", *overrides)
    print(f"{(time.perf_counter() - start) / 60:.1f} minutes")


if __name__ == "__main__":
    main()

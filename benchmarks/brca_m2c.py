"""Cells of BRCA-M2C.

python benchmarks/brca_m2c.py DIR PART [key=value ...]

These parts hold out every fifth patient in sorted order, from the first:
  best      experiment=brca_m2c_best, without its final model
  cellnet   model=cellnet
  chain     drdin finds the cells, and sccnn classifies them
This one holds out each site in turn:
  sites     cellnet without stain augmentation, and with it
"""

import sys
import time
from pathlib import Path

import pandas as pd

from lobule import api
from lobule.cohort.manifest import read_manifest, write_manifest
from lobule.tables import write_table


def on_fifth(manifest: Path, *overrides: str) -> Path:
    patients, fifths = sorted(read_manifest(manifest).patients), manifest.with_name("fifths.csv")
    write_table(fifths, pd.DataFrame({"patient_id": patients, "fold": [n % 5 for n in range(len(patients))]}))
    return api.train("data=brca_m2c", f"splits={fifths}", "only_fold=0", *overrides)


def best(manifest: Path, *overrides: str) -> None:
    on_fifth(manifest, "experiment=brca_m2c_best", "final=false", *overrides)


def cellnet(manifest: Path, *overrides: str) -> None:
    on_fifth(manifest, "model=cellnet", *overrides)


def chain(manifest: Path, *overrides: str) -> None:
    runs = [on_fifth(manifest, f"model={name}", *overrides) for name in ("drdin", "sccnn")]
    cohort, held_out = read_manifest(manifest), manifest.with_name("fifth.csv")
    write_manifest(held_out, cohort.only(sorted(cohort.patients)[::5]).entries)
    api.evaluate(data="brca_m2c", predictions=api.predict(run=runs, cohort=held_out), task="points")


def sites(_: Path, *overrides: str) -> None:
    shared = "data=brca_m2c", "model=cellnet", "split_by=site", *overrides
    api.compare(runs=[api.train(*shared, "augment.stain=0", out="plain"), api.train(*shared, out="stained")])


if __name__ == "__main__":
    folder, part, *given = sys.argv[1:]
    start = time.perf_counter()
    imported = api.import_cohort(source="brca_m2c", path=Path(folder))
    {"best": best, "cellnet": cellnet, "chain": chain, "sites": sites}[part](imported, *given)
    print(f"{(time.perf_counter() - start) / 60:.1f} minutes")

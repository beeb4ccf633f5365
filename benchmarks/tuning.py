"""Tuning a very small U-Net on one image of each TNBC patient. Pruning takes 17 CPU minutes, and nesting 7.

python benchmarks/tuning.py pruning DIR [key=value ...]   30 trials with and without pruning, over three seeds
python benchmarks/tuning.py nested DIR [key=value ...]    nested tuning against the defaults, over three seeds

Run it in an empty folder, which becomes the study. Settings after DIR replace the sizes below.
"""

import sys
from pathlib import Path

import pandas as pd

from lobule import api
from lobule.tables import read_table, write_table

SEEDS = (0, 1, 2)
SMALL = (
    "data=tnbc",
    "model=unet",
    "model.network.width=4",
    "folds=2",
    "scale=1",
    "patch=64",
    "batch_size=4",
    "steps=80",
)


def first_images(folder: Path) -> str:
    manifest = api.import_cohort(source="tnbc", path=folder)
    write_table(
        path := manifest.with_name("first.csv"), read_table(manifest).frame.drop_duplicates("patient_id")
    )
    return f"cohort={path}"


def pruning(settings: list[str]) -> None:
    rows = []
    for seed in SEEDS:
        for prune in (False, True):
            trials = pd.read_csv(api.tune("trials=30", *settings, seed=seed, prune=prune) / "trials.csv")
            scores = trials["optimistic_dice"]
            rows.append((seed, prune, scores[0], scores.max(), scores.count(), trials["steps"].sum()))
    table = pd.DataFrame(rows, columns=["seed", "prune", "defaults", "best", "complete", "steps"])
    print(table.round(3).to_string(index=False))
    pruned, whole = (table[table["prune"] == prune].set_index("seed") for prune in (True, False))
    lead = pruned["best"] - whole["best"]
    print(
        f"Best Dice (optimistic), pruned less unpruned: {lead.mean():+.3f}, standard error {lead.sem():.3f}"
    )
    print(
        f"Deviation between seeds: {whole['best'].std():.3f} unpruned, {whole['defaults'].std():.3f} defaults"
    )
    print(f"Steps with pruning: {pruned['steps'].sum() / whole['steps'].sum():.0%} (target: 50% or fewer)")


def nested(settings: list[str]) -> None:
    of_training = [text for text in settings if not text.startswith("trials=")]
    runs = [api.train(*of_training, seed=seed) for seed in SEEDS]
    runs += [api.tune("trials=8", *settings, seed=seed, nested=True) for seed in SEEDS]
    api.compare(runs=runs)


if __name__ == "__main__":
    part, folder, *overrides = sys.argv[1:]
    # One worker, so that the same seed gives the same search.
    common = [*SMALL, first_images(Path(folder)), "launcher.jobs=1", *overrides]
    {"pruning": pruning, "nested": nested}[part](common)

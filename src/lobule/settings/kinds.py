"""The kinds of value that settings take."""

from enum import StrEnum
from typing import Annotated

# Networks halve an image up to five times.
PATCH_MULTIPLE = 32

# Taken as typed: Hydra can't parse `Müller/c.csv` or `data (1)/c.csv`, and would read `007` as a number.
FileName = Annotated[str, "as typed"]

Unmarked = StrEnum("Unmarked", ["background", "unknown"])
Masks = StrEnum("Masks", ["auto", "binary", "index", "colour", "instance", "inverted", "per_class"])
SplitBy = StrEnum("SplitBy", ["kfold", "site", "patient"])
Device = StrEnum("Device", ["auto", "cpu", "cuda"])
Consensus = StrEnum("Consensus", ["median", "mean"])
Side = StrEnum("Side", ["train", "test"])
Sides = StrEnum("Sides", ["train", "test", "all"])
Boundary = StrEnum("Boundary", ["gaps", "edges"])
LabelKind = StrEnum("LabelKind", ["images", "areas", "points"])
Optimizer = StrEnum("Optimizer", ["adamw", "muon", "sgd", "adagrad"])
FoldChoice = StrEnum("FoldChoice", ["best", "ensemble", "one", "any"])

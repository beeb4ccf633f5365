"""Levels of involution: the readers' consensus for each lobule, and the random forest that learns it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import yaml

from lobule.analyses.findings import Excluded
from lobule.analyses.involution.lobules import IDS
from lobule.analyses.slides import OpenCohort
from lobule.cohort.identifiers import match_key
from lobule.cohort.own_split import TEST
from lobule.cohort.readers import read_readers
from lobule.errors import UserError, listed
from lobule.evaluation.readers import MISSING, consensus
from lobule.settings import Consensus
from lobule.study import shipped, study_root
from lobule.tabular.model import TabularCard, TabularModel, build_estimator

LEVELS, UNGRADABLE = [str(level) for level in range(6)], "ungradable"
FOREST_FILE = "model/involution_forest.yaml"


class LobuleLevels(NamedTuple):
    """The lobules that can be graded, and the readers' levels for them."""

    lobules: pd.DataFrame
    """The lobules that no reader found ungradable. Those that were read have the consensus as `level`."""
    reads: pd.DataFrame
    """A row per read of those lobules, with their ids, `reader` and `label`."""


def with_levels(lobules: pd.DataFrame, path: str, cohort: OpenCohort) -> LobuleLevels:
    """Join the readers' table at `path` to the lobules. What is left out is added to `cohort.excluded`."""
    reads = _reads(path)
    rows = {_key(*ids): row for row, *ids in lobules[IDS[1:]].itertuples()}
    reads["lobule"] = [rows.get(_key(*ids), MISSING) for ids in reads[IDS[1:]].itertuples(index=False)]
    if (reads["lobule"] == MISSING).all():
        raise UserError(
            f"{path}: no read is of a measured lobule. Its object_id has {listed(reads['object_id'].unique(), 3)}; "
            f"the lobules are {listed(lobules['object_id'], 3)}. Give the regions that were read as `regions`."
        )
    cohort.excluded += _unmatched(reads[reads["lobule"] == MISSING], cohort)
    reads = reads[reads["lobule"] != MISSING]
    refused = reads[reads["label"] == UNGRADABLE].groupby("lobule")["reader"].agg(listed)
    for (patient, slide, name), readers in zip(
        lobules.loc[refused.index, IDS].to_numpy(), refused, strict=True
    ):
        cohort.excluded.append(Excluded(patient, slide, f"lobule {name}: {UNGRADABLE} to {readers}"))
    reads = reads[~reads["lobule"].isin(refused.index)]
    if reads.empty:
        raise UserError(
            f"{path}: every lobule that was read is {UNGRADABLE} to somebody. Leave `readers` out."
        )
    wide = reads.pivot(index="lobule", columns="reader", values="label").astype(float).fillna(MISSING)
    agreed = pd.Series(consensus(wide.to_numpy(int), len(LEVELS), Consensus.mean), wide.index, "Int64")
    kept = lobules.drop(refused.index).assign(level=agreed)
    return LobuleLevels(kept, reads[["lobule", "reader", "label"]].join(lobules[IDS], on="lobule"))


def forest_levels(
    lobules: pd.DataFrame, training: pd.DataFrame, features: list[str], folds: Mapping[str, str], seed: int
) -> pd.Series:
    """Predict each lobule's level with a forest that saw no patient of its fold, and no sealed patient.

    Args:
        lobules: The lobules to predict.
        training: The lobules to learn from, with their consensus `level`.
        features: The measures that the forest uses.
        folds: Each patient's fold.
        seed: The forest's random seed.
    """
    own = study_root() / "conf" / FOREST_FILE
    description = yaml.safe_load((own if own.is_file() else shipped("conf") / FOREST_FILE).read_bytes())
    forest = build_estimator(description["model"]["network"], seed)
    card = TabularCard("involution_forest", "level", features, LEVELS)
    training = training[training["level"].notna()]
    levels = pd.Series(pd.NA, lobules.index, "Int64")
    for fold, held_out in lobules.groupby(lobules["patient_id"].map(folds)):
        rows = training[~training["patient_id"].map(folds).isin([fold, TEST])]
        if len(rows):
            model = TabularModel.fit(card, forest, rows, rows["level"].to_numpy(int))
            levels[held_out.index] = np.argmax(model.probabilities(held_out), axis=1)
    return levels


def _key(slide: str, name: str) -> tuple[str, str]:
    return match_key(slide), match_key(name)


def _reads(path: str) -> pd.DataFrame:
    reads = read_readers(path)
    reads["label"] = reads["label"].map(match_key)
    if len(wrong := reads[~reads["label"].isin([*LEVELS, UNGRADABLE])]):
        raise UserError(
            f"{path}, row {listed(sorted(set(wrong['row'])))}: {listed(wrong['label'].unique())} is not a level. "
            f"Write 0 to 5 or {UNGRADABLE}, or leave the cell blank."
        )
    return reads


def _unmatched(reads: pd.DataFrame, cohort: OpenCohort) -> list[Excluded]:
    """The reads that match no measured lobule.

    Slides that weren't opened are skipped: they are listed already, and a sealed patient's reads must not be shown.
    """
    patients = {match_key(entry.slide_id): entry.patient_id for entry in cohort.entries}
    unopened = {match_key(entry.slide_id) for entry in cohort.inventory.cohort.entries} - patients.keys()
    return [
        Excluded(
            patients.get(match_key(slide), ""), slide, f"lobule {name}: read, but not among those measured"
        )
        for slide, name in reads[IDS[1:]].drop_duplicates().to_numpy()
        if match_key(slide) not in unopened
    ]

"""How well readers agree, and where a model stands among them."""

import re
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from lobule.cohort.identifiers import match_key
from lobule.cohort.readers import read_readers
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.evaluation import Estimate, Tallies, estimate
from lobule.evaluation.files import write_metrics
from lobule.evaluation.readers import MISSING, WEIGHTINGS, consensus, reader_counts, reader_scorer
from lobule.report.page import write_page
from lobule.settings import AnalyseSettings
from lobule.tables import write_table

TABLES = ("consensus.csv", "by_reader.csv", "by_pair.csv")
MOST_READERS, MOST_LABELS, MOST_COUNTS = 50, 30, 2e8


def run(settings: AnalyseSettings, out: Path) -> None:
    long = read_readers(settings.table, by_row=True)
    _refuse_other_columns(long, settings.table)
    labels, ordered = _labels(long["label"], settings)
    position = {match_key(label): index for index, label in enumerate(labels)}
    long["index"] = long["label"].map(match_key).map(position)
    wide = long.pivot(index=["patient_id", "slide_id", "object_id"], columns="reader", values="index")
    names = sorted(wide.columns, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))
    reads = wide[names].fillna(MISSING).to_numpy(int)
    voters = np.array([match_key(name) != match_key(settings.model or "") for name in names])
    if settings.model and voters.all():
        raise UserError(
            f"model: {settings.table} has no reader '{settings.model}'. Choose from: {listed(names)}."
        )
    patient_of_case, patients = pd.factorize(wide.index.get_level_values("patient_id"))
    _check_size(settings.table, len(patients), len(names), len(labels))

    rule = settings.consensus if ordered else None
    counts = reader_counts(reads, patient_of_case, len(labels), voters, rule)
    tallies = Tallies(patients.to_numpy(str), np.zeros(len(patients)), counts)
    metrics = estimate(tallies, reader_scorer(names, voters, ordered))

    agreed = [
        labels[index] if index != MISSING else "" for index in consensus(reads[:, voters], len(labels), rule)
    ]
    write_table(out / "consensus.csv", wide.index.to_frame(index=False).assign(consensus=agreed))
    weightings = [name for name in WEIGHTINGS if name in metrics]
    for file, compared in (
        ("by_reader", names),
        ("by_pair", [f"{a} v {b}" for a, b in combinations(names, 2)]),
    ):
        rows = [(who, name, *metrics[f"{name}/{who}"]) for who in compared for name in weightings]
        write_table(
            out / f"{file}.csv",
            pd.DataFrame(rows, columns=[file.removeprefix("by_"), "metric", *Estimate._fields]),
        )
    facts = {
        "cases": len(reads),
        "patients": len(patients),
        "missing": int((reads == MISSING).sum()),
        "labels": labels,
    }
    write_page(
        out / "report.html",
        "agreement.html",
        title="Agreement between readers",
        synthetic=False,
        metrics=metrics,
        readers=names,
        models=[name for name, votes in zip(names, voters, strict=True) if not votes],
        weightings=weightings,
        rule=rule,
        **facts,
    )
    write_metrics(out / "metrics.json", metrics)
    say(f"Readers {listed(names)}; {len(reads)} cases, {len(patients)} patients; labels {listed(labels)}")
    for name in ("kappa_fleiss", *weightings):
        say(f"{name:16}{metrics[name].text}")


def _refuse_other_columns(long: pd.DataFrame, table: str) -> None:
    """A row number or a diagnosis among the readers would drag every kappa down."""
    unshared = long.groupby("label")["reader"].transform("nunique") == 1
    shares = unshared.groupby(long["reader"]).mean()
    if len(shares) > 1 and (odd := list(shares.index[shares > 0.5])):
        raise UserError(
            f"{table}: most labels of {listed(odd)} are used by no other reader. Remove a column that isn't a "
            "reader's, name it object_id if it numbers the cases, or have all use the same labels."
        )


def _labels(given: pd.Series, settings: AnalyseSettings) -> tuple[list[str], bool]:
    """The labels, and whether they have an order. Whole numbers keep their spacing: 1 is two steps from 3."""
    found = sorted(given.unique())
    if settings.order:
        if unknown := [label for label in found if match_key(label) not in map(match_key, settings.order)]:
            raise UserError(
                f"order: {settings.table} also has the label {listed(unknown)}. List every label."
            )
        return list(settings.order), True
    numbered = given.str.fullmatch(r"0|[1-9]\d?")
    if numbered.all():
        numbers = list(map(int, found))
        return [str(number) for number in range(min(numbers), max(numbers) + 1)], True
    if numbered.any():
        raise UserError(
            f"{settings.table} mixes numbers with {listed(given[~numbered].unique())}. Leave a read that wasn't "
            "made empty, or list all labels as order=[...]."
        )
    return found, False


def _check_size(table: str, patients: int, readers: int, labels: int) -> None:
    if not 2 <= readers <= MOST_READERS or labels > MOST_LABELS:
        raise UserError(
            f"{table} has {readers} readers and {labels} labels; agreement takes 2 to {MOST_READERS} readers and "
            f"up to {MOST_LABELS} labels. Remove columns that aren't readers."
        )
    if patients * (readers * labels) ** 2 > MOST_COUNTS:
        raise UserError(
            f"{table}: patients × (readers × labels)² is over {MOST_COUNTS:,.0f}. Analyse fewer readers at once."
        )

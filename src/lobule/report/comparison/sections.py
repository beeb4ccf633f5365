"""A comparison in tables, figures and pictures."""

import shlex
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from lobule.cohort.identifiers import match_key
from lobule.evaluation.comparison import LEVEL
from lobule.evaluation.comparison_runs import ScoredRun, differing
from lobule.report.comparison.outcome import Comparison
from lobule.report.comparison.wording import comparison_methods
from lobule.report.document import Section
from lobule.report.forest import forest
from lobule.report.glossary import Glossary

MOST_PATIENTS_SHOWN, MOST_PATIENTS_PICTURED = 5, 4


def comparison_sections(comparison: Comparison) -> list[Section]:
    sources = ",".join(run.source for run in comparison.runs)
    command = ["lobule", "compare", f"runs=[{sources}]", f"metric={comparison.main['metric'].iloc[0]}"]
    return [
        _differences(comparison),
        _patients(comparison),
        _settings(comparison.runs),
        _left_out(comparison.left_out),
        Section("Methods", comparison_methods(comparison)),
        Section("How to reproduce it", code=shlex.join(command)),
        Section(
            "Each patient", shown={"patients": _readable(comparison.patients, comparison.words)}, folded=True
        ),
    ]


def _settings(runs: list[ScoredRun]) -> Section:
    keys = differing([run.settings for run in runs])
    table = pd.DataFrame(
        [(key, *(str(run.settings.get(key, "")) for run in runs)) for key in keys],
        columns=["setting", *(run.name for run in runs)],
    )
    text = "" if keys else "None."
    if "split_hash" in keys:
        text = "The runs have different folds, so patients were predicted by models with different training sets."
    return Section("Settings that differ", text, {"settings": table})


def _left_out(reasons: dict[str, str]) -> Section:
    text = "Only patients whom every run scored against the same annotations are paired."
    if not reasons:
        text += " Here that is all of them."
    table = pd.DataFrame(reasons.items(), columns=["patient_id", "reason"])
    return Section("Patients left out", text, {"excluded": table})


def _differences(comparison: Comparison) -> Section:
    table, main, words = comparison.table, comparison.main, comparison.words
    title = words.title(main["metric"].iloc[0])
    rows = [
        (
            words.title(row["metric"]),
            row["verdict"],
            _values(row),
            _change(row),
            "" if np.isnan(row["p_holm"]) else f"{row['p_holm']:.2g}",
        )
        for row in table.to_dict("records")
    ]
    shown = pd.DataFrame(
        rows, columns=["Metric", "Verdict", "Values", "Change (95% interval)", "Corrected p"]
    )
    drawn = main.rename(columns={"difference": "value"})
    return Section(
        "Differences",
        f"A change is the second less the first. {title} is the main metric, and the others are supporting evidence. "
        f"A verdict needs a corrected p of {LEVEL} or less. Within noise doesn't mean equal: the interval shows "
        "how large a difference could still be there.",
        {"comparison": table},
        {"differences": forest(_pairs(main), drawn, 0, f"Change in {title}")},
        shown={"comparison": _with_pairs(shown, table)},
    )


def _patients(comparison: Comparison) -> Section:
    table, title = comparison.patients, comparison.words.title(comparison.patients["metric"].iloc[0])
    top = (
        table[table["difference"].abs() > 0]
        .groupby(["first", "second"], sort=False)
        .head(MOST_PATIENTS_SHOWN)
    )
    first, second = comparison.pairs[0]
    pictures: list[tuple[str, np.ndarray]] = []
    for patient in top["patient_id"][(top["first"] == first.name) & (top["second"] == second.name)]:
        paths = [side.runs[0].overlays.get(match_key(patient)) for side in (first, second)]
        if paths[0] and paths[1] and len(pictures) < MOST_PATIENTS_PICTURED:
            left, right = (np.array(Image.open(path)) for path in (paths[0], paths[1]))
            if left.shape == right.shape:
                caption = f"Patient {patient}: {first.runs[0].name} on the left, {second.runs[0].name} on the right."
                pictures.append((caption, np.hstack([left, np.full_like(left[:, :8], 255), right])))
    legend = comparison.runs[0].legend if pictures else ""
    return Section(
        "Patients on whom they differ most",
        f"No patient's {title} differs." if top.empty else legend,
        {"patients": table},
        pictures=pictures,
        shown={"patients": _readable(top, comparison.words)},
    )


def _readable(patients: pd.DataFrame, words: Glossary) -> pd.DataFrame:
    rows = [
        (row["patient_id"], _values(row), _signed(row["difference"])) for row in patients.to_dict("records")
    ]
    title = "".join(map(words.title, patients["metric"].unique()))
    return _with_pairs(pd.DataFrame(rows, columns=["Patient", title, "Change"]), patients)


def _pairs(table: pd.DataFrame) -> list[str]:
    return [f"{first} → {second}" for first, second in table[["first", "second"]].to_numpy()]


def _with_pairs(shown: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Where there is only one pair, the title has named it."""
    if len(set(pairs := _pairs(table))) > 1:
        shown.insert(0, "First → second", pairs)
    return shown


def _values(row: dict[Any, Any]) -> str:
    return f"{row['first_value']:.3f} → {row['second_value']:.3f}".replace("nan", "undefined")


def _change(row: dict[Any, Any]) -> str:
    interval = "" if np.isnan(row["low"]) else f" ({row['low']:+.3f} to {row['high']:+.3f})"
    return _signed(row["difference"]) + interval


def _signed(change: float) -> str:
    return "" if np.isnan(change) else f"{change:+.3f}"

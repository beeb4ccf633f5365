"""Agreement between readers, from a table with a row per read. Grading and involution use it too."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lobule.annotations.classes import reading_order
from lobule.cohort.identifiers import match_key
from lobule.errors import UserError, listed
from lobule.evaluation import Counts, Estimate, Scorer, Tallies, estimate
from lobule.evaluation.metrics import kappa
from lobule.evaluation.readers import MISSING, WEIGHTINGS, consensus, reader_counts, reader_scorer
from lobule.report.document import Section, new_figure
from lobule.report.glossary import FEWEST_PATIENTS, too_few, with_interval
from lobule.settings import Consensus

CASE = ["patient_id", "slide_id", "object_id"]
MOST_READERS, MOST_LABELS, MOST_COUNTS = 50, 30, 2e8
MOST_MATRICES = 12
MOST_LABELS_WITH_COUNTS = 8
MATRIX_INCHES = 2.8
AGAINST_OTHERS = "against the others' consensus"
KAPPA_TITLES = {
    "kappa": "Unweighted kappa",
    "kappa_linear": "Linear kappa",
    "kappa_quadratic": "Quadratic kappa",
    "kappa_fleiss": "Fleiss' kappa",
}


@dataclass(frozen=True)
class Agreement:
    """The kappas between several readers, and the reads that they were computed from.

    `reads` has a row per case and a column per reader, and holds an index into `labels`, or MISSING. `rule` settles
    ties in the consensus, and is None for labels that have no order.
    """

    metrics: dict[str, Estimate]
    cases: pd.DataFrame
    reads: np.ndarray
    readers: list[str]
    labels: list[str]
    model: str | None
    rule: Consensus | None
    confusions: dict[str, np.ndarray]
    """Summed over patients: "pairs" in the order of `pairs`, and "others" for `readers` and then `stand_ins`."""
    stand_ins: list[str]
    """Names such as "AI for A": the model on A's cases, against the consensus that A is compared with."""

    @property
    def pairs(self) -> list[tuple[str, str]]:
        return list(combinations(self.readers, 2))

    @property
    def weightings(self) -> list[str]:
        return [name for name in WEIGHTINGS if name in self.metrics]

    @property
    def consensus(self) -> pd.DataFrame:
        """A row per case, with the human readers' `consensus`, or "" where they have none."""
        people = [name != self.model for name in self.readers]
        agreed = consensus(self.reads[:, people], len(self.labels), self.rule)
        return self.cases.assign(consensus=np.array([*self.labels, ""])[agreed])

    def finding(self, metric: str, cases: str) -> str:
        """One kind of kappa as the sentence that opens a report. `cases` says what was read."""
        people, model, gap = (self.metrics.get(metric + end) for end in ("", "_model", "_model_less_people"))
        kind = f"{metric.removeprefix('kappa').lstrip('_')} kappa".strip()
        shown = next((each for each in (model, people) if each and each.value is not None), None)
        if (patients := self.cases["patient_id"].nunique()) < FEWEST_PATIENTS:
            return too_few(patients, f"how well the readers agree on {cases}")
        if shown is None:
            return f"Agreement on {cases} is undefined, since no two readers gave varied labels to the same cases."
        if shown is people:
            return f"The readers agree on {cases} with a {kind} of {with_interval(shown)}."
        if gap is None or gap.low is None or gap.high is None or people is None:
            return f"The {self.model} agrees with the readers on {cases} with a {kind} of {with_interval(shown)}."
        verdict = "is not clearly different from"
        if not gap.low <= 0 <= gap.high:
            verdict = "does better than" if gap.low > 0 else "does worse than"
        return (
            f"On {cases}, the {self.model} {verdict} another reader: its {kind} with the readers is "
            f"{shown.value:.2f} against {people.value:.2f} among themselves, a difference of {with_interval(gap)}."
        )

    def section(self, title: str) -> Section:
        """A section of a report. Its files are named after the title, so that a report can hold several."""
        prefix = re.sub(r"\W+", "_", title.lower()).strip("_")
        pairs = {f"{first} v {second}": f"/{first} v {second}" for first, second in self.pairs}
        means = {"Mean of the people's pairs": ""}
        if self.model:
            means |= {"Mean of the model's pairs": "_model", "Model's less people's": "_model_less_people"}
        alone = {name: f"/{name}" for name in (*self.readers, *self.stand_ins)}
        tables = {
            f"{prefix}_readers": self._table(AGAINST_OTHERS, alone, "others"),
            f"{prefix}_pairs": self._table("pair", pairs | means, "pairs"),
        }
        compared, matrices = self.pairs, self.confusions["pairs"]
        if len(compared) > MOST_MATRICES:
            compared = [(name, "the others") for name in self.readers]
            matrices = self.confusions["others"][: len(compared)]
        figure = _confusion_figure(matrices[:MOST_MATRICES], compared[:MOST_MATRICES], self.labels)
        return Section(
            title,
            self._text(),
            tables=tables,
            figures={f"{prefix}_confusion": figure},
            headers=KAPPA_TITLES | {AGAINST_OTHERS: "Reader, against the others' consensus"},
        )

    def _table(self, heading: str, suffixes: dict[str, str], counted: str) -> pd.DataFrame:
        cases = [f"{count:.0f}" for count in self.confusions[counted].sum(axis=(1, 2))]
        kappas = {
            name: [self.metrics[name + suffix].text for suffix in suffixes.values()]
            for name in self.weightings
        }
        blanks = [""] * (len(suffixes) - len(cases))
        return pd.DataFrame({heading: list(suffixes), "cases": cases + blanks, **kappas})

    def _text(self) -> str:
        tie = f"a tie goes to the {self.rule}, rounded up" if self.rule else "cases with a tie are left out"
        text = (
            f"{len(self.readers)} readers labelled {len(self.cases)} cases of "
            f"{self.cases['patient_id'].nunique()} patients as {', '.join(self.labels)}; "
            f"{(self.reads == MISSING).sum()} reads are missing. The people's Fleiss' kappa is "
            f"{self.metrics['kappa_fleiss'].text}. Intervals are 95%, over patients. "
            f"The consensus is the commonest label; {tie}."
        )
        if self.stand_ins:
            text += (
                f" '{self.model}' has no vote, so its own row is against a consensus of all the people, which is "
                f"easier to agree with. Compare a person's row with one such as '{self.stand_ins[0]}' instead, "
                "which scores the model on that person's cases and against the same consensus."
            )
        return text


def agreement_of(
    reads: pd.DataFrame,
    *,
    model: str | None = None,
    rule: Consensus,
    order: Sequence[str] | None = None,
    source: str = "The readers' table",
) -> Agreement:
    """Compute the agreement between all the readers in a table.

    Args:
        reads: A row per read, with the text columns patient_id, slide_id, object_id, reader and label.
        model: The reader that is a model, and so has no vote in the consensus.
        rule: How a tie between ordered labels is settled.
        order: The labels from the lowest, if they are words that have an order.
        source: What error messages call the table.
    """
    labels, ordered = _ordered_labels(reads["label"], order, source)
    wide = reads.assign(index=label_indices(reads["label"], labels)).pivot(
        index=CASE, columns="reader", values="index"
    )
    # Capitals first, since the order names each pair's metric: `Observer 1 v model`.
    names = sorted(wide.columns, key=lambda name: (name[0].islower(), reading_order(name)))
    voters = np.array([match_key(name) != match_key(model or "") for name in names])
    if model and voters.all():
        raise UserError(f"model: {source} has no reader '{model}'. Choose from: {listed(names)}.")
    patient_of_case, patients = pd.factorize(wide.index.get_level_values("patient_id"))
    _check_size(source, len(patients), len(names), len(labels))

    indices, tie_rule = wide[names].fillna(MISSING).to_numpy(int), rule if ordered else None
    counts = reader_counts(indices, patient_of_case, len(labels), voters, tie_rule)
    replaced = np.flatnonzero(voters) if model and voters.sum() > 1 else np.empty(0, int)
    stand_ins = [f"{names[voters.argmin()]} for {names[reader]}" for reader in replaced]
    for reader in replaced:
        others = consensus(indices[:, voters & (np.arange(len(names)) != reader)], len(labels), tie_rule)
        by_model = np.where(indices[:, reader] == MISSING, MISSING, indices[:, voters.argmin()])
        pair = reader_counts(
            np.column_stack([by_model, others]), patient_of_case, len(labels), np.ones(2, bool), None
        )
        counts["others"] = np.concatenate([counts["others"], pair["pairs"]], axis=1)
    tallies = Tallies(patients.to_numpy(str), np.zeros(len(patients)), counts)
    return Agreement(
        metrics=estimate(tallies, _scorer(names, voters, ordered, stand_ins)),
        cases=wide.index.to_frame(index=False),
        reads=indices,
        readers=names,
        labels=labels,
        model=names[voters.argmin()] if model else None,
        rule=tie_rule,
        confusions={name: counts[name].sum(axis=0) for name in ("pairs", "others")},
        stand_ins=stand_ins,
    )


def _scorer(names: list[str], voters: np.ndarray, ordered: bool, stand_ins: list[str]) -> Scorer:
    """The kappas between readers, and those of the model in each person's place."""
    between_readers = reader_scorer(names, voters, ordered).pooled

    def pooled(counts: Counts) -> dict[str, np.ndarray]:
        metrics = between_readers(counts)
        for metric in WEIGHTINGS if ordered else ["kappa"]:
            for position, name in enumerate(stand_ins, len(names)):
                metrics[f"{metric}/{name}"] = kappa(counts["others"][:, position], WEIGHTINGS[metric])
        return metrics

    return Scorer(pooled)


def _check_size(source: str, patients: int, readers: int, labels: int) -> None:
    if not 2 <= readers <= MOST_READERS or labels > MOST_LABELS:
        raise UserError(
            f"{source} has {readers} readers and {labels} labels; agreement takes 2 to {MOST_READERS} readers and "
            f"up to {MOST_LABELS} labels. Remove columns that aren't readers."
        )
    if patients * (readers * labels) ** 2 > MOST_COUNTS:
        raise UserError(
            f"{source}: patients × (readers × labels)² is over {MOST_COUNTS:,.0f}. Analyse fewer readers at once."
        )


def _ordered_labels(given: pd.Series, order: Sequence[str] | None, source: str) -> tuple[list[str], bool]:
    """The labels of the scale, and whether they have an order.

    Whole numbers keep their spacing, so 1 is two steps from 3 even if nobody used 2.
    """
    found = sorted(given.unique())
    if order:
        if unknown := [label for label in found if match_key(label) not in map(match_key, order)]:
            raise UserError(f"order: {source} also has the label {listed(unknown)}. List every label.")
        return list(order), True
    numbered = given.str.fullmatch(r"0|[1-9]\d?")
    if numbered.all():
        numbers = list(map(int, found))
        return [str(number) for number in range(min(numbers), max(numbers) + 1)], True
    if numbered.any():
        raise UserError(
            f"{source} mixes numbers with {listed(given[~numbered].unique())}. Leave a read that wasn't "
            "made empty, or list all labels as order=[...]."
        )
    return found, False


def label_indices(given: pd.Series, labels: Sequence[str]) -> pd.Series:
    """The position of each given label in `labels`, whatever its case."""
    return given.map(match_key).map({match_key(label): index for index, label in enumerate(labels)})


def refuse_other_columns(reads: pd.DataFrame, source: str) -> None:
    """Raise `UserError` for a column that isn't a reader's, such as a row number. It would lower every kappa."""
    unshared = reads.groupby("label")["reader"].transform("nunique") == 1
    shares = unshared.groupby(reads["reader"]).mean()
    if len(shares) > 1 and (odd := list(shares.index[shares > 0.5])):
        raise UserError(
            f"{source}: most labels of {listed(odd)} are used by no other reader. Remove a column that isn't a "
            "reader's, name it object_id if it numbers the cases, or have all use the same labels."
        )


def _confusion_figure(
    matrices: np.ndarray, pairs: Sequence[tuple[str, str]], labels: Sequence[str]
) -> Figure:
    """A confusion matrix for each pair of readers. The first reader of a pair is in the rows."""
    columns = len(pairs) if len(pairs) <= 4 else 3 if len(pairs) <= 9 else 4
    rows = math.ceil(len(pairs) / columns)
    figure, _ = new_figure(columns, rows)
    figure.set_size_inches(MATRIX_INCHES * columns, MATRIX_INCHES * rows)
    for unused in figure.axes[len(pairs) :]:
        unused.remove()
    for axes, matrix, (first, second) in zip(figure.axes, matrices, pairs, strict=True):
        axes.pcolormesh(matrix, cmap="Blues", vmin=0, vmax=max(matrix.max(), 1))
        middles = np.arange(len(labels)) + 0.5
        axes.set_xticks(middles, labels, rotation=90 if max(map(len, labels)) > 3 else 0)
        axes.set_yticks(middles, labels)
        axes.set_xlabel(second)
        axes.set_ylabel(first)
        axes.set(ylim=(len(labels), 0), aspect="equal")
        if len(labels) <= MOST_LABELS_WITH_COUNTS:
            for (row, column), count in np.ndenumerate(matrix):
                ink = "white" if count > matrix.max() * 0.6 else "black"
                axes.text(column + 0.5, row + 0.5, f"{count:.0f}", ha="center", va="center", color=ink)
    return figure

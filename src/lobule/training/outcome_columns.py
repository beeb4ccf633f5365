"""The truth and the features of a table's rows, read from that table or from the tables of their patients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import pandas as pd

from lobule.cohort.identifiers import is_patient_header, match_key, one_spelling
from lobule.cohort.patients import text_among_numbers
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.settings import Settings
from lobule.tables import Table, column_name, is_missing, parse_numbers
from lobule.tables.events import read_outcomes
from lobule.tabular.features import cuts_classes, is_follow_up, unfit_as_feature
from lobule.training.preparation import warn

IDS = ("patient_id", "slide_id", "object_id")
UNLABELLED = "ungradable"
# A column of numbers with more values than this is a measurement, unless a classifier is asked for.
MOST_NUMBERED_CLASSES = 10
MOST_CATEGORIES = 20
# Fewer values than this are codes of events, and not times.
FEWEST_TIMES = 5


@dataclass(frozen=True)
class Columns:
    """The rows that a model learns from, and the tables in which their columns are looked for.

    Attributes:
        rows: It has `patient_id`. Its index, the rows' numbers, is that of all that is read here.
        of_patients: Tables with one value for each patient, for the columns that `rows` lacks.
        measurements: The user's `table`, which is among those. Its columns are the default features.
    """

    rows: Table
    of_patients: Sequence[Table]
    measurements: Table | None

    def only(self, index: pd.Index) -> Self:
        """Just these rows and their patients, so that nobody else's numbers are read."""
        rows = replace(self.rows, frame=self.rows.frame.loc[index])
        keys = set(rows.frame["patient_id"].map(match_key))

        def cut(table: Table) -> Table:
            theirs = table.frame["patient_id"].map(match_key).isin(keys)
            return rows if table is self.rows else replace(table, frame=table.frame[theirs])

        tables = {table: cut(table) for table in (self.rows, *self.of_patients)}
        measurements = self.measurements and tables[self.measurements]
        return replace(
            self,
            rows=rows,
            of_patients=[*map(tables.__getitem__, self.of_patients)],
            measurements=measurements,
        )

    def find(self, spelling: str, setting: str) -> tuple[Table, str]:
        """The first table that has a column, and the column's name there."""
        tables, wanted = [self.rows, *self.of_patients], column_name(spelling)
        for table in tables:
            if wanted in table.headers or wanted in map(column_name, table.headers.values()):
                return table, table.column(spelling)
        headers = dict.fromkeys(header for table in tables for header in table.headers.values())
        files = " or ".join(dict.fromkeys(str(table.path) for table in tables))
        raise UserError(f"{setting}: {files} has no column {spelling!r}. Choose from: {listed(headers, 30)}.")

    def on_rows(self, source: Table, values: pd.DataFrame) -> pd.DataFrame:
        """Values that were read from one of the tables, for each of the rows."""
        if source is self.rows:
            return values.reindex(source.frame.index)
        patients = self.rows.frame["patient_id"]
        return _by_patient(source, values).reindex(patients.map(match_key)).set_axis(patients.index)


def _by_patient(source: Table, values: pd.DataFrame) -> pd.DataFrame:
    """Each patient's values, by their `match_key`. Rows that disagree are refused."""
    by_patient = values.groupby(source.identifiers("patient_id", values.index).map(match_key))
    differs = by_patient.nunique() > 1
    if differs.any(axis=None):
        raise UserError(
            f"{source.path}: patient {listed(differs.index[differs.any(axis=1)])} has several values of "
            f"{listed(differs.columns[differs.any()], 3)}. Keep one."
        )
    return by_patient.first()


class Truth(NamedTuple):
    """The outcome of those rows that have one: a `label`, a `value`, or a `time` and an `event` of 0 or 1."""

    target: str
    event: str | None
    rows: pd.DataFrame


def read_truth(columns: Columns, settings: Settings, is_class: bool | None) -> Truth:
    """Read the `target`. `is_class` says whether the model needs classes, if it can't learn either kind."""
    if not settings.target:
        raise UserError("Give target=COLUMN, the column to predict. It may be in a table of `patients`.")
    source, name = columns.find(settings.target, "target")
    if settings.event:
        if settings.classes is not None:
            raise UserError("classes: a time to an event has no classes. Leave out `classes` or `event`.")
        outcomes = read_outcomes(source, name, settings.event, settings.event_value)
        say(f"Events   {outcomes.reading}")
        values = pd.DataFrame({"time": outcomes.time, "event": outcomes.event.astype(float)})
        # Even in a table of lobules or slides, a patient has one follow-up.
        _by_patient(source, values)
        rows = columns.on_rows(source, values).dropna()
        return Truth(name, source.column(settings.event), rows.astype({"event": int}))
    # pandas writes level 2 as 2.0 in a column that has a gap.
    cells = one_spelling(source.frame[name].str.replace(r"^(-?[0-9]+)[.,]0+$", r"\1", regex=True))
    cells = cells.mask(is_missing(cells) | (cells.str.lower() == UNLABELLED))
    if is_class is None:
        is_measured = _mostly_numbers(source, name) and cells.nunique() > MOST_NUMBERED_CLASSES
        is_class = settings.classes is not None or not is_measured
    if (
        is_follow_up(name)
        and settings.classes is None
        and _mostly_numbers(source, name)
        and cells.nunique() >= FEWEST_TIMES
    ):
        raise UserError(
            f"target: {name} is named like a time to an event. Give event=COLUMN, which says who had the event. "
            "If it is a plain measurement, rename the column."
        )
    values = (
        cells.to_frame("label") if is_class else pd.DataFrame({"value": source.numbers(name)}, cells.index)
    )
    return Truth(name, None, columns.on_rows(source, values).dropna())


def read_features(
    columns: Columns, names: Sequence[str], is_text: Mapping[str, object] | None = None
) -> pd.DataFrame:
    """These columns as floats, or as text if they hold categories. `is_text` names those, if a model has settled it."""
    by_source: dict[Table, dict[str, pd.Series]] = {}
    for spelling in names:
        source, name = columns.find(spelling, "features")
        cells = source.frame[name]
        if (
            name in is_text
            if is_text is not None
            else not (_mostly_numbers(source, name) or is_missing(cells).all())
        ):
            values = one_spelling(cells).mask(is_missing(cells))
        else:
            values = pd.Series(source.numbers(name), cells.index)
        by_source.setdefault(source, {})[name] = values
    parts = (columns.on_rows(source, pd.DataFrame(found)) for source, found in by_source.items())
    return pd.concat([columns.rows.frame[[]], *parts], axis="columns")


class Features(NamedTuple):
    """The columns that a model learns from.

    Attributes:
        values: With the `covariates` among them.
        categories: The values of each column of text.
        unused: Why each column that might have served was left out.
    """

    values: pd.DataFrame
    covariates: list[str]
    categories: dict[str, list[str]]
    unused: dict[str, str]


def choose_features(columns: Columns, truth: Truth, settings: Settings) -> Features:
    """The `features` and `covariates` that the user named. By default the features are the safe columns of `table`."""
    named = {
        setting: [columns.find(name, setting)[1] for name in getattr(settings, setting) or ()]
        for setting in ("features", "covariates")
    }
    for setting, names in named.items():
        if given := {truth.target, truth.event}.intersection(names):
            raise UserError(f"{setting}: {given.pop()} is the target. Take it out.")
    labels = truth.rows.get("label")
    names, unused = named["features"], dict[str, str]()
    if columns.measurements and settings.features is None:
        names, unused = _default_features(columns, columns.measurements, truth, named["covariates"])
    values = read_features(columns, list(dict.fromkeys([*names, *named["covariates"]])))
    if empty := [name for name in named["covariates"] if values[name].isna().all()]:
        raise UserError(
            f"covariates: no patient with a {truth.target} has a value of {listed(empty)}. Check the ids."
        )
    numbers = values.select_dtypes("number")
    categories = {str(name): sorted(values[name].dropna().unique()) for name in values if name not in numbers}
    if many := [name for name, found in categories.items() if len(found) > MOST_CATEGORIES]:
        raise UserError(
            f"{listed(many)} is text with over {MOST_CATEGORIES} values. Merge them, or leave it out."
        )
    if labels is not None and (
        telling := [name for name in numbers if cuts_classes(values[name].to_numpy(), labels)]
    ):
        target = truth.target
        warn(
            [
                f"{listed(telling, 5)} alone gives {target} exactly. If {target} was made from it, that is a leak."
            ]
        )
    return Features(values, named["covariates"], categories, unused)


def _default_features(
    columns: Columns, table: Table, truth: Truth, covariates: list[str]
) -> tuple[list[str], dict[str, str]]:
    taken = {truth.target, truth.event, "split", *IDS, *covariates}
    others = [name for name in table.frame if name not in taken and not is_patient_header(name)]
    measured = [name for name in others if _mostly_numbers(table, name)]
    numbers = {name: parse_numbers(table.frame, name)[0] for name in measured}
    # Beside a class or a number, text is as likely to be the same outcome in other words.
    for name in others if truth.event else ():
        cells = table.frame[name].mask(is_missing(table.frame[name]))
        if name not in numbers and 1 < cells.nunique() <= min(MOST_CATEGORIES, cells.count() / 5):
            numbers[name] = cells.rank(method="dense").to_numpy(float)
    values = columns.on_rows(table, pd.DataFrame(numbers, table.frame.index))
    reasons = {
        name: unfit_as_feature(name, values[name].to_numpy(), truth.target, truth.rows) for name in numbers
    }
    if unused := {name: reason for name, reason in reasons.items() if reason}:
        left_out = listed(f"{name} ({reason})" for name, reason in unused.items())
        say(f"Not used {left_out}. `features` overrules this.")
    return [name for name in numbers if name not in unused], unused


def _mostly_numbers(table: Table, name: str) -> bool:
    """One mistyped cell must be reported, not cost the model a feature. Codes such as 007 are not numbers."""
    return table.is_numeric(name) or not text_among_numbers(table.frame[name]).empty

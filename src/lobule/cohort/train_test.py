"""Finding a division into training and test patients in a table, whatever its header and spelling.

A column that was overlooked would have its test patients trained on, so a column that may be such a division is
either followed or refused.
"""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

import pandas as pd

from lobule.errors import UserError, listed
from lobule.tables import Table, is_missing, is_nameless

Role = Literal["train", "validation", "test"]

_SPELLINGS: dict[Role, str] = {
    "train": r"train(ing)?(val(id|idation)?)?",
    "validation": r"(internal)?validation",
    "test": r"(internal|external|independent|final|blind)?(test(ing)?|h[oe]ldout(test|validation)?)"
    r"|(external|independent)val(id|idation)?",
}
# These have other meanings too (an external referral, a valid scan), so alone they mark no column.
_WEAK_SPELLINGS: dict[Role, str] = {
    "train": r"tr|trn|dev|development|derivation|discovery|learning|cv|crossvalidation",
    "validation": r"val|valid|validate|tune|tuning|eval|evaluation",
    "test": r"te|ts|tst|external|unseen",
}
_SUFFIX = r"(set|data|dataset|cohort|group|split|subset|samples?|cases|patients|images|slides)?(\d+|[abc])?"
_ROLE_WORD = re.compile("train|test|val|h[oe]ld", re.IGNORECASE)
_SPLIT_HEADER = re.compile(r".*(train.*test|test.*train).*|(data_?(set)?_?)?(partition|split)")
_FLAG_HEADER = re.compile(r"(is|in|isin|for|use[d]?for)?(.*?)(flag|only)?")
_FLAGS = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "t", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "f", "no", "n"), False),
}
_MOST_VALUES = 30
_DECLARED = "split"


class Marks(NamedTuple):
    """What a table's columns say about which rows are for training and which for testing."""

    sides: pd.Series
    """For each row: "train", "test" or ""."""
    problems: dict[int, str]
    """What is wrong in the rows whose side can't be told."""
    columns: list[str]
    """The columns that divide the patients."""


@lru_cache(maxsize=4096)
def role_of(text: str, *, weak: bool = False) -> Role | None:
    """The role that a whole cell or folder name gives: `Training set`, `hold-out`, `testA`.

    With `weak`, words such as `dev` and `external` count too.
    """
    letters = "".join(re.findall(r"[^\W_]+", text.casefold()))
    for spellings in (_SPELLINGS, _WEAK_SPELLINGS) if weak else (_SPELLINGS,):
        for role, pattern in spellings.items():
            suffix = _SUFFIX if spellings is _SPELLINGS else r"(set|data|cohort)?"
            if re.fullmatch(f"({pattern}){suffix}", letters):
                return role
    return None


def roles_mentioned(text: str) -> set[Role]:
    """The roles named by single words of a longer name, such as `TCGA_train` or `MoNuSegTestData`."""
    if not _ROLE_WORD.search(text):
        return set()
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text)
    return {role for word in words if (role := role_of(word, weak=word.lower() == "val"))}


def find_marks(table: Table, skip: Collection[str] = (), reads_folds: bool = False) -> Marks:
    """Find each row's side from all the columns that give one. Validation patients are on the training side.

    Args:
        skip: Columns that are known to mean something else.
        reads_folds: Whether the caller deals with a column of folds itself, and with the fold `test` in it.
    """
    frame = table.frame
    sides = pd.Series("", index=frame.index, dtype="str")
    problems: dict[int, str] = {}
    given_by: list[str] = []
    # Once `split` is filled in, it is the user's word on the matter, and only a test mark can contradict it.
    is_declared = _DECLARED in frame and not is_missing(frame[_DECLARED]).all()
    skip = [*skip, "patient_id", *(["fold"] if reads_folds and has_folds(table) else [])]
    for name in sorted(frame, key=lambda name: name != _DECLARED):
        if name in skip or not (roles := _column_roles(table, name)):
            continue
        header, cells = table.headers[name], frame[name]
        if is_declared and name != _DECLARED:
            roles = {value: role for value, role in roles.items() if role == "test"}
        elif name != _DECLARED:
            _refuse_unclear_validation(table, name, roles)
        for row, cell in cells[cells.isin([value for value in roles if roles[value] is None])].items():
            problems[row] = f"{header} is {cell!r}. Write train or test; folds go in a column fold."
            if name != _DECLARED:
                problems[row] += " If this column doesn't divide the patients, reword or remove it."
        own = cells.map({v: "test" if role == "test" else "train" for v, role in roles.items() if role})
        own = own.astype("str").fillna("")
        for row in frame.index[(own != "") & (sides != "") & (own != sides)]:
            problems[row] = (
                f"{header} is {cells[row]!r}, but by {listed(table.headers[n] for n in given_by)} this is a "
                f"{sides[row]} patient. Make the columns agree, or keep only one."
            )
        sides = sides.mask(sides == "", own)
        given_by.append(name)
    return Marks(sides, problems, given_by)


def checked_marks(table: Table, skip: Collection[str] = (), reads_folds: bool = False) -> Marks:
    """As `find_marks`, but a row whose side can't be told is refused."""
    marks = find_marks(table, skip, reads_folds)
    if marks.problems:
        first, *others = sorted(marks.problems)
        also = f" See also row {listed(others, 5)}." if others else ""
        raise UserError(f"{table.path}, row {first}: {marks.problems[first]}{also}")
    return marks


def has_folds(table: Table) -> bool:
    """Whether the table has a column `fold` that names folds for cross-validation."""
    if "fold" not in table.frame:
        return False
    cells = table.frame["fold"]
    names = cells[~(is_missing(cells) | is_nameless(cells))].unique().tolist()
    return bool(names) and not names_sides(names)


def names_sides(values: Iterable[str]) -> bool:
    """Whether these values of a column `fold` are just train and test, and so name no folds."""
    roles = {value: role_of(value, weak=True) for value in values}
    # train1, train2 and test are two folds and a test set.
    numbered = any(role != "test" and value[-1].isdigit() for value, role in roles.items())
    return all(roles.values()) and not numbered and _divides(roles)


def _column_roles(table: Table, name: str) -> dict[str, Role | None]:
    """The role of each of the column's values, with None where it is unclear. Empty for an ordinary column."""
    counts = table.frame[name].value_counts()
    values = counts.index.tolist()
    is_named = bool(_SPLIT_HEADER.fullmatch(name))
    if name != _DECLARED and not is_named and not _flag_role(name):
        # This is asked of every column of every table, so most must be dismissed quickly.
        weak = (role_of(value, weak=True) for value in values[:_MOST_VALUES] if value[:1].isalpha())
        if not any(weak) and not any(map(roles_mentioned, values[:_MOST_VALUES])):
            return {}
    values = counts.index[~is_missing(counts.index.to_series())].tolist()
    roles = {value: role_of(value, weak=True) for value in values}
    if name == _DECLARED:
        return roles
    if name == "fold" and not names_sides(values):
        return {value: "test" for value in values if role_of(value) == "test"}
    if name == "published_split" and "test" not in roles.values():
        return {}  # an importer's record of lists that had no test set
    if flags := _flag_roles(table, name, values):
        return flags
    if is_named and 1 < len(values) <= 3:  # codes, such as 0, 1 and 2 for train, validation and test
        return roles
    if len(values) > _MOST_VALUES:  # remarks or names, unless most of the rows say train or test
        return roles if counts[[v for v in values if role_of(v)]].sum() * 2 > counts[values].sum() else {}
    found = set(roles.values())
    if found == {"validation"} and len(counts) == 1:
        return {}  # one cohort's name, which sets nobody apart
    if "train" not in found and any(value.lower().startswith(("control", "placebo")) for value in values):
        return {}  # the arms of a trial
    mentioned = {
        role for value in values if not re.search(r"[./\\]", value) for role in roles_mentioned(value)
    }
    return roles if _divides(roles) or (len(mentioned) > 1 and "train" in mentioned) else {}


def _divides(roles: dict[str, Role | None]) -> bool:
    """Whether some value can only mean train or test, or the values are `tr` and `te`, or `dev` and `val`."""
    found = set(roles.values())
    return any(map(role_of, roles)) or (None not in found and "train" in found and len(found) > 1)


def _flag_role(name: str) -> Role | None:
    """The role that a header such as `is_test` or `holdout` asks about."""
    match = _FLAG_HEADER.fullmatch(name.replace("_", ""))
    role = role_of(name) or (role_of(match[2]) if match else None)
    return None if role is None or name[-1].isdigit() else role


def _flag_roles(table: Table, name: str, values: list[str]) -> dict[str, Role | None]:
    """The meaning of a column of yes and no, or 1 and 0, whose header speaks of training or testing."""
    if not values or not all(value.lower() in _FLAGS for value in values):
        return {}
    role = _flag_role(name)
    # Where only training patients are ticked, the others may be test patients or just new.
    only_ticks = (
        role == "train" and all(_FLAGS[v.lower()] for v in values) and (table.frame[name] == "").any()
    )
    if only_ticks or _SPLIT_HEADER.fullmatch(name) or name in ("test", "testing", "training"):
        raise UserError(
            f"{table.path}: the column {table.headers[name]} holds {listed(sorted(values))}, and may mark the "
            "test patients. If it does, write train and test in it. If not, give it another header."
        )
    if role is None:
        return {}
    other: Role = "test" if role == "train" else "train"
    return {value: role if _FLAGS[value.lower()] else other for value in values}


def _refuse_unclear_validation(table: Table, name: str, roles: dict[str, Role | None]) -> None:
    """Clinical papers call their test set the validation cohort; in machine learning it helps to train."""
    unclear = [value for value, role in roles.items() if role == "validation"]
    if unclear and "test" not in roles.values():
        raise UserError(
            f"{table.path}: the column {table.headers[name]} marks validation patients ({listed(unclear)}) but no "
            "test patients. If they are to be held out, write test for them. To cross-validate them with the "
            "rest, head the column split."
        )

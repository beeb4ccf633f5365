import csv
import unicodedata

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from lobule.tables import read_table, write_table


def test_formulas_are_text_and_negative_numbers_are_numbers(tmp_path):
    frame = pd.DataFrame({"=name": ["=1+1", "@SUM(A1)", "-3", "-", None], "value": [-1.5, 2, np.nan, 0, 1]})
    write_table(tmp_path / "out.csv", frame)
    with (tmp_path / "out.csv").open(newline="") as stream:
        assert list(csv.reader(stream)) == [
            ["'=name", "value"],
            ["'=1+1", "-1.5"],
            ["'@SUM(A1)", "2.0"],
            ["-3", ""],
            ["-", "0.0"],
            ["", "1.0"],
        ]
    assert frame.iloc[0, 0] == "=1+1"
    assert [path.name for path in tmp_path.iterdir()] == ["out.csv"]


def test_categories_and_mixed_columns_are_protected_too(tmp_path):
    frame = pd.DataFrame({"a": pd.Categorical(["=x", "y"]), "b": [-1, "+x"]}, index=[5, 5])
    write_table(tmp_path / "out.csv", frame)
    assert (tmp_path / "out.csv").read_bytes() == b"a,b\n'=x,-1\ny,'+x\n"


TEXT = st.text("=+-@'\",;|\t\n 1aü", max_size=6).map(lambda text: unicodedata.normalize("NFC", text.strip()))


@given(st.lists(st.tuples(TEXT, st.floats(allow_nan=False, allow_infinity=False)), max_size=20))
def test_text_and_numbers_come_back_unchanged(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("written") / "out.csv"
    write_table(path, pd.DataFrame(rows, columns=["text", "value"]))
    found = read_table(path)
    assert list(zip(found.frame["text"], found.numbers("value"), strict=True)) == rows

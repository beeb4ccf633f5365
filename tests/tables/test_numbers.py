import numpy as np
import pytest

from lobule.errors import UserError
from lobule.tables import read_table


def numbers(folder, cells, beside="x"):
    path = folder / "values.tsv"
    path.write_text("Other\tValue\n" + "".join(f"{beside}\t{cell}\n" for cell in cells), encoding="utf-8")
    return read_table(path).numbers("value")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "-2.5", "+.5", "1e-3", "\u22124"], [1, -2.5, 0.5, 0.001, -4]),
        (["", "NA", "n/a", "-", "3"], [np.nan] * 4 + [3]),
        (["0,25", "1,234", "1,5E3"], [0.25, 1.234, 1500]),
        (["0,250"], [0.25]),
        (["1.234"], [1.234]),
        (["0,5", "0.75"], [0.5, 0.75]),
        (["1,234.5", "1,234,567"], [1234.5, 1234567]),
        (["1.234,5", "1.234.567"], [1234.5, 1234567]),
        (["1\u202f234,5", "12 000", "1'000"], [1234.5, 12000, 1000]),
    ],
)
def test_spellings(tmp_path, cells, expected):
    np.testing.assert_array_equal(numbers(tmp_path, cells), expected)


@pytest.mark.parametrize("cells", [["12", "1,234"], ["0.5", "1,234"], ["0,5", "1.234"]])
def test_a_mark_that_could_be_either_separator_is_refused(tmp_path, cells):
    with pytest.raises(UserError, match=r"row 3, column Value: '1.234'.*thousands"):
        numbers(tmp_path, cells)


def test_decimal_commas_elsewhere_cast_doubt_on_a_point(tmp_path):
    with pytest.raises(UserError, match="thousands"):
        numbers(tmp_path, ["980", "1.234"], beside="0,5")


@pytest.mark.parametrize("cell", [">90", "12 mm", "1,2,3", "1 2", "inf", "1e999", "1_000", "#REF!"])
def test_other_text_is_refused(tmp_path, cell):
    with pytest.raises(UserError, match=r"row 3, column Value.*not a number.*row 4"):
        numbers(tmp_path, ["1", cell, cell])


@pytest.mark.parametrize("text", ["x;y\n1.250;3.000\n", "x;y\n1.251;30\n", "x\ty\n1.250\t5\n980\t6\n"])
def test_points_that_may_group_thousands_are_refused(tmp_path, text):
    (tmp_path / "points.csv").write_text(text)
    with pytest.raises(UserError, match=r"row 2, column x: '1.25.*thousands"):
        read_table(tmp_path / "points.csv").numbers("x")


@pytest.mark.parametrize("text", ["x,y\n1.250,3.000\n", "x;y\n1.250;0.5\n", "x\ty\n1.250\t3.000\n"])
def test_points_that_the_table_shows_to_be_decimal_are_read(tmp_path, text):
    (tmp_path / "points.csv").write_text(text)
    assert read_table(tmp_path / "points.csv").numbers("x").tolist() == [1.25]

import datetime

import pytest
from openpyxl import Workbook

from lobule.errors import UserError
from lobule.tables import read_table, workbook


def book(*rows):
    made = Workbook()
    for row in rows:
        made.active.append(row)
    return made


def read(made, folder, required=("id",)):
    made.save(folder / "book.xlsx")
    return read_table(folder / "book.xlsx", required).frame


def test_cells_read_as_they_are_shown(tmp_path):
    values = [7.0, "007", 0.25, 123456789012345, True, datetime.date(2024, 3, 1), "NA"]
    frame = read(book([], ["Title"], [None, "ID", "n"], *([None, value, 1] for value in values)), tmp_path)
    assert list(frame) == ["id", "n"]
    assert frame["id"].tolist() == ["7", "007", "0.25", "123456789012345", "TRUE", "2024-03-01", "NA"]
    assert frame.index.tolist() == list(range(4, 11))


def test_zero_padding_and_errors_are_kept(tmp_path):
    made = book([], [None, "id", "n"], [None, 7, 7], [None, 12, "#REF!"])
    made.active["B3"].number_format = "000"
    made.active["C3"].number_format = "0.000"
    made.active["B4"].number_format = '"P"0000'
    assert read(made, tmp_path).to_numpy().tolist() == [["007", "7"], ["P0012", "#REF!"]]


def test_a_cell_merged_downwards_fills_its_rows(tmp_path):
    made = book(["Title"], ["id", "slide"], ["P1", "a"], [None, "b"], [None, "c"])
    made.active.merge_cells("A1:B1")
    made.active.merge_cells("A3:A4")
    assert read(made, tmp_path)["id"].tolist() == ["P1", "P1", ""]


def test_the_sheet_is_chosen_by_its_columns_and_never_guessed(tmp_path):
    made = book(["Notes", "about", "this"])
    for name in ("first", "second"):
        sheet = made.create_sheet(name)
        sheet.append(["id", "n"])
        sheet.append([name, 1])
    with pytest.raises(UserError, match=r"several sheets.*first, second"):
        read(made, tmp_path)
    made["first"].sheet_state = "hidden"
    assert read(made, tmp_path)["id"].tolist() == ["second"]


def test_a_formula_that_was_never_calculated_is_not_a_blank(tmp_path):
    with pytest.raises(UserError, match="cell B2: the formula has no stored result"):
        read(book(["id", "n"], ["a", "=1+1"]), tmp_path)


def test_a_stray_far_cell_is_refused_but_far_formatting_is_not(tmp_path):
    made = book(["id", "n"], ["a", 1])
    made.active["XFD1048576"].number_format = "0.0"
    assert read(made, tmp_path).shape == (1, 2)
    made.active["XFD1048576"] = "x"
    with pytest.raises(UserError, match="stray cells"):
        read(made, tmp_path)


def test_empty_damaged_and_oversized_workbooks(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="is empty"):
        read(book(), tmp_path)
    (tmp_path / "cut.xlsx").write_bytes((tmp_path / "book.xlsx").read_bytes()[:2000])
    with pytest.raises(UserError, match="not a readable xlsx"):
        read_table(tmp_path / "cut.xlsx")
    monkeypatch.setattr(workbook, "MOST_UNPACKED_BYTES", 1000)
    with pytest.raises(UserError, match="unpacks to over"):
        read(book(["id"]), tmp_path)

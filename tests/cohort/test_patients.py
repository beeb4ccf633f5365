from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lobule.cohort.manifest import Cohort, Entry
from lobule.cohort.patients import read_patients, unmatched_patients
from lobule.errors import UserError


@pytest.fixture
def read(tmp_path):
    def read(*lines):
        (tmp_path / "patients.csv").write_text("\n".join(lines), encoding="utf-8")
        return read_patients(tmp_path / "patients.csv")

    return read


def test_columns_get_their_types(read):
    found = read(
        "Case;Size (mm);ER;Therapy;Block;Age",
        "7;unknown;-;None;12;>90",
        "007;1,5;+;N/A;012;54",
        "8;NA;;none;;",
    )
    expected = {
        "size_mm": [1.5, np.nan, np.nan],
        "er": ["+", "-", np.nan],
        "therapy": [np.nan, "None", "None"],
        "block": ["012", "12", np.nan],
        "age": ["54", ">90", np.nan],
    }
    pd.testing.assert_frame_equal(
        found, pd.DataFrame(expected, pd.Index(["007", "7", "8"], name="patient_id"))
    )


def test_rows_that_agree_are_merged(read):
    found = read("patient_id,age,group", "p01 ,54.0,", "P01,54,pure")
    assert found.to_dict("index") == {"P01": {"age": 54, "group": "pure"}}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["P1;54", "P2;3", "p1;55"], "rows 2, 4: patient P1 has different values of Age"),
        (["P1;54", ";55"], "row 3: Patient is blank"),
        (["P1;54", "Total;54"], "row 3: Patient is Total"),
        (["P1;54", "P2;1,234"], "row 3, column Age.*thousands"),
    ],
)
def test_refusals(read, rows, message):
    with pytest.raises(UserError, match=message):
        read("Patient;Age", *rows)


def test_unmatched_patients(read):
    cohort = Cohort(Path("cohort.csv"), tuple(Entry(name, name, Path(name)) for name in ("P01", "007")))
    assert unmatched_patients(read("patient_id", "p01", "7"), cohort) == (["7"], ["007"])


def test_a_table_of_slides_is_not_taken_for_one_of_patients(public_data):
    with pytest.raises(UserError, match="different values of DCIS-MS, LP"):
        read_patients(public_data / "tables" / "unmask_figure6.csv")

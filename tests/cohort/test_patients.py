from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lobule.cohort.manifest import Cohort, Entry
from lobule.cohort.patients import read_patients, scan_patients, unmatched_patients
from lobule.errors import UserError


@pytest.fixture
def read(tmp_path):
    def read(*lines, id_column=None):
        (tmp_path / "patients.csv").write_text("\n".join(lines), encoding="utf-8")
        return read_patients(tmp_path / "patients.csv", id_column)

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
        (["P1;54", "```"], "row 3: Patient is ```"),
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


def test_tcgas_own_files(read):
    found = read(
        "bcr_patient_uuid\tbcr_patient_barcode\ter_status\tnodes\tpatient_id",
        "bcr_patient_uuid\tbcr_patient_barcode\testrogen_status\tnode_count\tpatient_id",
        "CDE_ID:\tCDE_ID:1\tCDE_ID:2\tCDE_ID:3\tCDE_ID:",
        "u0\tTCGA-ZZ-X000\tPositive\t3\tX000",
        "u1\tTCGA-ZZ-X001\tNegative\t0\tX001",
        "u2\tTCGA-ZZ-X002\t[Not Evaluated]\t[Not Available]\tX002",
        "u3\tTCGA-ZZ-X003\t[Discrepancy]\t1\tX003",
    )
    assert found.index.tolist() == [f"TCGA-ZZ-X00{n}" for n in range(4)]
    assert found["er_status"].dropna().tolist() == ["Positive", "Negative"]
    np.testing.assert_array_equal(found["nodes"], [3, 0, np.nan, 1])


@pytest.mark.parametrize(
    "header",
    [
        "cases.case_id,cases.submitter_id,demographic.age_at_index,demographic.race,treatments.treatment_type",
        "case_id,case_submitter_id,age_at_index,race,treatment_type",
    ],
)
def test_the_gdcs_row_per_treatment(read, header):
    rows = ["u1,TCGA-ZZ-X001,50,white", "u2,TCGA-ZZ-X002,'--,'--"]
    found = read(header, *(f"{row},{treatment}" for row in rows for treatment in ("Radiation", "Drug")))
    assert found.index.tolist() == ["TCGA-ZZ-X001", "TCGA-ZZ-X002"]
    assert found.iloc[0, 1:].tolist() == [50, "white", "Drug + Radiation"]
    assert found.iloc[1, 1:].isna().tolist() == [True, True, False]


@pytest.mark.parametrize(
    "lines",
    [
        ["#Patient Identifier,Age", "#Who,Years", "#STRING,NUMBER", "#1,1", "PATIENT_ID,AGE", "A,50", "B,60"],
        ["Study ID,Patient ID,Sample ID,Age", "brca,A,A-01,50", "brca,B,B-01,60"],
        ["Study ID,Subject,Age", "brca,A,50", "brca,B,60"],
        ["Case,Subject,Age", "A,A,50", "B,B,60"],
        ["#,Patient,Group,Age", "1,A,case,50", "2,B,control,60"],
        ["ID,Case,Age", "1,A,50", "2,B,60"],
        *([f"{name},Age", "A,50", "B,60"] for name in ("Study ID", "Patient No.", "record_id", "MRN", "ID")),
    ],
    ids=lambda lines: lines[0],
)
def test_usual_headers_for_the_patient(read, lines):
    assert read(*lines)["age"].to_dict() == {"A": 50, "B": 60}


def test_the_column_of_ids_is_named_and_never_guessed(read):
    lines = ["Study ID,MRN,Age", "A,901,50", "B,902,60"]
    with pytest.raises(UserError, match=r"'Study ID', 'MRN' could name the patient.*patient_column=COLUMN"):
        read(*lines)
    assert read(*lines, id_column="mrn").index.tolist() == ["901", "902"]
    with pytest.raises(UserError, match=r"no column patient_id.*Kennung, Age.*patient_column=COLUMN"):
        read("Kennung,Age,Group", "A,50,case", "B,60,case")
    assert read("Title", "patient_id,Kennung,Age", "1,A,50", id_column="Kennung").to_dict() == {
        "age": {"A": 50}
    }
    with pytest.raises(UserError, match="no column Kenung"):
        read("patient_id,Kennung,Age", "1,A,50", id_column="Kenung")


def test_a_bound_among_numbers_is_kept_and_reported(read, tmp_path, capsys):
    found = read("patient_id;Ki67;HER2;Stage", "A;1,5;0;1", "B;>50;0;2a", "C;20;3+;2b", "D;;0;")
    assert found["ki67"].dropna().tolist() == ["1,5", ">50", "20"]
    (warning,) = scan_patients(tmp_path / "patients.csv")[1]
    assert "row 3: Ki67 has '>50' where plain numbers" in warning
    assert warning in capsys.readouterr().out


def test_numbers_with_units_are_reported(read, capsys):
    read("patient_id,size", "A,12 mm", "B,3.5 mm", "C,40mm")
    assert "row 2, 3, 4: size has '12 mm', '3.5 mm', '40mm'" in capsys.readouterr().out


def test_signs_and_brackets_that_are_values_are_kept(read):
    found = read("patient_id,stain,kind", "A,--,[ductal]", "B,++,[Not Available]")
    assert (found["stain"].tolist(), found["kind"].dropna().tolist()) == (["--", "++"], ["[ductal]"])

import unicodedata

import pytest

from lobule.errors import UserError
from lobule.tables import column_name, read_table, table

CLEAN = "patient_id,site,score\n007,Zürich,0.5\nNA,Leeds,12.25\n"
RECORDS = [["007", "Zürich"], ["NA", "Leeds"]]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": SEMICOLONS,
    "cp1252": SEMICOLONS.encode("cp1252"),
    "Excel's Unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "big-endian UTF-16": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "a title that names a column": "Patient ID,as on the slide\n" + CLEAN,
    "cBioPortal's comments": "#Patient ID,Site,Score\n#STRING,STRING,NUMBER\n#1,1,1\n" + CLEAN,
    "TCGA's three header rows": CLEAN.replace("007", "id,centre,value\nCDE_ID:1,CDE_ID:,CDE_ID:3\n007"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "header case": CLEAN.replace("patient_id,site", "Patient ID,SITE"),
    "stray spaces": CLEAN.replace(",", "\u00a0 , "),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "title": "Cohort of 2024\nExported,today\n\n" + CLEAN,
    "title with a comma above semicolons": "Cohort, final;;\n" + SEMICOLONS,
    "separator line": "sep=;\n" + SEMICOLONS,
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "repeated header": CLEAN.replace("NA,", "patient_id,site,score\nNA,"),
    "quoted": '"patient_id", "site","score"\n"007", "Zürich","0,5"\n"NA","Leeds","12,25"',
}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize("required", [(), ("patient_id",)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_give_the_clean_result(saved, variant, required):
    found = read_table(saved(VARIANTS[variant]), required)
    assert list(found.frame) == ["patient_id", "site", "score"]
    assert found.frame[["patient_id", "site"]].to_numpy().tolist() == RECORDS
    assert found.numbers("score").tolist() == [0.5, 12.25]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("text", ["µm²", "½", "±", "Øst \u2013 €", "São Tomé™", "°"])
def test_rare_signs_survive_every_encoding(saved, encoding, text):
    assert read_table(saved(f"a,b\n1,{text}\n".encode(encoding))).frame["b"].tolist() == [text]


def test_rows_are_numbered_as_in_a_spreadsheet(saved):
    found = read_table(saved('Title\n\na,b\n1,"two\nlines"\n\n3\n'))
    assert found.frame.to_dict("index") == {4: {"a": "1", "b": "two\nlines"}, 6: {"a": "3", "b": ""}}


def test_row_numbers_hold_across_batches(saved):
    with pytest.raises(UserError, match="row 1502: there are 3 cells"):
        read_table(saved("a,b\n" + "1,2\n" * 1500 + "1,2,3\n"))


def test_aliases_apply_only_where_the_name_is_absent(saved):
    aliases = {"patient_id": ("case",), "image": ("file",)}
    found = read_table(saved("PatientID,Case,File,DCIS-MS\n1,2,3,4\n"), ("patient_id", "image"), aliases)
    assert found.headers == {"patient_id": "PatientID", "case": "Case", "image": "File", "dcis_ms": "DCIS-MS"}
    assert [found.column(name) for name in ("DCIS-MS", "dcis ms", "File")] == ["dcis_ms", "dcis_ms", "image"]
    with pytest.raises(UserError, match=r"no column 'age'.*DCIS-MS"):
        found.column("age")


def test_markers_keep_their_own_columns():
    assert [column_name(name) for name in ("CD8+", "CD8-", "Ki67 (%)")] == ["cd8_plus", "cd8", "ki67_percent"]


def test_a_column_without_a_header_is_kept_if_it_has_content(saved):
    assert list(read_table(saved(",a,b\n0,x,y\n")).frame) == ["column_1", "a", "b"]


def test_a_header_alone_is_a_table_without_rows(saved):
    found = read_table(saved("x,y\n"), ("x", "y"))
    assert found.frame.shape == (0, 2)
    assert found.numbers("x").shape == (0,)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n".encode("utf-16-le"), "not a text file.*CSV UTF-8"),
        (b"id,site\nA\x81,1\nA\x8d,2\n", "not a text file.*CSV UTF-8"),
        ("", "is empty"),
        ("\n,,\n", "is empty"),
        ("2,2,1\n3,3,3\n", "row 1.*Add a header row"),
        ("a,b\n1,0,5\n2,0,7\n", "row 2: there are 3 cells"),
        ('a,b\n1,2\n3,"4\n5,6\n', "row 3.*quotation mark"),
        ("Age,age \n1,2\n", "'Age', 'age' would all be read as age"),
        ("a," * 20_000, "over 16,384 columns"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals_name_the_cause(saved, content, message):
    with pytest.raises(UserError, match=rf"table\.csv.*{message}"):
        read_table(saved(content))


def test_a_missing_column_is_named_beside_those_found(saved):
    with pytest.raises(UserError, match=r"no column image.*row 2.*patient_id, site, score"):
        read_table(saved("Title\n" + SEMICOLONS), ("patient_id", "image"))


def test_files_that_are_not_tables(saved, tmp_path):
    for path in (tmp_path / "absent.csv", tmp_path):
        with pytest.raises(UserError, match="Cannot read the table"):
            read_table(path)
    with pytest.raises(UserError, match="Save it as xlsx"):
        read_table(saved(b"\xd0\xcf\x11\xe0", "old.xls"))


@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_CELLS"])
def test_limits(saved, monkeypatch, limit):
    monkeypatch.setattr(table, limit, 5)
    with pytest.raises(UserError, match="the limit for a table"):
        read_table(saved(CLEAN))

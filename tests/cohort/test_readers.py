import numpy as np
import pytest

from lobule.cohort.readers import read_readers
from lobule.errors import UserError

READS = [["s1", "1", "Dr A", "2"], ["s1", "1", "Dr B", "3"], ["s1", "2", "Dr A", "1"]]


@pytest.fixture
def read(tmp_path):
    def read(*lines):
        (tmp_path / "readers.csv").write_text("\n".join(lines), encoding="utf-8")
        return read_readers(tmp_path / "readers.csv")

    return read


def test_long_and_wide_tables_give_the_same_reads(read):
    long = read(
        "Slide,Lesion,Rater,Grade", "s1,2,dr a,1", "s1,1,Dr B,3", "s1,2,Dr B,", "s1,1,Dr A,2", "s1,1,Dr A,2"
    )
    wide = read(
        "patient_id,slide_id,object_id,Dr B,Dr A,Consensus,Notes", "P1,s1,1.0,3.0,2,3,hard", "P1,s1,2,NA,1,1,"
    )
    for found, rows in ((long, [5, 3, 2]), (wide, [2, 2, 3])):
        assert list(found) == ["slide_id", "object_id", "reader", "label", "row"]
        assert found.drop(columns="row").to_numpy().tolist() == READS
        assert found["row"].tolist() == rows


def test_reads_of_whole_slides_have_no_object(read):
    assert read("slide_id,A,B", "007,High,high").to_numpy().tolist() == [
        ["007", "", "A", "High", 2],
        ["007", "", "B", "High", 2],
    ]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["slide_id,reader,label", "s,A,1", "s,B,2", "s,a,3"], "rows 2, 4: A gives slide s the labels 1, 3"),
        (["slide_id,object_id,A", "s,1,1", "s,1,2"], "rows 2, 3: A gives object 1 of slide s"),
        (["slide_id,reader,label", "s,,1"], "row 2: reader is blank"),
        (["slide_id,A,B", "s,1,1", ",1,2"], "row 3: slide_id is blank"),
        (["slide_id,reader,opinion", "s,A,1"], "needs a column named label"),
        (["slide_id,who,label", "s,A,1"], "either the columns reader and label"),
        ([",slide_id,A", "0,s,1"], "column_1 has no header"),
        (["slide_id,A,B", "s,,NA"], "holds no labels"),
        (["slide_id,A,B", "s,1,1", "t,#REF!,2"], "row 3: #REF! is a formula's error"),
    ],
)
def test_refusals(read, lines, message):
    with pytest.raises(UserError, match=message):
        read(*lines)


def test_a_grade_is_one_label_in_any_number_format(read):
    assert read("slide_id,A,B,C,D", "s,2,2.0,2E+00,2.00E+00")["label"].tolist() == ["2"] * 4


def test_nine_pathologists(read, public_data):
    lines = (public_data / "tables" / "nottingham_grade_9_readers.csv").read_text().split()
    found = read("slide_id," + ",".join("ABCDEFGHI"), *(f"{n:03},{line}" for n, line in enumerate(lines)))
    assert found["label"].tolist() == ",".join(lines).split(",")


@pytest.mark.parametrize(
    "name",
    ["Final grade", "FinalGrade", "Majority vote", "Reference", "Gold standard", "GT", "Mean score", "Grade"],
)
def test_a_consensus_is_left_out_with_the_reason(read, capsys, name):
    wide = read(f"slide_id,Dr Gold,Reader 2 final,{name},Set", "s,1,2,2,train")
    long = read("slide_id,reader,label", "s,Dr Gold,1", "s,Reader 2 final,2", f"s,{name},2")
    assert wide["reader"].tolist() == long["reader"].tolist() == ["Dr Gold", "Reader 2 final"]
    assert capsys.readouterr().out.count(f"{name}. By its name it is their consensus") == 2


def test_a_consensus_alone_is_the_only_reader(read):
    assert read("slide_id,Final grade", "s,2")["label"].tolist() == ["2"]


def test_a_consensus_is_known_by_its_labels_under_any_name(read):
    random = np.random.default_rng(0)
    grades = (random.integers(1, 4, (80, 1)) + random.choice([-1, 0, 0, 0, 1], (80, 3))).clip(1, 3)
    rows = [f"s{n},{a},{b},{c},{sorted((a, b, c))[1]}" for n, (a, b, c) in enumerate(grades)]
    with pytest.raises(UserError, match="Endbefund equals the other readers' majority"):
        read("slide_id,Ann,Bob,Cy,Endbefund", *rows)
    assert read("slide_id,Ann,Bob,Cy,Reader Di", *rows)["reader"].nunique() == 4
    assert read("slide_id,Ann,Bob,Cy", *(row[:-2] for row in rows))["reader"].nunique() == 3


@pytest.mark.parametrize(
    "lines",
    [
        ["slide_id,A,B,Set", "s1,1,2,train", "s2,1,1,test"],
        ["slide_id,reader,label,split", "s1,A,1,", "s2,A,2,Hold-out"],
        ["slide_id,A,B,is_test", "s1,1,2,0", "s2,1,1,1"],
        ["slide_id,A,B,fold", "s1,1,2,0", "s2,1,1,test"],
    ],
)
def test_a_test_set_is_refused_since_it_would_seal_nobody(read, tmp_path, lines):
    with pytest.raises(UserError, match=r"row 3: the column \w+ seems to mark a test set"):
        read(*lines)
    # Agreement between readers trains nothing, so there the column is only left out.
    assert set(read_readers(tmp_path / "readers.csv", by_row=True)["reader"]) <= {"A", "B"}

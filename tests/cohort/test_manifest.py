import pickle
import shutil
import unicodedata
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lobule.cohort.identifiers import file_stem, match_key
from lobule.cohort.manifest import Entry, read_manifest, scan_manifest, write_manifest
from lobule.errors import UserError
from lobule.frame import Box


@pytest.fixture
def manifest(tmp_path):
    def make(*lines, files=("a.svs", "b.svs", "c.svs", "a.xml", "a.json")):
        for name in files:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        (tmp_path / "cohort.csv").write_text("\n".join(lines), encoding="utf-8")
        return tmp_path / "cohort.csv"

    return make


def test_every_column(manifest, tmp_path, monkeypatch):
    manifest(
        "Patient;File;Annotations;Label;Site;MPP;Split;Region;Fold",
        "7;b.svs;NA;NA;;NA;;;",
        "007;a.svs;a.xml | a.json;DCIS;NA;0,25;Validation;(1, 2, 30, 40);2",
    )
    monkeypatch.chdir(tmp_path)
    cohort = read_manifest("cohort.csv")
    files = (tmp_path / "a.xml", tmp_path / "a.json")
    assert cohort.entries == (
        Entry(
            "007",
            "a",
            tmp_path / "a.svs",
            files,
            "DCIS",
            "NA",
            0.25,
            "train",
            Box(1, 2, 30, 40),
            {"fold": "2"},
        ),
        Entry("7", "b", tmp_path / "b.svs", extra={"fold": ""}),
    )
    assert [entry.row for entry in cohort.entries] == [3, 2]
    assert cohort.path == tmp_path / "cohort.csv"
    assert list(cohort.only(["7"]).patients) == ["7"]
    assert pickle.loads(pickle.dumps(cohort)) == cohort


def test_annotations_in_numbered_columns(manifest):
    path = manifest("patient_id,image,Annotation 1,annotations2", "P1,a.svs,a.xml,a.json", "P2,b.svs,,")
    assert [[file.name for file in entry.annotations] for entry in read_manifest(path).entries] == [
        ["a.xml", "a.json"],
        [],
    ]


def test_spellings_merge_whatever_the_row_order(manifest):
    header = "patient_id,image,site,label,split"
    rows = ["p-01 ,a.svs,leeds,dcis,", "P-01,b.svs,Leeds,DCIS,test", "P\u201301,c.svs,leeds,Dcis,"]
    cohort = read_manifest(manifest(header, *rows))
    assert cohort == read_manifest(manifest(header, *reversed(rows)))
    assert {(e.patient_id, e.site, e.label, e.split) for e in cohort.entries} == {
        ("P-01", "Leeds", "DCIS", "test")
    }


def test_a_no_break_space_in_a_label_is_a_space(manifest):
    assert (
        read_manifest(manifest("patient_id,image,label", "P1,a.svs,in\u00a0situ")).entries[0].label
        == "in situ"
    )


def test_default_slide_ids_grow_only_as_far_as_needed(manifest):
    expected = {
        "P1,alone.svs,,": "alone",
        "P1,1/he.svs,,": "P1_he",
        "P2,2/HE.svs,,": "P2_HE",
        "P3,3/left/he.svs,,": "P3_left_he",
        "P3,3/right/he.svs,,": "P3_right_he",
        "P4,scan.svs,,": "P4_scan.svs",
        "P4,scan.tif,,": "P4_scan.tif",
        "P5,tma.svs,0 0 9 9,": "P5_tma",
        "P6,tma.svs,10 0 9 9,": "P6_tma_x10_y0",
        "P6,tma.svs,20 0 9 9,": "P6_tma_x20_y0",
        "P7,other.svs,,taken": "taken",
        "P8,taken.svs,,": "P8_taken",
    }
    for rows in (list(expected), list(reversed(expected))):
        path = manifest("patient_id,image,region,slide_id", *rows, files=[row.split(",")[1] for row in rows])
        assert {rows[entry.row - 2]: entry.slide_id for entry in read_manifest(path).entries} == expected


@pytest.mark.parametrize(
    "written",
    [
        r"Slides\Müller.svs",
        r".\slides\MÜLLER.SVS",
        r"D:\study\Slides\Müller.svs",
        r"\\nas\lab\slides\müller.svs",
    ],
)
def test_paths_from_other_systems(manifest, tmp_path, written):
    on_disk = unicodedata.normalize("NFD", "Slides/Müller.svs")
    (entry,) = read_manifest(manifest("patient_id,image", f"P1,{written}", files=[on_disk])).entries
    assert entry.image.samefile(tmp_path / on_disk)


@pytest.mark.parametrize(
    ("written", "message"),
    [(r"D:\x\a.svs", "could be any of x/a.svs, a.svs"), (r"D:\x\z.svs", "is a Windows path")],
)
def test_paths_that_cannot_be_settled(manifest, written, message):
    with pytest.raises(UserError, match=f"row 2: in image, .* {message}"):
        read_manifest(manifest("patient_id,image", f"P1,{written}", files=["a.svs", "x/a.svs"]))


def test_links_are_kept_and_a_linked_study_finds_its_neighbours(manifest, tmp_path):
    manifest(files=["disk/cache/0123", "disk/slides/b.svs", "disk/study/notes"])
    (tmp_path / "disk/study/a.svs").symlink_to(tmp_path / "disk/cache/0123")
    (tmp_path / "link").symlink_to(tmp_path / "disk/study")
    entries = (Entry("P1", "a", tmp_path / "link/a.svs"), Entry("P2", "b", tmp_path / "disk/slides/b.svs"))
    write_manifest(tmp_path / "link/cohort.csv", entries)
    assert read_manifest(tmp_path / "link/cohort.csv").entries == entries
    assert read_manifest(tmp_path / "disk/study/cohort.csv").entries[1] == entries[1]


def test_all_problems_are_found_at_once(manifest):
    path = manifest(
        "patient_id,image,annotations,mpp,split,region,slide_id",
        "good,0.svs",
        ",1.svs",
        "P2,gone.svs,gone.xml",
        "P3,2.svs,,40x,fold1,1 2 3",
        "P4,3.svs,,0,,0 0 0 9",
        "P5,4.svs,,,train",
        "p5,5.svs,,,test",
        "P6,6.svs",
        "P7,6.svs,,,,0 0 9 9",
        "P8,7.svs",
        "P8,7.svs",
        "P9,8.svs,,,,,same",
        "P9,9.svs,,,,,Same",
        "#REF!,",
        files=[f"{number}.svs" for number in range(10)],
    )
    cohort, problems = scan_manifest(path)
    assert list(cohort.patients) == ["good"]
    expected = [
        "row 3: patient_id is blank",
        "row 4: in image, there is no file",
        "row 4: in annotations, there is no file",
        "row 5: mpp '40x' is not a number",
        "row 5: split is 'fold1'",
        "row 5: region is '1 2 3'",
        "row 6: mpp 0 is not above zero",
        "row 6: region is '0 0 0 9'",
        "row 15: patient_id is #REF!",
        "row 15: in image, the cell is blank",
        "rows 7, 8: patient P5 is marked both train and test",
        "rows 9, 10: 6.svs is listed under patients P6, P7",
        "rows 11, 12: 7.svs is listed more than once",
        "rows 13, 14: the slide_id same is used more than once",
    ]
    for problem, start in zip(problems, expected, strict=True):
        assert problem.startswith(f"{path}, {start}")
    with pytest.raises(UserError) as refusal:
        read_manifest(path)
    assert str(refusal.value).splitlines() == problems


def test_a_long_list_of_problems_is_cut_and_no_rows_is_a_problem(manifest):
    with pytest.raises(UserError, match="and 10 more"):
        read_manifest(manifest("patient_id,image", *(f"P{n},{n}.svs" for n in range(30))))
    path = manifest()
    write_manifest(path, [])
    with pytest.raises(UserError, match="lists no images"):
        read_manifest(path)


def test_a_written_manifest_reads_back_and_moves_with_its_files(manifest, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    manifest(files=[f"old/{name}" for name in ("a.svs", "b.svs", "a.xml", "b;1.xml", "out/map.tif")])

    def entries(root):
        first = Entry("=1+1", "a", root / "a.svs", (root / "a.xml", root / "out/map.tif"), "-ve", mpp=1 / 3)
        return first, Entry(
            "P2", "b", root / "b.svs", (root / "a.xml", root / "b;1.xml"), region=Box(1, 2, 3, 4)
        )

    first, second = entries(old)
    write_manifest(
        old / "out/cohort.csv", [second, replace(first, extra={"map": old / "out/map.tif", "fold": 1})]
    )
    shutil.move(old, new)
    cohort = read_manifest(new / "out/cohort.csv")
    assert tuple(replace(entry, extra={}) for entry in cohort.entries) == entries(new)
    assert cohort.entries[0].extra == {"map": "map.tif", "fold": "1"}
    assert cohort.resolve("map.tif") == new / "out/map.tif"


def test_match_key():
    assert match_key(" Mu\u0308ller\u00a0 01\u200b") == match_key("MÜLLER 01")
    assert match_key("007") != match_key("7")


def test_file_stems_are_readable():
    assert [file_stem(name) for name in ("P01", "TCGA-A7_0.98")] == ["P01", "TCGA-A7_0.98"]
    assert file_stem("Müller 12/3").startswith("Muller_12_3~")


@given(st.lists(st.text("a/\\. _ü患\0", max_size=4) | st.sampled_from(["CON", "..", "a" * 300]), unique=True))
def test_file_stems_are_safe_and_distinct(names):
    stems = [file_stem(name) for name in names]
    assert len(set(stems)) == len(names)
    for stem in stems:
        assert stem[0].isalnum() and stem[-1] != "." and stem != "CON" and len(stem) <= 120
        assert stem.isascii() and not set(stem) & set("/\\ \0")


@pytest.mark.parametrize(("working_in", "by_way_of"), [("study", "study"), (".", "study"), ("study", "link")])
def test_a_moved_study_finds_its_own_files_and_those_outside_it(working_in, by_way_of, tmp_path, monkeypatch):
    image, outlines = tmp_path / "archive/a.png", tmp_path / "study/data/a.geojson"
    for file in (image, outlines):
        file.parent.mkdir(parents=True)
        file.touch()
    (tmp_path / "study/.dvc").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "study")
    monkeypatch.chdir(tmp_path / working_in)
    named = tmp_path / by_way_of / "data/a.geojson"
    write_manifest(tmp_path / "study/data/cohort.csv", [Entry("1", "a", image, (named,))])
    moved = tmp_path / "deeper/down/renamed"
    moved.parent.mkdir(parents=True)
    monkeypatch.chdir((tmp_path / "study").rename(moved))
    (entry,) = read_manifest(Path("data/cohort.csv")).entries
    assert (entry.image, entry.annotations) == (image, (moved / "data/a.geojson",))

import os
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from lobule.cohort.importers import import_cohort, layouts, sources
from lobule.cohort.manifest import read_manifest
from lobule.errors import UserError


@pytest.fixture
def data(tmp_path):
    def make(files):
        for name in files:
            path = tmp_path / "data" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(files[name] if isinstance(files, dict) else "")
        return tmp_path / "data"

    return make


@pytest.fixture
def run(tmp_path):
    def run(source, path, **settings):
        imported = import_cohort(source, path, tmp_path / "out", **settings)
        return read_manifest(imported.manifest), "\n".join(imported.notes)

    return run


def pairs(cohort, root):
    return {
        str(entry.image.relative_to(root)): [
            entry.patient_id,
            *(str(f.relative_to(root)) for f in entry.annotations),
        ]
        for entry in cohort.entries
    }


LAYOUTS = {
    "side by side": (
        "{patient}_*",
        {
            "P1_a.svs": ["P1", "P1_a.xml"],
            "P1_a2.SVS": ["P1", "P1_a2_annotations.geojson", "p1_A2.xml"],
            "P2_a.ndpi": ["P2", "P2_a.ndpi.ndpa"],
            "P3_a.ome.tif": ["P3", "P3_a_tissue_mask.png"],
            "P4_a_img.png": ["P4", "P4_a_label.png"],
            "P5_a.png": ["P5"],
        },
    ),
    "a folder per patient": (
        "{patient}/**",
        {
            "P1/he.svs": ["P1", "P1/he.xml"],
            "P2/he.svs": ["P2", "export/P2/he.geojson"],
            "P3/left/he.svs": ["P3", "P3/left/masks/he.png"],
            "P4/image.png": ["P4", "P4/mask.png"],
        },
    ),
    "parallel folders": (
        "Slide_{patient}/*",
        {"Slide_01/1.png": ["01", "GT_01/1.png"], "Slide_02/1.png": ["02", "GT_02/1.png"]},
    ),
    "regular expression": (
        r"case(\d+)",
        {"batch/case007-x.tif": ["007", "Ground Truth/case007-x.tif"], "case7.tif": ["7", "case7.json"]},
    ),
    "a file per patient": ("{patient}", {"Müller 1.svs": ["Müller 1", "Müller 1.xml"]}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_folder_layouts(data, run, layout):
    pattern, expected = LAYOUTS[layout]
    root = data([*expected, *(file for _, *files in expected.values() for file in files), "._P9_a.svs"])
    assert pairs(run("folder", root, pattern=pattern)[0], root) == expected


def test_files_that_are_left_over_are_reported_and_never_forced_into_pairs(data, run):
    strays = ["P1/he_2.xml", "P2/he.xml"]
    root = data(
        [
            "P1/he.svs",
            "P1/he_label.jpg",
            "P1/he.qpdata",
            "P2/ck5.svs",
            "P3/1.dcm",
            "P3/2.dcm",
            "x.png",
            *strays,
        ]
    )
    (root / "P1/loop").symlink_to(root)
    cohort, notes = run("folder", root, pattern="{patient}/*")
    assert pairs(cohort, root) == {"P1/he.svs": ["P1"], "P2/ck5.svs": ["P2"], "P3/1.dcm": ["P3"]}
    for note in (
        "fit no image (2): P1/he_2.xml, P2/he.xml.",
        "does not fit them (1): x.png.",
        "without annotations (3)",
        "photographs, left out (1): P1/he_label.jpg.",
        "GeoJSON (1): P1/he.qpdata.",
        "one slide (1): P3.",
    ):
        assert note in notes


@pytest.mark.parametrize("images", [".", "scans"])
def test_a_separate_folder_settles_rival_files(data, run, images):
    root = data(["scans/P1.tif", "old/P1.xml", "new/P1.xml"])
    with pytest.raises(UserError, match=r"scans/P1.tif has rival files: new/P1.xml, old/P1.xml"):
        run("folder", root, pattern="{patient}")
    data(["new/P1.png"])
    cohort, _ = run("folder", root / images, pattern="{patient}", annotations=root / "new")
    assert pairs(cohort, root) == {"scans/P1.tif": ["P1", "new/P1.png", "new/P1.xml"]}


def test_a_narrower_pattern_settles_rival_images(data, run):
    root = data(["P1.svs", "P1.png", "P1.xml"])
    with pytest.raises(UserError, match=r"P1.xml fits both P1.png and P1.svs"):
        run("folder", root, pattern="{patient}")
    assert pairs(run("folder", root, pattern="{patient}.svs")[0], root) == {"P1.svs": ["P1", "P1.xml"]}


def test_an_image_that_may_be_a_mask_is_pointed_out(data, run):
    _, notes = run("folder", data(["P1_a.tif", "P1_a_nuclei.png", "P1_b.tif"]), pattern="{patient}_*")
    assert "annotations= (2): P1_a.tif, P1_a_nuclei.png." in notes


def test_site_and_label_from_the_path(data, run):
    cohort, _ = run("folder", data(["Leeds/high/P1_3.png"]), pattern="{site}/{label}/{patient}_{block}")
    assert [(e.patient_id, e.site, e.label) for e in cohort.entries] == [("P1", "Leeds", "high")]


@pytest.mark.parametrize(
    ("source", "pattern", "message"),
    [
        ("folder", None, "Say where the patient is.*P1.svs"),
        ("folder", "{patient}_*", "fits no image.*P1.svs"),
        ("folder", "*.svs", "is not valid"),
        ("folder", r"(P)(\d)", "must mark the patient"),
        ("tnbc", "{patient}", "takes no pattern"),
        ("tnbc", None, "has no Slide_01"),
        ("idc", None, "has no <patient>"),
        ("brca_m2c", None, "has no images"),
        ("other", None, "Choose from: brca_m2c, folder, idc, nki, tnbc"),
    ],
)
def test_refusals_leave_nothing(data, run, tmp_path, source, pattern, message):
    with pytest.raises(UserError, match=message):
        run(source, data(["P1.svs"]), pattern=pattern)
    assert not (tmp_path / "out").exists()


def test_unusable_folders_and_names(data, run, tmp_path):
    root = data(["P1.svs"])
    (tmp_path / "file").touch()
    for path, out, message in (
        (root / "P1.svs", tmp_path / "out", "is not a folder"),
        (root, root / "out", "never changes"),
        (root, tmp_path / "file" / "out", "Cannot write"),
    ):
        with pytest.raises(UserError, match=message):
            import_cohort("folder", path, out, pattern="{patient}")
    with pytest.raises(UserError, match="not UTF-8"):
        run("folder", data([os.fsdecode(b"M\xfcller.svs")]), pattern="{patient}")


def test_importing_again_is_harmless_and_edits_survive(data, run):
    root = data(["Slide_01/01_1.png", "GT_01/01_1.png", "Slide_01/01_2.png", "GT_01/01_3.png"])
    cohort, notes = run("tnbc", root)
    assert "without a mask (1): 01_2.png" in notes and "without an image (1): 01_3.png" in notes
    assert run("tnbc", root) == (cohort, notes)
    edited = cohort.path.read_text().replace("0.25", "0.26")
    cohort.path.write_text(edited)
    with pytest.raises(UserError, match=r"would change .*cohort.csv"):
        run("tnbc", root)
    assert cohort.path.read_text() == edited


def test_a_new_source_is_one_file(data, run, tmp_path, monkeypatch):
    (tmp_path / "own_layout.py").write_text(
        "from lobule.cohort.importers.source import Found\n"
        "from lobule.cohort.manifest import Entry\n"
        "def find(request): return Found([Entry('P1', '', request.path / 'a.svs')])\n"
    )
    monkeypatch.setattr(layouts, "__path__", [*layouts.__path__, str(tmp_path)])
    assert "own_layout" in sources()
    assert list(run("own_layout", data(["a.svs"]))[0].patients) == ["P1"]


def test_idc_tiles_are_listed_once(data, run):
    tiles = ["10/0/10_x1_class0.png", "9/1/9_x1_class1.png"]
    cohort, notes = run("idc", data([*tiles, *(f"IDC_regular_ps50_idx5/{tile}" for tile in tiles)]))
    assert [(e.patient_id, e.label, e.mpp) for e in cohort.entries] == [("10", "0", None), ("9", "1", None)]
    assert "left out (2)" in notes


def test_a_patient_who_leaks_into_the_test_list_is_sealed_whole(data, run):
    names = ["TCGA-A7-0001-DX1", "TCGA-A7-0001-DX2", "TCGA-BH-0002-DX1"]
    files = {f"images/{name}.png": "" for name in names}
    files |= {
        f"labels/{names[0]}_gt_class_coords.txt": "10 200 1\r\n\r\n0 3 3",
        f"labels/{names[1]}_gt_class_coords.txt": "",
    }
    files |= {
        "brca_ds_train.txt": f"{names[0]}.png\n{names[2]}.png\ngone.png",
        "brca_ds_test.txt": f"{names[1]}.png",
    }
    cohort, notes = run("brca_m2c", data(files))
    assert [(e.site, e.split, e.extra["published_split"], len(e.annotations)) for e in cohort.entries] == [
        ("A7", "test", "train", 1),
        ("A7", "test", "test", 1),
        ("BH", "train", "train", 0),
    ]
    assert "(1): TCGA-A7-0001 (test and train)" in notes and "gone.png" in notes
    assert (
        cohort.entries[0].annotations[0].read_text() == "x,y,label\n200.5,10.5,lymphocyte\n3.5,0.5,stromal\n"
    )
    with pytest.raises(UserError, match="line 2: '1 2 4' is not y, x and a class"):
        run("brca_m2c", data({f"labels/{names[1]}_gt_class_coords.txt": "1 2 3\n1 2 4"}))


def test_real_tnbc_by_either_route(public_data, run, tmp_path):
    root = public_data / "tnbc"
    cohort, _ = run("tnbc", root)
    assert (len(cohort.entries), len(cohort.patients)) == (50, 11)
    assert {(entry.mpp, len(entry.annotations)) for entry in cohort.entries} == {(0.25, 1)}
    for number, pattern in enumerate(["{patient}_*", "Slide_{patient}/*", r"Slide_(\d+)"]):
        imported = import_cohort("folder", root, tmp_path / str(number), pattern=pattern)
        assert pairs(read_manifest(imported.manifest), root) == pairs(cohort, root)


def test_real_nki_cores(public_data, run):
    cohort, notes = run("folder", public_data / "nki_epithelium_stroma", pattern="{patient}")
    assert [f"0.{entry.annotations[0].name}" for entry in cohort.entries] == [
        e.image.name for e in cohort.entries
    ]
    assert "to be checked (7)" in notes


def test_real_nki_cores_by_name(public_data, run):
    cohort, _ = run("nki", public_data / "nki_epithelium_stroma")
    assert [(entry.annotations[0].stem, entry.mpp) for entry in cohort.entries] == [
        (name, 0.5) for name in cohort.patients
    ]
    assert len(cohort.patients) == 7


def test_real_brca_m2c(public_data, run):
    root = public_data / "brca_m2c"
    cohort, notes = run("brca_m2c", root)
    if not (root / "brca_ds_test.txt").exists():
        assert (len(cohort.entries), len(cohort.patients)) == (90, 83)
        assert "on one side (2)" in notes
        assert {entry.split for entry in cohort.entries} == {None}
    for entry in cohort.entries:
        y, x, kind = np.loadtxt(root / "labels" / f"{entry.image.stem}_gt_class_coords.txt", ndmin=2).T
        points = pd.read_csv(entry.annotations[0])
        np.testing.assert_array_equal(points[["x", "y"]], np.column_stack([x, y]) + 0.5)
        assert points["label"].tolist() == [["lymphocyte", "epithelial", "stromal"][int(k) - 1] for k in kind]


def test_real_idc(public_data, run):
    cohort, _ = run("idc", public_data / "idc_patches")
    assert Counter(entry.label for entry in cohort.entries) == Counter(
        tile.stem[-1] for tile in (public_data / "idc_patches").glob("*/*/*.png")
    )
    assert all(entry.slide_id.startswith(f"{entry.patient_id}_") for entry in cohort.entries)

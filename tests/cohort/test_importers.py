import json
import os
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from lobule import api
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
    "opened through Bio-Formats": (
        "{patient}_*",
        {
            "P1_a.ome.tif": ["P1", "export/P1_a.ome.tif - Image0.geojson"],
            "P2_a.svs": ["P2", "P2_a.svs - P2_a.svs #1.geojson"],
            "P3_a.ome.tiff": ["P3", "P3_a - Image0.geojson"],
            "P4_a.ome.tif": ["P4", "P4_a.ome.tif - Image0-labels.png"],
        },
    ),
    "arrays, bitmaps and LabelMe": (
        "{patient}",
        {"P1.png": ["P1", "P1.npy"], "P2.bmp": ["P2", "P2_mask.bmp"], "P3.jpg": ["P3", "P3.json"]},
    ),
    "a mask per class, by name": (
        "{patient}",
        {
            "P1.png": ["P1", "masks/P1_stroma.png", "masks/P1_tumour.png"],
            "P1_2.png": ["P1_2", "masks/P1_2_tumour.png"],
            "P2.png": ["P2", "P2_mask_stroma.png", "tumour_P2_mask.png"],
        },
    ),
    "a mask per class, by folder": (
        "{patient}",
        {"images/P1.png": ["P1", "masks/nuclei/P1.png", "masks/tumour/P1.png"]},
    ),
    "a mask per class, in the image's folder": (
        "{patient}/*",
        {
            "P1/he.svs": ["P1", "P1/masks/stroma.png", "P1/masks/tumour.png"],
            "P2/P2.svs": ["P2", "masks/P2/tumour.png"],
        },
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
    run("tnbc", root)
    assert cohort.path.read_text() == edited


def test_importing_again_adds_new_slides_and_keeps_the_old_ones_ids(data, run):
    run("folder", data(["P1/he.svs"]), pattern="{patient}/*")
    root = data(["P1/he.xml", "P2/he.svs"])
    cohort, _ = run("folder", root, pattern="{patient}/*")
    assert pairs(cohort, root) == {"P1/he.svs": ["P1", "P1/he.xml"], "P2/he.svs": ["P2"]}
    assert [entry.slide_id for entry in cohort.entries] == ["he", "P2_he"]


def test_another_cohorts_manifest_is_not_replaced(data, run):
    root = data(["Leeds/P1.svs", "York/P1.svs"])
    cohort, _ = run("folder", root / "Leeds", pattern="{patient}")
    with pytest.raises(UserError, match="another cohort's"):
        run("folder", root / "York", pattern="{patient}")
    assert read_manifest(cohort.path) == cohort


@pytest.mark.parametrize("separator", [",", ";"])
def test_importing_again_updates_an_edited_manifest(data, run, separator):
    root = data(["P1.svs", "P2.svs", "P3.svs", "P4.svs", "P5.svs"])
    manifest = run("folder", root, pattern="{patient}")[0].path
    table = pd.read_csv(manifest, dtype=str).assign(
        **{"ER status": ["007", "neg", "pos", "pos", "=1"]}, mpp="0,25"
    )
    table.loc[1, "patient_id"] = "P1"
    edited = "My cohort\n" + table.drop(2).to_csv(index=False, sep=separator)
    manifest.write_text(edited)
    (root / "P4.svs").unlink()
    for added in ("P6", "P7"):
        cohort, notes = run("folder", data(["P2.xml", f"{added}.svs"]), pattern="{patient}")
        assert f"Added (1): {added}.svs" in notes
    assert pairs(cohort, root) == {
        "P1.svs": ["P1"],
        "P2.svs": ["P1", "P2.xml"],
        **{f"{name}.svs": [name] for name in ("P5", "P6", "P7")},
    }
    assert [(entry.extra["er_status"], entry.mpp) for entry in cohort.entries] == [
        *((status, 0.25) for status in ("007", "neg", "=1")),
        *[("", None)] * 2,
    ]
    assert "ER status" in manifest.read_text()
    assert [path.read_text() for path in manifest.parent.glob("cohort.*.csv")] == [edited]


def test_the_pixel_size_is_given_at_import(data, study):
    given = {"source": "folder", "path": data(["P1.png", "P2.png"]), "pattern": "{patient}"}
    manifest = api.import_cohort(**given, out="out", mpp=0.46)
    assert [entry.mpp for entry in read_manifest(manifest).entries] == [0.46, 0.46]
    with pytest.raises(UserError, match=r"mpp=0.* above 0"):
        api.import_cohort(**given, out="out", mpp=0)
    with pytest.raises(UserError, match="`mpp` would have no effect"):
        api.import_cohort(source="demo", mpp=0.5)


@pytest.mark.parametrize(
    ("files", "sides"),
    [
        (["train/A.png", "val/B.png", "test/C.png"], ["train", "train", "test"]),
        (["set/Training Data/A.png", "set/MoNuSegTestData/B.png"], ["train", "test"]),
        (["train/A.png", "valid/B.png"], ["train", "test"]),
        (["cases/A.png", "hold-out/B.png"], [None, "test"]),
        (["train/A_1.png", "test/A_2.png", "train/B.png"], ["test", "test", "train"]),
        (["A_train.png", "B_testA.png"], ["train", "test"]),
        (["test/A.png", "test/B.png"], [None, None]),
        (["HE/A.png", "HER2 test/B.png"], [None, None]),
    ],
)
def test_train_and_test_folders_are_followed(data, run, files, sides):
    cohort, _ = run("folder", data(files), pattern=r"([A-C])[^/]*$")
    assert [entry.split for entry in cohort.entries] == sides


def coco(*names):
    images = [{"id": number, "file_name": name} for number, name in enumerate(names)]
    return json.dumps({"images": images, "annotations": [], "categories": []})


def test_a_coco_file_goes_with_the_images_that_it_lists(data, run):
    files = dict.fromkeys(["train/1.png", "train/2.png", "train/3.png", "val/1.png", "notes.json"], "")
    root = data(files | {"ann/train.json": coco("1.png", "2.jpg", "gone.png"), "ann/val.json": coco("1.png")})
    cohort, notes = run("folder", root, pattern=r"(.*)\.png")
    assert [found[1:] for found in pairs(cohort, root).values()] == [
        ["ann/train.json"],
        ["ann/train.json"],
        [],
        ["ann/val.json"],
    ]
    assert "fit no image (1): notes.json" in notes
    with pytest.raises(UserError, match=r"train/2.png is listed in each of ann/all.json, ann/train.json"):
        run("folder", data({"ann/all.json": coco("2.png")}), pattern="{patient}")


def test_masks_that_only_their_pixels_tell_from_images(data, run):
    root = data(["P2.svs"])
    random = np.random.default_rng(0)
    for name in ("P1", "P1_left"):
        Image.fromarray(random.integers(0, 256, (32, 32, 3), np.uint8)).save(root / f"{name}.png")
    for name in ("P1_tumour", "P1_stroma"):
        Image.fromarray(np.tri(32, dtype=np.uint8) * 255).save(root / f"{name}.png")
    assert pairs(run("folder", root, pattern=r"(P\d)")[0], root) == {
        "P1.png": ["P1", "P1_stroma.png", "P1_tumour.png"],
        "P1_left.png": ["P1"],
        "P2.svs": ["P2"],
    }


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["masks/reader1/P1.png", "masks/reader2/P1.png"], "rival files"),
        (["masks/P1.png", "GT/P1.png"], "rival files"),
        (["P1.geojson", "P1.ome.tif - Image0.geojson"], "several exports"),
    ],
)
def test_versions_are_never_added_up(data, run, files, message):
    with pytest.raises(UserError, match=message):
        run("folder", data(["P1.ome.tif", *files]), pattern="{patient}")


def test_another_series_and_another_slides_mask_stay_unpaired(data, run):
    root = data(["P1.ome.tif", "P1.ome.tif - Image1.geojson", "P1_CK5_mask.png"])
    assert pairs(run("folder", root, pattern="{patient}")[0], root) == {"P1.ome.tif": ["P1"]}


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

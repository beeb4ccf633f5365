import shutil

import numpy as np
import pandas as pd
import pytest
import shapely
from scipy.stats import norm, pearsonr

from lobule.annotations import read_annotations, write_shapes
from lobule.demo import generate_cohort
from tests.demo.reading import Demo
from tests.demo.test_files import TINY


def labels_at(shapes, points):
    """The label of the smallest shape at each point, or nothing."""
    found = np.full(len(points), "", object)
    for label, outline in sorted(shapes[["label", "geometry"]].to_numpy(), key=lambda row: -row[1].area):
        found[shapely.contains(outline, np.asarray(points))] = label
    return found


def test_the_truth_has_every_cell_and_the_areas_that_analyses_need(small):
    for slide, shapes, region in small.annotations("truth"):
        cells = small.nuclei[small.nuclei["slide"] == slide]
        assert region.area == 1024**2
        assert shapes.loc[cells.index, "label"].tolist() == cells["label"].tolist()
        assert shapely.distance(shapes.loc[cells.index, "geometry"], cells["centre"]).max() < 0.1
        assert shapes.drop(cells.index)["geometry"].tolist() == small.outlines(
            slide, "tissue", "duct", "invasive"
        )


@pytest.mark.parametrize(("name", "side"), [("nuclei", 512), ("truth_nuclei", 1024)])
def test_no_nucleus_in_the_reviewed_region_is_left_out(small, name, side):
    for slide, shapes, region in small.annotations(name):
        outlines = small.nuclei.loc[small.nuclei["slide"] == slide, "geometry"]
        assert region.area == side**2
        assert shapes.query("label == 'nucleus'")["geometry"].tolist() == [
            *filter(region.intersects, outlines)
        ]
        assert ("duct" in set(shapes["label"])) == (name == "truth_nuclei")


@pytest.mark.parametrize(("name", "lesion"), [("tdlu", "Ignore*"), ("truth_tdlu", "")])
def test_tdlu_classes_agree_with_where_the_cells_live(small, name, lesion):
    expected = dict.fromkeys(("duct", "myoepithelium", "nest", "invasive"), lesion) | {
        **dict.fromkeys(("stroma", "periductal", "lymphoid cluster"), "extralobular stroma"),
        "acinus": "epithelium",
        "lobule": "intralobular stroma",
        "vessel": "vessel",
    }
    for slide, shapes, region in small.annotations(name):
        cells = small.nuclei[
            (small.nuclei["slide"] == slide) & shapely.contains(region, small.nuclei["centre"])
        ]
        assert (labels_at(shapes, cells["centre"]) == cells["compartment"].map(expected)).all()
        assert shapes.query("label == 'epithelium'")["geometry"].tolist() == small.outlines(slide, "acinus")
        assert (shapes["label"] == "lumen").sum() == (shapes["label"] == "epithelium").sum()


def test_tdlu_boxes_hold_every_lobule_and_some_fat_but_not_the_whole_slide(full):
    for slide, shapes, region in full.annotations("tdlu"):
        lobules = full.outlines(slide, "lobule")
        assert lobules
        assert shapely.contains(region, lobules).all()
        assert region.area < 0.7 * 512**2
        fat = shapely.union_all(shapes.loc[shapes["label"] == "fat", "geometry"])
        assert fat.intersection(region).area * full.mpp**2 > 2000
    assert set(full.structures["involution"].dropna()) == set(range(6))


def test_a_slide_without_lobules_or_ducts_still_says_what_was_reviewed(tmp_path):
    folder = generate_cohort(tmp_path, patients=1, **TINY).parent
    for path in folder.glob("truth/*.structures.parquet"):
        write_shapes(path, read_annotations(path).shapes.query("label == 'tissue'"))
    demo = Demo(folder)
    for name in ("tdlu", "lobules", "grades", "ck5", "compartments"):
        assert all(region.area for _, _, region in demo.annotations(name))
    assert list(pd.read_csv(folder / "lobule_readers.csv")) == ["slide_id", "object_id", "reader", "label"]


def test_compartments_share_out_the_tissue_and_match_the_cells(small):
    for slide, shapes, _ in small.annotations("compartments"):
        (tissue,) = small.outlines(slide, "tissue")
        assert shapely.area(shapes["geometry"]).sum() == pytest.approx(tissue.area, rel=1e-4)
        assert shapely.union_all(shapes["geometry"]).area == pytest.approx(tissue.area, rel=1e-4)
        cells = small.nuclei.query("slide == @slide and compartment != 'vessel'")
        expected = np.where(cells["label"] == "epithelial", "epithelium", "stroma")
        assert (labels_at(shapes, cells["centre"]) == expected).all()
        empty = shapely.point_on_surface(small.outlines(slide, "necrosis", "blood", "lumen", "adipocyte"))
        assert set(labels_at(shapes, empty)) == {"other"}


def test_grades_and_lobules_are_the_true_ones(full):
    grades, lobules = (
        pd.concat(each[1] for each in full.annotations(name)) for name in ("grades", "lobules")
    )
    ducts = full.structures.query("label == 'duct'")
    assert grades["label"].astype(int).to_dict() == ducts["grade"].to_dict()
    assert lobules["geometry"].to_dict() == full.structures.query("label == 'lobule'")["geometry"].to_dict()


@pytest.mark.parametrize(
    ("name", "table", "column", "scale", "readers"),
    [
        ("grades", "grade", "grade", (1, 3), [(0, 0.3), (0.2, 0.4), (-0.2, 0.5)]),
        ("lobules", "lobule", "involution", (0, 5), [(0, 0.35), (0.2, 0.45), (-0.2, 0.55), (0, 0.7)]),
    ],
)
def test_readers_err_as_the_manual_says(tmp_path, small, name, table, column, scale, readers):
    """On two thousand copies of one structure, at a level from which a reader can err either way."""
    folder = shutil.copytree(small.folder, tmp_path / "demo", ignore=shutil.ignore_patterns("*_readers.csv"))
    for path in folder.glob("truth/*.structures.parquet"):
        one = read_annotations(path).shapes.dropna(subset=column).query("label != 'invasive'").iloc[[0] * 400]
        write_shapes(path, one.assign(id=[str(number) for number in range(400)], **{column: 2}))
    Demo(folder).manifest(name)
    reads = pd.read_csv(folder / f"{table}_readers.csv", dtype=str)
    assert not reads.duplicated(["slide_id", "object_id", "reader"]).any()
    assert len(reads) / (2000 * len(readers)) == pytest.approx(0.97, abs=0.01)
    assert (reads["label"] == "ungradable").mean() == pytest.approx(0.03 * (name == "lobules"), abs=0.01)
    for (_, read), (bias, noise) in zip(
        reads.query("label != 'ungradable'").groupby("reader"), readers, strict=True
    ):
        levels = read["label"].astype(int)
        assert levels.between(*scale).all()
        assert (levels < 2).mean() == pytest.approx(norm.cdf(-0.5, bias, noise), abs=0.03)
        assert (levels > 2).mean() == pytest.approx(norm.sf(0.5, bias, noise), abs=0.03)


def test_ck5_ducts_are_like_the_true_ones_but_not_the_same(full):
    drawn = pd.concat(shapes for _, shapes, _ in full.annotations("ck5"))["geometry"]
    ducts = full.structures.query("label == 'duct'")
    true = ducts.loc[drawn.index, "geometry"]
    overlap = shapely.area(shapely.intersection(drawn, true)) / shapely.area(shapely.union(drawn, true))
    assert overlap.between(0.75, 0.99).all()
    assert 0.9 < len(drawn) / len(ducts) < 1
    areas = [shapely.area(outlines).groupby(ducts["slide"]).sum() for outlines in (drawn, ducts["geometry"])]
    assert 0.6 < pearsonr(*areas).statistic < 0.99

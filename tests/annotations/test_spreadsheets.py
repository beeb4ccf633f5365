import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile

from lobule.annotations import read_annotations
from lobule.errors import UserError
from lobule.frame import Box
from lobule.slides import open_slide
from tests.annotations.samples import saved


def test_points_from_a_european_spreadsheet(tmp_path):
    annotations = read_annotations(
        saved(tmp_path / "a.csv", "Y;X;Class;Object ID\n2,5;1;01;007\n\n4;3,25;;7\n")
    )
    assert annotations.shapes["geometry"].tolist() == [shapely.Point(1, 2.5), shapely.Point(3.25, 4)]
    assert annotations.shapes["id"].tolist() == ["007", "7"]
    assert (annotations.labels("points"), annotations.labels("areas")) == (["01", "unlabelled"], [])


def test_scored_boxes_are_predictions(tmp_path):
    shapes = read_annotations(saved(tmp_path / "a.csv", "x,y,width,height,confidence\n1,2,3,4,0.5\n")).shapes
    assert (shapes["geometry"][0].bounds, shapes["origin"][0], shapes["score"][0]) == (
        (1, 2, 4, 6),
        "predicted",
        0.5,
    )


def test_boxes_given_by_their_centres(tmp_path):
    shapes = read_annotations(saved(tmp_path / "a.csv", "Center X,Center Y,W,H\n10,20,4,6\n")).shapes
    assert shapes["geometry"][0].bounds == (8, 17, 12, 23)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,2\n3,\n", "row 3"),
        ("x,y\n1,two\n", "row 2"),
        ("x,label\n1,a\n", "need the columns"),
        ("xmin,ymin,xmax,ymax\n5,5,2,9\n", "row 2 has a box of negative size"),
        ("image,x,y\na,1,2\nb,3,4\n", "several images"),
        ("x;y\n1.250;3.000\n", "row 2.*1.250"),
        ("x;y\n980;12\n1.250;40\n", "row 3.*1.250"),
        ("x\ty\n1.250\t3.000\n", "row 2.*1.250"),
        ("x,y,label,class\n1,2,1,a\n3,4,2,a\n", "'label' and 'class' could each hold"),
        ("x,y,centroid_x,centroid_y\n1,2,30,40\n", "in one place"),
        ("x,y,anchor_x,anchor_y,w,h\n1,2,3,4,5,6\n", "could be a box's corner"),
        ("x1,y1,x2,y2,x3,y3\n0,0,9,0,9,9\n", "more than a box"),
        ("cx,cy,w,h\n0.5,0.5,0.1,0.2\n", "fractions of the image"),
        ('coords_x,coords_y\n"1,2,3","1,2"\n', "row 2 needs equally many"),
        ("wkt\nPOLYGON ((0 0\n", "row 2 needs a point"),
        ("Centroid X µm,Centroid Y µm\n1,2\n", "in microns"),
    ],
)
def test_bad_rows_are_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_annotations(saved(tmp_path / "a.csv", text))


def test_nucls_outlines(tmp_path):
    text = """,raw_classification,main_classification,super_classification,type,xmin,ymin,xmax,ymax,coords_x,coords_y
0,tumor,tumor_nonMitotic,tumor_any,polyline,40,27,64,51,"40,52,64,52,40","39,27,39,51,39"
1,lymphocyte,lymphocyte,sTIL,rectangle,0,0,4,5,"0,4,4,0,0","0,0,5,5,0"
2,fibroblast,nonTILnonMQ_stromal,nonTIL_stromal,point,7,8,7,8,7,8
"""
    shapes = read_annotations(saved(tmp_path / "a.csv", text)).shapes
    assert shapes["label"].tolist() == ["tumor", "lymphocyte", "fibroblast"]
    assert [shape.area for shape in shapes["geometry"]] == [288, 20, 0]
    assert shapes["geometry"][2] == shapely.Point(7, 8)


@pytest.mark.parametrize(
    "text",
    [
        " ,Label,Area,X,Y,BX,BY,Width,Height\n1,a.tif:0001,9,13.5,24.125,10,20,8,6\n",
        " \tX\tY\tBX\tBY\tWidth\tHeight\n1\t13.500\t24.125\t10\t20\t8\t6\n",
        " ,X,Y,BX,BY,Width,Height\n1,3.4,6.0,2.5,5,2,1.5\n",  # calibrated, in microns
        "x,y,left,top,width,height\n13,24,10,20,8,6\n",
        "centroid_x,centroid_y,x,y,w,h\n13,24,10,20,8,6\n",
        "centroid_x,centroid_y,bbox_x,bbox_y,bbox_width,bbox_height\n13,24,10,20,8,6\n",
        "x0,y0,x1,y1,type\n10,20,18,26,rectangle\n",
        'x,y,geometry\n13,24,"POLYGON ((10 20, 18 20, 18 26, 10 26, 10 20))"\n',
    ],
)
def test_a_centroid_is_not_taken_for_a_corner(tmp_path, text):
    slide = open_slide(saved(tmp_path / "a.png", np.zeros((40, 40, 3), np.uint8)), 0.25)
    shapes = read_annotations(saved(tmp_path / "a.csv", text), slide).shapes
    assert shapes["geometry"][0].equals(shapely.box(10, 20, 18, 26))
    assert shapes["label"][0] == "unlabelled"


@pytest.mark.parametrize("text", ["x,y\n1.250,3.000\n", "x;y\n1.25;3.000\n", "X\tY\n1.250\t3.000\n"])
def test_three_decimals_that_cannot_be_thousands(tmp_path, text):
    slide = open_slide(saved(tmp_path / "a.png", np.zeros((40, 40, 3), np.uint8)))
    assert read_annotations(saved(tmp_path / "a.csv", text), slide).shapes["geometry"][0].coords[0] == (
        1.25,
        3,
    )


def test_thousands_are_refused_in_a_table_of_several_images_too(tmp_path):
    slide = open_slide(saved(tmp_path / "a.png", np.zeros((40, 40, 3), np.uint8)))
    with pytest.raises(UserError, match=r"row 2.*1\.250"):
        read_annotations(saved(tmp_path / "a.csv", "image;x;y\na.png;1.250;3.000\nb.png;1;2\n"), slide)


def test_points_that_were_named_and_not_classified(tmp_path):
    text = "x\ty\tclass\tname\tcolor\n1\t1\t\ttumour\t255\n3\t1\t\tlymphocyte\t9\n5\t1\tstroma\tmine\t9\n"
    labels = read_annotations(saved(tmp_path / "a.tsv", text)).shapes["label"]
    assert labels.tolist() == ["tumour", "lymphocyte", "stroma"]
    numbered = saved(tmp_path / "b.csv", "x,y,name\n1,1,cell 1\n2,2,cell 2\n")
    assert read_annotations(numbered).labels("points") == ["unlabelled"]


@pytest.mark.parametrize("unit", ["µm", "μm", "um"])
def test_qupath_measurements_in_microns(tmp_path, unit):
    slide = open_slide(saved(tmp_path / "a.png", np.zeros((80, 80, 3), np.uint8)), 0.5)
    header = f"Image\tObject ID\tName\tClassification\tCentroid X {unit}\tCentroid Y {unit}\n"
    path = saved(tmp_path / "a.tsv", header + "a.png\t1\t\tTumor\t20\t30\nb.png\t2\t\tStroma\t1\t2\n")
    shapes = read_annotations(path, slide).shapes
    assert (shapes["geometry"].tolist(), shapes["label"].tolist()) == ([shapely.Point(40, 60)], ["Tumor"])
    slide.bounds = Box(5, 7, 70, 70)
    assert read_annotations(path, slide).shapes["geometry"][0] == shapely.Point(45, 67)
    with pytest.raises(UserError, match="mpp"):
        read_annotations(path, open_slide(slide.path))


def test_microns_go_by_the_pixel_size_that_qupath_saw(tmp_path):
    image = tmp_path / "a.tif"
    tifffile.imwrite(
        image, np.zeros((80, 80, 3), np.uint8), resolution=(25_000, 25_000), resolutionunit="CENTIMETER"
    )
    path = saved(tmp_path / "a.csv", "Centroid X µm,Centroid Y µm\n20,30\n")
    assert read_annotations(path, open_slide(image, 0.41)).shapes["geometry"][0].coords[0] == pytest.approx(
        (50, 75)
    )
    with pytest.raises(UserError, match="either may have been used"):
        read_annotations(path, open_slide(image, 0.8))


def test_foreign_parquet_is_refused(tmp_path):
    pd.DataFrame({"x": [1]}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(UserError, match="that Lobule wrote"):
        read_annotations(tmp_path / "a.parquet")

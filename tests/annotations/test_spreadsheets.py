import pandas as pd
import pytest
import shapely

from lobule.annotations import read_annotations
from lobule.errors import UserError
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
    ],
)
def test_bad_rows_are_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_annotations(saved(tmp_path / "a.csv", text))


def test_foreign_parquet_is_refused(tmp_path):
    pd.DataFrame({"x": [1]}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(UserError, match="that Lobule wrote"):
        read_annotations(tmp_path / "a.parquet")

import math

import numpy as np
import pytest
import shapely

from lobule.annotations import read_annotations
from lobule.errors import UserError
from lobule.frame import Box
from tests.annotations.samples import (
    asap_xml,
    imagescope_xml,
    nanometres,
    ndpa_xml,
    region_xml,
    saved,
    slide_like,
)


def square(low, high):
    return [(low, low), (high, low), (high, high), (low, high)]


def areas(annotations):
    return shapely.area(annotations.shapes["geometry"].to_numpy()).tolist()


def test_negative_regions_cut_holes_but_spare_islands(tmp_path):
    regions = [
        region_xml(square(20, 80), negative=1),
        region_xml(square(0, 100)),
        region_xml(square(40, 50)),
        region_xml(square(200, 210), negative=1),
    ]
    annotations = read_annotations(saved(tmp_path / "a.xml", imagescope_xml(*regions)))
    assert areas(annotations) == [100**2 - 60**2, 100]
    assert annotations.notes == [
        "a.xml: left out negative regions that cut nothing in their own layer (1): 1.4"
    ]


def test_imagescope_shapes(tmp_path):
    corners = [(10, 20), (210, 120)]
    regions = [region_xml(corners, kind, text=f"t{kind}") for kind in "1234"] + [region_xml([(5, 6)], "5")]
    annotations = read_annotations(saved(tmp_path / "a.xml", imagescope_xml(*regions, name="")))
    assert areas(annotations) == pytest.approx([20000, math.pi * 100 * 50, 0], rel=0.002)
    assert annotations.shapes["geometry"][1].bounds == pytest.approx((10, 20, 210, 120))
    assert annotations.shapes["label"].tolist() == ["t1", "t2", "layer 1"]
    assert "rulers and arrows (2)" in annotations.notes[0]


def test_repair_keeps_all_that_an_outline_encloses(tmp_path):
    bow_tie = [(0, 0), (10, 10), (10, 0), (0, 10)]
    overshoot = square(0, 10) + square(0, 4)
    regions = map(region_xml, [bow_tie, overshoot, [(1, 1), (2, 2)], [(0, 0), (1, 1), (2, 2)]])
    annotations = read_annotations(saved(tmp_path / "a.xml", imagescope_xml(*regions)))
    assert areas(annotations) == [50, 100]
    assert annotations.notes == [
        "a.xml: repaired self-crossing outlines (2): 1, 2",
        "a.xml: left out shapes that enclose nothing (2): 3, 4",
    ]


def test_asap_shapes(tmp_path):
    ring = [(100 * math.cos(n * math.pi / 4), 100 * math.sin(n * math.pi / 4)) for n in range(8)]
    shapes = [
        ("Spline", ring),
        ("Dot", square(2, 4)),
        ("PointSet", [("1,5", "2,25"), (3, 4)]),
        ("Measurement", ring),
    ]
    annotations = read_annotations(saved(tmp_path / "a.xml", asap_xml(*shapes)))
    curve, *points = annotations.shapes["geometry"]
    assert curve.area == pytest.approx(math.pi * 100**2, rel=0.015)  # the octagon is 10% short
    assert [point.coords[0] for point in points] == [(3, 3), (1.5, 2.25), (3, 4)]
    assert annotations.shapes["id"].is_unique


def barry_goldman(controls, steps=200):
    """The oracle for centripetal Catmull-Rom curves: Barry and Goldman's pyramid of linear interpolations."""
    curve = []
    for start in range(len(controls)):
        points = np.roll(controls, 1 - start, axis=0)[:4]
        knots = np.append(0, np.cumsum(np.linalg.norm(np.diff(points, axis=0), axis=1) ** 0.5))
        t = np.linspace(knots[1], knots[2], steps)[:, None]
        for low, span in (0, 1), (0, 2), (1, 1):
            shares = [
                (t - knots[low + n]) / (knots[low + n + span] - knots[low + n])
                for n in range(len(points) - 1)
            ]
            points = [(1 - share) * points[n] + share * points[n + 1] for n, share in enumerate(shares)]
        curve.append(points[0])
    return shapely.LineString(np.concatenate(curve))


def test_asap_splines_are_centripetal(tmp_path):
    controls = [(0, 0), (12, -5), (900, 20), (930, 60), (400, 700), (30, 90)]
    twice_clicked = [*controls[:2], *controls[1:], controls[0]]
    path = saved(tmp_path / "a.xml", asap_xml(("Spline", controls), ("Spline", twice_clicked)))
    for curve in read_annotations(path).shapes["geometry"]:
        assert shapely.hausdorff_distance(curve.exterior, barry_goldman(np.array(controls, float))) < 0.2


def halo_xml(kind, vertices, endcaps=0):
    points = "".join(f'<V X="{x}" Y="{y}"/>' for x, y in vertices)
    region = (
        f'<Region Type="{kind}" HasEndcaps="{endcaps}" NegativeROA="0"><Vertices>{points}</Vertices></Region>'
    )
    return f'<Annotations><Annotation Name="duct"><Regions>{region}</Regions></Annotation></Annotations>'


@pytest.mark.parametrize("name", ["a.annotations", "a.xml"])
def test_halo_counts_from_the_scanned_bounds(tmp_path, name):
    slide = slide_like(700, 500, Box(100, 100, 600, 400), vendor="mirax")
    path = saved(tmp_path / name, halo_xml("Rectangle", [(300, 200), (400, 300)]))
    assert read_annotations(path, slide).shapes["geometry"][0].bounds == (400, 300, 500, 400)


def test_an_open_halo_stroke_is_no_area(tmp_path):
    stroke = [(0, 0), (300, 200), (700, 200), (1000, 0)]
    annotations = read_annotations(saved(tmp_path / "a.annotations", halo_xml("Polygon", stroke, endcaps=1)))
    assert len(annotations) == 0
    assert annotations.notes == ["a.annotations: left out open lines, which enclose no area (1): 1.1"]
    assert areas(read_annotations(saved(tmp_path / "a.annotations", halo_xml("Polygon", stroke)))) == [
        140_000
    ]


def test_imagescope_shows_leica_slides_turned(tmp_path):
    slide = slide_like(3000, 2000, Box(1000, 500, 600, 400), vendor="leica")
    scanned = np.zeros((400, 600))
    scanned[30:50, 100:170] = 1
    rows, columns = np.nonzero(np.rot90(scanned, -1))
    corners = [(columns.min(), rows.min()), (columns.max() + 1, rows.max() + 1)]
    path = saved(tmp_path / "a.xml", imagescope_xml(region_xml(corners, "1")))
    assert read_annotations(path, slide).shapes["geometry"][0].bounds == (1100, 530, 1170, 550)

    unturned = saved(tmp_path / "b.xml", imagescope_xml(region_xml([(1100, 530), (1170, 550)], "1")))
    with pytest.raises(UserError, match="better unturned"):
        read_annotations(unturned, slide)
    slide.properties["openslide.region[1].x"] = "2000"
    with pytest.raises(UserError, match="several scanned regions"):
        read_annotations(path, slide)


def test_ndpa_circle_and_pin(tmp_path):
    slide = slide_like()
    circle = f'<annotation type="circle">{nanometres(50, 60, slide)}<radius>4600</radius></annotation>'
    pin = f'<annotation type="pin">{nanometres(7, 9, slide)}</annotation>'
    path = saved(tmp_path / "a.ndpa", ndpa_xml(circle, pin, ""))
    circle, pin = read_annotations(path, slide).shapes["geometry"]
    assert circle.bounds == pytest.approx((40, 60 - 4600 / 450, 60, 60 + 4600 / 450))
    assert pin.coords[0] == pytest.approx((7, 9))
    with pytest.raises(UserError, match=r"original \.ndpi"):
        read_annotations(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<!DOCTYPE a [<!ENTITY b "c"><!ENTITY d "&b;&b;">]><Annotations>&d;</Annotations>', "entities"),
        ("<a>" * 1000, "nested more than"),
        ('<?xml version="1.0" encoding="nonesuch"?><Annotations/>', "broken XML"),
        (imagescope_xml(region_xml([("left", 1)])), "region 1.1 has a bad coordinate"),
        (imagescope_xml(region_xml([("nan", 1)])), "bad coordinate"),
        (imagescope_xml(region_xml(square(0, 1e30))), "pixels away"),
    ],
)
def test_bad_xml_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_annotations(saved(tmp_path / "a.xml", text))

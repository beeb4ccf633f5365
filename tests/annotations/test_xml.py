import math

import pytest
import shapely

from lobule.annotations import read_annotations
from lobule.errors import UserError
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
        "a.xml: repaired self-crossing outlines (2): 1.1, 1.2",
        "a.xml: left out shapes that enclose nothing (2): 1.3, 1.4",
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
    assert annotations.shapes["id"].tolist() == ["1", "2", "3.1", "3.2"]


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

import base64
import io
import json

import cv2
import numpy as np
import pytest
from PIL import Image
from shapely import Point, box

from lobule import UserError, api, read_annotations
from lobule.cli.main import main
from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.manifest import Entry
from lobule.report.check import draw_slide
from lobule.slides import write_pyramid
from tests.annotations.samples import imagescope_xml, region_xml
from tests.cohorts import discs, write_cohort, write_outlines

HOSTILE = "<b>=1+1"


@pytest.fixture
def messy(study):
    write_cohort(study, 7)
    glassy = np.full((1024, 1024, 3), 244, np.uint8)
    glassy[:400, :400] = discs(0, 400)[0]
    write_pyramid(study / "slide.tif", glassy, 0.5)
    write_outlines(
        study / "slide.geojson",
        [("foreground", box(20, 20, 60, 60)), ("foreground", box(800, 800, 840, 840))],
    )
    write_outlines(study / "typo.geojson", [(HOSTILE, box(5, 5, 30, 30))])
    write_outlines(study / "far.geojson", [("foreground", box(5000, 5000, 5030, 5030))])
    (study / "cut.png").write_bytes((study / "P06.png").read_bytes()[:3000])
    (study / "broken.xml").write_text("<Annotations><Annotation>")
    (study / "cohort.csv").write_text(
        "patient_id,image,annotations,site\n"
        f"{HOSTILE},P00.png,P00_mask.png,A\nP1,P01.png,typo.geojson,A\nP2,P02.png,far.geojson,B\n"
        "P3,cut.png,,B\nP4,P04.png,broken.xml,B\nP5,gone.png,,B\nP6,copy.png,,B\nP7,slide.tif,slide.geojson,B\n"
    )
    (study / "copy.png").write_bytes((study / "P00.png").read_bytes())
    (study / "patients.csv").write_text("patient_id,age\nP1,50\nP99,60\n")
    (study / "readers.csv").write_text("slide_id,object_id,reader,label\nslide,77,A,2\nnone,1,A,1\n")
    return ["cohort=cohort.csv", "classes=[foreground]", "mpp=0.5"]


def test_check_reports_every_problem_at_once(study, messy, capsys):
    assert main(["check", *messy, "patients=patients.csv", "readers=readers.csv", "out=found"]) == 2
    findings = json.loads((study / "found" / "check.json").read_text())
    found = [(problem["kind"], problem["message"]) for problem in findings["problems"]]
    for kind, text in [
        ("manifest", "gone.png"),
        ("unreadable", "cut.png"),
        ("unreadable", "broken.xml"),
        ("duplicate", "copy.png"),
        ("unmapped label", HOSTILE),
        ("outside slide", "far.geojson"),
        ("off tissue", "1 of 2 shapes"),
        ("unreviewed", "unmarked=background"),
        ("unmatched patient", "P99"),
        ("unmatched read", "no object 77"),
        ("unmatched read", "no slide none"),
        ("class missing from fold", "foreground"),
    ]:
        assert any(kind == found_kind and text in message for found_kind, message in found), (kind, text)
    assert sum("region of interest" in message for _, message in found) == 1
    assert f"{findings['errors']} problems to fix" in capsys.readouterr().err
    page = (study / "found" / "report.html").read_text()
    assert HOSTILE not in page
    assert "&lt;b&gt;=1+1" in page
    assert not (study / "splits").exists()


def test_train_runs_the_quick_checks_first_and_writes_nothing(study, messy):
    with pytest.raises(UserError, match=r"(?s)7 problems.*gone\.png.*cut\.png.*copy\.png.*far\.geojson"):
        api.train(*messy)
    assert not [name for name in ("splits", "tiles", "runs", "mlflow.db") if (study / name).exists()]


def test_a_clean_cohort_passes_with_counts_and_the_disk_it_needs(study):
    manifest = write_cohort(study, 4, side=300, site=lambda n: "AB"[n % 2])
    findings = json.loads((api.check(cohort=manifest) / "check.json").read_text())
    assert findings["problems"] == []
    assert findings["counts"]["site"]["A"]["patients"] == 2
    objects = sum(len(read_annotations(path)) for path in study.glob("*_mask.png"))
    assert findings["counts"]["class"]["foreground"]["objects"] == {"foreground": objects}
    on_disk = sum(path.stat().st_size for path in api.tiles(cohort=manifest).values())
    assert findings["tiles"]["bytes"] == pytest.approx(on_disk, rel=0.05)


@pytest.mark.parametrize("shift", [0, 12])
def test_a_close_up_shows_how_far_a_point_is_from_its_nucleus(study, shift):
    """In the thumbnail, 12 pixels of this image are 3."""
    image = np.full((2880, 2880, 3), 225, np.uint8)
    cv2.circle(image, (1500, 700), 6, (20, 20, 20), -1)
    write_pyramid(study / "a.tif", image, 0.25)
    write_outlines(study / "a.geojson", [("cell", Point(1500.5 + shift, 700.5))])
    case = Case(Entry("P", "a", study / "a.tif", (study / "a.geojson",)), ReadOptions())
    ((_, url),) = draw_slide(case, ["cell"]).close_ups
    pixels = np.array(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))).astype(int)
    nucleus, dot = (np.argwhere(found).mean(axis=0) for found in (pixels.max(2) < 60, np.ptp(pixels, 2) > 80))
    assert dot - nucleus == pytest.approx([0, 2 * shift], abs=1)


def test_convert_keeps_holes_and_overwrites_nothing(study, capsys):
    ring = Point(50, 50).buffer(30) - Point(50, 50).buffer(10)
    regions = region_xml(ring.exterior.coords), region_xml(ring.interiors[0].coords, negative=1)
    (study / "a (1).xml").write_text(imagescope_xml(*regions))
    assert main(["convert", "annotations=a (1).xml", "out=b.geojson"]) == 0
    assert "Wrote 1 shape to" in capsys.readouterr().out
    (shape,) = read_annotations(study / "b.geojson").shapes.itertuples()
    assert (shape.label, (shape.geometry ^ ring).area) == ("duct", pytest.approx(0, abs=1e-6))
    assert main(["convert", "annotations=a (1).xml", "out=b.geojson"]) == 2


def test_a_model_that_reads_no_pixels_gets_the_usual_check(study):
    out = api.check("model=abmil", cohort=write_cohort(study, 4, 64))
    assert json.loads((out / "check.json").read_text())["errors"] == 0


def test_a_folder_goes_from_import_to_check(study):
    write_cohort(study / "scans", 3).unlink()
    assert main(["import", "source=folder", "path=scans", "pattern={patient}"]) == 0
    findings = json.loads((api.check(cohort="data/scans/cohort.csv") / "check.json").read_text())
    assert [(slide["patient_id"], slide["annotated"]) for slide in findings["slides"]] == [
        (f"P0{n}", True) for n in range(3)
    ]


def test_check_reads_the_clinical_table_by_its_named_column_and_reports_on_it(study):
    manifest = write_cohort(study, 4, 64)
    (study / "clinical.csv").write_text("Code,age\nP00,41\nP01,>50\nP02,47\nP09,38\n")
    out = api.check(cohort=manifest, patients="clinical.csv", patient_column="Code")
    messages = [problem["message"] for problem in json.loads((out / "check.json").read_text())["problems"]]
    assert [[words in message for message in messages] for words in (">50", "P09", "P03")] == np.eye(
        3
    ).tolist()

"""Proposing regions, correcting them as QuPath would, merging, and training on the result."""

import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import shapely

from lobule import UserError, api, read_annotations
from lobule.annotations import ClassMap
from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.manifest import Entry, read_manifest
from lobule.commands.train import open_learner
from lobule.frame import Box
from lobule.inference.proposals import Candidate, Square, most_worth_correcting
from lobule.training import network_learner
from lobule.training.preparation import prepare
from tests.cohorts import TINY, read_csv, settings, write_cohort, write_outlines
from tests.inference.models import saved

SIDE, DUCT = 256, ClassMap.build(["duct"])


@pytest.fixture
def cohort(study):
    """P00 to P03 are annotated, P04 to P06 are not, and P07 is sealed. The model finds their dark discs."""
    saved(study / "ducts", "ducts")
    return write_cohort(
        study / "data/lab",
        8,
        SIDE,
        annotations=lambda number: f"P{number:02}_mask.png" * (number < 4),
        split=lambda number: "test" * (number == 7),
        grade=lambda number: number % 3,
    )


def propose(cohort, out="round", **given):
    return read_csv(api.propose(run="ducts", cohort=cohort, out=out, **given) / "regions.csv")


def square(row):
    return shapely.box(*Box(*map(int, row[["x", "y", "width", "height"]])).corners)


def in_qupath(row, change, folder="round", target=None):
    """Apply `change(region, shapes)` to a region, and export the objects in another order."""
    source = Path(folder, row["file"])
    features = json.loads(source.read_bytes())["features"]
    region = next(each for each in features if each["properties"].get("name") == row["region"])
    inside = [each for each in features if each.get("id", "").startswith(f"{row['region']}.")]
    others = [each for each in features if each not in inside]
    change(region, inside)
    Path(target or source).parent.mkdir(exist_ok=True)
    Path(target or source).write_text(
        json.dumps({"type": "FeatureCollection", "features": (others + inside)[::-1]})
    )


def accept(region, shapes):
    region["properties"]["classification"] = {"name": "ROI"}


def delete_one(region, shapes):
    shapes.pop()


def reviewed(entry, files):
    return Case(Entry("", "", entry.image, files, mpp=0.5), ReadOptions()).areas(DUCT)


def test_regions_come_only_from_unreviewed_tissue_of_unsealed_patients(cohort):
    regions = propose(cohort, regions=50)
    assert regions.groupby("patient_id").size().to_dict() == {"P04": 4, "P05": 4, "P06": 4}
    assert set(regions["patient_id"][:3]) == {"P04", "P05", "P06"}
    features = json.loads(Path("round/P04.geojson").read_bytes())["features"]
    assert {each["properties"]["objectType"] for each in features} == {"annotation"}
    # Listed as it is, a proposal is no truth.
    entry = read_manifest("round/cohort.csv").entries[0]
    assert reviewed(entry, entry.annotations).reviewed.is_empty
    assert read_annotations(entry.annotations).unreviewed_predictions
    with pytest.raises(UserError, match=r"Nothing in round has been reviewed"):
        api.merge(proposals="round")


def test_only_reviewed_regions_become_truth(cohort):
    original, regions = cohort.read_bytes(), propose(cohort, regions=12)
    rows = [row for _, row in regions[regions["slide_id"] == "P04"].iterrows()]
    changes = accept, delete_one, lambda *_: None, lambda region, shapes: shapes.clear()
    for row, change in zip(rows, changes, strict=True):
        in_qupath(row, change)
    # Another task's annotations come along in the export, and accept nothing.
    others = write_outlines(
        Path("others.geojson"), [("ROI", shapely.box(0, 0, 250, 250)), ("cell", shapely.Point(5, 5))]
    )
    for row in (rows[2], regions[regions["slide_id"] == "P05"].iloc[0]):
        in_qupath(row, lambda _, shapes: shapes.extend(json.loads(others.read_bytes())["features"]))
    merged = read_manifest(api.merge(proposals="round"))
    (entry,) = (each for each in merged.entries if each.proposed_regions)
    truth = reviewed(entry, entry.proposed_regions)
    assert truth.reviewed.equals(shapely.union_all([square(row) for row in rows[:2]]))
    assert len(truth.objects) == int(rows[0]["shapes"]) + int(rows[1]["shapes"]) - 1
    assert not read_annotations(entry.proposed_regions).unreviewed_predictions
    assert (entry.slide_id, entry.annotations, entry.extra["grade"]) == ("P04", (), "1")
    assert cohort.read_bytes() == original

    # More work on the same round replaces its files, and the next round avoids them.
    in_qupath(rows[2], accept)
    assert api.merge(proposals="round") == merged.path
    assert reviewed(entry, entry.proposed_regions).reviewed.area == 3 * 128**2
    merged.path.write_text(merged.path.read_text().replace("grade", "stage"))
    later = propose(merged.path, "next", regions=50)
    (last,) = (row for _, row in later[later["slide_id"] == "P04"].iterrows())
    assert square(last).equals(square(rows[3]))
    in_qupath(last, accept, "next", "exported/P04.png - Image0.geojson")
    entry = read_manifest(api.merge(proposals="next", corrections="exported")).patients["P04"][0]
    assert (reviewed(entry, entry.proposed_regions).reviewed.area, entry.extra["stage"]) == (SIDE**2, "1")
    # A second reviewer's folder adds to the round, and may hold slides that were not proposed.
    in_qupath(later[later["slide_id"] == "P06"].iloc[0], accept, "next", "second/P06.geojson")
    Path("second/P00.geojson").write_text("[]")
    entries = read_manifest(api.merge(proposals="next", corrections="second")).entries
    assert [len(each.proposed_regions) for each in entries] == [0, 0, 0, 0, 2, 0, 1, 0]
    Path("exported/P99.geojson").write_text("[]")
    with pytest.raises(UserError, match=r"P99.geojson is not named after"):
        api.merge(proposals="next", corrections="exported")
    with pytest.raises(UserError, match="was edited"):
        propose(cohort, regions=3)


def test_proposed_regions_are_trained_on_and_never_scored(cohort):
    # This patient's own region is scored. The rest of their image is free.
    ducts = [("duct", shapely.Point(x, 16).buffer(9)) for x in (16, 48, 80)]
    write_outlines(cohort.with_name("own.geojson"), [("ROI", shapely.box(0, 0, 128, 128)), *ducts])
    cohort.write_text(cohort.read_text().replace("P04.png,", "P04.png,own.geojson"))
    for _, row in propose(cohort, regions=50).iterrows():
        in_qupath(row, accept)
    merged = api.merge(proposals="round")
    given = *TINY, "steps=1", "folds=2", "classes={foreground:duct}", "check_alignment=false"
    before, after = (open_learner(settings(*given, f"cohort={path}")) for path in (cohort, merged))
    assert after.split.repeats == before.split.repeats
    gained = {name: pixels - before.pixels.get(name, 0) for name, pixels in after.pixels.items()}
    assert {name: pixels / 128**2 for name, pixels in gained.items() if pixels} == {
        "P04": 3,
        "P05": 4,
        "P06": 4,
    }
    everyone = after.split.development
    assert after.truths(everyone) == before.truths(everyone)
    assert not after.prepared.can_validate("P04")
    with patch.object(network_learner, "export_onnx"):
        run = api.train(*given, cohort=merged, out="run")
    assert read_csv(run / "patients.csv")["patient_id"].tolist() == [f"P0{number}" for number in range(5)]
    assert "On 3 images, regions that a model had proposed" in (run / "report.html").read_text()
    assert read_csv(run / "tables/flow.csv").iloc[[0, -1]]["images"].tolist() == ["8", "5"]


def test_a_cohort_without_annotations_gets_random_regions_to_score_on(study):
    saved(study / "ducts", "ducts")
    cohort = write_cohort(study / "data/lab", 6, SIDE, annotations=lambda _: "")
    regions = propose(cohort, regions=2)
    is_random = regions["region"].str.startswith("random")
    assert (is_random.sum(), regions["patient_id"][is_random].nunique()) == (10, 6)
    for _, row in regions[~is_random].iterrows():
        in_qupath(row, accept)
    given = settings(*TINY, "folds=2", "check_alignment=false")
    with pytest.raises(UserError, match="only proposed regions, which are never scored"):
        prepare(api.merge(proposals="round"), given)
    for _, row in regions[is_random].iterrows():
        in_qupath(row, delete_one)
    prepared = prepare(api.merge(proposals="round"), given)
    scored = prepared.scored_on(prepared.split.development)
    assert sum(reviewed(entry, entry.annotations).reviewed.area for entry in scored) == 10 * 128**2


def test_the_choice_is_of_uncertain_regions_that_differ():
    def candidate(patient, errors, look):
        return Candidate(Square(Entry(patient, patient, Path()), None), None, errors, 100, np.array([look]))

    worst, twin, other, easy = (
        candidate("a", 9, 0),
        candidate("b", 8, 0.1),
        candidate("c", 5, 9),
        candidate("d", 1, 5),
    )
    chosen = most_worth_correcting([easy, twin, other, worst], 3)
    assert [each.square.entry.patient_id for each in chosen] == ["a", "c", "d"]

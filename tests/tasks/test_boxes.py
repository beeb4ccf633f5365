import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import shapely
import torch
from PIL import Image
from sklearn.metrics import average_precision_score
from torchvision.ops import box_iou, nms

from lobule import UserError, read_annotations
from lobule.annotations import IGNORE, ClassMap, shape_table, write_geojson, write_shapes
from lobule.cli.main import main
from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.manifest import read_manifest
from lobule.data.tiling import Scale
from lobule.evaluation import Tallies, estimate
from lobule.evaluation.objects import froc_curve
from lobule.frame import Box, Window
from lobule.networks import build_network
from lobule.tasks import load_task
from lobule.tasks.base import Scoring
from lobule.tasks.boxes.decoding import detections
from lobule.tasks.boxes.labels import Boxes, boxes_in, without_duplicates
from lobule.tasks.candidates import candidates_file
from lobule.tasks.plan import Plan
from tests.cohorts import settings, write_cohort, write_outlines

CLASSES = ClassMap.build({"duct": "duct", "nest": "nest", "fold": "ignore"})
TASK = load_task("boxes")
PLAN = Plan("boxes", CLASSES, Scale(0.5), 64, {"duct": 20.0})
SIDE = 400


def disc(x, y, radius=10):
    return shapely.Point(x, y).buffer(radius)


def square(x, y, radius=10):
    return shapely.box(x - radius, y - radius, x + radius, y + radius)


def case_with(folder, shapes):
    Image.new("RGB", (SIDE, SIDE), "pink").save(folder / "a.png")
    write_outlines(folder / "a.geojson", shapes)
    (folder / "cohort.csv").write_text("patient_id,image,annotations,mpp\nA,a.png,a.geojson,0.5\n")
    return Case(read_manifest(folder / "cohort.csv").entries[0], ReadOptions())


def metrics_of(case, predictions, scores=None):
    """`predictions` are (label, geometry) pairs."""
    file, columns = case.entry.image.with_name("found.geojson"), {} if scores is None else {"score": scores}
    labels, geometries = zip(*predictions, strict=True) if predictions else ((), ())
    write_geojson(file, shape_table(geometries, labels, origin="predicted", **columns))
    return metrics_of_file(case, file)


def metrics_of_file(case, file):
    counts = TASK.tally(
        case, replace(case, entry=replace(case.entry, annotations=(file,))), CLASSES, Scoring(True, 3)
    )
    estimates = estimate(Tallies.of_fold("0", [("A", counts)]), TASK.scorer(CLASSES))
    return {name: one.value for name, one in estimates.items()}


def as_map(found, height, width):
    """What a detector writes for (score, corners) pairs of the first class."""
    scores = np.zeros((height, width, 6), np.float32)
    for score, corners in found:
        x, y = ((np.array(corners[:2]) + corners[2:]) // 2).astype(int)
        if 0 <= x < width and 0 <= y < height:
            scores[y, x] = score, 0, *np.subtract(corners, [x, y] * 2)
    return scores


def detector(name):
    torch.manual_seed(0)
    return build_network(settings(f"model={name}", "model.network.encoder=test_resnet").model.network, 6)


def test_f1_and_average_precision_agree_with_a_plain_loop(tmp_path):
    random = np.random.default_rng(0)
    centres = random.uniform(30, SIDE - 30, (60, 2))
    guesses = np.concatenate([centres[:45], centres[:20]]) + random.normal(0, 3, (65, 2))
    scores = random.integers(1, 40, len(guesses)) / 40
    true, found = [disc(*xy) for xy in centres], [square(*xy) for xy in guesses]
    case = case_with(tmp_path, [("duct", shape) for shape in true])
    metrics = metrics_of(case, [("duct", shape) for shape in found], scores)

    iou = box_iou(*(torch.tensor(shapely.bounds(shapes)) for shapes in (found, true))).numpy()
    right = np.zeros(len(found), bool)
    for row in np.lexsort((-iou.max(axis=1), -scores)):
        if iou[row].max() > 0.5:
            right[row], iou[:, iou[row].argmax()] = True, 0
    assert 20 < right.sum() < 45
    assert metrics["precision"] == pytest.approx(right.mean())
    assert metrics["recall"] == pytest.approx(right.sum() / 60)
    assert metrics["f1"] == pytest.approx(2 * right.sum() / (60 + 65))
    assert metrics["ap"] == pytest.approx(average_precision_score(right, scores) * right.sum() / 60)
    assert metrics["ap/nest"] is None


def test_half_an_overlap_is_no_match_and_only_f1_macro_minds_the_class(tmp_path):
    case = case_with(
        tmp_path, [("duct", square(50, 50)), ("duct", square(150, 50)), ("nest", square(250, 50))]
    )
    found = [("duct", shapely.box(40, 40, 60, 50)), ("duct", disc(150, 50)), ("duct", disc(250, 50))]
    metrics = metrics_of(case, found)
    assert (metrics["f1"], metrics["f1/duct"], metrics["f1/nest"]) == pytest.approx((2 / 3, 2 / 5, 0))
    assert metrics["f1_macro"] == pytest.approx(1 / 5)
    assert metrics["ap"] is None


def test_only_reviewed_tissue_counts(tmp_path):
    ducts = [disc(50, 50), disc(196, 50), disc(206, 150), disc(300, 50)]
    others = [("ROI", shapely.box(0, 0, 200, SIDE)), ("fold", square(100, 200, 30))]
    case = case_with(tmp_path, [*others, *(("duct", shape) for shape in ducts)])
    found = [square(50, 50), square(196, 50), square(300, 300), square(100, 200), square(100, 300)]
    metrics = metrics_of(case, [("duct", shape) for shape in found], np.full(5, 0.9))
    assert (metrics["recall"], metrics["precision"]) == pytest.approx((1, 2 / 3))


def test_precision_is_undefined_where_the_class_was_searched_for_but_another_was_not(tmp_path):
    case = case_with(tmp_path, [("ROI: duct", square(100, 100, 100)), ("duct", disc(50, 50))])
    metrics = metrics_of(case, [("duct", square(50, 50))], [0.9])
    assert (metrics["recall"], metrics["precision"], metrics["f1"], metrics["ap"]) == (1, None, None, None)


def test_finding_nothing_scores_zero(tmp_path):
    metrics = metrics_of(case_with(tmp_path, [("duct", disc(50, 50))]), [])
    assert (metrics["f1"], metrics["ap"], metrics["precision"]) == (0, 0, None)


@pytest.mark.parametrize(
    ("shape", "scores", "remedy"),
    [(shapely.Point(5, 5), None, "task=points"), (disc(50, 50), [87], "0 to 1")],
)
def test_points_and_percentages_are_refused(tmp_path, shape, scores, remedy):
    with pytest.raises(UserError, match=remedy):
        metrics_of(case_with(tmp_path, [("duct", disc(50, 50))]), [("duct", shape)], scores)


def test_boxes_are_read_from_targets_for_touching_split_mirrored_and_cut_objects(tmp_path):
    in_two = shapely.union(square(20, 70, 5), square(45, 80, 5))
    shapes = [("duct", square(20, 20)), ("duct", square(40, 20)), ("nest", in_two), ("duct", square(108, 50))]
    targets = TASK.labels(case_with(tmp_path, shapes), PLAN).targets(Window(0, 0, SIDE, SIDE), 0, 0, 100, 100)
    boxes, unreviewed = boxes_in(targets)
    assert boxes.corners.tolist() == [[10, 10, 30, 30], [30, 10, 50, 30], [15, 65, 50, 85]]
    assert boxes.classes.tolist() == [1, 1, 2]
    assert unreviewed.sum() == unreviewed[40:60, 98:].sum() == 40
    assert len(boxes_in(np.hstack([targets[:, ::-1], targets]))[0]) == 6


@pytest.mark.parametrize("name", ["ssd", "faster_rcnn"])
def test_unreviewed_pixels_teach_nothing(name):
    network, loss = detector(name), TASK.loss(PLAN, None)
    targets = torch.full((2, 64, 64, 4), IGNORE, dtype=torch.uint8)
    total = loss(network(torch.randn(2, 3, 64, 64), *loss.given_to_network(targets)), targets, 1)
    total.backward()
    assert total == 0
    assert not any(weight.grad.any() for weight in network.parameters() if weight.grad is not None)

    targets[0] = 0
    targets[0, 10:40, 10:40] = 1
    image = torch.randn(2, 3, 64, 64, requires_grad=True)
    # With fixed statistics, batch norm carries no gradient from one image to another.
    network.encoder.eval()
    loss(network(image, *loss.given_to_network(targets)), targets, 1).backward()
    assert image.grad[0].any()
    assert not image.grad[1].any()


def test_a_map_holds_the_better_of_two_boxes_with_one_centre():
    corners = torch.tensor([[10.0, 10, 20, 20], [0, 0, 30, 30], [40.5, 3, 60, 22], [41, 3, 60, 22]])
    found = {
        "boxes": corners,
        "scores": torch.tensor([0.25, 0.5, 0.75, 0.5]),
        "labels": torch.tensor([1, 2, 1, 2]),
    }
    boxes = detections(detector("ssd")._as_map(found, 32, 64).permute(1, 2, 0).numpy())
    assert boxes.corners.tolist() == corners[[2, 1]].tolist()
    assert (boxes.scores.tolist(), boxes.classes.tolist()) == ([0.75, 0.5], [1, 2])


def test_duplicates_are_dropped_as_torchvision_does():
    random = np.random.default_rng(0)
    start, scores = random.uniform(0, 100, (300, 2)), random.random(300)
    corners = np.hstack([start, start + random.uniform(10, 30, (300, 2))])
    kept = without_duplicates(Boxes(corners, np.ones(300, int), scores), 0.3)
    assert kept.corners.tolist() == corners[nms(torch.tensor(corners), torch.tensor(scores), 0.3)].tolist()


@pytest.mark.parametrize("jitter", [-1, 1])
def test_each_object_is_found_once_when_windows_disagree_about_its_side_of_a_seam(jitter):
    grid = Window(1000, 2000, 256, 256, 2.0)
    centres = [(x, y) for x in range(32, 256, 32) for y in range(32, 256, 32)]
    decoder, tables = TASK.decoder(PLAN, {"score": 0.5}, grid), []
    for column, row, block in grid.blocks(64):
        around, inner = grid.surroundings(Box(column, row, block.width, block.height), 32)
        shift = np.array([jitter * (-1) ** (column // 64), jitter * (-1) ** (row // 64)])
        shift -= column - inner[1].start, row - inner[0].start
        found = [(0.9, square(*(centre + shift), 12).bounds) for centre in centres]
        decoder.add(column, row, as_map(found, around.height, around.width), inner)
        tables.append(decoder.take(False))
    shapes = pd.concat([*tables, decoder.take(True)])
    assert 0 < sum(map(len, tables)) < len(shapes) == len(centres)
    middles = (shapely.get_coordinates(shapely.centroid(shapes["geometry"].to_numpy())) - (1000, 2000)) / 2
    assert sorted(map(tuple, 32 * (middles / 32).round())) == centres


def test_weak_boxes_count_for_average_precision_and_stay_out_of_the_geojson(tmp_path):
    case = case_with(tmp_path, [("duct", disc(50, 50)), ("duct", disc(150, 50))])
    found = [(0.9, square(50, 50).bounds), (0.3, square(250, 50).bounds), (0.2, square(150, 50).bounds)]
    decoder, file = TASK.decoder(PLAN, {"score": 0.5}, Window(0, 0, SIDE, SIDE)), tmp_path / "found.geojson"
    decoder.add(0, 0, as_map(found, SIDE, SIDE), np.s_[0:SIDE, 0:SIDE])
    write_geojson(file, decoder.take(True))
    decoder.write_candidates(file)
    metrics = metrics_of_file(case, file)
    assert len(read_annotations(file)) == 1
    assert (metrics["precision"], metrics["recall"], metrics["ap"]) == pytest.approx(
        (1, 0.5, (1 + 2 / 3) / 2)
    )


def test_the_monitor_chooses_the_threshold_that_parts_right_from_false():
    targets = np.zeros((1, 64, 64, 4), np.uint8)
    targets[0, 4:24, 4:24], targets[0, 40:, :] = 1, IGNORE
    found = [(0.85, (4, 4, 24, 24)), (0.75, (30, 4, 50, 24)), (0.99, (30, 42, 50, 62))]
    scores = torch.from_numpy(as_map(found, 64, 64)).permute(2, 0, 1)[None]
    for fixed, expected in ((None, (1, {"score": 0.8})), ({"score": 0.5}, (2 / 3, {"score": 0.5}))):
        monitor = TASK.monitor(PLAN, fixed)
        monitor.update(scores, torch.from_numpy(targets))
        assert monitor.best() == expected


def test_a_detector_learns_discs_and_evaluate_scores_its_boxes_the_same(study):
    cohort = f"cohort={write_cohort(study / 'discs')}"
    small = ["model.network.encoder=test_resnet", "model.network.weights=random", "patch=64", "lr=0.005"]
    main(["train", "model=ssd", cohort, *small, "steps=80", "only_fold=0", "out=run"])
    trained = json.loads((study / "run" / "metrics.json").read_text())
    assert trained["f1"]["value"] > 0.6
    assert candidates_file(next((study / "run").glob("predictions/**/*.geojson"))).is_file()

    main(["evaluate", "task=boxes", cohort, "predictions=run/predictions/cohort.csv", "out=again"])
    again = json.loads((study / "again" / "metrics.json").read_text())
    assert (again["f1"], again["ap"]) == (trained["f1"], trained["ap"])


def test_sizes_density_and_the_froc_curve_by_hand(tmp_path):
    """The image is 0.04 mm², and a square of radius r is r µm across."""
    case = case_with(tmp_path, [("duct", square(50, 50, 8)), ("duct", square(200, 200, 30))])
    found = [("duct", square(200, 200, 30)), ("duct", square(300, 50, 15)), ("duct", square(300, 300, 25))]
    weak = shape_table([square(50, 50, 8)], "duct", origin="predicted", score=[0.22])
    write_shapes(candidates_file(tmp_path / "found.geojson"), weak)
    ours = metrics_of(case, found, [0.91, 0.61, 0.71])
    assert (ours["recall_size_7_to_10"], ours["recall_size_20_to_50"]) == (0, 1)
    assert (ours["precision_size_10_to_20"], ours["precision_size_20_to_50"]) == (0, 0.5)
    assert ours["bias_count"] == pytest.approx(25)
    prediction = replace(case, entry=replace(case.entry, annotations=(tmp_path / "found.geojson",)))
    curve = np.column_stack(froc_curve(TASK.tally(case, prediction, CLASSES, Scoring(True, 3))))
    assert curve[[4, 5, 13, 15, 19]] == pytest.approx(
        np.array([[50, 1], [50, 0.5], [25, 0.5], [0, 0.5], [0, 0]])
    )

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from shapely import Point, box

from lobule import api
from lobule.annotations import IGNORE, ClassMap, write_geojson
from lobule.data.tiling import Scale
from lobule.evaluation import Tallies, estimate
from lobule.evaluation.metrics import match_points
from lobule.evaluation.objects import froc_curve
from lobule.frame import Window
from lobule.tasks import load_task
from lobule.tasks.base import Scoring
from lobule.tasks.plan import Plan
from lobule.tasks.points.training import FARTHEST, weighted_hausdorff
from tests.cohorts import discs, write_cohort, write_outlines
from tests.tasks.test_segmentation_scores import on_slide

TASK = load_task("points")
CLASSES = ClassMap.build({"a": "a", "b": "b", "unsure": "ignore"})
ROI = ("ROI", box(0, 0, 200, 200))
SPOTS = st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), max_size=15)


def dots(label, *places):
    return [(label, Point(place)) for place in places]


def scored(pair):
    tallies = Tallies.of_fold("0", [("p", TASK.tally(*pair, CLASSES, Scoring(True, 3)))])
    return {name: metric.value for name, metric in estimate(tallies, TASK.scorer(CLASSES)).items()}


@given(SPOTS, SPOTS)
def test_the_matching_is_as_large_as_the_hungarian_methods(true, predicted):
    true, predicted = (np.array(each, float).reshape(-1, 2) for each in (true, predicted))
    near, partner = cdist(true, predicted) <= 5, match_points(true, predicted, 5)
    matched = np.flatnonzero(partner >= 0)
    assert near[matched, partner[matched]].all()
    assert (
        len(set(partner[matched])) == len(matched) == near[linear_sum_assignment(near, maximize=True)].sum()
    )


def test_counts_by_hand(tmp_path):
    truth = [
        ROI,
        *dots("a", (10, 10), (50, 50), (250, 250)),
        *dots("b", (90, 90)),
        *dots("unsure", (150, 150)),
    ]
    exactly_3_um, too_far, on_unsure, outside = (16, 10), (56.1, 50), (151, 150), (280, 280)
    predicted = dots("a", exactly_3_um, too_far, (90, 91), on_unsure, outside, (20, 120))
    ours = scored(on_slide(tmp_path, truth, predicted))
    expected = {
        "precision": 2 / 4,
        "recall": 2 / 3,
        "f1": 4 / 7,
        "f1/a": 2 / 6,
        "f1/b": 0,
        "f1_macro": 1 / 6,
        "count_error": 1 / 3,
    }
    assert {name: ours[name] for name in expected} == pytest.approx(expected)


def test_without_a_reviewed_region_only_recall_is_defined(tmp_path):
    ours = scored(on_slide(tmp_path, dots("a", (10, 10), (50, 50)), dots("a", (10, 10), (99, 99)), "unknown"))
    assert (ours["recall"], ours["precision"], ours["f1"]) == (0.5, None, None)


def test_a_region_searched_for_ducts_is_not_free_of_cells(tmp_path):
    assert (
        scored(on_slide(tmp_path, [ROI, ("duct", box(5, 5, 50, 50))], dots("a", (10, 10))))["precision"]
        is None
    )


@pytest.mark.parametrize("side", [32, 150])
def test_targets_decode_to_the_points_whatever_the_blocks(tmp_path, side):
    places = [(20.3, 30.6), (63.9, 64.2), (75, 64), (190.5, 128.1)]
    case, _ = on_slide(tmp_path, [ROI, *dots("a", *places[:2]), *dots("b", *places[2:])], [])
    grid, plan = Window(0, 0, 150, 150, 2), Plan("points", CLASSES, Scale(1), 64, {})
    targets = TASK.labels(case, plan).targets(grid, 0, 0, 150, 150)
    assert (targets[110:, :, 0] == IGNORE).all()
    peaks = np.exp(-((targets[..., 1] / 24) ** 2) / 2)
    scores = np.dstack([peaks * (targets[..., 0] == index) for index in (1, 2)]).astype(np.float32)
    decoder = TASK.decoder(plan, TASK.thresholds(None), grid)
    for column, row, block in grid.blocks(side):
        decoder.add(column, row, scores, np.s_[row : row + block.height, column : column + block.width])
    found = (
        decoder.take(last=True)
        .assign(x=lambda shapes: [point.x for point in shapes["geometry"]])
        .sort_values("x")
    )
    assert found["label"].tolist() == list("aabb")
    assert np.abs(np.array([point.coords[0] for point in found["geometry"]]) - places).max() <= 1

    monitor = TASK.monitor(plan, None)
    monitor.update(torch.tensor(scores).permute(2, 0, 1)[None], torch.tensor(targets)[None])
    assert monitor.best() == (1, TASK.thresholds(None))


def test_the_froc_curve_goes_past_the_threshold_and_the_other_metrics_do_not(tmp_path):
    truth, prediction = on_slide(tmp_path, [ROI, *dots("a", (41, 41), (121, 41))], [])
    scores, peaks = np.zeros((150, 150, 2), np.float32), [(20, 20, 0.82), (60, 20, 0.17), (60, 60, 0.07)]
    for x, y, height in peaks:
        # Smoothing by one pixel takes a tenth off such a peak.
        rows, columns = np.indices((150, 150))
        scores[..., 0] += height / 0.9 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 18)
    plan = Plan("points", CLASSES, Scale(1), 64, {})
    decoder = TASK.decoder(plan, TASK.thresholds(None), Window(0, 0, 150, 150, 2))
    decoder.add(0, 0, scores, np.s_[0:150, 0:150])
    write_geojson(prediction.entry.annotations[0], decoder.take(last=True))
    decoder.write_candidates(prediction.entry.annotations[0])
    curve = np.column_stack(froc_curve(TASK.tally(truth, prediction, CLASSES, Scoring(True, 3))))
    assert curve[[1, 2, 4, 17]] == pytest.approx(np.array([[100, 1], [0, 1], [0, 0.5], [0, 0]]))
    ours = scored((truth, prediction))
    assert [ours[name] for name in ("recall", "precision", "froc", "bias_count")] == pytest.approx(
        [0.5, 1, 1, -100]
    )


def test_cellnet_learns_and_evaluate_gives_its_numbers_again(study):
    manifest = write_cohort(study / "data", 4, annotations=lambda n: f"{n}.csv")
    for n in range(4):
        blobs, count = ndimage.label(discs(n)[1])
        centres = np.array(ndimage.center_of_mass(blobs > 0, blobs, range(1, count + 1))) + 0.5
        pd.DataFrame(centres, columns=["y", "x"]).assign(label="cell").to_csv(
            study / "data" / f"{n}.csv", index=False
        )
    network = {"network": {"encoder": "test_resnet", "weights": "random", "width": 8}}
    run = api.train(
        "model=cellnet",
        cohort=manifest,
        model=network,
        folds=2,
        only_fold=1,
        steps=150,
        patch=64,
        batch_size=4,
        lr=0.02,
    )
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["f1"]["value"] > 0.8
    assert [path.name for path in run.glob("models/*/")] == ["fold_1"]
    again = api.evaluate(cohort=manifest, predictions=run / "predictions" / "cohort.csv", task="points")
    assert json.loads((again / "metrics.json").read_text()) == metrics


def test_the_hausdorff_term_is_the_averaged_distance_and_has_a_gradient():
    true, predicted = (
        np.array([(10, 10), (20, 25), (35, 5)]),
        np.array([(11, 13), (20, 25), (24, 22), (2, 38)]),
    )
    at_points, presence = np.zeros((1, 40, 40), bool), torch.zeros(1, 40, 40)
    at_points[0, *true.T], presence[0, *predicted.T] = True, 1
    distance = torch.tensor(ndimage.distance_transform_edt(~at_points))
    value = weighted_hausdorff(presence.requires_grad_(), distance, torch.tensor(at_points))
    between = cdist(true, predicted).clip(max=FARTHEST)
    assert value.item() == pytest.approx(between.min(axis=0).mean() + between.min(axis=1).mean())
    value.backward()
    assert presence.grad[0, 20, 25] < 0 < presence.grad[0, 2, 38]


def test_an_ignored_area_beside_the_region_does_not_cancel_it(tmp_path):
    truth, prediction = on_slide(
        tmp_path, dots("a", (10, 10)), dots("a", (10, 10), (250, 250), (100, 100), (50, 50))
    )
    regions = write_outlines(tmp_path / "regions.geojson", [ROI, ("Ignore*", box(90, 90, 110, 110))])
    both = replace(truth, entry=replace(truth.entry, annotations=(*truth.entry.annotations, regions)))
    assert scored((both, prediction))["precision"] == 0.5

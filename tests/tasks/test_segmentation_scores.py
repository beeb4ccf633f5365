"""Files on disk through to metrics, against torchmetrics, MONAI, scikit-learn and plain loops."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely
import torch
from monai import metrics as monai_metrics
from PIL import Image
from shapely import box
from skimage.measure import label
from sklearn import metrics as sklearn_metrics
from torchmetrics.functional import classification as torchmetrics

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case, ReadOptions, write_header
from lobule.cohort.manifest import Entry
from lobule.evaluation import Tallies, boundaries, estimate
from lobule.frame import Window
from lobule.slides import write_pyramid
from lobule.slides.pyramids import MapWriter
from lobule.tasks import load_task
from lobule.tasks.base import Scoring
from lobule.tasks.segmentation import scoring
from tests.cohorts import discs, write_outlines

TASK = load_task("segmentation")
SIDE = 90


def scored(pairs, class_map, in_microns=False):
    counts = [
        (str(n), TASK.tally(truth, prediction, class_map, Scoring(in_microns, 3)))
        for n, (truth, prediction) in enumerate(pairs)
    ]
    return {
        name: e.value for name, e in estimate(Tallies.of_fold("0", counts), TASK.scorer(class_map)).items()
    }


def case_of_mask(folder, name, mask, kind, **extra):
    Image.fromarray(discs(0, SIDE)[0]).save(folder / "image.png")
    Image.fromarray(mask.astype(np.uint8)).save(folder / f"{name}.png")
    entry = Entry("p", name, folder / "image.png", (folder / f"{name}.png",), extra=extra)
    return Case(entry, ReadOptions(0.7, masks=kind))


def smooth(random, channels):
    return cv2.resize(random.random((9, 9, channels), np.float32), (SIDE, SIDE))


@pytest.mark.parametrize("seed", range(3))
def test_pixel_metrics_agree_with_three_libraries(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(scoring, "BLOCK", 32)
    random, pairs, arrays = np.random.default_rng(seed), [], []
    for n in range(3):
        field = smooth(random, 4)
        truth, noisy = field.argmax(2), (field + smooth(random, 4))[..., :3] / 2
        levels, path = np.round(noisy[..., 1:] * 255), tmp_path / f"scores{n}.tif"
        writer = MapWriter(path, Window(0, 0, SIDE, SIDE), 2, 96, smooth=True)
        writer.add(0, 0, levels.astype(np.uint8))
        writer.finish(None, ["a", "b"])
        write_header(path, writer.grid, ["a", "b"])
        prediction = case_of_mask(tmp_path, f"p{n}", noisy.argmax(2), "index", probabilities=path)
        pairs.append((case_of_mask(tmp_path, f"t{n}", truth, "index"), prediction))
        arrays.append((truth[truth != 3], noisy.argmax(2)[truth != 3], levels[truth != 3]))
    ours = scored(pairs, ClassMap.build({1: "a", 2: "b", 3: "ignore"}))
    truth, predicted, levels = map(np.concatenate, zip(*arrays, strict=True))

    assert ours["dice"] == pytest.approx(
        sklearn_metrics.f1_score(truth, predicted, labels=[1, 2], average="macro")
    )
    assert ours["kappa"] == pytest.approx(sklearn_metrics.cohen_kappa_score(truth, predicted))
    assert ours["dice_weighted"] == pytest.approx(
        sklearn_metrics.f1_score(truth, predicted, labels=[1, 2], average="weighted")
    )
    each = [sklearn_metrics.f1_score(*image[:2], labels=[1, 2], average="macro") for image in arrays]
    assert [ours[f"dice_per_{name}"] for name in ("patient", "slide", "slide_sd")] == pytest.approx(
        [np.mean(each), np.mean(each), np.std(each, ddof=1)]
    )
    for index, name in enumerate("ab", 1):
        true, found = torch.tensor(truth == index), torch.tensor(predicted == index)
        confusion = monai_metrics.get_confusion_matrix(found[None, None].float(), true[None, None].float())
        expected = {
            key: monai_metrics.compute_confusion_matrix_metric(key, confusion).item()
            for key in ("ppv", "npv", "tpr", "tnr", "fpr", "fnr")
        }
        expected["dice"] = monai_metrics.compute_dice(found[None, None, None], true[None, None, None]).item()
        expected["iou"] = torchmetrics.binary_jaccard_index(found, true).item()
        expected["kappa"] = torchmetrics.binary_cohen_kappa(found, true).item()
        expected["auc"] = sklearn_metrics.roc_auc_score(true, levels[:, index - 1])
        assert {key: ours[f"{key}/{name}"] for key in expected} == pytest.approx(expected, abs=1e-6)


def plain_aji(truth, predicted):
    """Kumar et al. 2017, algorithm 1."""
    intersection, union, unused = 0, 0, set(range(1, predicted.max() + 1))
    for t in range(1, truth.max() + 1):
        overlaps = [
            (((truth == t) & (predicted == p)).sum(), ((truth == t) | (predicted == p)).sum(), p)
            for p in range(1, predicted.max() + 1)
        ]
        common, either, p = max(overlaps, key=lambda overlap: overlap[0] / overlap[1])
        intersection, union = intersection + common, union + (either if common else (truth == t).sum())
        unused -= {p} if common else set()
    return intersection / (union + sum((predicted == p).sum() for p in unused))


@pytest.mark.parametrize("seed", range(5))
def test_object_metrics_agree_with_monai_and_a_plain_loop(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(scoring, "BLOCK", 32)
    random = np.random.default_rng(seed)
    field = smooth(random, 3)
    truth, predicted = (
        label(each.argmax(2), connectivity=1) for each in (field, field + 0.6 * smooth(random, 3))
    )
    cases = case_of_mask(tmp_path, "t", truth, "instance"), case_of_mask(tmp_path, "p", predicted, "instance")
    ours = scored([cases], ClassMap.build(["foreground"]))
    for name, theirs in (("pq", "pq"), ("f1", "rq")):
        expected = monai_metrics.compute_panoptic_quality(
            torch.tensor(predicted), torch.tensor(truth), theirs
        )
        assert ours[name] == pytest.approx(expected.item(), abs=1e-5)
    assert 0 < ours["f1"] < 1
    assert ours["aji"] == pytest.approx(plain_aji(truth, predicted))


@pytest.mark.filterwarnings("ignore:.*always_return_as_numpy")
@pytest.mark.parametrize("most_pixels", [10**6, 0])
def test_boundary_metrics_are_monais_in_microns(tmp_path, monkeypatch, most_pixels):
    """With no room for boundary pixels, each block is measured alone, as the parts of a whole slide are."""
    monkeypatch.setattr(scoring, "BLOCK", 32)
    monkeypatch.setattr(boundaries, "MOST_PIXELS", most_pixels)
    random, pairs, masks = np.random.default_rng(0), [], []
    for n in range(3):
        field = smooth(random, 3)
        masks.append([field.argmax(2), (field + 0.8 * smooth(random, 3)).argmax(2)])
        pairs.append([case_of_mask(tmp_path, f"{n}{side}", masks[n][side], "index") for side in (0, 1)])
    true, found = torch.nn.functional.one_hot(torch.tensor(np.array(masks))).permute(1, 0, 4, 2, 3)
    class_map = ClassMap.build({1: "a", 2: "b"})
    ours, first = scored(pairs, class_map, True), scored(pairs[:1], class_map, True)
    hd95 = monai_metrics.compute_hausdorff_distance(found, true, percentile=95, spacing=0.7)
    assert [ours["hd95/a"], ours["hd95/b"]] == pytest.approx(hd95.mean(0).tolist())
    for name, um in (("surface_dice", 2), ("surface_dice_wide", 10)):
        theirs = monai_metrics.compute_surface_dice(found, true, [um, um], spacing=0.7)
        assert [first[f"{name}/a"], first[f"{name}/b"]] == pytest.approx(theirs[0].tolist())
    at_2_um = monai_metrics.compute_surface_dice(found, true, [2, 2], spacing=0.7)
    assert ours["surface_dice_per_patient"] == pytest.approx(at_2_um.mean().item())


def on_slide(folder, truth, predicted, unmarked=None, name="slide"):
    write_pyramid(folder / "slide.tif", discs(0, 300)[0], 0.5)
    entry = Entry("p", name, folder / "slide.tif", (write_outlines(folder / f"{name}.geojson", truth),))
    prediction = replace(
        entry, annotations=(write_outlines(folder / f"{name}-predicted.geojson", predicted),)
    )
    return Case(entry, ReadOptions(unmarked=unmarked)), Case(prediction, ReadOptions())


DUCT, FAR = ("duct", box(10, 10, 50, 50)), ("duct", box(200, 200, 260, 260))
HALF = ("duct", box(10, 10, 50, 30))


def test_only_the_region_of_interest_counts(tmp_path):
    sliver = ("duct", box(98, 60, 160, 90))
    ours = scored(
        [on_slide(tmp_path, [DUCT, ("ROI", box(0, 0, 100, 100))], [DUCT, FAR, sliver])],
        ClassMap.build(["duct"]),
    )
    assert ours["ppv"] == pytest.approx(1600 / 1660)
    assert ours["f1"] == 1


def test_without_reviewed_negatives_dice_and_precision_are_undefined(tmp_path):
    ours = scored([on_slide(tmp_path, [DUCT], [HALF, FAR], "unknown")], ClassMap.build(["duct"]))
    assert ours["tpr"] == 0.5
    assert [ours[name] for name in ("dice", "iou", "ppv", "kappa", "f1", "aji", "pq", "auc")] == [None] * 8
    assert [ours[name] for name in ("hd95", "surface_dice", "split_rate", "bias_area")] == [None] * 4


def test_a_slide_without_negatives_does_not_flatter_the_cohorts_dice(tmp_path):
    reviewed = on_slide(tmp_path, [DUCT, ("ROI", box(0, 0, 300, 300))], [DUCT, FAR], "unknown", "first")
    class_map = ClassMap.build(["duct"])
    both = scored([reviewed, on_slide(tmp_path, [FAR], [FAR], "unknown", "second")], class_map)
    assert both["dice"] == scored([reviewed], class_map)["dice"] == pytest.approx(3200 / 6800)


def test_a_class_absent_from_both_is_undefined_and_left_out_of_the_mean(tmp_path):
    truth = [DUCT, ("ROI", shapely.box(0, 0, 300, 300))]
    ours = scored([on_slide(tmp_path, truth, [HALF])], ClassMap.build(["duct", "nest"]))
    assert ours["dice"] == ours["dice/duct"] == pytest.approx(2 / 3)
    assert {value for name, value in ours.items() if name.endswith("/nest")} == {None}


def test_where_review_stops_is_no_boundary_and_a_missed_class_costs_the_diagonal(tmp_path):
    """The duct's only reviewed edge is predicted 5 µm off."""
    truth = [
        ("ROI", box(100, 100, 160, 180)),
        ("duct", box(0, 0, 120, 300)),
        ("nest", box(145, 110, 155, 120)),
    ]
    pair = on_slide(tmp_path, truth, [("duct", box(0, 0, 130, 300))])
    ours = scored([pair], ClassMap.build(["duct", "nest"]), True)
    assert [ours[f"{name}/duct"] for name in ("hd95", "surface_dice", "surface_dice_wide")] == [5, 0, 1]
    assert (ours["hd95/nest"], ours["surface_dice_wide/nest"]) == (50, 0)


def test_splits_merges_sizes_and_measures_by_hand(tmp_path):
    """At 0.5 µm a pixel, a square of 10 px is 5.6 µm across, one of 20 px 11 µm, and one of 40 px 23 µm."""
    small = [box(100 + 10 * n, 10, 110 + 10 * n, 20) for n in range(3)]
    truth = [box(10, 10, 50, 50), *small, box(10, 100, 30, 120)]
    predicted = [box(10, 10, 50, 40), box(10, 40, 50, 50), box(100, 10, 130, 20), truth[-1]]
    drawn, found = ([("duct", shape) for shape in shapes] for shapes in (truth, predicted))
    pair = on_slide(tmp_path, [("ROI", box(0, 0, 200, 200)), *drawn], found)
    ours = scored([pair], ClassMap.build(["duct"]), True)
    assert (ours["split_rate"], ours["merge_rate"]) == (1 / 5, 3 / 5)
    assert {name: value for name, value in ours.items() if "_size_" in name and value is not None} == {
        "recall_size_5_to_7": 0,
        "recall_size_10_to_20": 1,
        "recall_size_20_to_50": 1,
        "precision_size_7_to_10": 0,
        "precision_size_10_to_20": 2 / 3,
    }
    assert [ours[f"bias_{name}"] for name in ("area", "count", "size")] == pytest.approx(
        [0, -100, 575 / 4 - 575 / 5]
    )

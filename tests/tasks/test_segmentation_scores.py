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
from lobule.evaluation import Tallies, estimate
from lobule.frame import Window
from lobule.slides import write_pyramid
from lobule.slides.pyramids import MapWriter
from lobule.tasks import load_task
from lobule.tasks.base import Scoring
from lobule.tasks.segmentation import scoring
from tests.cohorts import discs, write_outlines

TASK = load_task("segmentation")
SIDE = 90


def scored(pairs, class_map):
    counts = [
        (str(n), TASK.tally(truth, prediction, class_map, Scoring(False, 3)))
        for n, (truth, prediction) in enumerate(pairs)
    ]
    return {
        name: e.value for name, e in estimate(Tallies.of_fold("0", counts), TASK.scorer(class_map)).items()
    }


def case_of_mask(folder, name, mask, kind, **extra):
    Image.fromarray(discs(0, SIDE)[0]).save(folder / "image.png")
    Image.fromarray(mask.astype(np.uint8)).save(folder / f"{name}.png")
    entry = Entry("p", name, folder / "image.png", (folder / f"{name}.png",), extra=extra)
    return Case(entry, ReadOptions(masks=kind))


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

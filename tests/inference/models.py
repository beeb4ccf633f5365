"""Networks with no training, whose output is known."""

import cv2
import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from lobule.annotations import ClassMap
from lobule.data.tiling import Scale
from lobule.inference.card import ONNX, ModelCard
from lobule.inference.export import export_onnx
from lobule.inference.model import Model
from lobule.settings import ModelSettings
from lobule.tasks import load_task
from lobule.tasks.plan import Plan


class Fixed(torch.nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(10.0))


class Darkness(Fixed):
    """Foreground where the red is dark, and core where it is dark all around."""

    def forward(self, image):
        dark = -self.gain * image[:, :1]
        return torch.cat([-dark, dark, -functional.max_pool2d(-dark, 7, 1, 3)], 1)


class Spots(Fixed):
    """A peak on each small spot whose green is dark, and not on a large one."""

    def forward(self, image):
        dark = -image[:, 1:2]
        peak = functional.avg_pool2d(dark, 7, 1, 3) - functional.avg_pool2d(
            dark, 15, 1, 7, count_include_pad=False
        )
        return torch.cat([0 * peak, self.gain * (peak - 0.7)], 1)


class Blueness(Fixed):
    """The second class if the middle of the patch has much blue."""

    def __init__(self, outputs):
        super().__init__(outputs)
        self.others = outputs - 2

    def forward(self, image):
        blue = self.gain * image[:, 2, 31:33, 31:33].mean((1, 2))
        return torch.stack([-blue, blue, *[0 * blue] * self.others], 1)


KINDS = {
    "ducts": (Darkness, "segmentation", ["duct"], None, {}),
    "tissue": (Darkness, "segmentation", ["tissue"], None, {}),
    "cells": (Spots, "points", ["cell"], None, {}),
    "cell_classes": (Blueness, "classification", ["red", "blue"], "points", {}),
    "tiles": (Blueness, "classification", ["red", "blue"], "areas", {"largest_tile": 1}),
    "images": (Blueness, "classification", ["red", "blue"], "images", {}),
    "grades": (Blueness, "grading", ["1", "2"], "areas", {"margin_um": 0, "crops": 3, "reader_agreement": 0}),
}


def model(kind, mpp=0.5, seen=None):
    network, task, classes, labels, options = KINDS[kind]
    settings = ModelSettings(
        kind, task, {"_target_": f"{__name__}:{network.__name__}"}, [0.5] * 3, [0.5] * 3, False
    )
    plan = Plan(task, ClassMap.build(classes), Scale(mpp), 64, {classes[0]: 20}, labels, options)
    return Model(
        ModelCard(settings, plan, False, load_task(task, labels).thresholds(None), seen or {})
    ).eval()


def saved(folder, *arguments, **keywords):
    made = model(*arguments, **keywords)
    made.save(folder)
    export_onnx(made, folder / ONNX)
    return folder


SPOTS = [(x, y) for x in range(32, 480, 32) for y in (415, 432)]


def draw(path, shift=0):
    """A ring, three discs of which one is blue, and small spots that are red or blue in turn."""
    pixels = np.full((450, 500, 3), 255, np.uint8)
    cv2.circle(pixels, (250, 230), 150, (0, 255, 0), 40)
    for centre, blue in (((64, 64), 255), ((128, 40), 0), ((250, 256 + shift), 0)):
        cv2.circle(pixels, centre, 20, (0, 255, blue), -1)
    for number, centre in enumerate(SPOTS):
        cv2.circle(pixels, centre, 3, (255, 0, 255 * (number % 2)), -1)
    Image.fromarray(pixels).save(path)
    return path

"""A model's classes, scale and patch size, and the measurements of the training images that suggest them."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from lobule.annotations import ClassMap
from lobule.cohort.inventory import RowFacts, class_name
from lobule.data.tiling import Scale

# The smallest class's objects get one to two times this many pixels across.
OBJECT_PIXELS = 32
NUCLEUS_UM = 8.0
# A model with a class of this name tells the later stages of a chain where to look.
TISSUE = "tissue"


@dataclass(frozen=True)
class Plan:
    """How a model sees a cohort. It is saved with the model.

    Attributes:
        task: The task's name.
        patch: The side of a training patch, in the model's pixels.
        diameters: Each class's typical object, in the model's pixels.
        labels: The kind of label, for a task that can learn from several.
        options: The task's own settings, and any others that shape its targets or its predictions.
    """

    task: str
    class_map: ClassMap
    scale: Scale
    patch: int
    diameters: dict[str, float]
    labels: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"class_map": self.class_map.to_json(), "scale": vars(self.scale)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Plan":
        parts: dict[str, Any] = {
            "class_map": ClassMap.from_json(stored["class_map"]),
            "scale": Scale(**stored["scale"]),
        }
        return cls(**stored | parts)


class Sizes(NamedTuple):
    """A task's suggestion for the plan, in microns, or in the images' pixels if they have no pixel size.

    Attributes:
        diameters: Each class's typical object.
        pixel: The size of the network's pixels.
    """

    diameters: dict[str, float]
    pixel: float

    @classmethod
    def of_objects(cls, diameters: dict[str, float]) -> "Sizes":
        """With pixels fine enough for the smallest class of object."""
        return cls(diameters, 2.0 ** math.floor(math.log2(min(diameters.values()) / OBJECT_PIXELS)))


@dataclass(frozen=True)
class TrainingImages:
    """The labelled images of the training patients, from which a task suggests its `Sizes`.

    Attributes:
        classes: The classes that occur in them.
        in_microns: Whether the model will work in microns rather than pixels.
    """

    facts: list[RowFacts]
    class_map: ClassMap
    classes: list[str]
    in_microns: bool

    @property
    def mpp(self) -> float:
        """The median pixel size, or 1 for a model that works in pixels."""
        return median(facts.mpp or 1.0 for facts in self.facts) if self.in_microns else 1.0

    def outline_diameters(self) -> dict[str, float]:
        """For each class, the size of the object that its median pixel is in, which specks in a mask don't sway.

        Objects are weighted by their pixels rather than their area in microns, so that one image with too large a
        pixel size can't sway it either.
        """
        samples: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for facts in self.facts:
            unit = facts.mpp if self.in_microns and facts.mpp else 1.0
            for label, diameters in facts.diameters.items():
                if name := class_name(self.class_map, label):
                    objects_each = facts.labels["areas"][label] / len(diameters)
                    samples[name] += [(size * unit, objects_each * size**2) for size in diameters]
        typical = {}
        for name in sorted(samples):
            sizes, weights = np.transpose(samples[name])
            typical[name] = float(np.quantile(sizes, 0.5, weights=weights, method="inverted_cdf"))
        return typical

"""A saved model's model.json: its settings, plan, thresholds and training patients. Reading it needs no torch."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lobule.cohort.identifiers import match_key
from lobule.cohort.inventory import Inventory
from lobule.data.tiling import Scale
from lobule.errors import UserError, listed, refuse_newer
from lobule.files import digest, write_json
from lobule.settings import ModelSettings
from lobule.tasks import load_task
from lobule.tasks.base import PixelTask, Thresholds
from lobule.tasks.plan import Plan

FORMAT_VERSION = 3
CARD, WEIGHTS, ONNX = "model.json", "weights.safetensors", "model.onnx"
# About 4 MB. A model of more images keeps an equal number for each patient.
MOST_SIGNATURES = 20_000

Seen = dict[str, list[str]]


@dataclass
class ModelCard:
    """Everything about a model but its weights.

    Attributes:
        icc: Whether slides' colours are converted to sRGB for it.
        seen: Fingerprints of the `patients` (cohort and id) and `images` (content) that shaped it, and the images'
            `signatures`, by which near copies are recognised. Formats 1 and 2 have no signatures.
        shares: Each class's share of what it was trained on.
    """

    settings: ModelSettings
    plan: Plan
    icc: bool
    thresholds: Thresholds
    seen: Seen
    shares: dict[str, float] = field(default_factory=dict)

    @property
    def task(self) -> PixelTask:
        return load_task(self.plan.task, self.plan.labels)

    def in_microns(self, trained_mpp: float | None) -> "ModelCard":
        """For a model that works in pixels, the card that it would have had with its training images' pixel size."""
        scale = self.plan.scale
        if scale.mpp or not trained_mpp:
            return self
        return replace(self, plan=replace(self.plan, scale=Scale(trained_mpp * scale.pixels)))

    def to_json(self) -> dict[str, Any]:
        parts = {"settings": vars(self.settings), "plan": self.plan.to_json()}
        return {"version": FORMAT_VERSION} | vars(self) | parts

    def write(self, folder: Path) -> None:
        """Write model.json into a model's folder."""
        write_json(folder / CARD, self.to_json())


def fingerprints(inventory: Inventory, cohort_id: str, patients: Iterable[str]) -> Seen:
    """What a model records to recognise these patients later: their ids within the cohort, and their images."""
    names = list(patients)
    signatures = set()
    for patient in names:
        own = {inventory.signatures.get(entry.slide_id, "") for entry in inventory.cohort.patients[patient]}
        signatures.update(sorted(own - {""})[: max(1, MOST_SIGNATURES // len(names))])
    return {
        "patients": sorted({digest(cohort_id, match_key(patient)) for patient in names}),
        "images": sorted({image for patient in names for image in exact_fingerprints(inventory, patient)}),
        "signatures": sorted(signatures),
    }


def exact_fingerprints(inventory: Inventory, patient: str) -> Iterator[str]:
    """Hashes of the pixels of a patient's images, and of their bags."""
    for entry in inventory.cohort.patients[patient]:
        facts = inventory.facts.get(entry.slide_id)
        if not facts or facts.blank:
            continue
        if bag := inventory.bags.get(entry.slide_id):
            yield bag.content
        if entry.region:
            # The cores of a tissue microarray share an image. One is known by its box or, if redrawn, by its patient.
            yield digest(facts.content, entry.region)
            yield digest(facts.content, match_key(patient))
        else:
            yield facts.content


def read_card(folder: Path) -> ModelCard:
    """Read the model.json in a model's folder, in any format so far."""
    if not (folder / CARD).is_file():
        inside = sorted(card.parent for card in folder.glob(f"models/*/{CARD}"))
        raise UserError(
            f"{folder} holds no {CARD}. Give a model's folder: {listed(inside) or 'RUN/models/fold_0'}."
        )
    with refusing_damage(folder):
        stored = json.loads((folder / CARD).read_bytes())
        version = stored.pop("version")
        refuse_newer(folder, version, FORMAT_VERSION)
        if version == 1:
            _from_version_1(stored)
        parts = {"settings": ModelSettings(**stored["settings"]), "plan": Plan.from_json(stored["plan"])}
        return ModelCard(**stored | parts)


def _from_version_1(stored: dict[str, Any]) -> None:
    """Spell out what was then fixed, so that the model predicts as it did."""
    task = stored["plan"]["task"]
    stored["settings"]["flips"] = task == "classification"
    if task == "points":
        stored |= {"thresholds": stored["thresholds"] | {"smoothing_um": 0.5}, "shares": {}}


@contextmanager
def refusing_damage(folder: Path) -> Iterator[None]:
    """Turn any error in reading a model's files into a `UserError` that names its folder."""
    try:
        yield
    except UserError:
        raise
    # JSON, safetensors, PyTorch and ONNX Runtime each raise their own kinds.
    except Exception as error:
        raise UserError(f"The model in {folder} is damaged ({error}). Copy it again from its run.") from error

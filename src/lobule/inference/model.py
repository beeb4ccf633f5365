"""A trained network with all that is needed to use it. On disk: safetensors and JSON, never a pickle."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from lobule.errors import UserError, listed, refuse_newer
from lobule.files import write_json, written_aside
from lobule.networks import build_network
from lobule.settings import PATCH_MULTIPLE, ModelSettings
from lobule.tasks import load_task
from lobule.tasks.base import Thresholds
from lobule.tasks.plan import Plan

FORMAT_VERSION = 1
CARD, WEIGHTS = "model.json", "weights.safetensors"


@dataclass
class ModelCard:
    settings: ModelSettings
    plan: Plan
    icc: bool
    thresholds: Thresholds
    seen: dict[str, list[str]]
    """Fingerprints of the `patients` (cohort and id) and `images` (content) that shaped it."""
    shares: dict[str, float] = field(default_factory=dict)
    """Of the training images, those that have each class."""


class Model(nn.Module):
    """Takes uint8 RGB (batch, height, width, 3), so that training and prediction share one normalisation."""

    mean: Tensor
    std: Tensor

    def __init__(self, card: ModelCard) -> None:
        super().__init__()
        self.card, self.task = card, load_task(card.plan.task)
        self.network = build_network(card.settings.network, self.task.outputs(card.plan))
        self.network.to(memory_format=torch.channels_last)
        self._set_normalisation()

    def load_pretrained(self) -> None:
        """Before training, let a network fetch its encoder's weights, whose normalisation the model then takes."""
        if fetch := getattr(self.network, "load_pretrained", None):
            mean, std = fetch()
            self.card.settings = replace(self.card.settings, mean=mean, std=std)
            self._set_normalisation()

    def _set_normalisation(self) -> None:
        for name in ("mean", "std"):
            values = torch.tensor(getattr(self.card.settings, name)).view(1, 3, 1, 1)
            self.register_buffer(name, 255 * values, persistent=False)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Logits: the main output, then any auxiliary ones."""
        image = (pixels.permute(0, 3, 1, 2) - self.mean) / self.std
        if self.card.settings.standardise:
            spread, centre = torch.std_mean(image, dim=(1, 2, 3), keepdim=True)
            image = (image - centre) / spread.clamp(min=1e-3)
        outputs = self.network(image)
        return [outputs] if isinstance(outputs, Tensor) else list(outputs)

    def scores(self, pixels: np.ndarray) -> np.ndarray:
        """A shape task's scores (height, width, channel) for one image of any size at the model's scale."""
        height, width = pixels.shape[:2]
        padded = cv2.copyMakeBorder(
            pixels, 0, -height % PATCH_MULTIPLE, 0, -width % PATCH_MULTIPLE, cv2.BORDER_REFLECT
        )
        return np.moveaxis(self.batch_scores(padded[None])[0, :, :height, :width], 0, 2)

    @torch.inference_mode()
    def batch_scores(self, pixels: np.ndarray) -> np.ndarray:
        """The task's scores (image, channel, ...) for images whose sides are multiples of 32."""
        device = self.mean.device
        with torch.autocast(device.type, enabled=device.type == "cuda"):
            logits = self(torch.from_numpy(pixels).to(device))[0]
        return self.task.scores(logits.float().contiguous()).cpu().numpy()

    def save(self, folder: Path) -> None:
        card: dict[str, Any] = {"settings": vars(self.card.settings), "plan": self.card.plan.to_json()}
        with written_aside(folder) as aside:
            write_json(aside / CARD, {"version": FORMAT_VERSION} | vars(self.card) | card)
            save_file(
                {name: value.contiguous() for name, value in self.network.state_dict().items()},
                aside / WEIGHTS,
            )


def load_model(path: str | Path) -> Model:
    """Load one fold's model, on the CPU and ready to predict."""
    folder = Path(path)
    if not (folder / CARD).is_file():
        inside = sorted(card.parent for card in folder.glob(f"**/{CARD}"))
        raise UserError(
            f"{folder} holds no {CARD}. Give a model's folder: {listed(inside) or 'RUN/models/fold_0'}."
        )
    try:
        stored = json.loads((folder / CARD).read_bytes())
        refuse_newer(folder, stored.pop("version"), FORMAT_VERSION)
        parts = {"settings": ModelSettings(**stored["settings"]), "plan": Plan.from_json(stored["plan"])}
        model = Model(ModelCard(**stored | parts))
        model.network.load_state_dict(load_file(folder / WEIGHTS))
    except (ValueError, KeyError, TypeError, OSError, RuntimeError, SafetensorError) as error:
        raise UserError(f"The model in {folder} is damaged ({error}). Copy it again from its run.") from error
    return model.eval()

"""A trained network with all that is needed to use it. On disk: safetensors and JSON, never a pickle."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from lobule.errors import UserError
from lobule.files import written_aside
from lobule.inference.card import WEIGHTS, ModelCard, read_card, refusing_damage
from lobule.inference.precision import autocast, is_out_of_memory
from lobule.inference.predictor import Predictor
from lobule.inference.windows import window_scores
from lobule.networks import build_network
from lobule.settings.normalisation import USUAL_NORMALISATION
from lobule.tasks.base import PatchTask

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["Model", "ModelCard", "load_model"]

# A classifier saw its classes equally often, and their real shares turn its scores into probabilities.
# A cell detector saw them as they come, and would call too few cells of the rarer ones.
SHARE_POWERS = {"classification": 1.0, "points": -0.5}


class Model(nn.Module):
    """Takes uint8 RGB (batch, height, width, 3), so that training and prediction share one normalisation."""

    mean: Tensor
    std: Tensor

    def __init__(self, card: ModelCard) -> None:
        super().__init__()
        self.card, self.task = card, card.task
        self.network = build_network(card.settings.network, self.task.outputs(card.plan))
        self.network.to(memory_format=torch.channels_last)
        if standalone := getattr(self.network, "standalone", None):
            card.settings = replace(card.settings, network=standalone(card.settings.network))
        # Either is empty unless the user gave it, or the model is a saved one.
        self._given_mean, self._given_std = card.settings.mean, card.settings.std
        self._normalise_as_given(USUAL_NORMALISATION["mean"], USUAL_NORMALISATION["std"])

    def load_pretrained(self) -> None:
        """Before training, fetch the encoder's weights, and take their normalisation unless the user gave one."""
        if fetch := getattr(self.network, "load_pretrained", None):
            fetch()
        if not (self._given_mean and self._given_std) and (
            own := getattr(self.network, "normalisation", None)
        ):
            self._normalise_as_given(*own())

    def _normalise_as_given(self, default_mean: list[float], default_std: list[float]) -> None:
        self.normalise_by(self._given_mean or default_mean, self._given_std or default_std)

    def normalise_by(self, mean: list[float], std: list[float]) -> None:
        self.card.settings = replace(self.card.settings, mean=mean, std=std)
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, 255 * torch.tensor(values).view(1, 3, 1, 1), persistent=False)

    def normalised(self, pixels: Tensor) -> Tensor:
        image = (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std
        if self.card.settings.standardise:
            spread, centre = torch.std_mean(image, dim=(1, 2, 3), keepdim=True)
            image = (image - centre) / spread.clamp(min=1e-3)
        return image

    def forward(self, pixels: Tensor, *targets: Any) -> list[Tensor]:
        """Logits: the main output, then any auxiliary ones."""
        outputs = self.network(self.normalised(pixels), *targets)
        return [outputs] if isinstance(outputs, Tensor) else list(outputs)

    def deployed(self, pixels: Tensor) -> Tensor:
        """The task's scores (image, channel, ...), as they are deployed."""
        plan = self.card.plan
        with autocast(pixels.device.type):
            logits = self(pixels)[0]
        scores = self.task.scores(logits.float().contiguous(), plan)
        power, shares = SHARE_POWERS.get(plan.task), self.card.shares
        if not (power and shares):
            return scores
        weights = scores.new_tensor(
            [shares[name] ** power if shares[name] else 0 for name in plan.class_map.names]
        )
        weighted = scores * weights.view(-1, *[1] * (scores.ndim - 2))
        return weighted * (scores.sum(1, keepdim=True) / weighted.sum(1, keepdim=True).clamp(min=1e-12))

    @torch.inference_mode()
    def batch_scores(self, pixels: np.ndarray) -> np.ndarray:
        """`deployed`, from and to NumPy, on whichever device holds the model."""
        try:
            return self.deployed(torch.from_numpy(pixels).to(self.mean.device)).cpu().numpy()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                f"Predicting with {self.card.settings.name} ran out of memory. "
                "Lower `launcher.jobs` if several share the GPU, or use device=cpu."
            ) from error

    def scores(self, pixels: np.ndarray) -> np.ndarray:
        """For one RGB array at the model's scale: (height, width, channel), or a classifier's (channel,)."""
        predictor = Predictor([(self.card, self.eval().batch_scores)])
        if isinstance(self.task, PatchTask):
            return predictor.scores(pixels[None])[0]
        return np.moveaxis(window_scores(predictor, pixels, uncertainty=False), 0, 2)

    def predict(self, image: Any, mpp: float | None = None, shapes: Any = None) -> "pd.DataFrame":
        """A table of the shapes in an image, in its pixels; or of one row, with the image's class.

        `image` is a file, an RGB array or a PIL image. The last two are at the model's scale unless `mpp` says
        otherwise. A model that classifies points or grades lesions takes them as `shapes`: a file or a table.
        """
        from lobule.inference.single import predict_image

        return predict_image(self.card, self.eval().batch_scores, image, mpp, shapes)

    def save(self, folder: Path) -> None:
        with written_aside(folder) as aside:
            self.card.write(aside)
            weights = {name: value.contiguous() for name, value in self.network.state_dict().items()}
            # `save_file` would let nobody but its owner read them.
            (aside / WEIGHTS).write_bytes(save(weights))


def load_model(path: str | Path) -> Model:
    """Load a fold's model, or a run's final one, on the CPU and ready to predict."""
    folder = Path(path)
    folder = final if (final := folder / "models" / "final").is_dir() else folder
    model = Model(read_card(folder))
    with refusing_damage(folder):
        model.network.load_state_dict(load_file(folder / WEIGHTS))
    return model.eval()

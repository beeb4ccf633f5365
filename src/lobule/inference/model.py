"""A trained network with all that is needed to use it. On disk: safetensors and JSON, never a pickle."""

import threading
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import tifffile
import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from lobule.annotations import write_shapes
from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.manifest import Entry
from lobule.errors import UserError
from lobule.files import atomic_write
from lobule.inference.card import WEIGHTS, ModelCard, read_card, refusing_damage
from lobule.inference.chain import Chain
from lobule.inference.predictor import Predictor
from lobule.inference.runtimes import CPU, Runtime, gpu_sizes
from lobule.inference.windows import InferenceRegion, window_scores
from lobule.networks import build_network, run_network
from lobule.settings.training import USUAL_NORMALISATION
from lobule.study import run_folder
from lobule.tasks.base import ImageTask, ObjectTask, PatchTask

# PyTorch spreads one call over all cores, or fills the GPU.
_TURN = threading.Lock()


def precision_of(device: str) -> torch.dtype:
    """float32 on a CPU. On a GPU, bfloat16 if the card has it, and float16 on older ones such as the T4 and V100."""
    if device != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def autocast(device: str) -> torch.autocast:
    """A context in which a network computes in the device's precision."""
    dtype = precision_of(device)
    if dtype == torch.float32:
        return torch.autocast(device, enabled=False)
    # Autocast's cache of cast weights would go stale inside a CUDA graph.
    return torch.autocast(device, dtype, cache_enabled=False)


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's allocators, cuDNN and cuBLAS each report it in their own words."""
    signs = "out of memory", "can't allocate memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED"
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


class Model(nn.Module):
    """A network with its card. It takes uint8 RGB (batch, height, width, 3).

    It normalises the pixels itself, so that training and prediction can't differ in that.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, card: ModelCard) -> None:
        super().__init__()
        self.card, self.task = card, card.task
        self.network = build_network(card.settings.network, self.task.outputs(card.plan))
        self.network.to(memory_format=torch.channels_last)
        if standalone := getattr(self.network, "standalone", None):
            card.settings = replace(card.settings, network=standalone(card.settings.network))
        # MONAI's transformers take images of one size, and slides are predicted in windows of any.
        is_monais = type(self.network).__module__.startswith("monai.")
        has_one_size = is_monais and not isinstance(self.task, PatchTask)
        self._window_side = card.settings.network.get("img_size") if has_one_size else None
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
        """Set the mean and deviation of pixels from 0 to 1, and record them in the card."""
        self.card.settings = replace(self.card.settings, mean=mean, std=std)
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, 255 * torch.tensor(values).view(1, 3, 1, 1), persistent=False)

    def normalised(self, pixels: Tensor) -> Tensor:
        """The network's input (batch, 3, height, width) for uint8 pixels."""
        image = (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std
        if self.card.settings.standardise:
            spread, centre = torch.std_mean(image, dim=(1, 2, 3), keepdim=True)
            image = (image - centre) / spread.clamp(min=1e-3)
        return image

    def forward(self, pixels: Tensor, *targets: Any) -> list[Tensor]:
        """Logits: the main output, then any auxiliary ones."""
        return run_network(self.network, self.normalised(pixels), *targets, side=self._window_side)

    def deployed(self, pixels: Tensor) -> Tensor:
        """The task's scores (image, channel, ...) as they are predicted, weighted by the classes' shares."""
        plan = self.card.plan
        with autocast(pixels.device.type):
            logits = self(pixels)[0]
        scores = self.task.scores(logits.float().contiguous(), plan)
        power, shares = self.task.share_power, self.card.shares
        if not (power and shares):
            return scores
        weights = scores.new_tensor(
            [shares[name] ** power if shares[name] else 0 for name in plan.class_map.names]
        )
        weighted = scores * weights.view(-1, *[1] * (scores.ndim - 2))
        return weighted * (scores.sum(1, keepdim=True) / weighted.sum(1, keepdim=True).clamp(min=1e-12))

    def runtime(self) -> Runtime:
        """What a `Predictor` needs to run this model, on whichever device holds it."""
        device = self.eval().mean.device
        sizes = gpu_sizes(torch.cuda.get_device_properties(device).total_memory) if self.mean.is_cuda else CPU
        return Runtime(
            self._scores_in_turn,
            lambda pixels: torch.from_numpy(np.require(pixels, requirements=["C", "W"])).to(device),
            sizes,
        )

    def batch_scores(self, pixels: np.ndarray) -> np.ndarray:
        """`deployed`, from and to NumPy."""
        return self._scores_in_turn(torch.from_numpy(pixels).to(self.mean.device)).cpu().numpy()

    @torch.inference_mode()
    def _scores_in_turn(self, pixels: Tensor) -> Tensor:
        try:
            with _TURN:
                return self.deployed(pixels)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                f"Predicting with {self.card.settings.name} ran out of memory. "
                "Lower `launcher.jobs` if several share the GPU, or use device=cpu."
            ) from error

    def scores(self, pixels: np.ndarray) -> np.ndarray:
        """For one RGB array at the model's scale: (height, width, channel), or a classifier's (channel,)."""
        predictor = Predictor([(self.card, self.runtime())])
        if isinstance(self.task, PatchTask):
            return predictor.scores(pixels[None])[0]
        return np.moveaxis(window_scores(predictor, pixels, uncertainty=False), 0, 2)

    def predict(self, image: Any, mpp: float | None = None, shapes: Any = None) -> "pd.DataFrame":
        """A table of the shapes in an image, in its pixels; or of one row, with the image's class.

        `image` is a file, an RGB array or a PIL image. The last two are at the model's scale unless `mpp` says
        otherwise. A model that classifies points or grades lesions takes them as `shapes`: a file or a table.
        """

        return _predict_image(self.card, self.runtime(), image, mpp, shapes)

    def save(self, folder: Path) -> None:
        """Write model.json and weights.safetensors into a new folder."""
        with atomic_write(folder) as aside:
            self.card.write(aside)
            # Copies, since safetensors refuses a layer that a network holds under two names, as DynUNet does.
            weights = {
                name: value.clone(memory_format=torch.contiguous_format)
                for name, value in self.network.state_dict().items()
            }
            # `save_file` would let nobody but its owner read them.
            (aside / WEIGHTS).write_bytes(save(weights))


def load_model(path: str | Path) -> Model:
    """Load a fold's model, a run's final one or a pretrained one, on the CPU and ready to predict."""
    folder = run_folder(path)
    folder = final if (final := folder / "models" / "final").is_dir() else folder
    model = Model(read_card(folder))
    with refusing_damage(folder):
        model.network.load_state_dict(load_file(folder / WEIGHTS))
    return model.eval()


def _predict_image(
    card: ModelCard, runtime: Runtime, image: Any, mpp: float | None, shapes: Any
) -> pd.DataFrame:
    """One image through one model, as `Model.predict` describes."""
    if isinstance(card.task, ObjectTask) and shapes is None:
        raise UserError(
            f"{card.settings.name} classifies given {card.task.label_kind}. Pass them as `shapes`."
        )
    with TemporaryDirectory() as scratch:
        if not isinstance(image, str | PathLike):
            tifffile.imwrite(Path(scratch, "image.tif"), _rgb(image), photometric="rgb")
            image, mpp = Path(scratch, "image.tif"), mpp or card.plan.scale.mpp
        if isinstance(shapes, pd.DataFrame):
            write_shapes(Path(scratch, "shapes.parquet"), shapes)
            shapes = Path(scratch, "shapes.parquet")
        entry = Entry("", Path(image).stem, Path(image), (Path(shapes),) if shapes else (), mpp=mpp)
        chain = Chain([Predictor([(card, runtime)])], InferenceRegion(Case(entry, ReadOptions(icc=card.icc))))
        if isinstance(card.task, ImageTask):
            entry = chain.classify_image(entry)
            return pd.DataFrame(
                [{"label": entry.label, **{key: float(value) for key, value in entry.extra.items()}}]
            )
        return chain.all_shapes()


def _rgb(image: Any) -> np.ndarray:
    pixels = np.asarray(image.convert("RGB") if hasattr(image, "convert") else image)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (3, 4) or not pixels.size:
        raise UserError(f"The image is {pixels.dtype} {pixels.shape}. Give uint8 RGB as (height, width, 3).")
    return pixels[..., :3]

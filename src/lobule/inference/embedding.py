"""Embedding a list of slides into a folder of bags. A slide that fails spares the rest, and a finished one is kept.

Four steps overlap, each a few items ahead of the next: finding a slide's patches, reading a block of them, encoding
a batch, and writing. The stream runs on from one slide to the next, so small images share a batch.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

from lobule.cohort.bags import BagHeader, write_bag
from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.identifiers import file_stem
from lobule.cohort.manifest import Entry
from lobule.data.tiling import Scale
from lobule.errors import UserError
from lobule.frame import Box, Window
from lobule.inference.model import autocast, is_out_of_memory
from lobule.inference.predictor import choose_device
from lobule.inference.runtimes import INPUT, MOST_CALLS, onnx_runtime
from lobule.networks.patch_encoder import PatchEncoder
from lobule.outputs import Output, staging_folder
from lobule.settings import Device, EmbedSettings
from lobule.threads import thread_map, usable_cores

COMMAND = "embed"
# A whole slide's patch is kept if at least this much of it is tissue.
LEAST_TISSUE = 0.25
# Patches are read in squares of about this side, in the encoder's pixels.
BLOCK_SIDE = 2048
# Reading scales no further, and at 500 Mpx/s it is ahead of the large encoders on any GPU.
MOST_READERS = 8
PIXELS_PER_BATCH = {"cpu": 4 * 224**2, "cuda": 128 * 224**2}
# ONNX Runtime is up to a third faster on a CPU. A large transformer gains nothing, and is slow to translate.
MOST_ONNX_WEIGHTS = 1e8


class SlideToEmbed(NamedTuple):
    """One slide to embed.

    Attributes:
        fingerprint: Of everything that decides its bag.
        pixels: Its level-0 area, for progress.
        content: The digest of its pixels, if that identifies the patient.
    """

    entry: Entry
    fingerprint: str
    pixels: int
    content: str | None


@dataclass(eq=False)
class _Bag:
    """A slide on its way to being a bag. `corners` (patch, 2) are the patches' x and y in the pixels of `grid`."""

    slide: SlideToEmbed
    case: Case
    grid: Window = field(default_factory=lambda: Window(0, 0, 0, 0))
    corners: np.ndarray = field(default_factory=lambda: np.empty((0, 2), int))
    failure: str | None = None


# Some consecutive patches of one slide: their corners, pixels or features, according to the step.
Piece = tuple[_Bag, np.ndarray]


@dataclass
class EmbeddingJob:
    """Embeds slides into the folder `out`. It can be sent to other processes, which load the encoder again."""

    settings: EmbedSettings
    read_options: ReadOptions
    scale: Scale
    device: Device
    out: Path = Path()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "encoder"}

    @cached_property
    def encoder(self) -> PatchEncoder:
        given = self.settings
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # so that weights=random is the same network in every process
            return PatchEncoder(
                str(given.encoder), given.weights, given.options, given.patch, given.mean, given.std
            )

    @property
    def patching(self) -> str:
        """What the encoder is shown, in words."""
        scale = f"{self.scale.mpp:g} µm/px" if self.scale.mpp else "each image's own scale"
        return f"{self.encoder.side} px at {scale}{', in sRGB' if self.read_options.icc else ''}"

    def bag_path(self, slide: SlideToEmbed) -> Path:
        return self.out / "bags" / f"{file_stem(slide.entry.slide_id)}.h5"

    def due(self, slides: Sequence[SlideToEmbed]) -> list[SlideToEmbed]:
        """The slides whose bags are missing, or were made from other inputs."""
        return [slide for slide in slides if not self._output(slide).is_complete(slide.fingerprint)]

    def embed(
        self, slides: Sequence[SlideToEmbed], progress: Callable[[float], None] = lambda _: None
    ) -> dict[str, str]:
        """Embed these slides, and return the reason for each that failed. `progress` is told of the pixels done."""
        if not (slides := self.due(slides)):  # Slurm may have started this share before.
            return {}
        device, side = choose_device(self.device), self.encoder.side
        size = self.settings.batch_size or max(1, PIXELS_PER_BATCH[device] // side**2)
        encode, callers = _open_runtime(self.encoder, device, size)
        readers = min(usable_cores(), MOST_READERS)
        failures: dict[str, str] = {}

        bags = thread_map(self._locate, slides, readers)
        blocks = ((bag, corners) for bag in bags for corners in _blocks(bag.corners, side))
        batches = _batches(thread_map(partial(_read, side), blocks, readers), size)
        pieces = (
            piece for batch in thread_map(partial(_encoded, encode), batches, callers) for piece in batch
        )
        for bag, own in groupby(pieces, itemgetter(0)):
            self._write(bag, (features for _, features in own), progress)
            if bag.failure:
                failures[bag.slide.entry.slide_id] = bag.failure
        return failures

    def _output(self, slide: SlideToEmbed) -> Output:
        return Output(self.out, "bag", file_stem(slide.entry.slide_id))

    def _locate(self, slide: SlideToEmbed) -> _Bag:
        bag = _Bag(slide, Case(slide.entry, self.read_options))
        try:
            self._output(slide).refuse_users_files([self.bag_path(slide).relative_to(self.out).as_posix()])
            bag.grid = bag.case.extent.window(self.scale.downsample(bag.case.slide))
            bag.corners = _patch_corners(bag.case, bag.grid, self.encoder.side)
        except (UserError, OSError) as error:
            bag.failure = str(error)
        return bag

    def _write(self, bag: _Bag, blocks: Iterator[np.ndarray], progress: Callable[[float], None]) -> None:
        slide, grid, side = bag.slide, bag.grid, self.encoder.side

        def checked() -> Iterator[np.ndarray]:
            for features in blocks:
                progress(slide.pixels * len(features) / max(1, len(bag.corners)))
                if not np.isfinite(features).all():
                    bag.failure = "the encoder gave features that are NaN or too large. Check its weights."
                if not bag.failure:
                    yield features

        header = BagHeader(
            len(bag.corners), 0, self.encoder.identity, side * grid.downsample, self.patching, slide.content
        )
        coordinates = np.rint(bag.corners * grid.downsample + grid[:2]).astype(np.int64)
        with staging_folder(self.out, COMMAND) as staged:
            write_bag(
                staged / self.bag_path(slide).relative_to(self.out), checked(), coordinates, header, side
            )
            if not bag.failure:
                self._output(slide).commit(staged, slide.fingerprint)


def _patch_corners(case: Case, grid: Window, side: int) -> np.ndarray:
    """The patches that cover a plain image, or a whole slide's tissue, ordered by the block that they are read in.

    A strip at the far edge of half a patch or more gets patches of its own, which overlap their neighbours.
    """
    columns, rows = (
        (np.arange(max(1, int(length / side + 0.5))) * side).clip(max=max(0, length - side))
        for length in (grid.width, grid.height)
    )
    corners = np.stack(np.meshgrid(columns, rows), axis=-1).reshape(-1, 2)
    if case.slide.whole_slide:
        boxes = np.hstack([corners, corners + side]) * grid.downsample + [grid.x, grid.y] * 2
        shares = case.tissue_shares(boxes)
        if not shares.any():
            raise UserError(f"No tissue was found on {case.entry.image}. If it is blank, leave it out.")
        # Even the smallest fragment gets a patch.
        corners = corners[shares >= min(LEAST_TISSUE, shares.max())]
    return corners[np.lexsort(_block_of(corners, side).T)]


def _block_of(corners: np.ndarray, side: int) -> np.ndarray:
    return corners // (side * max(1, BLOCK_SIDE // side))


def _blocks(corners: np.ndarray, side: int) -> list[np.ndarray]:
    """A slide without patches has one empty block, which carries its failure to the end of the stream."""
    return np.split(corners, np.flatnonzero(np.diff(_block_of(corners, side), axis=0).any(axis=1)) + 1)


def _read(side: int, block: Piece) -> Piece:
    """Cut patches from one read. An image that is smaller than a patch is mirrored to fill it."""
    bag, corners = block
    try:
        if not bag.failure:
            box = Box.around((*corners.min(axis=0), *corners.max(axis=0) + side))
            there = box.within(Box(0, 0, bag.grid.width, bag.grid.height))
            pixels = bag.case.slide.read_window(bag.grid.part(*there))
            if there != box:
                below, after = box.height - there.height, box.width - there.width
                pixels = cv2.copyMakeBorder(pixels, 0, below, 0, after, cv2.BORDER_REFLECT)
            return bag, np.stack([pixels[y : y + side, x : x + side] for x, y in corners - box[:2]])
    except (UserError, OSError) as error:
        bag.failure = str(error)
    return bag, np.empty((0, side, side, 3), np.uint8)


def _batches(pieces: Iterable[Piece], size: int) -> Iterator[list[Piece]]:
    """Regroup the pieces, in order, into batches of `size` patches and a last one of the rest."""
    batch: list[Piece] = []
    room = size
    for bag, pixels in pieces:
        while len(pixels) > room:
            yield [*batch, (bag, pixels[:room])]
            batch, pixels, room = [], pixels[room:], size
        batch.append((bag, pixels))
        room -= len(pixels)
    yield batch


def _encoded(encode: Callable[[np.ndarray], np.ndarray], batch: list[Piece]) -> list[Piece]:
    bags, parts = zip(*batch, strict=True)
    pixels = np.concatenate(parts)
    with np.errstate(over="ignore"):
        features = (encode(pixels) if len(pixels) else np.empty((0, 0))).astype(np.float16)
    return list(zip(bags, np.split(features, np.cumsum(list(map(len, parts)))[:-1]), strict=True))


# Running the encoder.


def _open_runtime(
    encoder: PatchEncoder, device: str, batch_size: int
) -> tuple[Callable[[np.ndarray], np.ndarray], int]:
    """A function from patches to features, and how many threads should call it at once."""

    @torch.inference_mode()
    def by_torch(pixels: np.ndarray) -> np.ndarray:
        try:
            batch = torch.from_numpy(pixels).to(device)
            if device == "cuda":
                # A GPU rounds differently for each size of batch, and a resumed run must give the same bags.
                batch = torch.cat([batch, batch.new_zeros(batch_size - len(batch), *batch.shape[1:])])
            with autocast(device):
                return encoder(batch)[: len(pixels)].float().cpu().numpy()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                f"The encoder ran out of memory. Try batch_size={batch_size // 4 or 1}."
            ) from error

    encoder.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if device == "cuda":
        return by_torch, 2  # One thread gathers and copies a batch while the other's is computed.
    if sum(weight.numel() for weight in encoder.parameters()) <= MOST_ONNX_WEIGHTS:
        # Not every timm model translates, and they fail in many ways.
        with suppress(Exception):
            by_onnx = _as_onnx(encoder)
            trial = np.random.default_rng(0).integers(96, 224, (2, encoder.side, encoder.side, 3), np.uint8)
            if np.allclose(by_onnx(trial), by_torch(trial), rtol=1e-3, atol=1e-3):
                return by_onnx, MOST_CALLS
    return by_torch, 1


def _as_onnx(encoder: PatchEncoder) -> Callable[[np.ndarray], np.ndarray]:
    patch = torch.zeros(1, encoder.side, encoder.side, 3, dtype=torch.uint8)
    with TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        path, axes = Path(scratch, "encoder.onnx"), {INPUT: {0: "batch"}}
        torch.onnx.export(encoder, (patch,), path, dynamo=False, input_names=[INPUT], dynamic_axes=axes)
        return onnx_runtime(path).scores

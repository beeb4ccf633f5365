"""Bags of patch features on disk: Lobule's own, TRIDENT's and CLAM's .h5, a .pt tensor, or .npy.

A bag has a row of features for each patch of one slide. Lobule writes TRIDENT's layout, uncompressed: the datasets
`features` and `coords`, with the encoder's name and the patches' size as their attributes.
"""

import pickle
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import xxhash
from numpy.lib.stride_tricks import sliding_window_view

from lobule.errors import UserError, listed, refuse_newer
from lobule.files import atomic_write, digest

FORMAT_VERSION = 1
# A bag is recognised by about this many of its values.
IDENTIFYING_VALUES = 2**18
ROWS_AT_ONCE = 512


class BagHeader(NamedTuple):
    """What a bag says about itself. A .pt or .npy file, or CLAM's .h5, gives only its shape."""

    patches: int
    width: int
    encoder: str | None = None
    patch_size: float | None = None
    """The side of a patch in level-0 pixels."""
    patching: str | None = None
    """What the encoder was shown, such as "224 px at 0.5 µm/px"."""
    image: str | None = None
    """A digest of the source slide's pixels, used to recognise the patient. Only Lobule's own bags have it."""


class BagFacts(NamedTuple):
    """A bag that has been read through and found sound."""

    content: str
    """A digest that stays the same in another format, in half precision, or with the patches in another order."""
    inputs: str
    """A digest of all the features as stored."""
    header: BagHeader


def bag_header(path: Path) -> BagHeader:
    """Read a bag's shape and attributes, without its features."""
    with _opened(path) as (features, coordinates):
        named, cut = (dict(getattr(part, "attrs", {})) for part in (features, coordinates))
        refuse_newer(path, named.get("lobule_version", 0), FORMAT_VERSION)
        # CLAM's patch_size is in the pixels of its patch_level.
        size = cut.get("patch_size_level0", cut.get("patch_size") if cut.get("patch_level") == 0 else None)
        patching = named.get("patching")
        if not patching and {"patch_size", "target_magnification"} <= cut.keys():
            patching = f"{cut['patch_size']} px at {float(cut['target_magnification']):g}x"
        encoder, image = (_text(named.get(name)) for name in ("encoder", "image_digest"))
        patches, width = features.shape
        return BagHeader(patches, width, encoder, float(size) if size else None, patching, image)


def read_features(path: Path, rows: np.ndarray | None = None) -> np.ndarray:
    """A bag's features, or those of some `rows`, as (patches, width). They are float16 if stored so, else float32.

    Without `rows` the result is usually mapped from the file, which stays open until the array is dropped.
    """
    chosen = slice(None) if rows is None else rows
    status = path.stat()
    if layout := _layout(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns)):
        features = layout.read(path, chosen)
    else:
        with _opened(path) as (stored, _):
            features = np.asarray(stored)[chosen]
    return features.astype(np.float16 if features.itemsize == 2 else np.float32, copy=False)


def read_coordinates(path: Path) -> np.ndarray | None:
    """The x and y of each patch's top left corner in level-0 pixels, as (patches, 2), if the bag has them."""
    with _opened(path) as (_, coordinates):
        return None if coordinates is None else np.array(coordinates)


def identify_bag(path: Path) -> BagFacts:
    """Read a whole bag, refuse it if any feature is not a number, and digest it."""
    header, features = bag_header(path), read_features(path)
    hasher, columns, step = xxhash.xxh3_128(), [], max(1, features.size // IDENTIFYING_VALUES)
    for start in range(0, len(features), ROWS_AT_ONCE):
        block = np.ascontiguousarray(features[start : start + ROWS_AT_ONCE])
        if not _is_finite(block):
            patch = start + np.isfinite(block).all(axis=1).argmin()
            raise UserError(
                f"{path} has features that are NaN or infinite, first in patch {patch} (counting from 0). "
                "Embed the slide again; an overflow in half precision is the usual cause."
            )
        hasher.update(block.data)
        with np.errstate(over="ignore"):
            columns.append(block[:, ::step].astype(np.float16).view(np.uint16))
    in_order = np.sort(np.concatenate(columns), axis=0, kind="stable")
    content = digest(xxhash.xxh3_128_hexdigest(in_order.tobytes()), features.shape)
    return BagFacts(content, digest(hasher.hexdigest(), features.shape), header)


def refuse_mixed_bags(headers: Mapping[str, BagHeader]) -> None:
    """Refuse bags that differ in width, or that name different encoders or scales. The keys name them in messages."""
    for field, plural in (("width", "widths"), ("encoder", "encoders"), ("patching", "patch sizes")):
        names = defaultdict(list)
        for name, header in headers.items():
            if value := getattr(header, field):
                names[value].append(name)
        if len(names) > 1:
            groups = listed((f"{value} ({listed(names[value], 3)})" for value in names), 4)
            raise UserError(
                f"The bags have different {plural}: {groups}. Their features can't be compared. "
                "Embed every slide with the same encoder and settings."
            )


def write_bag(
    path: Path, features: Iterable[np.ndarray], coordinates: np.ndarray, header: BagHeader, patch_pixels: int
) -> None:
    """Write Lobule's own bag.

    Args:
        features: An array, or blocks of its rows in order, so that a slide's features need not fit in memory.
        patch_pixels: The side of a patch as the encoder saw it.
    """
    named = {"encoder": header.encoder, "patching": header.patching, "image_digest": header.image}
    with atomic_write(path) as aside, h5py.File(aside, "w", locking=False) as file:
        blocks, start = [features] if isinstance(features, np.ndarray) else features, 0
        for block in filter(len, blocks):
            if not start:
                stored = file.create_dataset("features", (header.patches, block.shape[1]), block.dtype)
                stored.attrs.update({name: value for name, value in named.items() if value})
                stored.attrs["lobule_version"] = FORMAT_VERSION
            stored[start : start + len(block)] = block
            start += len(block)
        file["coords"] = coordinates
        file["coords"].attrs.update(patch_size=patch_pixels, patch_size_level0=header.patch_size, overlap=0)


def _text(attribute: Any) -> str | None:
    text = attribute.decode() if isinstance(attribute, bytes) else str(attribute)
    return None if text in ("", "None") else text  # TRIDENT writes "None" for an unnamed encoder.


def _is_finite(block: np.ndarray) -> bool:
    if block.dtype == np.float16:  # NumPy is ten times faster on their bits: is any exponent all ones?
        return bool((block.view(np.uint16) & 0x7C00).max() < 0x7C00)
    return bool(np.isfinite(block).all())


# Opening the formats.


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """Yield a bag's features and coordinates (or None), as arrays or HDF5 datasets that are not yet read."""
    suffix = path.suffix.lower()
    try:
        if suffix in (".h5", ".hdf5"):
            # Locks fail on some network file systems, and nothing writes to a finished bag.
            with h5py.File(path, locking=False) as file:
                yield _checked(path, file)
        elif suffix in (".pt", ".pth"):
            yield _checked(path, _load_tensors(path))
        elif suffix == ".npy":
            yield _checked(path, {"features": np.lib.format.open_memmap(path, mode="c")})
        else:
            raise UserError(f"{path} is not a bag of features. Give a .h5, .pt or .npy file.")
    except (OSError, ValueError, TypeError, KeyError, EOFError, RuntimeError) as error:
        raise UserError(
            f"{path} can't be read as a {suffix} file ({str(error).partition('. ')[0] or 'it is empty'}). "
            "It may have been cut short: copy it or embed the slide again."
        ) from error


def _checked(path: Path, parts: Any) -> tuple[Any, Any]:
    features, coordinates = parts.get("features"), parts.get("coords")
    if not hasattr(features, "shape"):
        raise UserError(
            f"{path} has no array called features, only: {listed(parts) or 'nothing'}. "
            "Give the file that feature extraction wrote, not that of the patches' coordinates."
        )
    if len(features.shape) == 3 and features.shape[0] == 1:  # saved as a batch of one
        features = features[0]
    if not features.size:
        raise UserError(f"{path} is an empty bag. If its slide has no tissue, remove its row.")
    if len(features.shape) != 2 or features.dtype.kind != "f":
        raise UserError(
            f"{path} holds {features.dtype} of shape {features.shape}. A bag is floating point numbers "
            "with a row for each patch, such as (5000, 1024), or (1, 1024) for a whole slide's features."
        )
    if coordinates is not None and np.shape(coordinates)[-2:] != (len(features), 2):
        raise UserError(
            f"{path} has features for {len(features)} patches, but coords of shape {np.shape(coordinates)}. "
            "Embed the slide again."
        )
    return features, coordinates[0] if len(np.shape(coordinates)) == 3 else coordinates


def _load_tensors(path: Path) -> dict[str, Any]:
    """The arrays in a .pt file, by PyTorch's loader for weights, which runs no code from the file."""
    import torch

    # TRIDENT saves a NumPy array, whose constructor has one name in NumPy 1 and another in NumPy 2.
    rebuild = np.ndarray(0).__reduce__()[0]
    allowed: list[Any] = [(rebuild, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]
    allowed += [np.ndarray, np.dtype, *(type(np.dtype(code)) for code in "efdil")]
    torch.serialization.add_safe_globals(allowed)
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"  # Files from before PyTorch 1.6 are not, and can't be mapped.
    try:
        with warnings.catch_warnings(action="ignore"):
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except (pickle.UnpicklingError, IndexError):
        raise UserError(
            f"{path} holds something other than tensors, and loading it could run code. "
            "Save the features alone, with torch.save(tensor, path)."
        ) from None
    parts = stored if isinstance(stored, dict) else {"features": stored}
    for name, part in parts.items():
        if isinstance(part, torch.Tensor):
            parts[name] = (part.float() if part.dtype == torch.bfloat16 else part).numpy(force=True)
    return parts


class _Layout(NamedTuple):
    """Where the features lie in a file, so that they can be read without the format's library."""

    dtype: np.dtype
    shape: tuple[int, int]
    offsets: int | np.ndarray
    """Byte offsets in the file: one number if the rows are contiguous, or else one for each row."""

    def read(self, path: Path, rows: slice | np.ndarray) -> np.ndarray:
        if isinstance(self.offsets, int):
            return np.asarray(np.memmap(path, self.dtype, "c", self.offsets, self.shape))[rows]
        from_each_byte = sliding_window_view(np.memmap(path, mode="r"), self.shape[1] * self.dtype.itemsize)
        return from_each_byte[self.offsets[rows]].view(self.dtype)


@lru_cache(2048)
def _layout(path: Path, _stamp: tuple[int, ...]) -> _Layout | None:
    """The layout of an uncompressed .h5 bag. It is remembered, since training reads each bag in every epoch."""
    if path.suffix.lower() not in (".h5", ".hdf5"):
        return None
    with _opened(path) as (features, _):
        if not isinstance(features, h5py.Dataset) or Path(features.file.filename) != path:
            return None
        if (offset := features.id.get_offset()) is not None:
            return _Layout(features.dtype, features.shape, offset)
        # TRIDENT and CLAM make each row a chunk of its own, which HDF5 is slow to gather.
        if features.chunks != (1, features.shape[1]) or features.id.get_create_plist().get_nfilters():
            return None
        offsets: list[int] = []
        features.id.chunk_iter(lambda chunk: offsets.append(chunk.byte_offset))
        is_whole = len(offsets) == len(features)
        return _Layout(features.dtype, features.shape, np.array(offsets)) if is_whole else None

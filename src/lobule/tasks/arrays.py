"""The few operations on scores that NumPy and PyTorch spell differently.

Scores stay where the network left them until they are reduced to bytes or peaks: in a tensor on a GPU, or in NumPy
from ONNX Runtime, which spares importing PyTorch. Code that uses these, and operators, serves both.
"""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Array = Any
"""A NumPy array, or a PyTorch tensor on any device."""


def library(values: Array) -> Any:
    """`numpy` or `torch`, for the functions that both have, such as `where` and `concatenate`."""
    if isinstance(values, np.ndarray):
        return np
    import torch

    return torch


def to_numpy(values: Array) -> np.ndarray:
    """Bring values back from the device."""
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()


def to_bytes(values: Array) -> Array:
    """Truth values or whole numbers from 0 to 255, as uint8 on the same device."""
    return values.astype(np.uint8, copy=False) if isinstance(values, np.ndarray) else values.byte()


def beside(values: Array, array: np.ndarray) -> Array:
    """An array, on the device that holds `values`."""
    return library(values).asarray(array, device=values.device)


def flipped(values: Array, axes: Sequence[int]) -> Array:
    """The values in reverse along these axes."""
    return library(values).flip(values, tuple(axes)) if axes else values


def nonzero(mask: Array) -> tuple[Array, Array]:
    """The rows and columns of an image's true pixels."""
    # NumPy finds them ten times as fast along one axis.
    (places,) = library(mask).where(mask.ravel())
    return places // mask.shape[1], places % mask.shape[1]


def doubled(image: Array) -> Array:
    """An image interpolated bilinearly to twice its width and height."""
    if isinstance(image, np.ndarray):
        return cv2.resize(image, None, fx=2, fy=2)
    return library(image).nn.functional.interpolate(image[None, None], scale_factor=2, mode="bilinear")[0, 0]


def gaussian(sigma: float) -> np.ndarray:
    """The weights along one axis of a Gaussian blur."""
    return cv2.getGaussianKernel(round(8 * sigma + 1) | 1, sigma, cv2.CV_32F).ravel()


def blurred(image: Array, sigma: float) -> Array:
    """An image under a Gaussian blur, mirrored at its edges."""
    taps = gaussian(sigma)
    if isinstance(image, np.ndarray):
        return cv2.sepFilter2D(image, -1, taps, taps)
    # A sum of shifted copies, since a GPU may convolve in a precision that would move the peaks.
    for axis, size in enumerate(image.shape):
        mirrored = np.pad(np.arange(size), len(taps) // 2, "reflect")
        padded, image = image.index_select(axis, beside(image, mirrored)), image.new_zeros(image.shape)
        for shift, weight in enumerate(taps.tolist()):
            image.add_(padded.narrow(axis, shift, size), alpha=weight)
    return image


def dilated(image: Array) -> Array:
    """The largest value among each pixel of an image and the four beside it."""
    if isinstance(image, np.ndarray):
        return cv2.dilate(image, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3)))
    pool = library(image).nn.functional.max_pool2d
    return pool(image[None], (1, 3), 1, (0, 1)).maximum(pool(image[None], (3, 1), 1, (1, 0)))[0]


def squares_round(image: Array, rows: Array, columns: Array, reach: int) -> Array:
    """The square round each of these pixels, as (pixel, row, column). The image's edges are mirrored."""
    side, (height, width) = 2 * reach + 1, image.shape

    def gathered(rows: Array, columns: Array) -> Array:
        down, across = (beside(image, np.pad(np.arange(size), reach, "reflect")) for size in image.shape)
        steps = beside(image, np.arange(side))
        return image[down[rows[:, None, None] + steps[:, None]], across[columns[:, None, None] + steps]]

    if not isinstance(image, np.ndarray) or min(height, width) < side:
        return gathered(rows, columns)
    # NumPy copies from a view several times as fast, but that can't mirror.
    top, left = (rows - reach).clip(0, height - side), (columns - reach).clip(0, width - side)
    squares, at_edge = (
        sliding_window_view(image, (side, side))[top, left],
        (top + reach != rows) | (left + reach != columns),
    )
    squares[at_edge] = gathered(rows[at_edge], columns[at_edge])
    return squares

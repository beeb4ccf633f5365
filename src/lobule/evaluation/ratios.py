"""Arithmetic in which an undefined value stays undefined (NaN) rather than becoming 0 or 1."""

from collections.abc import Sequence

import numpy as np

from lobule.evaluation.tallies import Metrics


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    shape = np.broadcast_shapes(np.shape(numerator), np.shape(denominator))
    return np.divide(numerator, denominator, out=np.full(shape, np.nan), where=denominator > 0)


def mean_of_defined(values: np.ndarray) -> np.ndarray:
    """The mean over the last axis, leaving out what is undefined."""
    return ratio(np.nansum(values, axis=-1), np.isfinite(values).sum(axis=-1))


def per_class(
    name: str, values: np.ndarray, classes: Sequence[str], overall: np.ndarray | None = None
) -> Metrics:
    """`name/class` for each class on the last axis, and `name`, which is their mean unless given."""
    named = {f"{name}/{label}": values[..., index] for index, label in enumerate(classes)}
    return {name: mean_of_defined(values) if overall is None else overall, **named}

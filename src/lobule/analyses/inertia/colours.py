"""K-means on colours. Pixels of one colour always share a cluster, so each colour is kept once, with its count."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.cluster.vq import vq
from sklearn.cluster import KMeans

STARTS, ITERATIONS = 10, 300
# The starts compete on a histogram of at most this many bins, and only the winner sees every colour.
MOST_BINS, POLISHING_STEPS = 1500, 2


def _packed(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = (rgb[..., channel].astype(np.uint32) for channel in range(3))
    return red << 16 | green << 8 | blue


def nearest(rgb: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return vq(np.asarray(rgb, float), centres, check_finite=False)[0]


@dataclass(frozen=True)
class Clusters:
    """From the darkest to the lightest. `inertia` is every pixel's squared distance to its centre, summed."""

    centres: np.ndarray
    inertia: float


@dataclass(frozen=True)
class Colours:
    """The number of pixels of each colour, indexed by 0xRRGGBB. Those of a slide's blocks add up."""

    counts: pd.Series

    @classmethod
    def of(cls, rgb: np.ndarray, mask: np.ndarray | slice = slice(None)) -> "Colours":
        colours, counts = np.unique(_packed(rgb)[mask], return_counts=True)
        return cls(pd.Series(counts, colours, dtype=float))

    def __add__(self, other: "Colours") -> "Colours":
        return Colours(self.counts.add(other.counts, fill_value=0))

    @property
    def pixels(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def rgb(self) -> np.ndarray:
        return (self.counts.index.to_numpy()[:, None] >> [16, 8, 0] & 255).astype(float)

    def cluster(self, k: int) -> Clusters:
        centres, weights = self.rgb, self.counts.to_numpy()
        if len(centres) > k:
            means, sizes = self._histogram
            search = KMeans(k, n_init=STARTS, max_iter=ITERATIONS, random_state=0)
            centres = search.fit(means, sample_weight=sizes).cluster_centers_
            for _ in range(POLISHING_STEPS):
                centres, _ = self._means(nearest(self.rgb, centres))
        centres = centres[np.argsort(centres.sum(axis=1))]
        return Clusters(centres, float(weights @ vq(self.rgb, centres, check_finite=False)[1] ** 2))

    @cached_property
    def _histogram(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean colour and the size of each bin, at the finest bin width that leaves few enough of them."""
        colours = self.counts.index.to_numpy()
        for bits in range(8):
            bin_of_colour, bins = pd.factorize(colours & (255 >> bits << bits) * 0x010101)
            if len(bins) <= MOST_BINS:
                break
        return self._means(bin_of_colour)

    def _means(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = self.counts.to_numpy()
        sizes = np.bincount(groups, weights)
        sums = np.column_stack([np.bincount(groups, weights * channel) for channel in self.rgb.T])
        return sums[sizes > 0] / sizes[sizes > 0, None], sizes[sizes > 0]

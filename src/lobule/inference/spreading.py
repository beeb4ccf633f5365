"""Sharing a list of images among the cores: many small ones to a worker, or all the workers to one slide."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

from lobule.jobs.pool import Mapper, Pool
from lobule.jobs.worker import starts_quickly
from lobule.slides.formats import MOST_OPEN
from lobule.threads import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

# Work is counted in pixels. Each image counts as so many more that all those of a share can stay open together.
SHARE_PIXELS, LARGEST_SHARE = 2048**2, 8192**2
PIXELS_PER_IMAGE = SHARE_PIXELS // MOST_OPEN
# The work that pays for starting processes: forked ones, and those that must import everything again.
WORTH_FORKING, WORTH_STARTING = 8e6, 100e6
# These feed any GPU, and more would only take memory.
MOST_CORES = 32


def map_images(
    function: Callable[[Sequence[Item], Mapper], list[Result]],
    items: Sequence[Item],
    pixels: Sequence[int],
    has_device: bool,
) -> list[Result]:
    """A result for each image, in order. It must not depend on which images share a call.

    Args:
        function: Takes some of the items, and a `map` by which to spread the parts of an image. It must pickle.
        pixels: Each image's size.
        has_device: Whether the network runs on a GPU, so that a core is free while its worker waits.
    """
    cores, costs = min(usable_cores(), MOST_CORES), [size + PIXELS_PER_IMAGE for size in pixels]
    workers = cores + (max(1, cores // 4) if has_device else 0)
    # With two shares or more for each, the workers end at about the same time.
    fair = min(sum(costs) / (2 * workers), LARGEST_SHARE)
    shares = list(_shares(costs, min(fair, SHARE_PIXELS)))
    if workers == 1:
        return [result for share in shares for result in function(items[share], map)]
    in_processes = sum(costs) > (WORTH_FORKING if starts_quickly() else WORTH_STARTING)
    # Several slides are under way, so that finding one's tissue and finishing another's files hold up nothing.
    with ThreadPoolExecutor(max(2, cores // 4)) as slides, Pool(workers, in_processes) as pool:
        futures = [
            slides.submit(function, items[share], pool.map)
            if costs[share.start] > fair
            else pool.submit(function, items[share], map)
            for share in shares
        ]
        try:
            return list(chain.from_iterable(future.result() for future in futures))
        finally:
            slides.shutdown(wait=False, cancel_futures=True)


def _shares(costs: Sequence[int], most: float) -> Iterator[slice]:
    """Runs of images that cost at most so much together, or else of one image."""
    start = total = 0
    for position, cost in enumerate(costs):
        if total and total + cost > most:
            yield slice(start, position)
            start, total = position, 0
        total += cost
    if total:
        yield slice(start, len(costs))

"""Going through a cohort's slides, with one rule for invasive regions on all of them."""

from collections.abc import Callable
from typing import TypeVar

from lobule.analyses.ecology import EcologySettings, Invasive
from lobule.analyses.ecology.habitat import divide
from lobule.analyses.ecology.partitions import Partitions
from lobule.analyses.ecology.shapes import read_cells, read_outlines
from lobule.analyses.slides import OpenCohort
from lobule.cohort.cases import Case
from lobule.cohort.manifest import Entry

Result = TypeVar("Result")


class _InvasionIsDrawn(Exception):
    pass


def survey(
    cohort: OpenCohort,
    settings: EcologySettings,
    classes: tuple[str, ...],
    function: Callable[[Case, Partitions], Result],
    outlined: Callable[[Case], Case] = lambda case: case,
) -> tuple[list[tuple[Entry, Result]], bool]:
    """Each slide's result, and whether invasion was inferred. `outlined` gives the slide that holds the outlines.

    Inferring only where nothing is drawn would treat pure DCIS differently from the slides it is compared with.
    So the first drawn region starts the cohort again, which costs less than reading every file twice.
    """

    def measured(case: Case, infer: bool) -> Result:
        mpp = case.slide.require_mpp()
        outlines = read_outlines(outlined(case), settings, mpp)
        if infer and settings.invasive == Invasive.auto and not outlines.invasive.is_empty:
            raise _InvasionIsDrawn
        habitat = divide(*read_cells(case, settings, classes), outlines, mpp, settings, infer)
        return function(case, Partitions(habitat, settings))

    if settings.invasive != Invasive.drawn:
        already = len(cohort.excluded)
        try:
            return cohort.measure(lambda case: measured(case, True)), True
        except _InvasionIsDrawn:
            del cohort.excluded[already:]
    return cohort.measure(lambda case: measured(case, False)), False

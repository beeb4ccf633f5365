"""Colours for classes, far from the pinks and purples of H&E."""

from typing import NamedTuple

Colour = tuple[int, int, int]

PALETTE = ((0, 220, 0), (255, 210, 0), (0, 200, 255), (255, 90, 0), (0, 90, 255), (0, 130, 100), (140, 90, 0))
# For overlays that compare predictions with the truth.
RIGHT, FALSE, WRONG = (0, 200, 80), (255, 220, 0), (255, 0, 200)


class Verdict(NamedTuple):
    """What became of a true or predicted shape or pixel, as a legend names and colours it."""

    name: str
    colour: Colour


FOUND, MISSED = Verdict("found", RIGHT), Verdict("missed", WRONG)
FALSE_OR_WRONG_CLASS = Verdict("false, or the wrong class", FALSE)


def colour_of(position: int) -> Colour:
    """The RGB colour of the class at this position. Colours repeat after the seventh."""
    return PALETTE[position % len(PALETTE)]

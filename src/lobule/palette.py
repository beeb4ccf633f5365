"""Colours for classes, far from the pinks and purples of H&E."""

PALETTE = ((0, 220, 0), (255, 210, 0), (0, 200, 255), (255, 90, 0), (0, 90, 255), (0, 130, 100), (140, 90, 0))
# For overlays that compare predictions with the truth.
RIGHT, FALSE, WRONG = (0, 200, 80), (255, 220, 0), (255, 0, 200)


def colour_of(position: int) -> tuple[int, int, int]:
    """The RGB colour of the class at this position. Colours repeat after the seventh."""
    return PALETTE[position % len(PALETTE)]

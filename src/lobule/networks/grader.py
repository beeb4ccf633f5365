"""The grading network of Wetstein et al. 2021."""

from typing import Any

from torch import nn

from lobule.networks.tile_classifier import TileClassifier


class Grader(TileClassifier):
    """Grades a crop. The authors' two heads are one layer here: the grades' outputs, then the readers' agreement."""

    def __init__(
        self,
        outputs: int,
        encoder: str,
        weights: str = "hub",
        frozen: int = 0,
        dropout: float = 0.5,
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(outputs, encoder, weights, frozen, dropout=dropout, options=options)
        self.head.insert(0, nn.Dropout(dropout))

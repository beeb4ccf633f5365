"""A network for tests of the machinery around training. It is built, saved and exported far faster than IM-Net."""

from torch import nn

SHALLOW = f"model.network._target_={__name__}.Shallow"


class Shallow(nn.Sequential):
    """It has what a run must restore to be repeatable: batch statistics, dropout, and a layer for Muon."""

    def __init__(self, outputs, **_):
        super().__init__(
            nn.Conv2d(3, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.Conv2d(8, 8, 3, padding=1),
            nn.Dropout(0.1),
            nn.Conv2d(8, outputs, 1),
        )

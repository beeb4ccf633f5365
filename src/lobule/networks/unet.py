"""U-Net (Ronneberger et al. 2015), from MONAI."""

from monai.networks.nets import BasicUNet


class UNet(BasicUNet):
    """Five levels that double from `width` channels."""

    def __init__(self, outputs: int, width: int = 16) -> None:
        super().__init__(
            spatial_dims=2,
            in_channels=3,
            out_channels=outputs,
            features=(width, 2 * width, 4 * width, 8 * width, 16 * width, width),
            act=("relu", {"inplace": True}),
            # Instance norm, MONAI's default, would make a pixel's class depend on where the window lies.
            norm="batch",
            bias=False,
        )
        # Sides are multiples of 32, and padding by nothing would still copy every level.
        for stage in (self.upcat_1, self.upcat_2, self.upcat_3, self.upcat_4):
            stage.is_pad = False

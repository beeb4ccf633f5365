"""One peer over one slide, in a process of its own. It leaves `labels.npy`, at a quarter of the resolution.

python -m benchmarks.prediction_peers tiatoolbox|monai TRACED.pt SLIDE MASK.png OUT BLOCK
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

# The margin is Lobule's own.
BLOCK, MARGIN = int(sys.argv[-1]), 64


def with_tiatoolbox(model: torch.nn.Module, slide: Path, mask: Path, out: Path) -> np.ndarray:
    import zarr
    from tiatoolbox.models.engine.io_config import IOSegmentorConfig
    from tiatoolbox.models.engine.semantic_segmentor import SemanticSegmentor
    from tiatoolbox.models.models_abc import ModelABC

    class Wrapped(ModelABC):
        def forward(self, pixels: torch.Tensor) -> torch.Tensor:
            return model(pixels)[:, 0, MARGIN:-MARGIN, MARGIN:-MARGIN]

        @staticmethod
        def infer_batch(wrapped: ModelABC, batch_data: torch.Tensor, device: str) -> np.ndarray:
            with torch.inference_mode():
                found = wrapped(batch_data)
            return torch.stack([1 - found, found], -1).numpy()

        @staticmethod
        def postproc(image: np.ndarray) -> np.ndarray:
            return image.argmax(axis=-1).astype(np.uint8)

    native = {"units": "baseline", "resolution": 1.0}
    config = IOSegmentorConfig(
        input_resolutions=[native],
        output_resolutions=[native],
        save_resolution=native,
        patch_input_shape=(BLOCK + 2 * MARGIN,) * 2,
        patch_output_shape=(BLOCK,) * 2,
        stride_shape=(BLOCK,) * 2,
    )
    engine = SemanticSegmentor(Wrapped(), batch_size=1, verbose=False)
    written = engine.run(
        [slide],
        masks=[mask],
        ioconfig=config,
        patch_mode=False,
        save_dir=out,
        overwrite=True,
        output_type="zarr",
    )
    return zarr.open(next(iter(written.values())), mode="r")["predictions"][::4, ::4]


def with_monai(model: torch.nn.Module, slide: Path, mask: Path, out: Path) -> np.ndarray:
    """Over the tissue's box, and without running the network on bare glass."""
    import tifffile
    from monai.data import WSIReader
    from monai.inferers import sliding_window_inference

    reader = WSIReader("openslide", level=0)
    opened = reader.read(slide)
    size, tissue = reader.get_size(opened, 0), Image.open(mask)
    left, top, right, bottom = (round(edge * size[0] / tissue.height) for edge in tissue.getbbox())
    pixels, _ = reader.get_data(opened, (top, left), (bottom - top, right - left))

    def predict(window: torch.Tensor) -> torch.Tensor:
        if window.amin() > 230:
            return torch.zeros(1, 1, *window.shape[2:])
        return model(window.permute(0, 2, 3, 1))[:, :1]

    side = BLOCK + 2 * MARGIN
    with torch.inference_mode():
        image = torch.from_numpy(pixels)[None].float()
        scores = sliding_window_inference(image, (side, side), 1, predict, 2 * MARGIN / side, "gaussian")
    labels = np.zeros(size, np.uint8)
    labels[top:bottom, left:right] = scores[0, 0].numpy() > 0.5
    out.mkdir(exist_ok=True)
    tifffile.imwrite(out / "labels.tif", labels, tile=(256, 256), compression="zlib")
    return labels[::4, ::4]


if __name__ == "__main__":
    peer, traced, *paths = sys.argv[1:-1]
    found = {"tiatoolbox": with_tiatoolbox, "monai": with_monai}[peer](
        torch.jit.load(traced), *map(Path, paths)
    )
    np.save(Path(paths[-1], "labels.npy"), found)

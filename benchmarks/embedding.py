"""`lobule embed` beside tiatoolbox with the same encoder, and its memory as slides are added. Slides are synthetic.

python -m benchmarks.embedding DIR peer [--peer-python VENV_WITH_TIATOOLBOX/bin/python] [--encoder NAME] [--side PIXELS]
python -m benchmarks.embedding DIR memory

Times are of whole processes. The peer is given the patches that Lobule chose, so it has no tissue to find. The encoder
test_resnet takes 5 ms a patch, so with it the work around the network matters, as it does on a GPU.
"""

import argparse
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.prediction import Usage, measured
from benchmarks.prediction_inputs import slide
from lobule.cohort.bags import read_coordinates, read_features
from lobule.files import remove

PATCH = 224
# Of the peer's mask, in level-0 pixels.
MASK_CELL = 32
TINY = "test_resnet"


def embedded(slides: list[Path], encoder: str, cores: int) -> Usage:
    """Embed these slides in an empty study."""
    remove(Path("out"))
    remove(Path(".lobule"))
    Path("cohort.csv").write_text("patient_id,image\n" + "".join(f"{path.stem},{path}\n" for path in slides))
    given = f"encoder={encoder}", f"patch={PATCH}", f"weights={'random' if encoder == TINY else 'hub'}"
    return measured(
        sys.executable, "-m", "lobule", "embed", "cohort=cohort.csv", "out=out", *given, cores=cores
    )


def peer(options: argparse.Namespace) -> None:
    side = options.side // PATCH * PATCH
    path = slide(side, 0.5)
    ours = embedded([path], options.encoder, options.cores)
    bag = next(Path("out/bags").iterdir())
    corners, features = read_coordinates(bag), read_features(bag).astype(np.float32)
    mask = np.zeros((side // MASK_CELL,) * 2, np.uint8)
    mask[*((corners + PATCH // 2) // MASK_CELL).T[::-1]] = 255
    Image.fromarray(mask).convert("RGB").save("mask.png")
    command = "-m", "benchmarks.embedding_peer", options.encoder, path, "mask.png", "peer"
    costs = partial(measured, cores=options.cores)
    theirs = costs(options.peer_python, *command)
    our_imports = costs(sys.executable, "-c", "import lobule.commands.embed")
    their_imports = costs(options.peer_python, "-c", "import benchmarks.embedding_peer")

    found = np.load("peer/features.npz")
    order, their_order = np.lexsort(corners.T), np.lexsort(found["corners"].T)
    np.testing.assert_array_equal(corners[order], found["corners"][their_order])
    difference = np.abs(features[order] - found["features"][their_order]).max() / np.abs(features).max()
    print(
        f"{options.encoder}, {len(corners):,} patches. Features differ by up to {difference:.1e} of the largest."
    )
    for unit, name in enumerate(("seconds", "CPU seconds")):
        after_imports = (theirs[unit] - their_imports[unit]) / (ours[unit] - our_imports[unit])
        print(
            f"  {name}: Lobule {ours[unit]:.1f}, tiatoolbox {theirs[unit]:.1f}, ratio {theirs[unit] / ours[unit]:.2f}. "
            f"Imports take {our_imports[unit]:.1f} and {their_imports[unit]:.1f}; without them {after_imports:.2f}."
        )


def memory(options: argparse.Namespace) -> None:
    path = slide(options.side // PATCH * PATCH, 0.5)
    for count in options.slides:
        links = [Path(f"copy-{number}.tif") for number in range(count)]
        for link in links:
            link.unlink(missing_ok=True)
            link.symlink_to(path)
        print(f"{count} slides: {embedded(links, TINY, options.cores)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("what", choices=["peer", "memory"])
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--encoder", default="resnet18.a1_in1k")
    parser.add_argument("--side", type=int, default=10_000)
    parser.add_argument("--slides", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--cores", type=int, default=2)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(arguments.folder)
    {"peer": peer, "memory": memory}[arguments.what](arguments)

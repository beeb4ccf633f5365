import cv2
import numpy as np
import onnx
import pandas as pd
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from lobule.annotations import ObjectStitcher, stitching
from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.manifest import Entry
from lobule.frame import Box, Window
from lobule.inference.chain import Chain
from lobule.inference.export import export_onnx
from lobule.inference.model import Model
from lobule.inference.predictor import Predictor
from lobule.inference.runtimes import Runtime, onnx_runtime
from lobule.inference.windows import InferenceRegion
from lobule.slides import open_raster, write_pyramid
from tests.inference.models import SPOTS, draw, model


def stages(*kinds, mpp=0.5, flips=None):
    return [Predictor([(each.card, each.runtime())], flips) for each in (model(kind, mpp) for kind in kinds)]


def shapes(stages, case, side=None, maps=None, **region):
    chain = Chain(stages, InferenceRegion(case, **region), lambda _: maps or {}, side=side)
    found = pd.concat(chain.shapes(), ignore_index=True)
    return found.iloc[np.lexsort(shapely.bounds(found["geometry"].to_numpy()).T)].reset_index(drop=True)


@pytest.fixture
def case(tmp_path):
    return Case(Entry("p", "s", draw(tmp_path / "image.png"), mpp=0.5), ReadOptions())


@pytest.mark.parametrize("mpp", [0.5, 0.7, 1.0])
def test_windows_leave_no_seams(case, tmp_path, mpp):
    whole, windowed = (
        shapes(stages("ducts", mpp=mpp), case, side, {"probabilities": tmp_path / f"{side}.tif"})
        for side in (512, 64)
    )
    assert len(whole) == len(windowed) == 4
    assert shapely.equals(whole["geometry"].to_numpy(), windowed["geometry"].to_numpy()).all()
    ring = max(windowed["geometry"], key=lambda shape: shape.area)
    assert len(ring.interiors) == 1
    assert ring.bounds == pytest.approx((80, 60, 421, 401), abs=1.5)
    assert ring.centroid.coords[0] == pytest.approx((250.5, 230.5), abs=0.2)
    maps = [open_raster(tmp_path / f"{side}.tif").read(0, 0, 500, 450) for side in (512, 64)]
    assert (maps[0] == maps[1]).all()


@pytest.mark.parametrize("flips", [False, True])
def test_the_windowed_map_is_one_pass_over_the_image(case, tmp_path, flips):
    shapes(stages("cells", flips=flips), case, 96, {"probabilities": tmp_path / "map.tif"})
    pixels = cv2.copyMakeBorder(case.slide.read(0, 0, 500, 450), 0, 30, 0, 12, cv2.BORDER_REFLECT)
    at_once = 255 * model("cells").batch_scores(pixels[None])[0, 0, :450, :500]
    assert np.abs(open_raster(tmp_path / "map.tif").read(0, 0, 500, 450)[..., 0] - at_once).max() <= 0.501


@pytest.mark.parametrize("side", [32, 64, 96, 512])
def test_a_cell_on_a_seam_is_found_once(case, side):
    found = shapely.get_coordinates(shapes(stages("cells"), case, side)["geometry"].to_numpy())
    assert sorted(map(tuple, found - 0.5)) == sorted(SPOTS)


def test_a_core_is_predicted_in_the_slides_frame(case):
    core = Case(Entry("p", "s", case.entry.image, mpp=0.5, region=Box(100, 10, 60, 60)), ReadOptions())
    (disc,) = shapes(stages("ducts"), core)["geometry"]
    assert disc.centroid.coords[0] == pytest.approx((128.5, 40.5), abs=0.1)


def test_a_chain_classifies_the_cells_and_grades_the_ducts_that_it_finds(case):
    found = shapes(stages("ducts", "cells", "cell_classes", "grades"), case)
    assert found["id"].is_unique
    cells = found[found["label"] != "duct"]
    places = map(tuple, shapely.get_coordinates(cells["geometry"].to_numpy()) - 0.5)
    assert dict(zip(places, cells["label"], strict=True)) == {
        spot: ("red", "blue")[number % 2] for number, spot in enumerate(SPOTS)
    }
    discs = found[found["area_um2"].between(200, 400)]
    assert dict(zip((round(d.centroid.x - 0.5) for d in discs["geometry"]), discs["grade"], strict=True)) == {
        64: 2,
        128: 1,
        250: 1,
    }


def test_regions_and_found_tissue_limit_what_follows(case):
    within = shapes(stages("cells"), case, 64, regions=np.array([shapely.box(0, 400, 110, 450)]))
    assert len(within) == 6
    # The tissue is the ring and the discs, and no spot lies on those.
    assert set(shapes(stages("tissue", "cells"), case)["label"]) == {"tissue"}


def test_glass_is_not_shown_to_the_network(tmp_path):
    pixels = np.full((4608, 4608, 3), 245, np.uint8)
    cv2.circle(pixels, (3000, 1536), 300, (60, 40, 120), -1)
    write_pyramid(tmp_path / "slide.tif", pixels, 0.5)
    ducts, shown = model("ducts"), []
    counted = Predictor(
        [(ducts.card, Runtime(lambda batch: shown.append(batch[..., 0].size) or ducts.batch_scores(batch)))]
    )
    (duct,) = shapes([counted], Case(Entry("p", "s", tmp_path / "slide.tif"), ReadOptions()))["geometry"]
    assert duct.area == pytest.approx(np.pi * 300**2, rel=0.01)
    assert sum(shown) < 0.08 * 4608**2


def test_a_tile_map_has_each_tiles_class(tmp_path):
    pixels = np.zeros((128, 240, 3), np.uint8) + np.uint8([170, 100, 110])
    pixels[64:, 128:] = 150, 90, 220
    cv2.imwrite(
        str(tmp_path / "tiles.png"),
        pixels[..., ::-1] + np.random.default_rng(0).integers(20, size=pixels.shape, dtype="uint8"),
    )
    found = shapes(stages("tiles"), Case(Entry("p", "s", tmp_path / "tiles.png", mpp=0.5), ReadOptions()))
    assert dict(zip(found["label"], found["area_um2"], strict=True)) == {
        "red": 64 * 120 - 32 * 56,
        "blue": 32 * 56,
    }
    assert set(found["tile_um"]) == {32}


def test_folds_are_averaged_and_their_disagreement_is_the_deviation():
    members = [(model("images").card, Runtime(lambda _, p=p: np.float32([[p, 1 - p]]))) for p in (0.2, 0.6)]
    scores = Predictor(members).scores(np.zeros((1, 64, 64, 3), np.uint8), uncertainty=True)
    assert scores[0] == pytest.approx([0.4, 0.6, 0.2], abs=1e-5)


@given(st.integers(0, 1000), st.sampled_from([4, 7, 16]))
def test_taking_objects_early_changes_none_of_them(seed, side):
    mask = np.random.default_rng(seed).random((24, 24)) < 0.55
    grid, padded = Window(0, 0, 24, 24), np.pad(mask, ((0, 1), (0, 1))).view(np.uint8)
    stitcher, found = ObjectStitcher(grid), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stitching, "CORNERS_HELD", -1000)
        for x, y, block in grid.blocks(side):
            part = padded[y : y + block.height + 1, x : x + block.width + 1]
            stitcher.add(x, y, cv2.connectedComponents(part.copy(), connectivity=4)[1], part[:-1, :-1])
            found += list(stitcher.take(last=False)[0])
    found += list(stitcher.take(last=True)[0])
    sizes = np.bincount(cv2.connectedComponents(mask.view(np.uint8), connectivity=4)[1].ravel())[1:]
    assert sorted(shape.area for shape in found) == sorted(sizes)


def test_a_u_nets_graph_gives_its_scores_without_joining_its_skip_connections(tmp_path):
    card = model("ducts").card
    card.settings.network = {"_target_": "lobule.networks.unet.UNet", "width": 4}
    unet, pixels = (
        Model(card).eval(),
        np.random.default_rng(1).integers(256, size=(1, 64, 96, 3), dtype="uint8"),
    )
    export_onnx(unet, tmp_path / "model.onnx")
    kinds = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
    assert "ConvTranspose" not in kinds
    assert onnx_runtime(tmp_path / "model.onnx").scores(pixels) == pytest.approx(
        unet.batch_scores(pixels), abs=1e-5
    )

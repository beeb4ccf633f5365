from dataclasses import replace

import numpy as np
import pytest

from lobule.data.sampling import UNCHANGED, PatchSampler, random_staining, restain, warped_patch
from lobule.data.store import Chunk, PatientTiles, write_tiles
from tests.cohorts import discs, settings

DEFAULT = settings().augment
GEOMETRIC = replace(DEFAULT, stain=0, blur=0, noise=0)


def stored(path, image, classes):
    header = {
        "fingerprint": "",
        "classes": 3,
        "slides": [{"width": image.shape[1], "height": image.shape[0]}],
    }
    write_tiles(path, header, [Chunk(0, 0, 0, image, classes[..., None].astype(np.uint8))])
    return PatientTiles(path)


@pytest.fixture
def tiles(tmp_path):
    image, mask = discs(0, 256)
    return stored(tmp_path / "p.arrow", image, mask // 255)


def test_without_augmentation_a_patch_is_the_crop_mirrored_at_the_edge(tiles):
    pixels, _ = warped_patch(tiles, 0, 10, 200, 96, UNCHANGED, np.random.default_rng(0))
    mirrored = np.pad(discs(0, 256)[0], ((48, 48), (48, 48), (0, 0)), "symmetric")
    assert (pixels[..., :3] == mirrored[200:296, 10:106]).all()


@pytest.mark.parametrize("side", [64, 512])
def test_labels_follow_the_pixels_through_every_warp(tiles, side):
    pixels, targets = PatchSampler([tiles], side, GEOMETRIC, balanced=True).batch(12, [0])
    dark = pixels[..., 0] < (90 + 235) / 2
    assert (dark == targets[..., 0]).mean() > 0.99
    assert 0.1 < dark.mean() < 0.3


def test_flips_give_all_eight_orientations(tiles):
    random, flips = np.random.default_rng(0), replace(UNCHANGED, flips=True)
    seen = {warped_patch(tiles, 0, 128, 128, 64, flips, random)[0][..., :3].tobytes() for _ in range(100)}
    middle = discs(0, 256)[0][96:160, 96:160]
    assert seen == {np.rot90(view, turns).tobytes() for view in (middle, middle[::-1]) for turns in range(4)}


@pytest.mark.parametrize(
    "name", ["rotation", "scale", "distortion", "stain", "blur", "noise", "colour", "jpeg"]
)
def test_each_augmentation_acts_and_only_warps_move_labels(tiles, name):
    def patches(strength):
        sampler = PatchSampler([tiles], 64, strength, balanced=True)
        return map(
            np.stack, zip(*(sampler.patch(np.random.default_rng(seed)) for seed in range(20)), strict=True)
        )

    (pixels, targets), (plain, plain_targets) = (
        patches(replace(UNCHANGED, **{name: getattr(DEFAULT, name) or 0.5})),
        patches(UNCHANGED),
    )
    assert (pixels != plain).any()
    assert (targets != plain_targets).any() == (name in ("rotation", "scale", "distortion"))


def test_restaining_follows_beer_and_lambert():
    image, random = discs(0)[0], np.random.default_rng(0)
    errors, changes = [], []
    for _ in range(30):
        matrix, lamp = random_staining(DEFAULT.stain, random)
        exact = (255 * np.exp(np.log(image / 255) @ matrix.T - lamp)).clip(0, 255)
        errors.append(np.abs(restain(image, matrix, lamp) - exact).mean())
        changes.append(np.abs(image - exact).mean())
    assert np.mean(errors) < 3 < np.mean(changes) / 3


def test_a_rare_class_is_sampled_as_often_as_a_common_one(tmp_path):
    classes = np.zeros((256, 256))
    classes[:, :100], classes[200:204, 200:204] = 1, 2
    tiles = stored(tmp_path / "p.arrow", discs(0, 256)[0], classes)

    def share_with_rare_class(balanced):
        targets = PatchSampler([tiles], 64, UNCHANGED, balanced).batch(400, [0])[1]
        return (targets[..., 0] == 2).any(axis=(1, 2)).mean()

    assert 0.3 < share_with_rare_class(balanced=True) < 0.45
    assert share_with_rare_class(balanced=False) < 0.12


def test_a_batch_depends_on_its_seed_alone(tiles):
    first, second = (PatchSampler([tiles], 64, DEFAULT, balanced=True) for _ in range(2))
    other = first.batch(4, [0, 1])[0]
    assert (first.batch(4, [0, 2])[0] == second.batch(4, [0, 2])[0]).all()
    assert len({patch.tobytes() for patch in (*other, *first.batch(4, [0, 2])[0])}) == 8

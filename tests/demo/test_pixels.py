import cv2
import numpy as np
import pytest
from skimage.registration import phase_cross_correlation
from sklearn.metrics import precision_recall_curve


def best_dice(truth, score):
    precision, recall, _ = precision_recall_curve(truth.ravel(), score.ravel())
    return (2 * precision * recall / (precision + recall + 1e-12)).max()


def test_the_true_nuclei_are_the_dark_pixels(small):
    for slide, nuclei in small.nuclei.groupby("slide"):
        darkness = 255 - small.pixels(slide)[..., 0]
        mask = small.mask(nuclei["geometry"])
        assert best_dice(mask, darkness) > 0.88
        shift, *_ = phase_cross_correlation(
            mask * 1.0, darkness * 1.0, upsample_factor=20, normalization=None
        )
        assert np.abs(shift).max() < 0.2


def test_glass_surrounds_the_tissue_and_fat_is_empty(small):
    for slide in small.slides.index:
        bright = small.pixels(slide).min(axis=2) > 225
        tissue = small.mask(small.outlines(slide, "tissue"))
        fat = small.mask(small.outlines(slide, "adipocyte"))
        assert not tissue[[0, -1]].any() and not tissue[:, [0, -1]].any()
        assert bright[~tissue].mean() > 0.95
        assert bright[fat].mean() > 0.85
        assert bright[tissue & ~fat].mean() < 0.1


def test_sites_stain_differently(full):
    hues = {}
    for slide, site in full.slides["site"].items():
        red, _, blue = np.median(full.pixels(slide)[128:384, 128:384], axis=(0, 1))
        hues.setdefault(site, []).append(blue - red)
    assert max(hues["north"]) < min(hues["south"])


@pytest.mark.parametrize("side", [512, 256])
def test_no_classifier_of_colour_finds_the_ducts(full, side):
    """The best rule over 32,768 colours, scored on the very pixels that it was fitted to."""
    colours, ducts = [], []
    for slide in full.slides.index:
        rgb = cv2.resize(full.pixels(slide), (side, side), interpolation=cv2.INTER_AREA)
        colours.append((rgb // 8) @ np.array([1024, 32, 1]))
        ducts.append(full.mask(full.outlines(slide, "duct"))[:: 512 // side, :: 512 // side])
    colours, ducts = np.ravel(colours), np.ravel(ducts)
    in_ducts, in_all = np.bincount(colours, ducts), np.bincount(colours)
    order = np.argsort(-in_ducts / in_all.clip(1))
    assert (2 * in_ducts[order].cumsum() / (in_all[order].cumsum() + ducts.sum())).max() < 0.68

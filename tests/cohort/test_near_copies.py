"""Near copies of synthetic tissue, within a manifest and against the study's ledger."""

import io
import json
from base64 import b64decode
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from lobule import UserError, api
from lobule.cohort.near_copies import copies_across, copies_between, image_signature
from tests.cohorts import discs, read_csv, write_cohort

# As Lobule 0.3.0 wrote it for `write_cohort(Path("data"), 3)`, with P00 sealed.
LEDGER_VERSION_1 = {
    "name": "data",
    "cohort_id": "ee896c2095f09e281cf862360ec768ab",
    "manifests": ["data/cohort.csv"],
    "test_fraction": 0.0,
    "test_scorings": [],
    "places": {
        "p00": {"test": True, "folds": {}},
        "p01": {"test": False, "folds": {"folds=2 split_seed=0 repeat=0": 1}},
        "p02": {"test": False, "folds": {"folds=2 split_seed=0 repeat=0": 0}},
    },
    "images": {"c8685c9ba761710b": "p00", "167bb7ead6e4bce0": "p01", "aa2e57664d76ee97": "p02"},
    "version": 1,
}


def section(patient, level=0, side=320):
    """Ducts that depend on the patient alone, and nuclei that also depend on the level of the block."""
    ducts = cv2.GaussianBlur(np.random.default_rng(patient).normal(size=(side, side)), (0, 0), side / 36)
    shade = np.clip(ducts / ducts.std(), -2, 2)[..., None]
    pixels = ((205, 160, 195) + 24 * shade).astype(np.uint8)
    random = np.random.default_rng([patient, level])
    for x, y, radius, dark in random.integers(
        (0, 0, 2, 40), (side, side, 4, 130), (side**2 // 700, 4)
    ).tolist():
        cv2.circle(pixels, (x, y), radius, (dark, dark // 2, 130), -1)
    return Image.fromarray(pixels)


def as_jpeg(image):
    image.save(saved := io.BytesIO(), "JPEG", quality=60)
    return Image.open(saved)


COPIES = {
    "jpeg": as_jpeg,
    "halved": lambda image: image.reduce(2),
    "stretched": lambda image: image.resize((448, 300)),
    "mirrored": lambda image: image.transpose(Image.FLIP_LEFT_RIGHT),
    "turned": lambda image: image.transpose(Image.ROTATE_90),
    "transposed": lambda image: image.transpose(Image.TRANSVERSE),
    "cropped": lambda image: image.crop((20, 8, 310, 300)),
    "all at once": lambda image: as_jpeg(image.crop((9, 0, 320, 304)).resize((256, 256)).rotate(270)),
}


def signatures(images):
    return [image_signature(np.asarray(image)) for image in images]


def split(rows, name="cohort.csv", **settings):
    """`rows` are a patient and an image each."""
    for number, (_, image) in enumerate(rows):
        image.save(f"{Path(name).stem}{number}.png")
    lines = [f"{patient},{Path(name).stem}{number}.png\n" for number, (patient, _) in enumerate(rows)]
    Path(name).write_text("patient_id,image\n" + "".join(lines))
    return dict(read_csv(api.split(cohort=name, folds=2, **settings)).to_numpy())


@pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)
def test_each_copy_finds_its_original_and_no_other(copied):
    originals = [section(patient) for patient in range(6)]
    assert copies_between(signatures(map(copied, originals)), signatures(originals)) == [
        (n, n) for n in range(6)
    ]


def test_real_images_match_their_jpeg_copies_and_nothing_else(public_data):
    images = [Image.open(path) for path in sorted(public_data.glob("breakhis/images/*.jpg"))[::4]]
    pairs = copies_across(signatures([*images, *map(as_jpeg, images)]), range(2 * len(images)))
    assert pairs == [(n, n + len(images)) for n in range(52)]


def test_serial_sections_are_not_copies():
    sections = [section(patient, level) for patient in range(4) for level in range(3)]
    coarse = [np.asarray(image.reduce(16).convert("L")).ravel() for image in sections[:2]]
    assert np.corrcoef(coarse)[0, 1] > 0.8
    assert copies_across(signatures(sections), range(12)) == []


@pytest.mark.parametrize("side", [96])
def test_images_of_the_same_few_shapes_are_not_copies(side):
    assert copies_across(signatures(discs(seed, side)[0] for seed in range(40)), range(40)) == []


def test_glass_with_grain_and_shading_has_no_signature():
    shading = np.linspace(225, 245, 300)[:, None, None]
    glass = shading + np.random.default_rng(0).normal(0, 2, (300, 300, 3))
    assert image_signature(glass.astype(np.uint8)) == ""


@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (900, 20)])
def test_any_shape_of_image_is_taken(shape):
    noise = np.random.default_rng(0).integers(0, 255, (*shape, 3), np.uint8)
    assert len(image_signature(noise)) <= 392


def test_a_signature_is_small_and_holds_no_brightness():
    image = np.asarray(section(0, side=800).convert("L").convert("RGB")) // 2
    own, brighter = (b64decode(image_signature(image + extra)) for extra in (0, 100))
    assert len(own) <= 294
    assert sorted(own) == sorted(brighter)  # Rounding may swap two blobs of equal strength.


def test_a_copy_under_another_patient_is_refused(study):
    rows = [("A", section(0)), ("B", section(1)), ("C", COPIES["all at once"](section(0)))]
    with pytest.raises(
        UserError, match=r"row 4: cohort2.png is a near copy of cohort0.png in row 2.* C and A"
    ):
        split(rows)
    assert len(split(rows, check_copies=False)) == 3


def test_a_copy_under_the_same_patient_is_allowed(study):
    assert len(split([("A", section(0)), ("B", section(1)), ("A", as_jpeg(section(0)))])) == 2


def test_copies_in_another_manifest_keep_their_originals_places(study):
    before = split([(f"P{n}", section(n)) for n in range(len(COPIES))], test_fraction=0.25)
    copies = [(f"Q{n}", copied(section(n))) for n, copied in enumerate(COPIES.values())]
    assert list(split(copies, "copies.csv").values()) == list(before.values())


def test_a_ledger_of_version_1_keeps_its_places_and_learns_to_know_copies(study):
    write_cohort(Path("data"), 3)
    (ledger := Path("splits/data/ledger.json")).parent.mkdir(parents=True)
    ledger.write_text(json.dumps(LEDGER_VERSION_1))
    copies = [(f"Q{n}", as_jpeg(Image.open(f"data/P0{n}.png"))) for n in range(3)]
    assert list(split(copies).values()) == ["test", "1", "0"]
    assert read_csv(api.split(cohort="data/cohort.csv", folds=2))["fold"].tolist() == ["test", "1", "0"]
    assert json.loads(ledger.read_text())["version"] == 2


def test_pictures_of_a_few_flat_shapes_are_not_taken_for_copies():
    assert [image_signature(discs(seed, 64)[0]) for seed in (0, 5)] == ["", ""]

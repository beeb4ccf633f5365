"""Bags as each tool writes them, and cohorts that have only bags."""

import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from lobule.cohort.bags import BagHeader, bag_header, identify_bag, read_coordinates, read_features, write_bag
from lobule.cohort.cases import ReadOptions
from lobule.cohort.identity_checks import image_problems
from lobule.cohort.inventory import take_inventory
from lobule.cohort.manifest import read_manifest, write_manifest
from lobule.cohort.splits import split_cohort
from lobule.errors import UserError
from lobule.settings import SplitBy, Splitting

FEATURES = np.random.default_rng(0).normal(size=(700, 12)).astype(np.float32)
CORNERS = np.arange(1400).reshape(700, 2) * 512


def clam(path, features=FEATURES, corners=CORNERS, **options):
    """A chunk for each row, appended a batch at a time."""
    with h5py.File(path, "w") as file:
        for start in range(0, len(features), 256):
            for name, values in (("features", features), ("coords", corners)):
                row = values.shape[1:]
                if name not in file:
                    shapes = {"maxshape": (None, *row), "chunks": (1, *row)}
                    file.create_dataset(name, (0, *row), values.dtype, **shapes, **options)
                batch = values[start : start + 256]
                file[name].resize(start + len(batch), axis=0)
                file[name][start:] = batch


def trident(path, features=FEATURES, encoder="uni_v1", magnification=20):
    clam(path, features)
    with h5py.File(path, "a") as file:
        file["features"].attrs.update(name=path.stem, encoder=encoder)
        file["coords"].attrs.update(patch_size=256, patch_size_level0=512, target_magnification=magnification)


def own(path, features=FEATURES, image=None):
    header = BagHeader(*features.shape, "resnet50", 448, "224 px at 0.5 µm/px", image)
    write_bag(path, features, CORNERS, header, 224)


WRITERS = {
    "own.h5": own,
    "trident.h5": trident,
    "clam.h5": clam,
    "compressed.h5": lambda path: clam(path, compression="gzip"),
    "big_endian.h5": lambda path: clam(path, FEATURES.astype(">f4")),
    "clam.pt": lambda path: torch.save(torch.tensor(FEATURES, requires_grad=True), path),
    "trident.pt": lambda path: torch.save(FEATURES, path),
    "old.pt": lambda path: torch.save(torch.tensor(FEATURES), path, _use_new_zipfile_serialization=False),
    "batch.pt": lambda path: torch.save({"features": torch.tensor(FEATURES[None]), "slide": "a"}, path),
    "plain.npy": lambda path: np.save(path, FEATURES),
    "columns.npy": lambda path: np.save(path, np.asfortranarray(FEATURES, np.float64)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_bag_and_a_truncated_one_is_refused(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    np.save(half := tmp_path / "half.npy", FEATURES[::-1].astype(np.float16))
    rows = np.array([0, 3, 255, 256, 699])
    assert bag_header(path)[:2] == (700, 12)
    np.testing.assert_array_equal(read_features(path), FEATURES, strict=True)
    np.testing.assert_array_equal(read_features(path, rows), FEATURES[rows], strict=True)
    np.testing.assert_array_equal(read_coordinates(path), CORNERS if name.endswith(".h5") else None)
    assert read_features(half).dtype == np.float16
    assert identify_bag(path).content == identify_bag(half).content
    whole = path.read_bytes()
    for length in (len(whole) // 2, 40, 0):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match=name):
            identify_bag(path)


def test_headers_name_the_encoder_and_the_patches(tmp_path):
    for name in ("own.h5", "trident.h5", "clam.h5"):
        WRITERS[name](tmp_path / name)
    assert bag_header(tmp_path / "own.h5")[2:5] == ("resnet50", 448, "224 px at 0.5 µm/px")
    assert bag_header(tmp_path / "trident.h5")[2:5] == ("uni_v1", 512, "256 px at 20x")
    assert bag_header(tmp_path / "clam.h5")[2:5] == (None, None, None)
    with h5py.File(tmp_path / "own.h5", "a") as file:
        file["features"].attrs["lobule_version"] = 2
    with pytest.raises(UserError, match="newer Lobule"):
        bag_header(tmp_path / "own.h5")


def with_value(value, dtype):
    features = FEATURES.astype(dtype)
    features[600, 5] = value
    return features


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (FEATURES[:0], "empty bag"),
        (FEATURES[0], r"shape \(12,\)"),
        (np.zeros((4, 8, 8, 3), np.uint8), "uint8"),
        (with_value(np.nan, np.float32), "NaN or infinite, first in patch 600"),
        (with_value(-np.inf, np.float16), "NaN or infinite, first in patch 600"),
    ],
)
def test_unsound_features_are_refused(features, message, tmp_path):
    np.save(tmp_path / "bag.npy", features)
    with pytest.raises(UserError, match=message):
        identify_bag(tmp_path / "bag.npy")


def test_a_file_of_coordinates_alone_or_of_too_few_is_refused(tmp_path):
    with h5py.File(path := tmp_path / "bag.h5", "w") as file:
        file["coords"] = CORNERS[:5]
    with pytest.raises(UserError, match="no array called features, only: coords"):
        bag_header(path)
    with h5py.File(path, "a") as file:
        file["features"] = FEATURES
    with pytest.raises(UserError, match=r"700 patches, but coords of shape \(5, 2\)"):
        bag_header(path)


def test_a_pickled_object_is_never_loaded(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "loaded",)

    torch.save(Touch(), tmp_path / "zipped.pt")
    (tmp_path / "bare.pt").write_bytes(pickle.dumps(Touch()))
    np.save(tmp_path / "objects.npy", np.array([Touch()]))
    for name in ("zipped.pt", "bare.pt", "objects.npy"):
        with pytest.raises(UserError, match=name):
            identify_bag(tmp_path / name)
    assert not (tmp_path / "loaded").exists()


def inventory_of(folder, name, *lines):
    (folder / name).write_text("\n".join(lines))
    return take_inventory(read_manifest(folder / name), ReadOptions(), folder)


def problems_of(folder, *bags):
    rows = (f"P{number},{bag}" for number, bag in enumerate(bags))
    inventory = inventory_of(folder, "cohort.csv", "patient_id,embeddings", *rows)
    return [(problem.severity, problem.message) for problem in image_problems(inventory)]


def test_a_cohort_refuses_one_bag_under_two_patients_and_bags_that_dont_compare(tmp_path):
    trident(tmp_path / "a.h5")
    trident(tmp_path / "b.h5", FEATURES + 1)
    assert problems_of(tmp_path, "a.h5", "b.h5") == []
    trident(tmp_path / "encoder.h5", FEATURES + 2, encoder="phikon")
    trident(tmp_path / "scale.h5", FEATURES + 3, magnification=10)
    np.save(tmp_path / "narrow.npy", FEATURES[:, :8])
    np.save(tmp_path / "unnamed.npy", FEATURES + 4)
    np.save(tmp_path / "copy.npy", FEATURES.astype(np.float16))
    for bag, severity, words in [
        ("encoder.h5", "error", "encoders: uni_v1 (row 2, row 3), phikon (row 4)"),
        ("scale.h5", "error", "256 px at 10x (row 4)"),
        ("narrow.npy", "error", "widths: 12 (row 2, row 3), 8 (row 4)"),
        ("unnamed.npy", "warning", "row 4: the bags don't name their encoder"),
        ("copy.npy", "error", "copy.npy is of the same slide as a.h5 in row 2, under patients P2 and P0"),
    ]:
        found, message = problems_of(tmp_path, "a.h5", "b.h5", bag)[0]
        assert found == severity
        assert words in message


def test_a_row_needs_an_image_or_a_bag_and_pixels_need_the_image(tmp_path):
    np.save(tmp_path / "a.npy", FEATURES)
    inventory = inventory_of(tmp_path, "cohort.csv", "Slides", "", "Patient,Image,Embeddings", "P,NA,a.npy")
    (entry,) = inventory.cohort.entries
    assert (entry.slide_id, entry.embeddings, entry.has_image) == ("a", tmp_path / "a.npy", False)
    with pytest.raises(UserError, match="Row 4 of the manifest has embeddings but no image"):
        _ = inventory.case(entry).slide
    write_manifest(tmp_path / "again.csv", [entry])
    assert read_manifest(tmp_path / "again.csv").entries == (entry,)
    with pytest.raises(UserError, match="row 2: in image, the cell is blank"):
        inventory_of(tmp_path, "blank.csv", "patient_id,embeddings", "P,")


@pytest.mark.parametrize("source", ["another tool", "lobule"])
def test_renamed_patients_with_only_their_bags_keep_their_folds_and_seal(source, tmp_path):
    for n in range(8):
        pixels = np.random.default_rng(n).integers(0, 255, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{n}.png")
        clam(tmp_path / f"{n}.h5", FEATURES[:9] + n, CORNERS[:9])
    header = "patient_id,image,embeddings" if source == "another tool" else "patient_id,image,other"
    slides = inventory_of(tmp_path, "slides.csv", header, *(f"P{n},{n}.png,{n}.h5" for n in range(8)))
    for n in range(8 if source == "lobule" else 0):
        own(tmp_path / f"{n}.h5", FEATURES + n, slides.facts[str(n)].content)
    bags = inventory_of(tmp_path, "bags.csv", "patient_id,embeddings", *(f"Q{n},{n}.h5" for n in range(8)))
    first, second = (
        split_cohort(
            inventory, Splitting(3, 1, SplitBy.kfold, None, fraction, 0, None, None, None, False), tmp_path
        )
        for inventory, fraction in ((slides, 0.25), (bags, 0.0))
    )
    assert second.cohort_id == first.cohort_id
    assert list(second.repeats[0].values()) == list(first.repeats[0].values())
    assert list(second.repeats[0].values()).count("test") == 2

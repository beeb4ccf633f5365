"""Who is a training patient, and which settings `predict` can use. The networks are fixed, so nothing is trained."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from lobule import UserError, api, read_annotations
from lobule.cohort.cases import ReadOptions
from lobule.cohort.identifiers import SimilarIds
from lobule.cohort.inventory import take_inventory
from lobule.cohort.manifest import read_manifest
from lobule.inference.card import fingerprints
from tests.cohort.test_near_copies import LEDGER_VERSION_1
from tests.cohorts import discs, read_csv, write_cohort
from tests.inference.models import model

# As Lobule 0.3.0 wrote it for a model of patient P01 in that ledger's cohort.
SEEN_VERSION_2 = {
    "patients": ["0a2abe3d30556426ec443730bbd5ab88"],
    "images": ["3a8410cca6b92ce1505f8685246ea959"],
}


def save(folder, kind="ducts", **keywords):
    model(kind, **keywords).save(Path(folder))
    return Path(folder)


@pytest.fixture
def run(study):
    """P00 and P02 are held out by fold 0, P01 and P03 by fold 1."""
    manifest = write_cohort(Path("data"), 4, fold=lambda n: n % 2)
    Path("run").mkdir()
    shutil.copy(api.split(cohort=manifest), "run")
    inventory = take_inventory(read_manifest(manifest), ReadOptions(), study)
    cohort_id = json.loads(Path("splits/data/ledger.json").read_text())["cohort_id"]
    for name, patients in {"fold_0": "13", "fold_1": "02", "final": "0123"}.items():
        save(f"run/models/{name}", seen=fingerprints(inventory, cohort_id, [f"P0{n}" for n in patients]))
    return Path("run")


def new_slides(*names):
    for seed, name in enumerate(names, 100):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(discs(seed)[0]).save(name)


def models_used(run, **settings):
    rows = read_csv(api.predict(run=run, mpp=0.5, **settings))
    return {patient: Path(used).name for patient, used in rows[["patient_id", "model"]].to_numpy()}


def test_a_training_patients_id_in_a_files_name_gets_the_fold_that_held_them_out(run):
    new_slides("new/P01_b.png", "new/scan p-2 HE.png", "new/P03/section.png", "new/P010.png")
    expected = {"P01_b": "fold_1", "scan p-2 HE": "fold_0", "section": "fold_1", "P010": "fold_1"}
    assert models_used(run, images="new/**/*.png") == expected, "beside them, a new patient gets one fold too"
    assert models_used(run, images="new/P010.png") == {"P010": "final"}
    assert set(models_used(run, images="new/**/*.png", same_patients=False).values()) == {"final"}


@pytest.mark.parametrize("kept", ["the run", "only its splits", "only the ledger"])
def test_without_that_fold_the_user_must_say_who_it_is(run, kept):
    for gone in ("final", "fold_1"):
        shutil.rmtree(run / "models" / gone)
    if kept == "only its splits":
        shutil.rmtree("splits")
        run = run / "models" / "fold_0"
    if kept == "only the ledger":
        run = Path(shutil.move(run / "models" / "fold_0", "alone"))
    new_slides("a.png", "b.png")
    Path("new.csv").write_text("patient_id,image\nP00,a.png\nP01,b.png\n")
    with pytest.raises(UserError, match=r"ids like P01, .*same_patients=false"):
        models_used(run, cohort="new.csv", out="out")
    assert not Path("out").exists()
    with pytest.raises(UserError, match=r"(?s)1 of 2 slides.*trained on patient P01"):
        models_used(run, cohort="new.csv", same_patients=True)
    assert list(models_used(run, cohort="new.csv", same_patients=False)) == ["P00", "P01"]


def test_a_near_copy_is_known_to_the_models_without_their_study(run):
    shutil.rmtree("splits")
    Image.open("data/P01.png").resize((128, 128)).transpose(Image.ROTATE_90).save("X.jpg")
    assert models_used(run, images="X.jpg", same_patients=False) == {"X": "fold_1"}
    Image.open("data/P01_mask.png").resize((128, 128), Image.NEAREST).transpose(Image.ROTATE_90).save(
        "mask.png"
    )
    Path("theirs.csv").write_text("patient_id,image,annotations,mpp\nX,X.jpg,mask.png,0.375\n")
    with pytest.raises(UserError, match=r"trained on patient X .* near copies"):
        api.evaluate(run=run, cohort="theirs.csv", labels="areas", classes={"foreground": "duct"})


def test_a_model_of_version_2_knows_its_patients_and_their_copies(study):
    write_cohort(Path("data"), 3)
    Path("splits/data").mkdir(parents=True)
    Path("splits/data/ledger.json").write_text(json.dumps(LEDGER_VERSION_1))
    card = save("old", seen=SEEN_VERSION_2) / "model.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | {"version": 2}))
    Image.open("data/P01.png").save("copy.jpg")
    assert models_used("old", images="data/P02.png") == {"P02": "old"}
    for image in ("data/P01.png", "copy.jpg"):
        with pytest.raises(UserError, match="Every model of old was trained on"):
            models_used("old", images=image)


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("01_2", {"01"}),
        ("case 2", {"02"}),
        ("TCGA-A8-A07S-01Z-00-DX1", {"tcga-a8-a07s", "01"}),
        ("b12a", {"b-12"}),
        ("B120", set()),
    ],
)
def test_ids_in_files_names(name, found):
    assert SimilarIds(["01", "02", "B-12", "TCGA-A8-A07S"]).in_file_name(name) == found


def test_a_model_trained_in_pixels_refuses_several_pixel_sizes(study):
    folder = save("pixels", mpp=None)
    manifest = write_cohort(study, 2, mpp=lambda n: [0.5, 0.25][n])
    with pytest.raises(UserError, match=r"trained in pixels.* from 0\.25 to 0\.5"):
        api.predict(run=folder, cohort=manifest)
    with pytest.raises(UserError, match="trained in pixels"):
        api.evaluate(run=folder, cohort=manifest, classes={"foreground": "duct"})
    assert (
        len(read_csv(api.predict(run=folder, cohort=write_cohort(study, 2, mpp=lambda n: [0.5, 0.46][n]))))
        == 2
    )


def test_with_its_training_images_pixel_size_it_predicts_as_a_model_in_microns_does(study):
    manifest = write_cohort(study, 2, mpp=lambda n: [0.5, 0.125][n])
    in_pixels, in_microns = save("pixels", mpp=None), save("microns", mpp=0.5)

    def outlines(run, **settings):
        out = api.predict(run=run, cohort=manifest, out="out", **settings).parent
        return [shape.wkt for shape in read_annotations(out / "P01.geojson").shapes["geometry"]]

    def dice(run, **settings):
        out = api.evaluate(run=run, cohort=manifest, classes={"foreground": "duct"}, **settings)
        return json.loads((out / "metrics.json").read_text())["dice"]

    assert (
        outlines(in_pixels, trained_mpp="mixed")
        != outlines(in_pixels, trained_mpp=0.5)
        == outlines(in_microns)
    )
    assert dice(in_pixels, trained_mpp="mixed") != dice(in_pixels, trained_mpp=0.5) == dice(in_microns)


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        ("images", "probabilities=true"),
        ("cell_classes", "probabilities=true"),
        ("ducts", "models=ensemble"),
        ("ducts", "masks=binary"),
        ("ducts", "mpp=0.25"),
        ("ducts", "trained_mpp=0.25"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(study, kind, setting):
    with pytest.raises(UserError, match=f"^{setting} "):
        api.predict(setting, run=save("model", kind), cohort=write_cohort(study, 1))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("da ta [1]/*.png", ["a [2]", "b"]),
        ("*/a [2]*", ["a [2]"]),
        ("da ta [1]/[b-c].png", ["b"]),
        ("why?/*", ["d"]),
    ],
)
def test_patterns_may_have_brackets_in_names(study, pattern, expected):
    new_slides("da ta [1]/a [2].png", "da ta [1]/b.png", "da ta 1/c.png", "why?/d.png", "whys/e.png")
    assert list(models_used(save("model"), images=pattern)) == expected


def test_predicting_needs_to_write_nothing_in_the_study(run, study, tmp_path_factory, monkeypatch):
    shutil.rmtree(".lobule")
    make_folder = os.mkdir

    # Permissions would not stop a test that runs as root.
    def refusing(path, *arguments, **keywords):
        if Path(path).absolute().is_relative_to(study):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        make_folder(path, *arguments, **keywords)

    monkeypatch.setattr(os, "mkdir", refusing)
    before = sorted(study.rglob("*"))
    assert models_used(run, cohort="data/cohort.csv", out=tmp_path_factory.mktemp("out"))["P01"] == "fold_1"
    assert sorted(study.rglob("*")) == before

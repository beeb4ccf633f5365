import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from lobule.cli.main import main
from lobule.demo import MANIFESTS, ensure_manifest, generate_cohort
from lobule.errors import UserError
from tests.demo.test_files import TINY, contents


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return generate_cohort(tmp_path_factory.mktemp("bare"), patients=2, **TINY).parent


@pytest.fixture(scope="module")
def complete(bare, tmp_path_factory):
    folder = shutil.copytree(bare, tmp_path_factory.mktemp("complete") / "demo")
    for name in MANIFESTS:
        ensure_manifest(folder, name)
    return folder


@pytest.mark.parametrize("name", MANIFESTS)
def test_every_manifest_is_for_the_same_patients_and_passes_the_checks(complete, name, tmp_path, monkeypatch):
    manifest, cohort = (pd.read_csv(complete / f"{each}.csv") for each in (name, "cohort"))
    shared = ["patient_id", "site", "label", "synthetic"]
    of_slide = cohort.set_index("slide_id").loc[manifest.get("section_of", manifest["slide_id"]), shared]
    assert manifest[shared].to_numpy().tolist() == of_slide.to_numpy().tolist()
    assert len(manifest) == (6 if "ihc" in name else 3)
    monkeypatch.chdir(tmp_path)
    assert not main(["check", f"cohort={complete / name}.csv", "folds=2", "out=checked"])


def test_neither_the_order_of_asking_nor_asking_at_once_changes_a_byte(bare, complete, tmp_path):
    folder = shutil.copytree(bare, tmp_path / "demo")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: ensure_manifest(folder, name), sorted(2 * MANIFESTS, reverse=True)))
    assert contents(bare).items() < contents(folder).items() == contents(complete).items()
    assert list(tmp_path.iterdir()) == [folder]


def test_a_new_folder_is_drawn_once_however_many_ask(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "lobule.demo.manifests.generate_cohort", lambda out: generate_cohort(out, patients=1, **TINY)
    )
    with ThreadPoolExecutor(3) as pool:
        manifests = list(pool.map(lambda name: ensure_manifest(tmp_path / "a" / "demo", name), ["ck5"] * 3))
    assert [len(pd.read_csv(manifest)) for manifest in manifests] == [2, 2, 2]


def test_edits_are_kept_and_what_was_deleted_comes_back(complete, tmp_path):
    folder = shutil.copytree(complete, tmp_path / "demo")
    for edited in ("cohort.csv", "lobules.csv", "annotations/P001-1.tissue.geojson", "slides/P001-1-cd4.tif"):
        (folder / edited).write_text("edited")
    expected = contents(folder)
    for deleted in (
        *("cells.csv", "annotations/P002-1.cells.geojson", "lobule_readers.csv"),
        *("tissue.csv", "slides/P001-1.marked.tif", "ihc.csv", "slides/P001-1-cd8.tif"),
    ):
        (folder / deleted).unlink()
    for name in MANIFESTS:
        ensure_manifest(folder, name)
    assert contents(folder) == expected


def test_an_interrupted_manifest_is_not_listed_and_is_finished_later(bare, complete, tmp_path):
    folder = shutil.copytree(bare, tmp_path / "demo")
    last = folder / "truth" / "P002-1.nuclei.parquet"
    last.rename(tmp_path / "away")
    with pytest.raises(UserError, match=last.name):
        ensure_manifest(folder, "truth")
    assert not (folder / "truth.csv").exists()
    (tmp_path / "away").rename(last)
    assert ensure_manifest(folder, "truth").exists()
    assert contents(folder).items() <= contents(complete).items()


def test_an_unknown_name_is_refused_before_anything_is_drawn(tmp_path):
    with pytest.raises(UserError, match=r"'grade'.*grades.*truth_ihc"):
        ensure_manifest(tmp_path / "demo", "grade")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("truth", "message"), [("", "damaged"), ("[]", "damaged"), (json.dumps({"version": 2}), "newer Lobule")]
)
def test_unreadable_settings_are_refused(bare, tmp_path, truth, message):
    folder = shutil.copytree(bare, tmp_path / "demo")
    (folder / "truth" / "truth.json").write_text(truth)
    with pytest.raises(UserError, match=message):
        ensure_manifest(folder, "grades")

from PIL import Image

from lobule.cohort import inventory
from lobule.cohort.cases import ReadOptions
from lobule.cohort.identity_checks import image_problems
from lobule.cohort.inventory import image_inventory, take_inventory
from lobule.cohort.manifest import read_manifest
from tests.cohorts import write_cohort


def images_read(monkeypatch):
    names, identify = [], inventory.identify_image
    monkeypatch.setattr(
        inventory, "identify_image", lambda slide: names.append(slide.path.name) or identify(slide)
    )
    return names


def duplicates(manifest, root):
    found = image_problems(take_inventory(read_manifest(manifest), ReadOptions(), root))
    return [(problem.slide_id, problem.message.split(" in row ")[1].split(",")[0]) for problem in found]


def test_predicting_does_not_make_training_read_the_images_again(tmp_path, monkeypatch):
    cohort = read_manifest(write_cohort(tmp_path, 2, annotations=lambda n: "P01_mask.png" if n else ""))
    first = take_inventory(cohort, ReadOptions(), tmp_path)
    image_inventory(cohort, ReadOptions(), tmp_path)
    read = images_read(monkeypatch)
    assert take_inventory(cohort, ReadOptions(), tmp_path).facts == first.facts
    assert read == []


def test_cores_share_one_reading_and_each_overlap_is_reported_once(tmp_path, monkeypatch):
    lefts = [0, 32, 64, 20, 70]
    manifest = write_cohort(
        tmp_path,
        5,
        slide_id=str,
        image=lambda n: "P00.png",
        annotations=lambda n: "",
        region=lambda n: f"{lefts[n]} 0 32 96",
    )
    read = images_read(monkeypatch)
    assert duplicates(manifest, tmp_path) == [("3", "2"), ("4", "4")]
    assert read == ["P00.png"]


def test_copies_are_duplicates_unless_they_are_of_one_colour(tmp_path):
    manifest = write_cohort(tmp_path, 5, annotations=lambda n: "")
    picture = Image.new("RGB", (8, 8), (240, 230, 235))
    for number in range(5):
        if number == 2:
            picture.putpixel((7, 7), (240, 230, 234))
        picture.save(tmp_path / f"P{number:02}.png")
    assert duplicates(manifest, tmp_path) == [("P03", "4"), ("P04", "4")]

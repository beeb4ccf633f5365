import pytest
from PIL import Image
from shapely import Point

from lobule import UserError
from lobule.data.tiling import Scale
from lobule.training.preparation import prepare
from tests.cohorts import discs, settings, write_cohort, write_outlines


def outlined(folder, radius, **columns):
    manifest = write_cohort(folder, 4, annotations=lambda n: f"{n}.geojson", **columns)
    for n in range(4):
        Image.fromarray(discs(n, 500)[0]).save(folder / f"P{n:02}.png")
        write_outlines(
            folder / f"{n}.geojson", [("Duct" if n else "duct ", Point(250, 250).buffer(radius(n)))]
        )
    return manifest


@pytest.mark.parametrize(
    ("radius", "mpp", "scale", "patch"),
    [
        (14, 0.25, Scale(0.5), 96),
        (220, 0.5, Scale(4), 128),
        (5, 2, Scale(2), 96),
        (70, "", Scale(None, 4), 96),
    ],
)
def test_scale_and_patch_suit_the_objects(study, radius, mpp, scale, patch):
    plan = prepare(outlined(study, lambda n: radius, mpp=lambda n: mpp), settings()).plan
    assert (plan.class_map.names, plan.scale, plan.patch) == (("Duct",), scale, patch)


def test_test_patients_shape_neither_the_plan_nor_the_tiles(study):
    manifest = outlined(study, lambda n: 14 if n else 240, split=lambda n: "train" if n else "test")
    prepared = prepare(manifest, settings())
    assert prepared.plan.scale == Scale(0.5)
    assert set(prepared.tiles) == {"P01", "P02", "P03"}


def test_a_pixel_size_missing_for_some_images_is_asked_for(study):
    manifest = write_cohort(study, mpp=lambda n: 0.5 if n else "")
    with pytest.raises(UserError, match=r"row 2.*P00\.png.*mpp"):
        prepare(manifest, settings())
    assert prepare(manifest, settings("mpp=0.5")).plan.scale == Scale(0.5)
    assert prepare(manifest, settings("scale=pixels")).plan.scale == Scale(None)


def test_one_coarse_image_does_not_set_the_scale(study):
    manifest = outlined(study, lambda n: 14, mpp=lambda n: 0.25 if n else 2)
    plan = prepare(manifest, settings()).plan
    assert (plan.scale, plan.diameters) == (Scale(0.5), {"Duct": 14})

"""`lobule embed`, against patches that are cut by hand and passed through timm."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import yaml
from PIL import Image
from safetensors.torch import save_file

from lobule import api
from lobule.cli.main import main
from lobule.cohort import inventory
from lobule.cohort.bags import bag_header, read_coordinates, read_features
from lobule.cohort.cases import ReadOptions
from lobule.cohort.manifest import read_manifest
from lobule.errors import UserError
from lobule.inference import embedding
from lobule.study import shipped
from tests.cohorts import discs, read_csv, write_cohort
from tests.manual import lobule_arguments
from tests.slides.synthetic import write_svs

MEAN, STD = [0.7, 0.5, 0.6], [0.2, 0.3, 0.25]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """The settings of a tiny ResNet in a folder, and a function that gives its features."""
    folder = tmp_path_factory.mktemp("encoder")
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=0, zero_init_last=False).eval()
    save_file(network.state_dict(), folder / "model.safetensors")
    config = {"architecture": "test_resnet", "num_classes": 0, "pretrained_cfg": {"mean": MEAN, "std": STD}}
    (folder / "config.json").write_text(json.dumps(config))

    @torch.inference_mode()
    def features(patches):
        pixels = (np.stack(patches) / 255 - MEAN) / STD
        return network(torch.tensor(pixels).float().permute(0, 3, 1, 2)).numpy()

    return {"encoder": f"local-dir:{folder}", "patch": 32, "device": "cpu"}, features


def bags_of(manifest):
    return {entry.slide_id: entry.embeddings for entry in read_manifest(manifest).entries}


def assert_bag_is_of(bag, image, features, downsample=1):
    corners = read_coordinates(bag) // downsample
    expected = features([image[y : y + 32, x : x + 32] for x, y in corners])
    assert np.ptp(expected, axis=0).max() > 0.01 or len(corners) == 1
    np.testing.assert_allclose(read_features(bag), expected, rtol=2e-3, atol=2e-4)


def test_images_of_unknown_scale_share_batches_and_keep_to_their_region(study, encoder, monkeypatch):
    settings, features = encoder
    monkeypatch.setattr(embedding, "BLOCK_SIDE", 64)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    images = {"a": discs(0, 120)[0][:70], "b": discs(1)[0][:20, :20], "c": discs(2)[0]}
    for name, image in images.items():
        Image.fromarray(image).save(f"{name}.png")
    Path("c.csv").write_text("patient,image,region,Notes\nA,a.png,,=1\nB,b.png,,x\nC,c.png,10 20 64 32,\n")
    manifest = api.embed(cohort="c.csv", batch_size=5, **settings)
    bags = bags_of(manifest)
    corners = {name: sorted(map(tuple, read_coordinates(bag).tolist())) for name, bag in bags.items()}
    assert corners["a"] == [(x, y) for x in (0, 32, 64, 88) for y in (0, 32)]
    assert corners["c"] == [(10, 20), (42, 20)]
    images["b"] = np.pad(images["b"], ((0, 12), (0, 12), (0, 0)), "symmetric")
    for name, image in images.items():
        assert_bag_is_of(bags[name], image, features)
    assert bag_header(bags["a"])[3:5] == (32, "32 px at each image's own scale")
    assert [(e.mpp, e.extra["notes"]) for e in read_manifest(manifest).entries][:2] == [
        (None, "=1"),
        (None, "x"),
    ]
    with pytest.raises(UserError, match="row 2, 3, 4: the images state no pixel size"):
        api.embed(cohort="c.csv", scale=0.5, **settings)


def test_a_slide_is_cut_at_the_scale_and_on_its_tissue_and_a_blank_one_spares_it(study, encoder):
    settings, features = encoder
    glass = np.full((1024, 1280, 3), 244, np.uint8)
    slide = glass.copy()
    slide[256:768, 512:1024] = discs(0, 128)[0].repeat(4, 0).repeat(4, 1)
    write_svs(Path("tissue.svs"), slide, mpp=0.5)
    write_svs(Path("blank.svs"), glass, mpp=0.5)
    Path("c.csv").write_text("patient_id,image\nA,blank.svs\nB,tissue.svs\n")
    with pytest.raises(UserError, match=r"(?s)1 of 2 slides were not embedded.*blank: No tissue"):
        api.embed(cohort="c.csv", scale=2, out="out", **settings)
    (bag,) = bags_of("out/cohort.csv").values()
    inside = {(x, y) for x in range(512, 1024, 128) for y in range(256, 768, 128)}
    assert set(map(tuple, read_coordinates(bag).tolist())) == inside
    assert bag_header(bag)[3:5] == (128, "32 px at 2 µm/px")
    assert_bag_is_of(bag, slide[::4, ::4], features, downsample=4)


def test_it_resumes_in_any_process_and_leaves_the_same_cohort(study, encoder, monkeypatch, capsys):
    settings, _ = encoder
    cohort = write_cohort(study / "data", patients=8, site=lambda number: "ab"[number % 2])
    folds = read_csv(api.split(cohort=cohort, test_fraction=0.25))
    write, written = embedding.write_bag, []

    def interrupted(path, *others):
        write(path, *others)
        written.append(path)
        if len(written) == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(embedding, "write_bag", interrupted)
        api.embed(cohort=cohort, out="resumed", **settings)
    assert len(list(Path("resumed").rglob("*.h5"))) == 3
    resumed = api.embed("launcher.jobs=2", cohort=cohort, out="resumed", **settings)
    assert "5 to embed, 3 done earlier" in capsys.readouterr().out
    whole = api.embed(cohort=cohort, **settings)
    for ours, theirs in zip(bags_of(resumed).values(), bags_of(whole).values(), strict=True):
        assert bag_header(ours) == bag_header(theirs)
        np.testing.assert_allclose(read_features(ours), read_features(theirs), rtol=1e-3)

    with monkeypatch.context() as patched:
        patched.setattr(inventory, "identify_image", None)  # No slide is read a second time.
        assert len(inventory.image_inventory(read_manifest(whole), ReadOptions(), study).bags) == 8
    assert read_csv(api.split(cohort=whole)).equals(folds)
    bare = read_csv(whole)[["patient_id", "embeddings"]]
    bare.to_csv(whole.with_name("bare.csv"), index=False)
    assert read_csv(api.split(cohort=whole.with_name("bare.csv"))).equals(folds)
    with pytest.raises(UserError, match="embeddings but no image"):
        api.embed(cohort=whole.with_name("bare.csv"), **settings)

    Image.fromarray(discs(99)[0]).save("data/P00.png")
    api.embed(cohort=cohort, **settings)
    assert "1 to embed, 7 done earlier" in capsys.readouterr().out
    # Other features, for which the user's file is not replaced.
    Path("resumed/bags/P01.h5").write_text("mine")
    with pytest.raises(UserError, match=r"(?s)1 of 8 slides.*P01.h5 was edited"):
        api.embed(cohort=cohort, out="resumed", mean=STD, std=STD, **settings)
    assert Path("resumed/bags/P01.h5").read_text() == "mine"
    assert bag_header(bags_of(resumed)["P02"]).encoder != bag_header(bags_of(whole)["P02"]).encoder


def test_the_pipelines_stage_takes_its_settings_from_params(study, capsys):
    params = yaml.safe_load((shipped("studies") / "outcome/params.yaml").read_text())
    params["bags"] = {"cohort": str(write_cohort(study / "data", patients=1)), "encoder": "test_vit"}
    params["bags"] |= {"patch": 48, "weights": "random", "device": "cpu"}
    Path("params.yaml").write_text(yaml.safe_dump(params))
    line = yaml.safe_load((shipped("studies") / "outcome/dvc.yaml").read_text())["stages"]["bags"]["cmd"]
    arguments = lobule_arguments(line.replace("${inputs}", "data"))
    assert main(arguments) == 0
    assert bag_header(bags_of("results/bags/cohort.csv")["P00"])[:2] == (4, 64)
    # A preset's cohort must not be passed over for the demo.
    Path("params.yaml").write_text(yaml.safe_dump(params | {"common": {"data": "tnbc"}}))
    assert main(arguments) == 2
    assert "takes no `data`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"encoder": "unni"}, "encoder=unni can't be built.*The presets: dinov2, uni,"),
        ({"encoder": "test_vit", "weights": "random", "patch": 40}, "a multiple of 16"),
        ({"mean": MEAN}, "Give both"),
        ({"out": "data"}, "would replace"),
        ({"mean": MEAN, "std": [1e-9] * 3}, "NaN or too large"),
    ],
)
def test_mistakes_are_named(study, encoder, given, message):
    with pytest.raises(UserError, match=message):
        api.embed(cohort=write_cohort(study / "data", patients=1), **encoder[0] | given)

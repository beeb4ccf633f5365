import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image

from lobule import api, read_annotations
from lobule.analyses.ecology import EcologySettings, Invasive, Partition
from lobule.analyses.ecology.run import run
from lobule.annotations import shape_table, write_shapes
from lobule.cli.main import main
from lobule.demo import ensure_manifest, generate_cohort
from lobule.errors import UserError
from lobule.settings.training import Sides

MPP = 2
LYMPHOCYTES = [30, 0, 10, 20, 20]


def analyse(**settings):
    given = {"cohort": "cohort.csv", "maps": 0, "resamples": 2} | settings
    return run(EcologySettings(analysis="ecology", **given))


def tables(findings):
    return findings.files | {name: table for each in findings.sections for name, table in each.tables.items()}


def row_of_cells(label, x, y, count, pitch=2):
    return [(label, shapely.Point(x + pitch * number, y)) for number in range(count)]


def strip(lymphocytes=LYMPHOCYTES, label="lymphocyte"):
    """Five ducts of 20 cells in a row, each in its own 100 by 200 pixels of tissue."""
    shapes = [("tissue", shapely.box(0, 0, 500, 200))]
    for place, count in enumerate(lymphocytes):
        x = 100 * place
        shapes += [("duct", shapely.box(x + 25, 25, x + 75, 55)), *row_of_cells("epithelial", x + 30, 40, 20)]
        shapes += row_of_cells(label, x + 10, 70, count) + row_of_cells("stromal", x + 10, 80, 4)
    return shapes


def write_slides(slides, name="cohort", origin="drawn", **columns):
    rows = []
    for number, shapes in enumerate(slides):
        stem = f"{name}{number}"
        noise = np.random.default_rng([number, len(name)]).integers(0, 30, (200, 500, 1))
        Image.fromarray((np.array([210, 130, 190]) - noise).astype(np.uint8)).save(f"{stem}.png")
        labels, geometries = zip(*shapes, strict=True)
        write_shapes(f"{stem}.parquet", shape_table(geometries, labels, origin=origin))
        rows.append({"patient_id": f"P{number}", "image": f"{stem}.png", "annotations": f"{stem}.parquet"})
    pd.DataFrame(rows).assign(mpp=MPP, **columns).to_csv(f"{name}.csv", index=False)


def horn(first, second):
    p, q = first / np.sum(first), second / np.sum(second)
    return 2 * p @ q / (p @ p + q @ q)


SCORE = horn(LYMPHOCYTES, np.ones(5))
NEST = [cell for y in range(130, 190, 6) for cell in row_of_cells("epithelial", 200, y, 10, pitch=6)]


def test_known_counts_areas_and_scores(study):
    fragment = [("duct", shapely.box(5, 150, 35, 170)), *row_of_cells("epithelial", 10, 160, 9)]
    write_slides([[*strip(), *fragment]])
    found = tables(analyse(square_um=400))
    slide, ducts = found["slides"].iloc[0], found["ducts"]
    assert slide["colocalisation"] == pytest.approx(SCORE)
    assert slide["colocalisation_squares"] == pytest.approx(horn([30, 30, 20], np.array([2, 2, 1])))
    assert slide["lymphocyte_share"] == pytest.approx(80 / (80 + 100 + 20 + 9))
    assert slide["analysed_mm2"] == pytest.approx(0.4)
    outlines = shapely.union_all([shape for label, shape in strip() if label == "duct"])
    stroma = shapely.box(0, 0, 500, 200) - outlines
    distances = shapely.distance([shape for label, shape in strip() if label == "lymphocyte"], outlines)
    further = shapely.area(shapely.difference(stroma, shapely.buffer(outlines, distances))) / stroma.area
    assert slide["proximity"] == pytest.approx(further.mean(), abs=0.01)
    assert ducts["status"].tolist() == ["counted"] * 5 + ["too few epithelial cells"]
    assert ducts["region_lymphocytes"][:5].tolist() == LYMPHOCYTES
    assert ducts["region_mm2"][:5].tolist() == pytest.approx([0.08] * 5)


def test_a_slide_with_four_ducts_keeps_its_share_and_has_no_score(study):
    write_slides([strip(), strip(LYMPHOCYTES[:4]), strip([0] * 5), strip()[:2]])
    found = analyse()
    assert found.patients["colocalisation"].notna().tolist() == [True, False, False]
    assert found.patients["proximity"].notna().tolist() == [True, False, False]
    assert found.patients["lymphocyte_share"].notna().all()
    reasons = {each.patient_id: each.reason for each in found.excluded}
    assert "4 ducts" in reasons["P1"]
    assert "no lymphocytes" in reasons["P2"]
    assert "no cells" in reasons["P3"]


def test_only_reviewed_tissue_counts(study):
    beyond = row_of_cells("lymphocyte", 10, 150, 40)
    write_slides(
        [
            [*strip(), *beyond, ("ROI", shapely.box(0, 0, 500, 100))],
            [*strip(), *beyond, ("ignore", shapely.box(0, 100, 500, 200))],
            [("tissue", shapely.box(0, 0, 500, 100)), *strip()[1:], *beyond],
        ]
    )
    slides = tables(analyse())["slides"]
    assert slides["colocalisation"].tolist() == pytest.approx([SCORE] * 3)
    assert slides["analysed_mm2"].tolist() == pytest.approx([0.2] * 3)


def test_invasion_is_drawn_on_every_slide_or_inferred_on_every_slide(study):
    invaded = [*strip(), *NEST, *row_of_cells("lymphocyte", 215, 157, 12)]
    write_slides([invaded, [*invaded, ("invasive", shapely.box(190, 120, 270, 195))]], origin="predicted")
    drawn, inferred = (
        tables(analyse(invasive=rule))["slides"] for rule in (Invasive.auto, Invasive.inferred)
    )
    assert drawn["invasive_mm2"].tolist() == pytest.approx([0, 0.024])
    assert drawn["lymphocytes"].tolist() == [92, 80]
    assert inferred["colocalisation"].tolist() == pytest.approx([SCORE] * 2)
    assert inferred["invasive_cells"].tolist() == [100, 100]


def test_a_duct_inside_an_invasive_region_is_left_out(study):
    write_slides([[*strip(), ("invasive", shapely.box(400, 0, 500, 200))]])
    found = tables(analyse(min_ducts=4))
    assert found["ducts"]["status"].iloc[-1] == "within an invasive region"
    assert found["slides"]["colocalisation"][0] == pytest.approx(horn(LYMPHOCYTES[:4], np.ones(4)))


def test_outlined_cells_other_labels_and_the_built_in_tissue_finder(study):
    renamed = {"duct": "DCIS", "lymphocyte": "Immune cells"}
    write_slides([[(renamed.get(label, label), shape.buffer(0.5)) for label, shape in strip()[1:]]])
    found = analyse(classes={"dcis": "duct", "immune cells": "lymphocyte"})
    assert found.metrics["colocalisation"].value == pytest.approx(SCORE)


def test_serial_sections_borrow_outlines_and_respect_the_seal(study):
    write_slides([strip()] * 2, split=["train", "test"])
    cells = [shape for shape in strip(label="positive") if shape[1].geom_type == "Point"]
    write_slides([cells] * 2, "ihc", stain="cd8+")
    with pytest.raises(UserError, match="aligned=true"):
        analyse(ihc="ihc.csv")
    found = analyse(ihc="ihc.csv", aligned=True).patients
    assert found["patient_id"].tolist() == ["P0"]
    assert found["ihc_colocalisation/CD8/in_situ"][0] == pytest.approx(SCORE)
    assert found["ihc_share/CD8/in_situ"][0] == pytest.approx(0.4)
    assert found["ihc_proximity/CD8/in_situ"][0] == pytest.approx(found["proximity"][0])
    assert len(analyse(ihc="ihc.csv", aligned=True, split=Sides.all).patients) == 2
    sealed = analyse(ihc="ihc.csv", aligned=True, split=Sides.test).patients
    assert sealed["ihc_share/CD8/in_situ"].tolist() == [pytest.approx(0.4)]


@pytest.mark.parametrize(
    ("shapes", "settings", "message"),
    [
        ([*strip(), ("macrophage", shapely.Point(5, 5))], {}, "no class for 'macrophage'"),
        ([shape for shape in strip() if shape[0] != "duct"], {}, "ducts=false"),
        ([*strip(), ("ROI: duct", shapely.box(0, 0, 500, 200))], {}, "no region was reviewed"),
        (strip(), {"group": "outcome"}, "no column 'outcome'"),
        (strip(), {"square_um": 0}, "square_um=0 is out of range"),
        (strip(), {"ihc": "cohort.csv"}, "row 2: no stain"),
    ],
)
def test_mistakes_are_named(study, shapes, settings, message):
    write_slides([shapes])
    with pytest.raises(UserError, match=message):
        analyse(**settings)


def test_the_command_writes_tables_maps_and_a_page(study):
    write_slides([strip(), strip([9] * 5)], label=["pure", "adjacent"])
    assert main(["analyse", "analysis=ecology", "cohort=cohort.csv", "maps=1", "resamples=2", "out=out"]) == 0
    metrics = json.loads((study / "out" / "metrics.json").read_text())
    assert metrics["colocalisation"]["value"] == pytest.approx((SCORE + 1) / 2)
    assert metrics["matched"]["value"] == 9
    assert len(pd.read_csv("out/ducts.csv")) == 10
    assert (study / "out" / "figures" / "map_cohort0.svg").exists()


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ecology")
    manifest = generate_cohort(folder / "data" / "demo", patients=12, mpp=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.delenv("DVC_ROOT", raising=False)
        return manifest.parent, analyse(cohort=None)


def test_the_demos_truth_gives_its_known_values(demo):
    folder, findings = demo
    nuclei = read_annotations(folder / "truth" / "P002-1.nuclei.parquet").shapes
    structures = read_annotations(folder / "truth" / "P002-1.structures.parquet").shapes.set_index("label")
    kept = nuclei[~nuclei["compartment"].isin(["nest", "invasive"])]
    centres = shapely.centroid(structures.loc["duct", "geometry"].to_numpy())
    nearest = shapely.distance(shapely.centroid(kept["geometry"].to_numpy())[:, None], centres).argmin(axis=1)
    immune, in_situ = kept["label"] == "lymphocyte", kept["compartment"].isin(["duct", "myoepithelium"])
    counts = (np.bincount(nearest[rows], minlength=len(centres)) for rows in (immune, in_situ))
    slide = tables(findings)["slides"].set_index("slide_id").loc["P002-1"]
    assert slide["colocalisation"] == pytest.approx(horn(*counts), abs=0.003)
    assert slide["lymphocyte_share"] == pytest.approx(immune.mean(), abs=0.002)
    assert slide["invasive_mm2"] == pytest.approx(structures.loc["invasive", "geometry"].area * 4e-6)


def test_planted_effects_are_recovered(demo):
    found, metrics = tables(demo[1]), demo[1].metrics
    tests = found["comparisons"].set_index("value")
    assert (tests["q_patient"] < 0.05).all()
    assert tests.loc[["colocalisation", "lymphocyte_share"], "higher"].tolist() == ["adjacent", "pure"]
    assert tests.loc["proximity", "higher"] == "adjacent"
    assert metrics["p_patient"].value == tests.loc["proximity", "p_patient"]
    subsets = (
        found["ihc_tests"].set_index("value").loc[["share_of_lymphocytes/CD8", "share_of_lymphocytes/FOXP3"]]
    )
    assert (subsets["p_patient"] < 0.05).all()
    assert subsets["mean_second"].tolist() == pytest.approx([0.45, 0.10], abs=0.08)
    assert metrics["ihc_spearman/CD4"].value > 0.8
    assert metrics["ck5_spearman/area"].value > 0.5


def test_each_score_is_adjusted_for_the_lymphocytes_abundance(demo):
    model = tables(demo[1])["logistic"]
    assert model.loc[model["value"] == "colocalisation", "term"].tolist() == [
        "colocalisation",
        "lymphocyte_share",
    ]
    assert demo[1].summary.startswith("Lymphocyte proximity is higher in adjacent than in pure")
    assert tables(demo[1])["characteristics"].iloc[0, 2:5].tolist() == ["12", "6", "6"]


def test_the_planted_null_is_not_and_inference_finds_the_invasive_fields(demo, study):
    folder, drawn = demo
    clinical = pd.read_csv(folder / "patients.csv")
    clinical.assign(null=clinical["null_marker"] > 5).to_csv("patients.csv", index=False)
    cohort = str(ensure_manifest(folder, "truth"))
    found = analyse(cohort=cohort, patients="patients.csv", group="null", invasive=Invasive.inferred)
    assert (tables(found)["comparisons"]["p_patient"] > 0.05).all()
    truth, inferred = drawn.patients, found.patients
    assert ((inferred["invasive_mm2"] > 0.015) == (truth["group"] == "adjacent")).all()
    assert inferred["colocalisation"].tolist() == pytest.approx(truth["colocalisation"].tolist(), abs=0.05)


def test_real_points_without_ducts(public_data, study):
    manifest = api.import_cohort(source="brca_m2c", path=public_data / "brca_m2c", out="brca")
    rows = pd.read_csv(manifest, dtype=str).head(8)
    rows.to_csv(manifest, index=False)
    settings = EcologySettings(analysis="ecology", cohort=str(manifest), ducts=False, square_um=50, maps=0)
    slides = tables(run(settings))["slides"].set_index("slide_id")
    for row in rows.itertuples():
        points, edges = pd.read_csv(manifest.parent / row.annotations), np.arange(0, 700, 100)
        immune, epithelial = (
            np.histogram2d(*points[points["label"] == label][["x", "y"]].to_numpy().T, edges)[0].ravel()
            for label in ("lymphocyte", "epithelial")
        )
        expected = horn(immune, epithelial) if immune.any() and epithelial.any() else np.nan
        assert slides.loc[row.slide_id, "colocalisation"] == pytest.approx(expected, abs=0.01, nan_ok=True)
    seeded = run(replace(settings, partition=Partition.seeded, seeds=12)).metrics["colocalisation"]
    assert 0 < seeded.value < 1

import numpy as np
import pandas as pd
import shapely


def test_outlines_are_valid_and_ids_unique(full):
    shapes = pd.concat([full.structures, full.nuclei])
    assert shapes.index.is_unique
    assert shapely.is_valid(shapes["geometry"]).all()
    assert (shapes["diameter_um"] > 1).all()


def test_slides_hold_enough_ducts_of_each_kind_and_some_nearly_touch(full):
    ducts = full.structures.query("label == 'duct'")
    assert ducts.groupby("slide").size().reindex(full.slides.index).min() >= 5
    assert ducts["diameter_um"].between(90, 270).all()
    assert set(ducts["pattern"]) == {"solid", "cribriform", "comedo"}
    assert ducts.groupby("patient")["grade"].max().tolist() == full.patients["grade"].tolist()
    gaps = []
    for _, outlines in ducts.groupby("slide")["geometry"]:
        apart = shapely.distance(outlines.to_numpy()[:, None], outlines.to_numpy()) * full.mpp
        gaps.append(apart[np.triu_indices(len(apart), 1)].min())
    assert min(gaps) > 7
    assert np.median(gaps) < 12


def test_only_adjacent_patients_have_invasive_nests(full):
    invaded = full.structures.query("label == 'nest'")["slide"]
    assert set(invaded) == set(full.slides.query("label == 'adjacent'").index)


def test_parts_lie_inside_their_parents(full):
    parts = full.structures.dropna(subset="parent")
    parents = full.structures.loc[parts["parent"], "geometry"].to_numpy()
    outside = shapely.area(shapely.difference(parts["geometry"].to_numpy(), parents))
    assert (outside < 0.02 * shapely.area(parts["geometry"].to_numpy())).all()


def test_nuclei_lie_in_their_compartments(full):
    parents = full.structures.loc[full.nuclei["parent"]]
    distance = shapely.distance(full.nuclei["centre"].to_numpy(), parents["geometry"].to_numpy()) * full.mpp
    periductal = full.nuclei["compartment"] == "periductal"
    assert distance[~periductal].max() < 0.5
    assert 0 < distance[periductal].min() < distance[periductal].max() < 30.5
    for slide, nuclei in full.nuclei.groupby("slide"):
        epithelium = full.outlines(slide, "duct", "nest", "acinus")
        spaces = full.outlines(slide, "lumen", "necrosis", "adipocyte")
        centres = shapely.STRtree(nuclei["centre"])
        inside = centres.query(epithelium, "contains")[1]
        assert set(nuclei.index[inside]) == set(nuclei.query("label == 'epithelial'").index)
        assert centres.query(spaces, "contains").size == 0


def test_nuclei_never_overlap(small):
    for _, outlines in small.nuclei.groupby("slide")["geometry"]:
        first, second = shapely.STRtree(outlines).query(outlines, "intersects")
        assert (first == second).all()


def test_involution_levels_follow_the_count_of_acini(full):
    lobules = full.structures.query("label == 'lobule'")
    acini = full.structures.query("label == 'acinus'")["parent"].value_counts()
    ranges = {0: (41, 99), 1: (26, 40), 2: (26, 40), 3: (10, 25), 4: (10, 25), 5: (1, 9)}
    assert lobules["involution"].nunique() >= 5
    for name, level in lobules["involution"].items():
        assert ranges[level][0] <= acini[name] <= ranges[level][1]

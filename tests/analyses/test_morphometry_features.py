from collections import Counter
from itertools import combinations, product
from pathlib import Path

import cv2
import networkx
import numpy as np
import pytest
import shapely
from PIL import Image
from scipy import ndimage, stats
from scipy.sparse.csgraph import dijkstra, minimum_spanning_tree
from scipy.spatial import Voronoi, distance_matrix
from scipy.special import ellipe
from shapely import affinity
from skimage.feature import graycomatrix, graycoprops
from skimage.measure import regionprops
from sklearn.metrics import mutual_info_score

from lobule import open_slide
from lobule.analyses.morphometry import MorphometrySettings
from lobule.analyses.morphometry.appearance import measure_shapes, measure_texture
from lobule.analyses.morphometry.features import FEATURES, family_of, measure_nuclei, pooled_features
from lobule.analyses.morphometry.graphs import (
    ClusterGraph,
    cluster_features,
    graph_features,
    measure_clusters,
    measure_graph,
    measure_orientation,
    orientation_features,
)
from lobule.analyses.morphometry.nuclei import Nuclei
from lobule.analyses.morphometry.summaries import HARALICK_NAMES, haralick_statistics
from lobule.annotations.geometry import PolygonPainter
from lobule.annotations.stitching import outline_pixels
from lobule.frame import Window

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SETTINGS = MorphometrySettings(analysis="morphometry")
IMAGE = shapely.box(0, 0, 1e4, 1e4)


def ellipse(x, y, long, short, degrees=0, vertices=360):
    turn = np.linspace(0, 2 * np.pi, vertices, endpoint=False)
    points = x + 1j * y + (long * np.cos(turn) + 1j * short * np.sin(turn)) * np.exp(1j * np.radians(degrees))
    return shapely.Polygon(np.column_stack([points.real, points.imag]))


def nuclei_at(centres_um, area=IMAGE, mpp=0.5):
    x, y = np.transpose(centres_um) / mpp
    return Nuclei.within(shapely.box(x - 1, y - 1, x + 1, y + 1), area, IMAGE, mpp)


def square_lattice(side=8, pitch=10.0):
    return 100 + pitch * np.array(list(product(range(side), repeat=2)))


def shape_of(outline, mpp=1.0):
    values, axes = measure_shapes(
        Nuclei.within(np.array([outline]), IMAGE, IMAGE, mpp), SETTINGS.smoothing_um
    )
    return {name.removeprefix("shape_"): value[0] for name, value in values.items()}, np.degrees(
        axes[0]
    ) % 180


def clusters_of(nuclei):
    return cluster_features(measure_clusters(nuclei, ClusterGraph.of(nuclei, SETTINGS.link_um)))


def painted(outlines, side):
    return PolygonPainter(np.array(outlines)).paint(Window(0, 0, side, side))


def scene():
    """Labels and pixels of 100 uneven nuclei, at 0.5 µm."""
    random = np.random.default_rng(0)
    centres = 30 + 24 * np.array(list(product(range(10), repeat=2))) + random.uniform(-3, 3, (100, 2))
    sizes = random.uniform([6, 4, 0], [8, 6, 180], (100, 3))
    outlines = [ellipse(*centre, *size, vertices=7) for centre, size in zip(centres, sizes, strict=True)]
    return painted(outlines, 300), random.integers(60, 140, (300, 300, 3), dtype=np.uint8)


def opened(labels, pixels, path, mpp=0.5):
    Image.fromarray(pixels).save(path)
    height, width = labels.shape
    outlines = outline_pixels(np.ascontiguousarray(labels), Window(0, 0, width, height))[0]
    image = shapely.box(0, 0, width, height)
    return outlines, image, open_slide(path, mpp)


def test_there_are_241_features_and_the_manual_defines_each():
    families = {"graph": 51, "shape": 100, "cluster": 25, "orientation": 39, "texture": 26}
    assert Counter(map(family_of, set(FEATURES))) == families
    manual = (Path(__file__).parents[2] / "docs/studies/morphometry-features.md").read_text()
    for name in FEATURES:
        stem = name.removesuffix("_min_max") if name.endswith("_min_max") else name.rpartition("_")[0]
        assert any(f"`{text}`" in manual for text in (name, stem, stem.partition("_")[2])), name


def test_square_lattice():
    found = graph_features(measure_graph(nuclei_at(square_lattice())))
    expected = {
        "voronoi_area_mean": 100,
        "voronoi_area_sd": 0,
        "voronoi_area_disorder": 0,
        "voronoi_edge_mean": 10,
        "voronoi_edge_min_max": 1,
        "voronoi_chord_mean": 10 * (4 + 2 * 2**0.5) / 6,
        "delaunay_side_mean": 10 * (2 + 2**0.5) / 3,
        "delaunay_side_min_max": 2**-0.5,
        "delaunay_area_mean": 50,
        "tree_edge_mean": 10,
        "total_area": 3600,
        "nuclei": 64,
        "density": 10_000,
        "nearest_3_mean": (60 * 10 + 4 * (20 + 200**0.5) / 3) / 64,
        "within_5um_mean": 0,
        "within_10um_mean": 2 * 112 / 64,
        "within_15um_mean": 2 * (112 + 98) / 64,
    }
    assert {name: found[f"graph_{name}"] for name in expected} == pytest.approx(expected, abs=1e-8)


def test_hexagonal_lattice():
    centres = square_lattice() @ [[1, 0], [0.5, 3**0.5 / 2]]
    found = graph_features(
        measure_graph(nuclei_at(centres, shapely.multipoints(2 * centres).convex_hull.buffer(4)))
    )
    assert found["graph_voronoi_area_mean"] == pytest.approx(100 * 3**0.5 / 2)
    assert found["graph_voronoi_edge_mean"] == pytest.approx(10 / 3**0.5)
    assert found["graph_delaunay_area_mean"] == pytest.approx(100 * 3**0.5 / 4)
    assert found["graph_delaunay_side_min_max"] == pytest.approx(1)


def test_scattered_nuclei_match_scipys_voronoi_cells_and_dense_spanning_tree():
    centres = np.random.default_rng(0).uniform(50, 250, (200, 2))
    found = measure_graph(nuclei_at(centres, shapely.box(100, 100, 500, 500)))
    voronoi = Voronoi(centres)
    cells = [voronoi.vertices[region] for region in voronoi.regions if region and -1 not in region]
    cells = [cell for cell in cells if cell.min() > 50 and cell.max() < 250]
    chords = [np.linalg.norm(a - b) for cell in cells for a, b in combinations(cell, 2)]
    assert sorted(found["graph_voronoi_area"]) == pytest.approx(
        sorted(shapely.Polygon(c).area for c in cells)
    )
    assert sorted(found["graph_voronoi_chord"]) == pytest.approx(sorted(chords))
    tree = minimum_spanning_tree(distance_matrix(centres, centres))
    assert found["graph_tree_edge"].sum() == pytest.approx(tree.sum())


def test_no_graph_crosses_from_one_duct_to_the_next():
    ducts = shapely.box(190, 190, 349, 350) | shapely.box(351, 190, 510, 350)
    one = nuclei_at(square_lattice(), ducts)
    two = nuclei_at(np.vstack([square_lattice(), square_lattice() + np.array([80, 0])]), ducts)
    single, double = (graph_features(measure_graph(each)) | clusters_of(each) for each in (one, two))
    assert (double["cluster_count"], double["graph_total_area"]) == (2, pytest.approx(7200))
    for name in FEATURES:
        if name in single and name.endswith("_mean"):
            assert double[name] == pytest.approx(single[name]), name


def test_cluster_graph_matches_networkx():
    centres = np.random.default_rng(1).uniform(50, 250, (250, 2))
    apart = distance_matrix(centres, centres)
    graph = networkx.from_numpy_array(apart * (apart < 12.5))
    paths = [sorted(each.values())[1:] for _, each in networkx.all_pairs_dijkstra_path_length(graph)]
    longest = np.array([each[-1] for each in paths if each])
    most = np.array([each[-(-9 * len(each) // 10) - 1] for each in paths if each])
    parts = [graph.subgraph(part) for part in networkx.connected_components(graph)]
    k, m = np.array([(len(part), part.size()) for part in parts for _ in part]).T
    filled, degrees = (2 * m / np.maximum(k * (k - 1), 1)), np.array([degree for _, degree in graph.degree])
    lengths = [length for *_, length in graph.edges(data="weight")]
    expected = {
        "edges": graph.size(),
        "degree_mean": degrees.mean(),
        "eccentricity_mean": longest.sum() / 250,
        "diameter": longest.max(),
        "radius": longest.min(),
        "eccentricity_90_mean": most.sum() / 250,
        "diameter_90": most.max(),
        "radius_90": most.min(),
        "path_length_mean": np.concatenate(paths).mean(),
        "clustering_c": filled.mean(),
        "clustering_d": np.mean(2 * (k + m) / (k * (k + 1))),
        "clustering_e": filled[k > 1].mean(),
        "count": sum(len(part) > 1 for part in parts),
        "giant_ratio": k.max() / 250,
        "size_mean": np.mean([len(part) for part in parts if len(part) > 1]),
        "isolated_nuclei": (degrees == 0).sum(),
        "isolated_share": (degrees == 0).mean(),
        "end_nuclei": (degrees == 1).sum(),
        "end_share": (degrees == 1).mean(),
        "central_nuclei": 2,
        "central_share": 2 / 250,
        "edge_length_mean": np.mean(lengths),
        "edge_length_sd": np.std(lengths, ddof=1),
        "edge_length_skewness": stats.skew(lengths),
        "edge_length_kurtosis": stats.kurtosis(lengths, fisher=False),
    }
    assert clusters_of(nuclei_at(centres)) == pytest.approx({f"cluster_{k}": v for k, v in expected.items()})


def test_landmarks_come_close_to_all_pairs_in_a_giant_cluster():
    nuclei = nuclei_at(square_lattice(35, 9.0) + np.random.default_rng(0).uniform(-2, 2, (35**2, 2)))
    exact, found = np.sort(dijkstra(ClusterGraph.of(nuclei, 12.5).graph))[:, 1:], clusters_of(nuclei)
    assert found["cluster_giant_ratio"] == 1
    assert found["cluster_diameter"] == pytest.approx(exact.max(), rel=0.01)
    assert found["cluster_eccentricity_mean"] == pytest.approx(exact[:, -1].mean(), rel=0.01)
    assert found["cluster_path_length_mean"] == pytest.approx(exact.mean(), rel=0.02)
    assert found["cluster_eccentricity_90_mean"] == pytest.approx(
        np.quantile(exact, 0.9, axis=1).mean(), rel=0.02
    )


def test_circle():
    found, axis = shape_of(ellipse(50, 50, 5, 5))
    strides = np.arange(1, 33)
    paths = np.sin(np.pi * strides / 64) / strides
    assert np.isnan(axis)
    assert found["long_short_ratio"] == pytest.approx(paths[4] / paths[0], rel=1e-4)
    assert found["fractal_dimension"] == pytest.approx(
        1 - np.polyfit(np.log(strides), np.log(paths), 1)[0], rel=1e-4
    )
    assert (found["area_ratio"], found["distance_ratio"]) == pytest.approx((1, 1), abs=2e-3)
    for name in ("distance_sd", "smoothness", *(f"fourier_{number}" for number in range(1, 11))):
        assert found[name] == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("degrees", [0, 17, 45, 120])
@pytest.mark.parametrize(("mpp", "tolerance"), [(None, 0.006), (0.25, 0.03), (0.5, 0.06)])
def test_ellipses_drawn_or_as_staircases(degrees, mpp, tolerance):
    a, b, scale = 6, 4, mpp or 1
    outline = ellipse(50.2, 50.3, a / scale, b / scale, degrees)
    if mpp:
        (outline,) = outline_pixels(painted([outline], 100), Window(0, 0, 100, 100))[0]
    found, axis = shape_of(outline, scale)
    perimeter = 4 * a * ellipe(1 - (b / a) ** 2)
    assert found["perimeter_ratio"] == pytest.approx(perimeter**2 / (np.pi * a * b), rel=tolerance / 3)
    assert found["area_ratio"] == pytest.approx(b / a, rel=tolerance)
    assert found["hu_1"] == pytest.approx((a**2 + b**2) / (4 * np.pi * a * b), rel=tolerance / 3)
    assert found["hu_2"] ** 0.5 == pytest.approx((a**2 - b**2) / (4 * np.pi * a * b), rel=2 * tolerance)
    assert abs((axis - degrees + 90) % 180 - 90) < 50 * tolerance


def test_hu_moments_and_axis_match_scikit_image():
    turn = np.linspace(0, 2 * np.pi, 400, endpoint=False)
    radius = 200 * (1 + 0.2 * np.cos(2 * turn) + 0.15 * np.sin(3 * turn + 1) + 0.1 * np.cos(5 * turn))
    outline = shapely.Polygon(400 + radius[:, None] * np.column_stack([np.cos(turn), np.sin(turn)]))
    # scikit-image's first axis is the row, so the mask is transposed to make it x.
    (oracle,) = regionprops(painted([outline], 800).T)
    found, axis = shape_of(outline, 0.05)
    assert [found[f"hu_{number}"] for number in range(1, 8)] == pytest.approx(
        oracle.moments_hu, rel=0.08, abs=0
    )
    assert axis == pytest.approx(np.degrees(oracle.orientation) % 180, abs=0.3)


def test_shape_does_not_depend_on_where_or_which_way_an_outline_starts():
    vertices = np.array([(50, 50), (58, 49), (61, 55), (55, 54), (52, 59)])
    other = shapely.Polygon(np.roll(vertices, 2, axis=0)[::-1])
    assert shape_of(other)[0] == pytest.approx(shape_of(shapely.Polygon(vertices))[0])


def test_texture_matches_scikit_image(tmp_path):
    labels, pixels = scene()
    outlines, image, slide = opened(labels, pixels, tmp_path / "a.png")
    nuclei = Nuclei.within(outlines, image, image, 0.5)
    found, levels = measure_texture(nuclei, slide, 0.5), cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) // 8
    names = {
        "contrast_energy": "contrast",
        "contrast_average": "dissimilarity",
        "contrast_inverse_moment": "homogeneity",
        "intensity_average": "mean",
        "energy": "ASM",
        "entropy": "entropy",
        "correlation": "correlation",
    }
    for index in range(0, 100, 9):
        inside = np.where(painted([nuclei.outlines[index]], 300), levels + 1, 0).astype(np.uint8)
        matrix = graycomatrix(inside, [1], np.arange(4) * np.pi / 4, 33, symmetric=True)[1:, 1:]
        for ours, theirs in names.items():
            expected = graycoprops(matrix.sum(axis=3, keepdims=True), theirs).item()
            assert found[f"texture_{ours}"][index] == pytest.approx(expected)


def test_statistics_that_scikit_image_lacks():
    random = np.random.default_rng(0)
    first = random.integers(0, 5, 200)
    second = (first + random.integers(0, 2, 200)) % 6
    found = haralick_statistics(np.full(200, 300), first, second, 301, 6)
    i, j = np.r_[first, second], np.r_[second, first]
    shared = mutual_info_score(i, j)
    expected = {
        "contrast_variance": abs(i - j).var(),
        "contrast_entropy": stats.entropy(np.bincount(abs(i - j))),
        "intensity_variance": ((i + j) / 2).var(),
        "intensity_entropy": stats.entropy(np.bincount(i + j)),
        "information_1": -shared / stats.entropy(np.bincount(i)),
        "information_2": (1 - np.exp(-2 * shared)) ** 0.5,
    }
    assert {name: found[HARALICK_NAMES.index(name), 300] for name in expected} == pytest.approx(expected)
    assert np.isnan(found[:, :300]).all()


@pytest.mark.parametrize(("degrees", "bins_apart"), [((33, 33), 0), ((0, 90), 9), ((170, 10), 2)])
def test_orientation_of_a_chessboard(degrees, bins_apart):
    nuclei = nuclei_at(square_lattice())
    black = np.rint(nuclei.centres_um.sum(axis=1) / 10).astype(int) % 2
    found = orientation_features(
        measure_orientation(ClusterGraph.of(nuclei, 12.5), np.radians(degrees)[black])
    )
    assert found["orientation_contrast_average_mean"] == pytest.approx(bins_apart)
    assert found["orientation_entropy_sd"] == 0
    assert found["orientation_entropy_mean"] == pytest.approx(np.log(2) if bins_apart else 0)
    assert found["orientation_information_1_mean"] == pytest.approx(-1 if bins_apart else np.nan, nan_ok=True)


def test_every_feature_survives_a_shift_and_a_quarter_turn(tmp_path):
    labels, pixels = scene()
    duct = shapely.box(10, 10, 270, 280)
    views = {
        "plain": (labels, pixels, duct),
        "turned": (
            np.rot90(labels),
            np.rot90(pixels),
            affinity.affine_transform(duct, [0, 1, -1, 0, 0, 300]),
        ),
        "shifted": (
            np.pad(labels, ((401, 0), (37, 0))),
            np.pad(pixels, ((401, 0), (37, 0), (0, 0))),
            affinity.translate(duct, 37, 401),
        ),
    }
    found = {}
    for name, (labels, pixels, duct) in views.items():
        outlines, image, slide = opened(labels, pixels, tmp_path / f"{name}.png")
        found[name] = pooled_features(
            [measure_nuclei(Nuclei.within(outlines, duct, image, 0.5), slide, SETTINGS)]
        )
    assert [name for name, value in found["plain"].items() if np.isnan(value)] == [
        "graph_within_5um_disorder"
    ]
    for name in ("turned", "shifted"):
        assert found[name] == pytest.approx(found["plain"], rel=1e-6, nan_ok=True)


def test_a_finer_scan_gives_the_same_features_in_microns(tmp_path):
    labels, pixels = scene()
    found = []
    for zoom in (1, 2):
        finer = (each.repeat(zoom, axis=0).repeat(zoom, axis=1) for each in (labels, pixels))
        outlines, image, slide = opened(*finer, tmp_path / f"{zoom}.png", 0.5 / zoom)
        found.append(
            pooled_features(
                [measure_nuclei(Nuclei.within(outlines, image, image, 0.5 / zoom), slide, SETTINGS)]
            )
        )
    assert found[1] == pytest.approx(found[0], rel=1e-6, nan_ok=True)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_what_few_nuclei_leave_undefined_is_missing(count, tmp_path):
    labels = painted([ellipse(20 + 40 * index, 20, 8, 5) for index in range(count)], 128)
    outlines, image, slide = opened(labels, np.zeros((128, 128, 3), np.uint8), tmp_path / "a.png", 1.0)
    found = pooled_features([measure_nuclei(Nuclei.within(outlines, image, image, 1.0), slide, SETTINGS)])
    assert (found["graph_nuclei"], found["cluster_isolated_share"]) == (count, 1)
    undefined = (
        "graph_voronoi",
        "graph_nearest",
        "graph_total",
        "cluster_diameter",
        "orientation",
        "texture",
    )
    assert np.isnan([value for name, value in found.items() if name.startswith(undefined)]).all()


def test_real_masks_agree_with_scikit_image(public_data):
    mask = np.array(Image.open(sorted(public_data.glob("tnbc/GT_02/*.png"))[0]).convert("L")) > 127
    labels, image = ndimage.label(mask)[0], shapely.box(0, 0, 512, 512)
    oracles = [each for each in regionprops(labels) if each.area > 200 and each.euler_number == 1]
    outlines = outline_pixels(
        labels * np.isin(labels, [each.label for each in oracles]), Window(0, 0, 512, 512)
    )[0]
    nuclei = Nuclei.within(outlines, image, image, 0.25)
    found = measure_shapes(nuclei, 3.0)[0]
    assert (~nuclei.cut).sum() > 10
    for oracle in oracles:
        index = nuclei.tree.query([*(np.add(oracle.centroid[::-1], 0.5) / 4), 0])[1]
        if nuclei.cut[index]:
            assert np.isnan(found["shape_hu_1"][index])
        else:
            assert found["shape_hu_1"][index] == pytest.approx(oracle.moments_hu[0], rel=0.02)
            crofton = oracle.perimeter_crofton**2 / oracle.area
            assert found["shape_perimeter_ratio"][index] == pytest.approx(crofton, rel=0.12)

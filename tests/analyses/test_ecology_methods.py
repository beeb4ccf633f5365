import numpy as np
import pytest
import shapely
from sklearn.linear_model import LinearRegression
from sklearn.metrics import mean_squared_error, r2_score, roc_auc_score
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from benchmarks.ecology import Kind, significant_shares, simulate_slide
from lobule.analyses.ecology.colocalisation import (
    authors_code_score,
    count_matched,
    distances_to_cells,
    distances_to_ducts,
    morisita_horn,
    morisita_index,
    proximity,
)
from lobule.analyses.ecology.habitat import carcinoma_cells, invasive_region
from lobule.analyses.ecology.serial import leave_one_out


@pytest.mark.parametrize(
    ("lymphocytes", "epithelial", "paper", "code"),
    [([10, 20, 30], [100, 200, 300], 1.0, 0.19802), ([30, 0, 10, 0], [10, 20, 10, 0], 0.5, 0.41176)],
)
def test_morisita_horn(lymphocytes, epithelial, paper, code):
    assert morisita_horn(lymphocytes, epithelial) == pytest.approx(paper)
    assert authors_code_score(lymphocytes, epithelial) == pytest.approx(code, abs=1e-5)


def test_no_lymphocytes_give_no_score_and_separate_ones_give_zero():
    assert np.isnan(morisita_horn([0, 0], [5, 5]))
    assert morisita_horn([3, 0], [0, 5]) == 0


def test_matching_removes_the_effect_of_few_cells_and_of_many_regions():
    rng, scores = np.random.default_rng(0), {}
    for regions, count in ((40, 50), (40, 5000), (400, 5000)):
        epithelial = np.full(regions, 100)
        draws = rng.multinomial(count, epithelial / epithelial.sum(), 5000 // regions)
        scores[regions, count] = np.mean(
            [
                (
                    morisita_horn(d, epithelial),
                    count_matched(d, epithelial, 1, 0),
                    morisita_index(d, epithelial),
                )
                for d in draws
            ],
            axis=0,
        )
    raw, matched, unbiased = np.array(list(scores.values())).T
    assert raw[0] < 0.76 < 0.99 < raw[1]
    assert np.ptp(matched) < 0.02
    assert unbiased == pytest.approx(1, abs=0.03)
    assert np.isnan(count_matched(np.array([1, 1]), np.array([9, 9]), 2, 0))


def test_leave_one_out_matches_scikit_learn():
    x, noise = np.random.default_rng(0).normal(size=(2, 8))
    predicted = cross_val_predict(LinearRegression(), x[:, None], x + noise, cv=LeaveOneOut())
    expected = r2_score(x + noise, predicted), mean_squared_error(x + noise, predicted)
    assert leave_one_out(x, x + noise) == pytest.approx(expected)


def lattice(x, y, side, pitch):
    return np.mgrid[x : x + side : pitch, y : y + side : pitch].reshape(2, -1).T.astype(float)


def test_a_sheet_is_invasive_but_misclassified_cells_and_acini_are_not():
    rng = np.random.default_rng(0)
    sheet, cluster, stroma = lattice(0, 0, 201, 10), lattice(400, 0, 200, 7), lattice(0, 300, 600, 25)
    turn = np.linspace(0, 2 * np.pi, 10, endpoint=False)
    acini = (lattice(700, 0, 150, 32)[:, None] + 10 * np.c_[np.cos(turn), np.sin(turn)]).reshape(-1, 2)
    xy = np.vstack([sheet, acini, cluster, stroma])
    stray = rng.random(len(xy)) < 0.1
    stray[: len(sheet) + len(acini)] = True

    field = invasive_region(carcinoma_cells(xy, stray, in_situ=sheet))
    square = shapely.box(-10, -10, 210, 210)
    assert (field & square).area / (field | square).area > 0.9
    assert invasive_region(carcinoma_cells(xy, stray, in_situ=None)).contains(shapely.Point(760, 60))


def test_proximity_is_the_auc_of_the_distance_to_ducts():
    rng = np.random.default_rng(0)
    ducts = shapely.buffer(shapely.points([[200, 200], [700, 500]]), [120, 60])
    cells, tissue = np.sort(rng.normal(300, 150, (300, 2)), axis=0), lattice(0, 0, 1000, 25)
    exact = [shapely.distance(shapely.points(xy), shapely.union_all(ducts)) for xy in (cells, tissue)]
    near, far = (each[each > 0] for each in exact)
    expected = roc_auc_score([1] * len(near) + [0] * len(far), -np.r_[near, far])
    measured = [distances_to_ducts(ducts, xy, 0.5) for xy in (cells, tissue)]
    assert np.isnan(measured[0]).tolist() == (exact[0] == 0).tolist()
    assert proximity(*measured) == pytest.approx(expected, abs=0.003)
    assert np.isnan(proximity(np.array([np.nan]), measured[1]))
    beside_a_cell = distances_to_cells(np.zeros((1, 2)), np.array([[4, 0], [0, 30]]), 2)
    assert beside_a_cell.tolist() == pytest.approx([np.nan, 60], nan_ok=True)


def simulated(*kinds, slides):
    rng = np.random.default_rng(0)
    return [np.array([simulate_slide(rng, kind)[:2] for _ in range(slides)]) for kind in kinds]


@pytest.mark.parametrize("aggregated", [0, 0.7])
def test_the_number_of_ducts_moves_the_papers_score_but_not_proximity(aggregated):
    many, few = simulated(
        Kind(40, aggregated, lymphocytes=300), Kind(8, aggregated, lymphocytes=300), slides=100
    )
    assert [many[:, 0].mean(), few[:, 0].mean()] == pytest.approx([0.5, 0.5], abs=0.025)
    by_proximity, by_morisita_horn = significant_shares(many, few, 200)
    assert by_proximity < 0.1
    assert by_morisita_horn > 0.25


def test_proximity_finds_the_planted_effect():
    assert significant_shares(*simulated(Kind(8, 0.15, 0.75), Kind(8, 0.8, 0.1), slides=30), 50)[0] >= 0.8

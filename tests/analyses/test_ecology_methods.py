import numpy as np
import pytest
import shapely
from sklearn.linear_model import LinearRegression
from sklearn.metrics import mean_squared_error, r2_score
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from lobule.analyses.ecology.colocalisation import (
    authors_code_score,
    count_matched,
    morisita_horn,
    morisita_index,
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

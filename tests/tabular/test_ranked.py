from itertools import product

import numpy as np
import pytest
import skops.io
from scipy import stats
from scipy.special import softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.metrics import mutual_info_score, roc_auc_score
from sklearn.preprocessing import scale
from sklearn.utils.estimator_checks import check_estimator

from lobule.errors import UserError
from lobule.tabular import ranked
from lobule.tabular.ranked import CLASSIFIERS, RANKERS, RankedClassifier, mean_auc, top_features, trials

PAIRS = list(product(RANKERS, CLASSIFIERS))


def cohort(classes=2, size=60, seed=0):
    labels = np.arange(size) % classes
    features = np.random.default_rng(seed).normal(size=(size, 30))
    features[:, [4, 17]] += 2 * labels[:, None]
    return features, labels


@pytest.mark.parametrize("classes", [2, 3])
def test_filters_order_features_as_scipys_tests_do(classes):
    features, labels = cohort(classes)
    features = features.round(1)
    groups = [features[labels == label] for label in range(classes)]
    for ranker, test in [("correlation", stats.f_oneway), ("wilcoxon", stats.kruskal)]:
        assert list(top_features(features, labels, ranker, 10)) == list(np.argsort(test(*groups).pvalue)[:10])


@pytest.mark.parametrize("ranker", ["mrmr_mid", "mrmr_miq"])
def test_mrmr_takes_the_best_merit_at_each_step(ranker):
    features, labels = cohort()
    above = (features > features.mean(axis=0)).T
    chosen = list(top_features(features, labels, ranker, 4))

    def merit(column, before):
        relevance = mutual_info_score(above[column], labels) / np.log(2)
        shared = sum(mutual_info_score(above[column], above[other]) for other in before) / np.log(2)
        redundancy = shared / max(len(before), 1)
        return relevance - redundancy if ranker == "mrmr_mid" else relevance / (redundancy + 0.01)

    for step, column in enumerate(chosen):
        best = max(merit(other, chosen[:step]) for other in range(30) if other not in chosen[:step])
        assert merit(column, chosen[:step]) == pytest.approx(best)


@pytest.mark.parametrize("ranker", RANKERS)
def test_constant_and_empty_features_come_last(ranker):
    features, labels = cohort()
    features[:, 0], features[:, 1] = 0.1, np.nan
    assert set(RankedClassifier(ranker, top=99).fit(features, labels).chosen_[-2:]) == {0, 1}


def test_discriminants_match_scikit_learns(monkeypatch):
    monkeypatch.setattr(ranked, "RIDGE", 0)
    features, labels = cohort(3, size=3000)
    for name, oracle in [("lda", LinearDiscriminantAnalysis()), ("qda", QuadraticDiscriminantAnalysis())]:
        trial = trials(features, labels, features, [("wilcoxon", name)], 3)["wilcoxon", name]
        kept = scale(features)[:, trial.columns]
        # The two differ only in dividing by n or by n - 1.
        assert softmax(trial.logits, axis=1) == pytest.approx(
            oracle.fit(kept, labels).predict_proba(kept), abs=1e-3
        )


@pytest.mark.parametrize("classifier", CLASSIFIERS)
@pytest.mark.parametrize("effect", [0, 1.5])
def test_probabilities_hold_for_new_patients_of_unequal_classes(classifier, effect):
    random, stated, happened = np.random.default_rng(0), [], []
    for _ in range(6):
        labels = (np.arange(2080) % 4 == 0).astype(int)
        features = random.normal(size=(2080, 100))
        features[:, 0] += effect * labels
        model = RankedClassifier(classifier=classifier).fit(features[:80], labels[:80])
        stated.append(model.predict_proba(features[80:])[:, 1])
        happened.append(labels[80:])
    stated, happened = np.concatenate(stated), np.concatenate(happened)
    for third in np.array_split(np.argsort(stated), 3):
        assert stated[third].mean() == pytest.approx(happened[third].mean(), abs=0.1)


@pytest.mark.parametrize("classes", [2, 3])
def test_shared_trials_score_as_separate_classifiers_do(classes):
    (features, labels), (new, truth) = cohort(classes), cohort(classes, seed=1)
    features[::7, 4] = new[::5, 17] = np.nan
    for pair, trial in trials(features, labels, new, PAIRS, 3).items():
        probabilities = RankedClassifier(*pair).fit(features, labels).predict_proba(new)
        expected = roc_auc_score(
            truth, probabilities[:, 1] if classes == 2 else probabilities, multi_class="ovr"
        )
        # Calibration keeps the order of two classes. Of three, it can change that against the other two together.
        assert mean_auc(trial.logits, truth) == pytest.approx(expected, abs=2e-3 if classes == 2 else 0.03)
        assert expected > 0.75


def test_auto_finds_the_classifier_that_a_ring_needs():
    random = np.random.default_rng(0)
    labels = np.arange(100) % 2
    features = random.normal(size=(100, 3)) * (1 + 4 * labels[:, None])
    assert RankedClassifier("auto", "auto").fit(features, labels).classifier_ == "qda"


@pytest.mark.parametrize("classifier", [*CLASSIFIERS, "auto"])
def test_a_class_of_one_fits_and_skops_restores_it(classifier):
    features, _ = cohort(size=6)
    model = RankedClassifier("auto", classifier).fit(features, ["high", "low", "low", "low", "mid", "mid"])
    restored = skops.io.loads(skops.io.dumps(model), trusted=[RankedClassifier])
    assert np.isfinite(model.predict_proba(features)).all()
    assert np.array_equal(restored.predict_proba(features), model.predict_proba(features))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_it_keeps_scikit_learns_contract():
    assert {check["status"] for check in check_estimator(RankedClassifier())} <= {"passed", "skipped"}


@pytest.mark.parametrize("settings", [{"ranker": "anova"}, {"classifier": "forest"}, {"top": 0}])
def test_wrong_settings_are_named(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        RankedClassifier(**settings).fit(*cohort())

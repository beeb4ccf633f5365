"""A model of a table's rows: built from its YAML, fitted, and saved as skops and JSON, never a pickle."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, BadZipFile

import numpy as np
import pandas as pd
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor

from lobule.cohort.identifiers import match_key
from lobule.errors import UserError, listed, refuse_newer
from lobule.evaluation.survival import Baseline
from lobule.files import atomic_write, write_json
from lobule.tables import column_name

FORMAT_VERSION = 3
CARD, ESTIMATOR, CLINICAL = "tabular.json", "estimator.skops", "clinical"
# In the folder too if some of its features are scores of bags. See `lobule.inference.bag_model`.
BAGS, SLIDE_SCORE = "bags.json", "slide_score_"
# Beyond these, skops itself trusts NumPy's arrays and scikit-learn's estimators.
TRUSTED_TYPES = (
    *("lobule.tabular.ranked.RankedClassifier", "lobule.tabular.cox.RidgeCox"),
    *("numpy.dtype", "sklearn.tree._tree.Tree"),
)


def build_estimator(description: Mapping[str, Any], seed: int) -> Any:
    """Descriptions may nest, as a pipeline's steps do. Only the user's settings come here, never a saved model's."""
    target = description.get("_target_")
    try:
        estimator = instantiate(dict(description), _convert_="all")
    except InstantiationException as error:
        raise UserError(
            f"model.network: can't build {target} ({error.__cause__ or error}). Check its name and settings."
        ) from error
    needed = (
        "predict_proba" if isinstance(estimator, BaseEstimator) and is_classifier(estimator) else "predict"
    )
    if not (isinstance(estimator, BaseEstimator) and hasattr(estimator, needed)):
        raise UserError(f"model.network._target_: {target} is not a scikit-learn estimator with {needed}.")
    seeded = [name for name in estimator.get_params() if name.rpartition("__")[2] == "random_state"]
    return estimator.set_params(**dict.fromkeys(seeded, seed))


def predicts_classes(description: Mapping[str, Any], has_event: bool) -> bool:
    """Whether this estimator is a classifier. One that doesn't fit the presence or absence of `event` is refused."""
    estimator = build_estimator(description, 0)
    if has_event != (is_classifier(estimator) or is_regressor(estimator)):
        return is_classifier(estimator)
    if has_event:
        raise UserError(
            "event: this model can't learn a time to an event. Take model=cox, or model=abmil for bags."
        )
    raise UserError(
        "This model learns a time to an event. Give the times as target=COLUMN, and event=COLUMN."
    )


@dataclass(frozen=True)
class TabularCard:
    """What a saved tabular model says of itself.

    Attributes:
        classes: Empty if the target is a number or a time.
        seen: Fingerprints of the `patients` (cohort and id) and `images` (content) that shaped it.
        categories: The values of each feature that is text.
        event: For a time, the column of events.
        horizon: For a time, that by which the probability of the event is given.
        baseline: For a time, the fields of the `Baseline` of its training patients.
        thresholds: The classes' operating points, as `threshold_CLASS`, if validation patients chose any.
    """

    name: str
    target: str
    features: list[str]
    classes: list[str]
    seen: dict[str, list[str]] = field(default_factory=dict)
    categories: dict[str, list[str]] = field(default_factory=dict)
    event: str | None = None
    horizon: float | None = None
    baseline: dict[str, Any] | None = None
    thresholds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class TabularModel:
    """A fitted estimator with its card. A classifier's classes are positions in `card.classes`, and may be only some.

    Attributes:
        clinical: A linear model of the covariates alone, against which this one's gain is measured.
    """

    card: TabularCard
    estimator: Any
    clinical: "TabularModel | None" = None

    @classmethod
    def fit(cls, card: TabularCard, estimator: Any, frame: pd.DataFrame, truth: np.ndarray) -> "TabularModel":
        """`truth` has each row's class position or number, or its time and event."""
        return cls.fit_matrix(card, estimator, feature_matrix(frame, card), truth)

    @classmethod
    def fit_matrix(
        cls, card: TabularCard, estimator: Any, values: np.ndarray, truth: np.ndarray
    ) -> "TabularModel":
        """As `fit`, from the rows of a `feature_matrix`."""
        try:
            fitted = clone(estimator).fit(values, truth)
        except ValueError as error:
            raise UserError(
                f"{card.name} can't be fitted: {str(error).splitlines()[0]} Check `model.network` and `features`."
            ) from error
        if card.event:
            card = replace(
                card, baseline=vars(Baseline.fit(truth[:, 0], truth[:, 1], fitted.predict(values)))
            )
        return cls(card, fitted)

    def outputs(self, values: np.ndarray) -> np.ndarray:
        """For each row of a `feature_matrix`: the classes' probabilities, the number, or the risk and `p_event`."""
        card = self.card
        result = np.zeros((len(values), len(card.classes) or (2 if card.event else 1)))
        if not len(values):
            return result
        if card.classes:
            result[:, self.estimator.classes_] = self.estimator.predict_proba(values)
        elif card.baseline and card.horizon:
            baseline, risk = Baseline(**card.baseline), self.estimator.predict(values)
            result[:, 0], result[:, 1] = risk - baseline.centre, baseline.probability(risk, card.horizon)
        else:
            result[:, 0] = self.estimator.predict(values)
        return result

    def probabilities(self, frame: pd.DataFrame) -> np.ndarray:
        """A classifier's, as (rows, classes)."""
        return self.outputs(feature_matrix(frame, self.card))

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The `predicted_columns` for each row."""
        return predict_together([self], [frame])

    def at_horizon(self, horizon: float) -> "TabularModel":
        """The same model of a time, giving its probabilities for another horizon."""
        clinical = self.clinical and self.clinical.at_horizon(horizon)
        return TabularModel(replace(self.card, horizon=horizon), self.estimator, clinical)

    def save(self, folder: Path) -> None:
        with atomic_write(folder) as aside:
            self.write(aside)

    def write(self, folder: Path) -> None:
        """Write its files into a folder that is not yet in place."""
        from lobule.tabular.storage import dump

        write_json(folder / CARD, {"version": FORMAT_VERSION} | asdict(self.card))
        dump(self.estimator, folder / ESTIMATOR, compression=ZIP_DEFLATED)
        if self.clinical:
            self.clinical.write(folder / CLINICAL)


def predict_together(models: Sequence[TabularModel], frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """The mean prediction of one run's models, each from its own frame of the same rows.

    The predictions of their clinical models follow, in columns that start with `clinical_`.
    """
    each = [
        model.outputs(feature_matrix(frame, model.card)) for model, frame in zip(models, frames, strict=True)
    ]
    result = predicted_columns(models[0].card, np.mean(each, axis=0)).set_index(frames[0].index)
    result = result.assign(**pd.DataFrame([model.card.thresholds for model in models]).mean().to_dict())
    if clinical := [model.clinical for model in models if model.clinical]:
        return result.join(predict_together(clinical, frames).add_prefix(f"{CLINICAL}_"))
    return result


def predicted_columns(card: TabularCard, outputs: np.ndarray) -> pd.DataFrame:
    """A model's outputs as users get them.

    A class has `predicted` and `p_CLASS`, and a number `predicted`. A time has `risk`, which is the log hazard relative
    to the median training patient's, `p_event`, and the `risk_group` above or below that patient.
    """
    if card.event:
        group = np.where(outputs[:, 0] > 0, "high", "low")
        return pd.DataFrame({"risk": outputs[:, 0], "p_event": outputs[:, 1], "risk_group": group})
    if not card.classes:
        return pd.DataFrame({"predicted": outputs[:, 0]})
    result = pd.DataFrame(outputs, columns=probability_columns(card.classes))
    result.insert(0, "predicted", np.array(card.classes)[outputs.argmax(axis=1)])
    return result


def probability_columns(classes: Sequence[str]) -> list[str]:
    """`p_CLASS` for each class. They are numbered too if two would be the same, as for `1-2` and `1.2`."""
    names = [column_name(f"p_{name}") for name in classes]
    return names if len(set(names)) == len(names) else [f"{name}_{n}" for n, name in enumerate(names, 1)]


def load_tabular(path: str | Path, trusted: Sequence[str] = ()) -> TabularModel:
    """Load one fold's model. `trusted` names the types of your own classes that it may hold."""
    from lobule.tabular.storage import UntrustedTypesFoundException, load

    folder = Path(path)
    if not (folder / CARD).is_file():
        inside = sorted(card.parent for card in folder.glob(f"models/*/{CARD}"))
        raise UserError(
            f"{folder} holds no {CARD}. Give a tabular model's folder: {listed(inside) or 'RUN/models/fold_0'}."
        )
    try:
        stored = json.loads((folder / CARD).read_bytes())
        refuse_newer(folder, stored.pop("version"), FORMAT_VERSION)
        clinical = load_tabular(folder / CLINICAL) if (folder / CLINICAL).is_dir() else None
        return TabularModel(
            TabularCard(**stored), load(folder / ESTIMATOR, [*TRUSTED_TYPES, *trusted]), clinical
        )
    except UntrustedTypesFoundException as error:
        raise UserError(
            f"{folder / ESTIMATOR}: {error} If you know them to be safe, name them: load_tabular(path, trusted=[...])."
        ) from error
    except (ValueError, KeyError, TypeError, OSError, BadZipFile) as error:
        raise UserError(f"The model in {folder} is damaged ({error}). Copy it again from its run.") from error


def feature_matrix(frame: pd.DataFrame, card: TabularCard) -> np.ndarray:
    """A model's features as numbers. Columns are found by name, in any order and however a spreadsheet spells them."""
    columns = {column_name(str(name)): name for name in frame.columns}
    if missing := [name for name in card.features if name not in columns]:
        raise UserError(
            f"The table lacks {listed(missing)}, which the model was trained on. Add each column."
        )
    try:
        measured = [columns[name] for name in card.features if name not in card.categories]
        numbers = frame[measured].to_numpy(float, na_value=np.nan)
    except ValueError as error:
        raise UserError(
            f"The model's features must be numbers ({error}). Leave a missing one blank."
        ) from error
    indicators = [
        _indicators(frame[columns[name]], card.categories[name])
        for name in card.features
        if name in card.categories
    ]
    return np.hstack([numbers, *indicators])


def _indicators(cells: pd.Series, values: list[str]) -> np.ndarray:
    """A column of 0 and 1 for each value, or just for the second of two. A blank is missing in all of them."""
    known = cells.notna().to_numpy()
    places = pd.Index(map(match_key, values)).get_indexer([match_key(str(cell)) for cell in cells])
    if len(strange := cells[known & (places < 0)]):
        raise UserError(
            f"The column {cells.name} has {listed(map(repr, strange.unique()))}, which the model has not met. "
            f"Spell it as one of {listed(values, 20)}, or leave it blank."
        )
    indicators = np.where(known[:, None], places[:, None] == np.arange(len(values)), np.nan)
    return indicators[:, 1:] if len(values) == 2 else indicators

"""A classifier of rows: built from its YAML, fitted, and saved as skops and JSON, never a pickle."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, BadZipFile

import numpy as np
import pandas as pd
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from sklearn.base import BaseEstimator, clone

from lobule.errors import UserError, listed, refuse_newer
from lobule.files import atomic_write, write_json
from lobule.tables import column_name

# The scikit-learn classifier that a model's YAML describes.


def build_estimator(description: Mapping[str, Any], seed: int) -> Any:
    """Descriptions may nest, as a pipeline's steps do. Only the user's settings come here, never a saved model's."""
    target = description.get("_target_")
    try:
        estimator = instantiate(dict(description), _convert_="all")
    except InstantiationException as error:
        raise UserError(
            f"model.network: can't build {target} ({error.__cause__ or error}). Check its name and settings."
        ) from error
    if not (isinstance(estimator, BaseEstimator) and hasattr(estimator, "predict_proba")):
        raise UserError(
            f"model.network._target_: {target} is not a scikit-learn classifier with predict_proba."
        )
    seeded = [name for name in estimator.get_params() if name.rpartition("__")[2] == "random_state"]
    return estimator.set_params(**dict.fromkeys(seeded, seed))


# A fitted classifier with all that is needed to use it. On disk: skops and JSON, never a pickle.

FORMAT_VERSION = 2
CARD, ESTIMATOR = "tabular.json", "estimator.skops"
# Beyond these, skops itself trusts NumPy's arrays and scikit-learn's estimators.
TRUSTED_TYPES = ("lobule.tabular.ranked.RankedClassifier", "numpy.dtype", "sklearn.tree._tree.Tree")


@dataclass(frozen=True)
class TabularCard:
    """What a saved tabular model says of itself: its target, features, classes, and whom it has seen."""

    name: str
    target: str
    features: list[str]
    classes: list[str]
    seen: dict[str, list[str]] = field(default_factory=dict)
    """Fingerprints of the `patients` (cohort and id) and `images` (content) that shaped it."""


@dataclass(frozen=True)
class TabularModel:
    """The estimator's classes are positions in `card.classes`; it may have met only some."""

    card: TabularCard
    estimator: Any

    @classmethod
    def fit(
        cls, card: TabularCard, estimator: Any, frame: pd.DataFrame, labels: np.ndarray
    ) -> "TabularModel":
        try:
            return cls(card, clone(estimator).fit(_values(frame, card.features), labels))
        except ValueError as error:
            raise UserError(
                f"{card.name} can't be fitted: {str(error).splitlines()[0]} Check `model.network` and `features`."
            ) from error

    def probabilities(self, frame: pd.DataFrame) -> np.ndarray:
        values, result = _values(frame, self.card.features), np.zeros((len(frame), len(self.card.classes)))
        if len(frame):
            result[:, self.estimator.classes_] = self.estimator.predict_proba(values)
        return result

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        """For each row, the likeliest class as `predicted`, and `p_CLASS` for every class."""
        return predict_together([self], frame)

    def save(self, folder: Path) -> None:
        from lobule.tabular.storage import dump

        with atomic_write(folder) as aside:
            write_json(aside / CARD, {"version": FORMAT_VERSION} | asdict(self.card))
            dump(self.estimator, aside / ESTIMATOR, compression=ZIP_DEFLATED)


def predict_together(models: Sequence[TabularModel], frame: pd.DataFrame) -> pd.DataFrame:
    """As `TabularModel.predict`, by the mean probabilities of one run's models."""
    probabilities = np.mean([model.probabilities(frame) for model in models], axis=0)
    classes = models[0].card.classes
    result = pd.DataFrame(probabilities, frame.index, [column_name(f"p_{name}") for name in classes])
    result.insert(0, "predicted", np.array(classes)[probabilities.argmax(axis=1)])
    return result


def load_tabular(path: str | Path, trusted: Sequence[str] = ()) -> TabularModel:
    """Load one fold's model. `trusted` names the types of your own classes that it may hold."""
    from lobule.tabular.storage import UntrustedTypesFoundException, load

    folder = Path(path)
    if not (folder / CARD).is_file():
        inside = sorted(card.parent for card in folder.glob(f"**/{CARD}"))
        raise UserError(
            f"{folder} holds no {CARD}. Give a tabular model's folder: {listed(inside) or 'RUN/models/fold_0'}."
        )
    try:
        stored = json.loads((folder / CARD).read_bytes())
        refuse_newer(folder, stored.pop("version"), FORMAT_VERSION)
        return TabularModel(TabularCard(**stored), load(folder / ESTIMATOR, [*TRUSTED_TYPES, *trusted]))
    except UntrustedTypesFoundException as error:
        raise UserError(
            f"{folder / ESTIMATOR}: {error} If you know them to be safe, name them: load_tabular(path, trusted=[...])."
        ) from error
    except (ValueError, KeyError, TypeError, OSError, BadZipFile) as error:
        raise UserError(f"The model in {folder} is damaged ({error}). Copy it again from its run.") from error


def _values(frame: pd.DataFrame, features: list[str]) -> np.ndarray:
    """Columns are found by name, in any order and however a spreadsheet spells them."""
    columns = {column_name(str(name)): name for name in frame.columns}
    if missing := [name for name in features if name not in columns]:
        raise UserError(
            f"The table lacks {listed(missing)}, which the model was trained on. Add each column."
        )
    try:
        return frame[[columns[name] for name in features]].to_numpy(float, na_value=np.nan)
    except ValueError as error:
        raise UserError(
            f"The model's features must be numbers ({error}). Leave a missing one blank."
        ) from error

"""The scikit-learn classifier that a model's YAML describes."""

from collections.abc import Mapping
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from sklearn.base import BaseEstimator

from lobule.errors import UserError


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

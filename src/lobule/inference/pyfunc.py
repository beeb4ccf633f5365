"""Saved models as MLflow's generic Python models."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from lobule.files import write_text
from lobule.inference.card import CARD, WEIGHTS


class Served:
    """A saved model behind MLflow's `predict`."""

    def __init__(self, path: str) -> None:
        from lobule.inference.model import load_model

        self.model = load_model(path)

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """An image, or a dictionary of `Model.predict`'s arguments. Geometry comes back as WKT."""
        given = model_input if isinstance(model_input, dict) else {"image": model_input}
        found = self.model.predict(**given)
        return found.assign(geometry=found["geometry"].map(str)) if "geometry" in found else found


@contextmanager
def tracked_model(folder: Path) -> Iterator[Path]:
    """A copy of a saved model that `mlflow.pyfunc.load_model` takes too. A tabular model is given as it is."""
    from mlflow import models, pyfunc

    if not (folder / CARD).exists():
        yield folder
        return
    with TemporaryDirectory() as copy:
        for name in (CARD, WEIGHTS):
            shutil.copy(folder / name, copy)
        description = models.Model()
        pyfunc.add_to_model(description, loader_module=__name__)
        description.save(Path(copy, "MLmodel"))
        write_text(Path(copy, "requirements.txt"), f"lobule=={version('lobule')}\n")
        yield Path(copy)


def _load_pyfunc(path: str) -> Served:
    """MLflow calls this by name."""
    return Served(path)

"""Saved models as MLflow's generic Python models."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow import models, pyfunc

from lobule.files import write_text
from lobule.inference.model import load_model


class Served:
    def __init__(self, path: str) -> None:
        self.model = load_model(path)

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """An image, or a dictionary of `Model.predict`'s arguments. Geometry comes back as WKT."""
        given = model_input if isinstance(model_input, dict) else {"image": model_input}
        found = self.model.predict(**given)
        return found.assign(geometry=found["geometry"].map(str)) if "geometry" in found else found


def describe_for_mlflow(folder: Path) -> None:
    description = models.Model()
    pyfunc.add_to_model(description, loader_module=__name__)
    description.save(folder / "MLmodel")
    write_text(folder / "requirements.txt", f"lobule=={version('lobule')}\n")


def _load_pyfunc(path: str) -> Served:
    """MLflow calls this by name."""
    return Served(path)

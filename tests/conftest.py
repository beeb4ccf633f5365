import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from lobule.tracking import runs

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")

# One core keeps folds and MLflow in the test's own process, where it can watch them. Some tests ask for more.
os.environ["OMP_NUM_THREADS"] = "1"

REPOSITORY = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("LOBULE_TEST_DATA", REPOSITORY.parent / "shared" / "data")).resolve()
    if not folder.is_dir():
        pytest.skip(f"no public data at {folder}; set LOBULE_TEST_DATA")
    return folder


@pytest.fixture(scope="session", autouse=True)
def _mlflow_tables_are_made_once(tmp_path_factory):
    """Making them takes seconds, so each new study copies them. Tests that start processes still make their own."""
    template, open_experiment = tmp_path_factory.mktemp("tables") / "mlflow.db", runs.open_experiment

    def copying(root, name):
        if not (root / "mlflow.db").exists() and not os.environ.get("MLFLOW_TRACKING_URI"):
            if not template.exists():
                from mlflow import MlflowClient

                MlflowClient(f"sqlite:///{template}").search_experiments()
            shutil.copy(template, root)
        return open_experiment(root, name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs, "open_experiment", copying)
        yield


@pytest.fixture
def study(tmp_path, monkeypatch):
    """An empty working folder, which Lobule takes as the study."""
    monkeypatch.chdir(tmp_path)
    for variable in ("DVC_ROOT", "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(variable, raising=False)
    return tmp_path

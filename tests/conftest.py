import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")

# One core keeps folds and MLflow in the test's own process, where it can watch them. Some tests ask for more.
os.environ["OMP_NUM_THREADS"] = "1"

# Each full search for garbage visits the million objects of PyTorch and MLflow, so make those searches rare.
gc.set_threshold(50_000)

REPOSITORY = Path(__file__).parents[1]
SLOWEST = ("tests/adoption/", "tests/gpu/", "tests/training/", "tests/test_outputs.py")


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no worker is left to finish one alone."""
    items.sort(key=lambda item: not item.nodeid.startswith(SLOWEST))


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("LOBULE_TEST_DATA", REPOSITORY.parent / "shared" / "data")).resolve()
    if not folder.is_dir():
        pytest.skip(f"no public data at {folder}; set LOBULE_TEST_DATA")
    return folder


@pytest.fixture(scope="session", autouse=True)
def _own_user_folders(tmp_path_factory):
    """Lobule notes each study in the user's state folder, which tests must neither read nor fill."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def _no_other_tests_study_is_known(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture
def study(tmp_path, monkeypatch):
    """An empty working folder, which Lobule takes as the study."""
    monkeypatch.chdir(tmp_path)
    for variable in ("DVC_ROOT", "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(variable, raising=False)
    return tmp_path

"""Every command as a function: `lobule.api.train(model="unet", cohort="cohort.csv", steps=500)`.

Keywords are the command's settings. Nested ones are dictionaries, as in `augment={"stain": 0}`, or overrides
given first, as in `train("model.network.width=16")`.
"""

from pathlib import Path
from typing import Any

from lobule.cli.main import run_job
from lobule.cli.overrides import override_for
from lobule.cli.planning import plan_jobs
from lobule.settings_text import flattened


def _run(name: str, overrides: tuple[str, ...], settings: dict[str, Any]) -> Any:
    given = [*overrides, *(override_for(*item) for item in flattened(settings).items())]
    (job,) = plan_jobs(name, given)
    return run_job(job)


def init(*overrides: str, **settings: Any) -> Path:
    """Start a study, or add published `studies` to one, and return its folder."""
    return _run("init", overrides, settings)


def import_cohort(*overrides: str, **settings: Any) -> Path:
    """Write a manifest for a folder of images, as `lobule import` does, and return it."""
    return _run("import", overrides, settings)


def check(*overrides: str, **settings: Any) -> Path:
    """Check a cohort, and return the folder of the findings. Errors raise `UserError` once those are written."""
    return _run("check", overrides, settings)


def convert(*overrides: str, **settings: Any) -> Path:
    """Convert annotations, and return the GeoJSON file."""
    return _run("convert", overrides, settings)


def split(*overrides: str, **settings: Any) -> Path:
    """Assign patients to folds, and return `splits.csv`."""
    return _run("split", overrides, settings)


def tiles(*overrides: str, **settings: Any) -> dict[str, Path]:
    """Bring the tiles up to date, and return each patient's file."""
    return _run("tiles", overrides, settings)


def embed(*overrides: str, **settings: Any) -> Path:
    """Turn each slide into a bag of patch features, and return the manifest that lists the bags."""
    return _run("embed", overrides, settings)


def train(*overrides: str, **settings: Any) -> Path:
    """Cross-validate a model, and return the run's folder."""
    return _run("train", overrides, settings)


def tune(*overrides: str, **settings: Any) -> Path:
    """Search for settings, and return the folder of `best.yaml`; with `nested=True`, that of the run."""
    return _run("tune", overrides, settings)


def predict(*overrides: str, **settings: Any) -> Path:
    """Apply a run, or a chain of runs, to slides, and return the manifest of the predictions."""
    return _run("predict", overrides, settings)


def propose(*overrides: str, **settings: Any) -> Path:
    """Choose the regions most worth correcting, and return the folder of their files for QuPath."""
    return _run("propose", overrides, settings)


def merge(*overrides: str, **settings: Any) -> Path:
    """Add the reviewed regions of a proposal to its cohort, and return the merged manifest."""
    return _run("merge", overrides, settings)


def export(*overrides: str, **settings: Any) -> Path:
    """Write a bundle of a run's models, and return its model.onnx; or its folder, for a model with no ONNX form."""
    return _run("export", overrides, settings)


def compare(*overrides: str, **settings: Any) -> Path:
    """Compare runs patient by patient, and return the folder of the results."""
    return _run("compare", overrides, settings)


def evaluate(*overrides: str, **settings: Any) -> Path:
    """Score predictions, and return the folder of the results."""
    return _run("evaluate", overrides, settings)


def analyse(*overrides: str, **settings: Any) -> Path:
    """Run an analysis, and return the folder of the results."""
    return _run("analyse", overrides, settings)


def view(*overrides: str, **settings: Any) -> None:
    """Show slides and results in a browser, until interrupted."""
    _run("view", overrides, settings)

"""Which manifest a command works on."""

from pathlib import Path

from lobule.errors import UserError
from lobule.settings import Settings
from lobule.study import study_root

DEMO = "demo"


def chosen_manifest(settings: Settings) -> Path:
    if settings.cohort:
        return Path(settings.cohort)
    manifest, name = study_root() / str(settings.data.manifest), settings.data.name
    if name == DEMO:
        ensure_demo(manifest.parent, manifest.stem)
    if not manifest.exists():
        raise UserError(
            f"data={name} expects {manifest}. Run `lobule import source={name} path=DIR`, or give `cohort`."
        )
    return manifest


def ensure_demo(folder: Path, name: str = "cohort") -> Path:
    """A demo that is already there is left alone, with any edits."""
    if not (folder / f"{name}.csv").exists():
        from lobule.demo import ensure_manifest

        ensure_manifest(folder, name)
    return folder / f"{name}.csv"

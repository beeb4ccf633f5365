"""DVC reruns a stage only for the folder that it watches, so a cohort's files must all be in there."""

from collections.abc import Mapping
from pathlib import Path

from lobule.cohort.manifest import read_manifest
from lobule.commands.manifest_choice import DEMO, chosen_manifest, ensure_demo
from lobule.errors import UserError, listed
from lobule.settings import Settings
from lobule.study import study_root

MANIFEST_KEYS = ("cohort", "predictions", "ihc", "ck5", "regions", "second_cohort")


def refuse_unwatched(settings: Settings, inputs: Path) -> None:
    _refuse_outside(
        _files_of(chosen_manifest(settings)) | set(map(Path, filter(None, [settings.splits]))), inputs
    )


def prepare_study_files(named: Mapping[str, object], inputs: Path) -> None:
    """A study's stage may also read earlier stages' results, and the demo, whose manifests are drawn when named."""
    demo, files = study_root() / "data" / DEMO, set()
    for key, value in named.items():
        if not isinstance(value, str) or key in ("out", "tiles"):
            continue
        path = Path(value)
        if key in MANIFEST_KEYS and path.resolve().parent == demo.resolve():
            ensure_demo(demo, path.stem)
        if path.is_file():
            files |= _files_of(path) if key in MANIFEST_KEYS else {path}
    _refuse_outside(files, inputs, Path("results"), demo)


def _files_of(manifest: Path) -> set[Path]:
    entries = read_manifest(manifest).entries
    return {manifest, *(path for entry in entries for path in (entry.image, *entry.annotations))}


def _refuse_outside(files: set[Path], inputs: Path, *others: Path) -> None:
    # DVC follows a link to a file but not one to a folder, and so does this.
    watched = [folder.resolve() for folder in (inputs, *others)]
    folders = {path.parent for path in files}
    within = {folder for folder in folders if any(map(folder.resolve().is_relative_to, watched))}
    if outside := sorted(path for path in files if path.parent not in within):
        raise UserError(
            f"DVC watches {inputs}, and would miss a change to {listed(outside, 3)}. In params.yaml, set `inputs` "
            "to a folder that holds the manifest, images and annotations, or link those files into it."
        )

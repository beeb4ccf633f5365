"""Which manifest or table a command works on, and whether DVC would notice a change to it.

The command line imports this module while it checks the settings, so whatever is slow is imported where it is used.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from lobule.errors import UserError, listed
from lobule.settings import EmbedSettings, Launcher, Settings
from lobule.study import study_root

if TYPE_CHECKING:
    import pandas as pd

DEMO = "demo"
# The settings, of any command, that name a manifest.
MANIFEST_KEYS = ("cohort", "predictions", "ihc", "ck5", "regions", "second_cohort")


def chosen_manifest(settings: Settings) -> Path:
    """The manifest that `cohort` names, or else that of the `data` preset. The demo is drawn on first use."""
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
    """The demo's manifest of this name, drawn if it is missing. One that is there is left alone, with any edits."""
    if not (folder / f"{name}.csv").exists():
        from lobule.demo import ensure_manifest

        ensure_manifest(folder, name)
    return folder / f"{name}.csv"


def demo_table(settings: Settings) -> tuple[Path, Path]:
    """Measure the demo's true annotations for a tabular model, and return the table and the demo's manifest.

    The table is of lobules if the target is their `level`, and otherwise of each patient's nuclear features.
    """
    from lobule.console import say
    from lobule.demo import ensure_manifest
    from lobule.tables import write_table

    say("Measuring the synthetic demo's true annotations")
    name, measure = ("lobules", _lobules) if settings.target == "level" else ("patients", _patients)
    write_table(path := study_root() / ".lobule" / "demo_tables" / f"{name}.csv", measure())
    return path, ensure_manifest(study_root() / "data" / "demo", "cohort")


def demo_bags() -> Path:
    """The manifest of the demo's bags, which are made on first use."""
    from lobule.commands import embed

    return embed.run(EmbedSettings(launcher=Launcher()))


def _lobules() -> "pd.DataFrame":
    from lobule.analyses.involution import InvolutionSettings
    from lobule.analyses.involution.run import lobule_table

    return lobule_table(InvolutionSettings(analysis="involution"))


def _patients() -> "pd.DataFrame":
    from lobule.analyses.morphometry import MorphometrySettings
    from lobule.analyses.morphometry.features import survey
    from lobule.analyses.slides import open_cohort

    settings = MorphometrySettings(analysis="morphometry")
    return survey(open_cohort(settings, "truth_nuclei"), settings).features.reset_index()


# DVC reruns a stage only for the folder that it watches, so a cohort's files must all be in there.


def refuse_unwatched(settings: Settings, inputs: Path) -> None:
    """Raise `UserError` if the manifest, a file that it lists or the table of `splits` lies outside `inputs`."""
    own_splits = {Path(settings.splits)} if settings.splits else set()
    _refuse_outside(_files_of(chosen_manifest(settings)) | own_splits, inputs)


def prepare_study_files(named: Mapping[str, object], inputs: Path) -> None:
    """Draw the demo's manifests that a published study's stage names, and refuse files that DVC doesn't watch.

    Args:
        named: The stage's settings that name files.
        inputs: The folder that DVC watches. The stage may also read the demo and earlier stages' results.
    """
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
    from lobule.cohort.manifest import read_manifest

    entries = read_manifest(manifest).entries
    return {
        manifest,
        *(
            path
            for entry in entries
            for path in (*entry.sources, *entry.annotations, *entry.proposed_regions)
        ),
    }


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

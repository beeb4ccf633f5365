"""DVC reruns a stage only for the folder that it watches, so a cohort's files must all be in there."""

from pathlib import Path

from lobule.cohort.manifest import read_manifest
from lobule.commands.manifest_choice import chosen_manifest
from lobule.errors import UserError, listed
from lobule.settings import Settings


def refuse_unwatched(settings: Settings, inputs: Path) -> None:
    cohort = read_manifest(chosen_manifest(settings))
    files = {cohort.path, *(path for entry in cohort.entries for path in (entry.image, *entry.annotations))}
    files |= {Path(settings.splits)} if settings.splits else set()
    # DVC follows a link to a file but not one to a folder, and so does this.
    watched = inputs.resolve()
    if outside := sorted(path for path in files if not path.parent.resolve().is_relative_to(watched)):
        raise UserError(
            f"DVC watches {inputs}, and would miss a change to {listed(outside, 3)}. In params.yaml, set `inputs` "
            "to a folder that holds the manifest, images and annotations, or link those files into it."
        )

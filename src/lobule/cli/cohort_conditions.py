"""The conditions of `lobule.cli.uses` that only the cohort can settle.

Each passes a cohort that can't be read, since the command explains what is wrong with it. Their imports are slow,
and are made only if the user gave one of the few settings that need them.
"""

import math
from typing import Any

from lobule.commands.manifest_choice import chosen_manifest
from lobule.errors import UserError
from lobule.study import study_root


def own_folds_agree(settings: Any) -> bool:
    """Whether `folds` is the number of folds that there will be, or that a nested search draws within them."""
    if getattr(settings, "nested", False) or (settings.table and not settings.cohort):
        return True
    if not (settings.cohort or settings.splits) and settings.data.name == "demo":
        return True
    from lobule.cohort.manifest import scan_manifest
    from lobule.cohort.own_split import TEST, own_split

    try:
        own = own_split(scan_manifest(chosen_manifest(settings))[0], settings.splits)
    except (UserError, OSError):
        return True
    return not own or len(set(own[0].values()) - {TEST}) == settings.folds


def mpp_applies(settings: Any) -> bool:
    """Whether any image states no pixel size, or the one that was given."""
    # Without `cohort`, the manifest is a run's, or one that an analysis chooses.
    if not (settings.cohort or (hasattr(settings, "data") and settings.data.manifest)):
        return True
    from lobule.cohort.manifest import scan_manifest
    from lobule.slides import open_slide
    from lobule.tiles.scale import TOLERANCE

    try:
        entries = scan_manifest(chosen_manifest(settings))[0].entries
        sizes = (entry.mpp or open_slide(entry.image).mpp for entry in entries)
        return not entries or any(
            not size or math.isclose(size, settings.mpp, rel_tol=TOLERANCE) for size in sizes
        )
    except (UserError, OSError):
        return True


def learns_from(settings: Any, kind: str) -> bool:
    """Whether the task takes this kind of label from the cohort. It takes another if the cohort has none."""
    from lobule.cohort.cases import Reading
    from lobule.cohort.inventory import take_inventory
    from lobule.cohort.manifest import scan_manifest
    from lobule.training.preparation import labelled_for

    try:
        manifest = chosen_manifest(settings)
        # The command finds what is read here in the inventory's cache.
        inventory = take_inventory(scan_manifest(manifest)[0], Reading.of(settings), study_root())
        _, task = labelled_for(getattr(settings, "task", settings.model.task), inventory, settings)
    except (UserError, OSError):
        return True
    return task.label_kind == kind or bool(inventory.unreadable) or not inventory.facts

"""Writing an import's files. They replace those of an earlier import, unless the user has edited those."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from lobule.cohort.manifest import Entry, manifest_frame
from lobule.cohort.manifest.paths import ManifestFolder
from lobule.cohort.manifest.slide_ids import slide_ids
from lobule.errors import UserError, listed
from lobule.outputs import Output, claim_folder, staging_folder
from lobule.tables import read_table, write_table

COMMAND = "import"
PROPOSAL = "cohort.new.csv"


def save_import(manifest: Path, entries: Sequence[Entry], tables: Mapping[Path, pd.DataFrame]) -> None:
    """Write the manifest, and the converted annotations that it lists.

    If the manifest was edited, it is left as it is, and the new one is put beside it for the user to copy from.
    """
    folder, earlier = manifest.parent, _earlier_ids(manifest)
    rows = manifest_frame(manifest, _with_slide_ids(entries, manifest, earlier))
    if earlier and {image for _, image in earlier}.isdisjoint(rows["image"]):
        raise UserError(
            f"{manifest} lists none of these images, so it is another cohort's. Set out= to another folder or, "
            "if the images have only moved, rename that manifest."
        )
    with claim_folder(folder, COMMAND), staging_folder(folder, COMMAND) as staged:
        output = Output(folder, COMMAND)
        for file, frame in {**tables, manifest: rows}.items():
            write_table(staged / file.relative_to(folder), frame)
        blocked = output.blocked(staged)
        if edited := [folder / name for name in blocked if name != manifest.name]:
            raise UserError(
                f"The import would change {listed(edited)}, which may hold edits. "
                "Rename those files, or set out= to another folder."
            )
        if blocked:
            (staged / manifest.name).rename(staged / PROPOSAL)
        if blocked and output.blocked(staged):
            remedy = f"Rename or delete {PROPOSAL} beside it, and import again."
        else:
            # The user's own manifest may still list annotations that are no longer imported.
            output.commit(staged, keep_stale=True)
            remedy = (
                f"The new manifest is {folder / PROPOSAL}: copy the rows that you want from it into yours."
            )
    if not blocked:
        return
    raise UserError(
        f"The import would change {manifest}, which may hold your edits, so it was kept. {remedy}"
    )


def _with_slide_ids(
    entries: Sequence[Entry], manifest: Path, earlier: Mapping[tuple[str, str], str]
) -> list[Entry]:
    """A slide keeps the id that it has in the manifest already, since readers' tables refer to it."""
    folder = ManifestFolder(manifest)
    entries = [
        replace(
            entry,
            slide_id=entry.slide_id or earlier.get((entry.patient_id, folder.lasting_cell(entry.image)), ""),
        )
        for entry in entries
    ]
    return [
        replace(entry, slide_id=name) for entry, name in zip(entries, slide_ids(entries, folder), strict=True)
    ]


def _earlier_ids(manifest: Path) -> dict[tuple[str, str], str]:
    """The slide ids in the manifest that is there already, by patient and image."""
    try:
        frame = read_table(manifest, ("patient_id", "slide_id", "image")).frame
    except UserError:  # there is none, or the user has made it into something else
        return {}
    frame = frame.drop_duplicates(["patient_id", "image"], keep=False)
    return {
        (patient, image): name
        for patient, image, name in frame[["patient_id", "image", "slide_id"]].to_numpy()
    }

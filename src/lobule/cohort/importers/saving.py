"""Writing an import's files. They replace those of an earlier import, unless the user has edited those."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
import xxhash

from lobule.cohort.manifest import Entry, manifest_frame
from lobule.cohort.manifest.paths import ManifestFolder
from lobule.cohort.manifest.slide_ids import slide_ids
from lobule.errors import UserError, listed, refuse_newer
from lobule.files import write_json, written_aside
from lobule.tables import read_table, table_text

FORMAT_VERSION = 1
RECORD = ".imported.json"
PROPOSAL = "cohort.new.csv"


def save_import(manifest: Path, entries: Sequence[Entry], tables: Mapping[Path, pd.DataFrame]) -> None:
    """Write the manifest, and the converted annotations that it lists.

    If the manifest was edited, it is left as it is, and the new one is put beside it for the user to copy from.
    """
    written, earlier = _Written(manifest.parent), _earlier_ids(manifest)
    contents = {file: table_text(frame).encode() for file, frame in tables.items()}
    rows = manifest_frame(manifest, _with_slide_ids(entries, manifest, earlier))
    text = table_text(rows).encode()
    if earlier and {image for _, image in earlier}.isdisjoint(rows["image"]):
        raise UserError(
            f"{manifest} lists none of these images, so it is another cohort's. Set out= to another folder or, "
            "if the images have only moved, rename that manifest."
        )
    if edited := sorted(file for file in contents if not written.may_write(file, contents[file])):
        raise UserError(
            f"The import would change {listed(edited)}, which may hold edits. "
            "Rename those files, or set out= to another folder."
        )
    if written.may_write(manifest, text):
        written.write({**contents, manifest: text})
        return
    proposal, remedy = (
        manifest.with_name(PROPOSAL),
        f"Rename or delete {PROPOSAL} beside it, and import again.",
    )
    if written.may_write(proposal, text):
        written.write({**contents, proposal: text})
        remedy = f"The new manifest is {proposal}: copy the rows that you want from it into yours."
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


class _Written:
    """The files that imports wrote in a folder, each with a digest of what was written."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.digests = folder, {}
        try:
            stored = json.loads((folder / RECORD).read_bytes())
            refuse_newer(folder / RECORD, stored["version"], FORMAT_VERSION)
            self.digests = dict(stored["files"])
        except (OSError, ValueError, KeyError, TypeError):
            pass  # then every file counts as the user's

    def may_write(self, file: Path, content: bytes) -> bool:
        """Whether nothing of the user's would be lost."""
        if not file.exists():
            return True
        present = file.read_bytes()
        return present == content or xxhash.xxh3_128_hexdigest(present) == self.digests.get(self._name(file))

    def write(self, contents: Mapping[Path, bytes]) -> None:
        for file, content in contents.items():
            if not file.exists() or file.read_bytes() != content:
                with written_aside(file) as aside:
                    aside.write_bytes(content)
            self.digests[self._name(file)] = xxhash.xxh3_128_hexdigest(content)
        write_json(self.folder / RECORD, {"version": FORMAT_VERSION, "files": self.digests})

    def _name(self, file: Path) -> str:
        return file.relative_to(self.folder).as_posix()

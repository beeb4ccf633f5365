"""Running an importer over a folder, and writing its manifest."""

import importlib
import os
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from lobule.cohort.identifiers import match_key
from lobule.cohort.importers import layouts
from lobule.cohort.importers.published import apply_folder_sides
from lobule.cohort.importers.source import Found, Request
from lobule.cohort.importers.updating import updated_manifest
from lobule.cohort.manifest import Entry, manifest_frame
from lobule.cohort.manifest.entries import ManifestFolder, slide_ids
from lobule.errors import UserError, listed
from lobule.outputs import Output, claim_folder, kept_manifest_note, staging_folder
from lobule.tables import read_table, write_table

COMMAND = "import"
# The manifest as the last import found it, by which the user's edits are told from changes in the folder.
AS_IMPORTED = ".imported.csv"


@dataclass(frozen=True)
class Imported:
    """The result of an import: the manifest's path, and notes for the user."""

    manifest: Path
    notes: list[str]


def sources() -> list[str]:
    """The names that `source=` accepts, one for each module in `layouts`."""
    return sorted(module.name for module in pkgutil.iter_modules(layouts.__path__))


def import_cohort(
    source: str,
    path: Path,
    out: Path,
    *,
    pattern: str | None = None,
    annotations: Path | None = None,
    mpp: float | None = None,
) -> Imported:
    """Write `out/cohort.csv` for the images under `path`, which stay where they are.

    Args:
        source: The folder's layout, as one of `sources()`.
        pattern: For `source=folder`, where the patient is in an image's path.
        annotations: For `source=folder`, the folder of annotation files, if they lie apart from the images.
        mpp: The microns per pixel of every image, in place of what the files or the source say.
    """
    if source not in sources():
        raise UserError(f"There is no source {source!r}. Choose from: {listed(sources())}.")
    layout = importlib.import_module(f"{layouts.__name__}.{source}")
    for name, value in (("pattern", pattern), ("annotations", annotations)):
        if value is not None and name not in getattr(layout, "SETTINGS", ()):
            raise UserError(f"source={source} takes no {name}=. Leave it out, or use source=folder.")
    out = _absolute(out)
    request = Request(_input(path, out), out, pattern, _input(annotations, out) if annotations else None)
    found: Found = layout.find(request)
    manifest = out / "cohort.csv"
    _refuse_unwritable_names(found)
    apply_folder_sides(found, request)
    entries = [replace(entry, mpp=mpp) for entry in found.entries] if mpp else found.entries
    try:
        changes = _save_import(manifest, entries, found.tables)
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror}. Set out= to another folder.") from None
    return Imported(manifest, [_summary(found), *found.notes, *changes])


def _absolute(path: Path) -> Path:
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def _input(folder: Path, out: Path) -> Path:
    folder = _absolute(folder)
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the folder that holds the files, unpacked.")
    if out.resolve().is_relative_to(folder.resolve()):
        raise UserError(f"{out} lies within {folder}, which an import never changes. Set out= to elsewhere.")
    return folder


def _refuse_unwritable_names(found: Found) -> None:
    files = (str(file) for entry in found.entries for file in (entry.image, *entry.annotations))
    if garbled := [ascii(name) for name in files if name.encode(errors="replace").decode() != name]:
        raise UserError(
            f"These file names are not UTF-8, so no manifest can list them: {listed(garbled)}. Rename them."
        )


def _summary(found: Found) -> str:
    patients = {match_key(entry.patient_id): entry.patient_id for entry in found.entries}
    annotated = sum(bool(entry.annotations or entry.label) for entry in found.entries)
    return (
        f"Images: {len(found.entries):,}. With annotations or a label: {annotated:,}. "
        f"Patients: {len(patients):,} ({listed(sorted(patients.values()), most=5)})."
    )


def _save_import(manifest: Path, entries: Sequence[Entry], tables: Mapping[Path, pd.DataFrame]) -> list[str]:
    """Write or update the manifest, with the converted annotations that it lists. Returns notes on what changed."""
    folder, before = manifest.parent, manifest.with_name(AS_IMPORTED)
    earlier = _earlier_ids(before) | _earlier_ids(manifest)
    rows = manifest_frame(manifest, _with_slide_ids(entries, manifest, earlier))
    with claim_folder(folder, COMMAND), staging_folder(folder, COMMAND) as staged:
        output, notes = Output(folder, COMMAND), list[str]()
        for file, frame in {**tables, before: rows}.items():
            write_table(staged / file.relative_to(folder), frame)
        if edited := [folder / name for name in output.blocked(staged)]:
            raise UserError(
                f"The import would change {listed(edited)}, which may hold edits. "
                "Rename those files, or set out= to another folder."
            )
        if manifest.exists():
            is_own = not before.exists() and not output.users_files([manifest.name])
            rows, notes = updated_manifest(manifest, manifest if is_own else before, staged / AS_IMPORTED)
        if notes or not manifest.exists():
            write_table(staged / manifest.name, rows)
        # The user's own rows may still list annotations that are no longer imported.
        kept = output.commit(staged, keep_stale=True, carries_edits_of=[manifest.name])
    return [*notes, *map(kept_manifest_note, kept)]


def _with_slide_ids(
    entries: Sequence[Entry], manifest: Path, earlier: Mapping[tuple[str, str], str]
) -> list[Entry]:
    """Give every entry a slide id. One that is in the manifest already stays, since readers' tables use it."""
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

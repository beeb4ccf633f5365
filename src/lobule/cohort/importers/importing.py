"""Running a source over a folder."""

import importlib
import os
import pkgutil
from dataclasses import dataclass, replace
from pathlib import Path

from lobule.cohort.identifiers import match_key
from lobule.cohort.importers import layouts
from lobule.cohort.importers.published import apply_folder_sides
from lobule.cohort.importers.saving import save_import
from lobule.cohort.importers.source import Found, Request
from lobule.errors import UserError, listed


@dataclass(frozen=True)
class Imported:
    manifest: Path
    notes: list[str]


def sources() -> list[str]:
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

    `mpp` is the microns per pixel of every image, in place of what the files or the source say.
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
        save_import(manifest, entries, found.tables)
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror}. Set out= to another folder.") from None
    return Imported(manifest, [_summary(found), *found.notes])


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

"""Running a source, and writing what it found without harming what is there."""

import importlib
import os
import pkgutil
from dataclasses import dataclass, replace
from pathlib import Path

from lobule.cohort.identifiers import match_key
from lobule.cohort.importers import layouts
from lobule.cohort.importers.source import Found, Request
from lobule.cohort.manifest import manifest_frame
from lobule.cohort.manifest.paths import ManifestFolder
from lobule.cohort.manifest.slide_ids import slide_ids
from lobule.errors import UserError, listed
from lobule.files import written_aside
from lobule.tables import table_text


@dataclass(frozen=True)
class Imported:
    manifest: Path
    notes: list[str]


def sources() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(layouts.__path__))


def import_cohort(
    source: str, path: Path, out: Path, *, pattern: str | None = None, annotations: Path | None = None
) -> Imported:
    """Write `out/cohort.csv` for the images under `path`, which stay where they are."""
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
    ids = slide_ids(found.entries, ManifestFolder(manifest))
    entries = [replace(entry, slide_id=name) for entry, name in zip(found.entries, ids, strict=True)]
    tables = {**found.tables, manifest: manifest_frame(manifest, entries)}
    _write_new({file: table_text(frame).encode() for file, frame in tables.items()}, out)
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


def _write_new(contents: dict[Path, bytes], out: Path) -> None:
    """Write the files that are missing, in order, unless one that is there would change."""
    try:
        present = {file for file in contents if file.exists()}
        if differing := sorted(file for file in present if file.read_bytes() != contents[file]):
            raise UserError(
                f"The import would change {listed(differing)}, which may hold edits. "
                "Delete or rename what you no longer need, or set out= to another folder."
            )
        for file, content in contents.items():
            if file not in present:
                with written_aside(file) as aside:
                    aside.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror}. Set out= to another folder.") from None


def _summary(found: Found) -> str:
    patients = {match_key(entry.patient_id): entry.patient_id for entry in found.entries}
    annotated = sum(bool(entry.annotations or entry.label) for entry in found.entries)
    return (
        f"Images: {len(found.entries):,}. With annotations or a label: {annotated:,}. "
        f"Patients: {len(patients):,} ({listed(sorted(patients.values()), most=5)})."
    )

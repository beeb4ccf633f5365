"""`lobule merge`: add the reviewed regions of a proposal to its cohort, as a new manifest."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import shapely

from lobule.annotations import Annotations, ClassMap, read_annotations, write_geojson
from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.corrections import (
    RANDOM,
    RECORD,
    UNCERTAIN,
    Proposal,
    as_truth,
    read_proposed,
    reviewed_area,
    reviewed_regions,
    shapes_in,
)
from lobule.cohort.identifiers import file_stem, match_key
from lobule.cohort.ledger import cohort_name
from lobule.cohort.manifest import Entry, manifest_frame, read_manifest
from lobule.cohort.manifest.entries import ManifestFolder
from lobule.commands import propose
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.outputs import Output, claim_folder, kept_manifest_note, staging_folder
from lobule.report.glossary import counted
from lobule.settings import MergeSettings
from lobule.study import study_root
from lobule.tables import write_table

COMMAND, MANIFEST, CORRECTED = "merge", "cohort.csv", "-corrected"
# In level-0 square pixels. Regions that only share an edge may overlap by rounding.
LEAST_OVERLAP = 100

Files = dict[str, dict[str, str]]
"""The files of one round of corrections: for each slide id, that of its random and of its uncertain regions."""


def run(settings: MergeSettings) -> Path:
    """Merge the corrections, and return the manifest that lists them."""
    folder = Path(settings.proposals)
    proposal = Proposal.read(folder)
    cohort = read_manifest(settings.cohort or ManifestFolder(folder / MANIFEST).literal(proposal.cohort))
    name = cohort_name(cohort.path).removesuffix(CORRECTED) + CORRECTED
    out = Path(settings.out or study_root() / "data" / name).absolute()
    this_round, manifest = Output(out, COMMAND, proposal.id), Output(out, COMMAND)
    is_next_round = manifest.path.exists() and (out / MANIFEST).resolve() == cohort.path.resolve()
    if not is_next_round:
        manifest.refuse_users_files([MANIFEST])

    # This round may have been merged before, when less of it was done.
    stale = {(out / name).resolve() for name in this_round.files}
    entries = {entry.slide_id: _without(entry, stale) for entry in cohort.entries}
    for earlier in Output.parts(out, COMMAND):
        if earlier.path != this_round.path and not is_next_round:
            entries = _with_files(entries, out, earlier.record["row"])
    if missing := [slide for slide in proposal.slides if slide not in entries]:
        raise UserError(
            f"{cohort.path} has no slide {listed(missing)}. Give the manifest that has, as `cohort`."
        )
    exported = _exported_files(settings, list(entries.values()), set(proposal.slides))

    with claim_folder(out, COMMAND), staging_folder(out, COMMAND) as staged:
        files, counts = _write_reviewed(folder, proposal, exported, staged)
        if not files:
            raise UserError(
                f"Nothing in {settings.corrections or folder} has been reviewed. In QuPath, correct a region's "
                "shapes or give the region the class ROI, and export all objects as GeoJSON. If you saved the "
                "files elsewhere, give corrections=DIR."
            )
        # Another reviewer's slides, merged earlier from another folder, stay.
        files = (this_round.record.get("row") or {}) | files
        this_round.commit(staged, row=files, keep_stale=True)
        write_table(
            staged / MANIFEST, manifest_frame(out / MANIFEST, _with_files(entries, out, files).values())
        )
        kept = manifest.commit(staged, carries_edits_of=[MANIFEST] if is_next_round else [])
    say(
        f"Merged   {counted(counts[UNCERTAIN], 'uncertain region')}, to train on, and "
        f"{counted(counts[RANDOM], 'random region')}, to score on too. Whatever else the files hold is left out."
    )
    for path in kept:
        say(kept_manifest_note(path))
    say(f"Manifest {out / MANIFEST}")
    return out / MANIFEST


def _write_reviewed(
    folder: Path, proposal: Proposal, exported: Mapping[Entry, Path], staged: Path
) -> tuple[Files, Counter[str]]:
    """Write each slide's reviewed regions with their shapes. Returns the files, and the regions of each purpose."""
    cases = {entry: Case(entry, ReadOptions(masks=proposal.masks)) for entry in exported}
    corrected = {entry: read_annotations(path, cases[entry].slide).shapes for entry, path in exported.items()}
    reviewed = {
        entry: reviewed_regions(read_proposed(folder, entry.slide_id), shapes, proposal.kind)
        for entry, shapes in corrected.items()
    }
    # A class that the reviewer added in one region was looked for in all.
    drawn: set[str] = set()
    for entry, regions in reviewed.items():
        drawn.update(
            shapes_in(corrected[entry], shapely.union_all(regions["geometry"]), proposal.kind)["label"]
        )
    classes = ClassMap.build([*proposal.classes, *sorted(drawn)]).names
    files: Files = {}
    counts = Counter[str]()
    for entry, regions in reviewed.items():
        case = cases[entry]
        known = reviewed_area(case, proposal.kind, classes) or shapely.Polygon()
        is_known = shapely.area(shapely.intersection(regions["geometry"].to_numpy(), known)) > LEAST_OVERLAP
        if is_known.any():
            text = f"{exported[entry]}: {is_known.sum()} regions overlap what the cohort has already, and are left out."
            say(f"Warning  {text}", style="yellow")
        for purpose, own in regions[~is_known].groupby("purpose"):
            name = f"corrections/{file_stem(entry.slide_id)}.{proposal.id}.{purpose}.geojson"
            truth = Annotations(as_truth(own, corrected[entry], proposal.kind, classes), (exported[entry],))
            write_geojson(staged / name, truth, case.slide, all_editable=True)
            files.setdefault(entry.slide_id, {})[str(purpose)] = name
            counts[str(purpose)] += len(own)
    return files, counts


def _exported_files(
    settings: MergeSettings, entries: Sequence[Entry], proposed: set[str]
) -> dict[Entry, Path]:
    """Each proposed slide's file from QuPath, unless it is just as `propose` wrote it."""
    source = Path(settings.corrections or settings.proposals)
    written = Output(Path(settings.proposals), propose.COMMAND)
    if not source.exists():
        raise UserError(f"corrections: there is no {source}. Give the folder of QuPath's exports.")
    untouched = {(written.folder / name).resolve() for name in {*written.files} - {*written.users_files()}}
    found: dict[Entry, Path] = {}
    for path in [source] if source.is_file() else sorted(source.glob("[!.]*")):
        if (
            path.suffix.lower() not in (".geojson", ".json")
            or path.name == RECORD
            or path.resolve() in untouched
        ):
            continue
        for entry in _slides_named(path, entries):
            if entry.slide_id in proposed and found.setdefault(entry, path) != path:
                raise UserError(
                    f"{found[entry]} and {path} are both for slide {entry.slide_id}. Keep one there."
                )
    return found


def _slides_named(path: Path, entries: Sequence[Entry]) -> list[Entry]:
    """One row, or all the cores of a tissue microarray. QuPath may add a series' name, as in `a.ome.tif - Image0`."""
    for name in map(match_key, (path.stem, path.stem.rpartition(" - ")[0])):
        by_id = [entry for entry in entries if match_key(file_stem(entry.slide_id)) == name]
        named = by_id or [e for e in entries if name in (match_key(e.image.name), match_key(e.image.stem))]
        if len({entry.image for entry in named}) == 1:
            return named
    raise UserError(
        f"{path} is not named after one of the cohort's slides ({listed((e.slide_id for e in entries), 5)}). "
        "Rename it to its slide_id, or move it elsewhere."
    )


def _without(entry: Entry, files: set[Path]) -> Entry:
    def others(paths: Iterable[Path]) -> tuple[Path, ...]:
        return tuple(path for path in paths if not files or path.resolve() not in files)

    return replace(
        entry, annotations=others(entry.annotations), proposed_regions=others(entry.proposed_regions)
    )


def _with_files(entries: Mapping[str, Entry], out: Path, files: Files) -> dict[str, Entry]:
    """Random regions join a row's `annotations`, and uncertain ones its `proposed_regions`."""
    changed = dict(entries)
    for slide in files.keys() & entries.keys():
        added = {purpose: (out / name,) for purpose, name in files[slide].items()}
        changed[slide] = replace(
            entries[slide],
            annotations=entries[slide].annotations + added.get(RANDOM, ()),
            proposed_regions=entries[slide].proposed_regions + added.get(UNCERTAIN, ()),
        )
    return changed

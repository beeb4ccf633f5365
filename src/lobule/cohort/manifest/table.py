"""A manifest on disk: what each cell means, where rows contradict each other, and writing one that can move."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from lobule.cohort.identifiers import match_key, one_spelling, read_patient_rows
from lobule.cohort.manifest.entries import Cohort, Entry, ManifestFolder, slide_ids
from lobule.cohort.train_test import find_marks
from lobule.errors import UserError, listed
from lobule.frame import Box
from lobule.tables import Table, is_missing, is_nameless, parse_numbers, write_table

COLUMNS = {
    "patient_id": (),
    "slide_id": (),
    "image": ("images", "image_path", "image_file", "slide_path", "file", "file_name", "file_path", "path"),
    "embeddings": (),
    "annotations": ("annotation", "annotation_file", "annotation_path", "mask", "mask_file", "mask_path"),
    "label": (),
    "site": (),
    "mpp": ("microns_per_pixel", "um_per_pixel"),
    "split": (),
    "region": (),
    "proposed_regions": (),
}
BETWEEN_FILES = re.compile(r"\s*[;|\n]\s*")

_ANNOTATIONS_COLUMN = re.compile(r"annotations|annotations?_?\d+")
_REGION = re.compile(r"[(\[]?\s*" + r"[\s,;]+".join([r"(\d{1,9})(?:\.0+)?"] * 4) + r"\s*[)\]]?")

_PROBLEMS_SHOWN = 20

Clash = tuple[Sequence[Entry], str]

_ALWAYS = ("patient_id", "image", "annotations")


def read_manifest(path: Path | str) -> Cohort:
    """Read a manifest from CSV or xlsx. If any row is wrong, raises an error that lists the problems."""
    cohort, problems = scan_manifest(path)
    if len(problems) > _PROBLEMS_SHOWN:
        more = len(problems) - _PROBLEMS_SHOWN
        problems[_PROBLEMS_SHOWN:] = [f"... and {more:,} more. `lobule check cohort={path}` lists them all."]
    if problems:
        raise UserError("\n".join(problems))
    return cohort


def scan_manifest(path: Path | str) -> tuple[Cohort, list[str]]:
    """The rows that can be used, and every problem with the rest. Raises only if there is no such table."""
    rows = _Rows(Path(path))
    entries = list(rows.entries())
    for entry, slide_id in zip(entries, slide_ids(entries, rows.folder), strict=True):
        # Nobody holds these entries yet, and copying them all would add a third to the time.
        object.__setattr__(entry, "slide_id", slide_id)
    problems = [f"{path}, row {row}: {text}" for row in sorted(rows.problems) for text in rows.problems[row]]
    unusable = set(rows.problems)
    with_patient = [entry for entry in entries if entry.patient_id]
    sound = [entry for entry in entries if entry.row not in unusable]
    for clashing, text in (*_two_sides(with_patient), *_shared_images(sound), *_repeated_ids(sound)):
        problems.append(f"{path}, rows {listed(entry.row for entry in clashing)}: {text}")
        unusable.update(entry.row for entry in clashing)
    if not entries:
        problems.append(f"{path} lists no images. Add a row per image below the header.")
    # One marked row speaks for the whole patient, or their other slides would be trained on.
    sides = {entry.patient_id: entry.split for entry in entries if entry.split}
    usable = (
        entry if entry.split == sides.get(entry.patient_id) else replace(entry, split=sides[entry.patient_id])
        for entry in entries
        if entry.row not in unusable
    )
    return Cohort(Path(rows.folder.folder, Path(path).name), tuple(usable)), problems


def manifest_table(path: Path) -> Table:
    """A manifest's cells as text, under Lobule's names for its columns."""
    # Embeddings will do in place of images. Their column keeps its name, since it comes later in COLUMNS.
    aliases = COLUMNS | {"image": (*COLUMNS["image"], "embeddings")}
    return read_patient_rows(path, required=("image",), aliases=aliases)


def write_manifest(path: Path, entries: Iterable[Entry]) -> None:
    """Write entries as a CSV manifest, whose paths still hold when the study is moved."""
    write_table(path, manifest_frame(path, entries))


def manifest_frame(path: Path, entries: Iterable[Entry]) -> pd.DataFrame:
    """The rows of a manifest at `path`, sorted, without optional columns that nobody uses."""
    folder = ManifestFolder(path)
    records = [_record(entry, folder) for entry in entries]
    records.sort(key=lambda record: (record["patient_id"], record["slide_id"], record["image"]))
    frame = pd.DataFrame(records or {name: [] for name in COLUMNS}, dtype=object)
    unused = [name for name in COLUMNS if name not in _ALWAYS and all(not cell for cell in frame[name])]
    return frame.drop(columns=unused)


def _record(entry: Entry, folder: ManifestFolder) -> dict[str, Any]:
    files = [folder.lasting_cell(path) for path in entry.annotations]
    record = {
        "patient_id": entry.patient_id,
        "slide_id": entry.slide_id,
        "image": folder.lasting_cell(entry.image) if entry.has_image else "",
        "embeddings": folder.lasting_cell(entry.embeddings) if entry.embeddings else "",
        "annotations": ";".join(files),
        "label": entry.label,
        "site": entry.site,
        "mpp": entry.mpp,
        "split": entry.split,
        # With commas, a spreadsheet would read 100,200,300,400 as one number.
        "region": " ".join(map(str, entry.region or ())),
        "proposed_regions": ";".join(map(folder.lasting_cell, entry.proposed_regions)),
    }
    if any(map(BETWEEN_FILES.search, files)):
        record |= {"annotations": ""} | {f"annotations_{n}": file for n, file in enumerate(files, start=1)}
    for name, value in entry.extra.items():
        record.setdefault(name, folder.lasting_cell(value) if isinstance(value, Path) else value)
    return record


class _Rows:
    """Reads each row by itself, and notes what is wrong with it."""

    def __init__(self, path: Path) -> None:
        self.table = manifest_table(path)
        self.frame = self.table.frame
        self.folder = ManifestFolder(path)
        self.problems: dict[int, list[str]] = defaultdict(list)

    def entries(self) -> Iterator[Entry]:
        """An entry for every row, sound or not, so that clashes between rows are found in the same pass."""
        file_columns = [name for name in self.frame if _ANNOTATIONS_COLUMN.fullmatch(name)]
        files = [self._stated(name).tolist() for name in file_columns]
        others = {
            name: self.frame[name].tolist() for name in self.frame if name not in (*COLUMNS, *file_columns)
        }
        columns = (
            self.frame.index,
            self._patients(),
            self._cells("slide_id"),
            self._stated("image"),
            self._stated("embeddings"),
            one_spelling(self._stated("label")),
            one_spelling(self._cells("site")),
            self._pixel_sizes(),
            self._sides(skip=["slide_id", "image", "embeddings", "proposed_regions", *file_columns]),
            self._stated("region"),
            self._stated("proposed_regions"),
        )
        records = zip(*(column.tolist() for column in columns), strict=True)
        for position, record in enumerate(records):
            row, patient, slide, image, bag, label, site, mpp, split, region, proposed = record
            embeddings = self._file(row, "embeddings", bag) if bag else None
            yield Entry(
                patient_id=patient,
                slide_id=slide,
                image=embeddings if embeddings and not image else self._file(row, "image", image),
                annotations=self._annotations(row, [cells[position] for cells in files]) if files else (),
                label=label or None,
                site=site or None,
                mpp=None if math.isnan(mpp) else mpp,
                split=split or None,
                region=self._region(row, region) if region else None,
                extra={name: cells[position] for name, cells in others.items()},
                row=row,
                embeddings=embeddings,
                proposed_regions=self._annotations(row, [proposed]) if proposed else (),
            )

    def _cells(self, name: str) -> pd.Series:
        return self.frame[name] if name in self.frame else pd.Series("", index=self.frame.index, dtype="str")

    def _stated(self, name: str) -> pd.Series:
        """A column in which NA, as R writes it, means blank."""
        cells = self._cells(name)
        return cells.mask(is_missing(cells), "")

    def _patients(self) -> pd.Series:
        cells = self.frame["patient_id"]
        for row, cell in cells[is_nameless(cells)].items():
            self.problems[row].append(f"patient_id is {cell or 'blank'}. Fill it in, or delete the row.")
        return one_spelling(cells)

    def _sides(self, skip: list[str]) -> pd.Series:
        marks = find_marks(self.table, skip, reads_folds=True)
        for row, problem in marks.problems.items():
            self.problems[row].append(problem)
        return marks.sides

    def _pixel_sizes(self) -> pd.Series:
        if "mpp" not in self.frame:
            return pd.Series(math.nan, index=self.frame.index)
        values, problems = parse_numbers(self.frame, "mpp", self.table.separator)
        for row, cell in self.frame["mpp"][values <= 0].items():
            problems[row] = f"{cell} is not above zero. Give microns per pixel, such as 0.25."
        for row, problem in problems.items():
            self.problems[row].append(f"mpp {problem}")
        return pd.Series(values)

    def _file(self, row: int, column: str, text: str) -> Path:
        found = self.folder.matches(text) if text else []
        if len(found) == 1:
            return found[0]
        problem = self.folder.problem(text) if text else "the cell is blank. Give a path or delete the row."
        self.problems[row].append(f"in {column}, {problem}")
        return Path(self.folder.literal(text))

    def _annotations(self, row: int, cells: list[str]) -> tuple[Path, ...]:
        names: list[str] = []
        for cell in cells:
            is_list = BETWEEN_FILES.search(cell) and not self.folder.matches(cell)
            names += BETWEEN_FILES.split(cell) if is_list else [cell]
        return tuple(dict.fromkeys(self._file(row, "annotations", name) for name in names if name))

    def _region(self, row: int, text: str) -> Box | None:
        numbers = _REGION.fullmatch(text)
        if numbers and (box := Box(*map(int, numbers.groups()))).width and box.height:
            return box
        self.problems[row].append(
            f"region is {text!r}. Write x, y, width and height in whole level-0 pixels, as in 0 500 800 800."
        )
        return None


# Rows that contradict each other.


def _repeats(entries: Sequence[Entry], keys: Iterable[Hashable]) -> list[list[Entry]]:
    keys = list(keys)
    if len(set(keys)) == len(keys):
        return []
    groups = defaultdict(list)
    for key, entry in zip(keys, entries, strict=True):
        groups[key].append(entry)
    return [group for group in groups.values() if len(group) > 1]


def _two_sides(entries: Sequence[Entry]) -> Iterator[Clash]:
    for group in _repeats(entries, (entry.patient_id for entry in entries)):
        if {entry.split for entry in group} >= {"train", "test"}:
            yield group, f"patient {group[0].patient_id} is marked both train and test. Choose one side."


def _shared_images(entries: Sequence[Entry]) -> Iterator[Clash]:
    for of_image in _repeats(entries, (str(entry.image) for entry in entries)):
        regions = [entry.region for entry in of_image]
        for group in _repeats(of_image, regions) if all(regions) else [of_image]:
            patients = sorted({entry.patient_id for entry in group})
            if len(patients) > 1:
                remedy = "Correct the rows or, for a tissue microarray, give each its own region."
                yield group, f"{group[0].image.name} is listed under patients {listed(patients)}. {remedy}"


def _repeated_ids(entries: Sequence[Entry]) -> Iterator[Clash]:
    for group in _repeats(entries, (match_key(entry.slide_id) for entry in entries)):
        if len({(entry.image, entry.region) for entry in group}) == 1:
            remedy = "Keep one row; it can list several annotation files, separated by semicolons."
            yield group, f"{group[0].image.name} is listed more than once. {remedy}"
        else:
            yield group, f"the slide_id {group[0].slide_id} is used more than once. Make it unique or blank."

"""What each cell of a manifest means."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from lobule.cohort.identifiers import one_spelling
from lobule.cohort.manifest.entries import Entry
from lobule.cohort.manifest.paths import ManifestFolder
from lobule.cohort.patient_column import read_patient_rows
from lobule.cohort.train_test import find_marks
from lobule.frame import Box
from lobule.tables import is_missing, is_nameless, parse_numbers

COLUMNS = {
    "patient_id": (),
    "slide_id": (),
    "image": ("images", "image_path", "image_file", "slide_path", "file", "file_name", "file_path", "path"),
    "annotations": ("annotation", "annotation_file", "annotation_path", "mask", "mask_file", "mask_path"),
    "label": (),
    "site": (),
    "mpp": ("microns_per_pixel", "um_per_pixel"),
    "split": (),
    "region": (),
}
BETWEEN_FILES = re.compile(r"\s*[;|\n]\s*")

_ANNOTATIONS_COLUMN = re.compile(r"annotations|annotations?_?\d+")
_REGION = re.compile(r"[(\[]?\s*" + r"[\s,;]+".join([r"(\d{1,9})(?:\.0+)?"] * 4) + r"\s*[)\]]?")


class Rows:
    """Reads each row by itself, and notes what is wrong with it."""

    def __init__(self, path: Path) -> None:
        self.table = read_patient_rows(path, required=("image",), aliases=COLUMNS)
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
            self._cells("image"),
            one_spelling(self._stated("label")),
            one_spelling(self._cells("site")),
            self._pixel_sizes(),
            self._sides(skip=["slide_id", "image", *file_columns]),
            self._stated("region"),
        )
        records = zip(*(column.tolist() for column in columns), strict=True)
        for position, (row, patient, slide, image, label, site, mpp, split, region) in enumerate(records):
            yield Entry(
                patient_id=patient,
                slide_id=slide,
                image=self._file(row, "image", image),
                annotations=self._annotations(row, [cells[position] for cells in files]) if files else (),
                label=label or None,
                site=site or None,
                mpp=None if math.isnan(mpp) else mpp,
                split=split or None,
                region=self._region(row, region) if region else None,
                extra={name: cells[position] for name, cells in others.items()},
                row=row,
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

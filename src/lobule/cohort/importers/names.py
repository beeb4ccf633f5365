"""What a file's name and folders say about it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from lobule.cohort.identifiers import match_key

_MASK = r"masks?|gt|ground[ _-]?truths?|labels?|annotations?|anno|seg|segmentations?"
# Only these words are dropped: P1_2.xml or P1_CK5.xml belongs to another slide than P1.svs.
_ROLE = (
    rf"{_MASK}|images?|imgs?|slides?|wsis?|xmls?|geojson|qupath|asap|rois?|regions?|outlines?|points?|boxes"
    r"|cells?|nuclei|ducts?|tissue|binary|instances?"
)
_GAP = r"[ _.-]"
_MASK_NAME = re.compile(rf"({_MASK}){_GAP}.*|.*{_GAP}({_MASK})|{_MASK}")
_MASK_FOLDER = re.compile(rf"(?!.*{_GAP}(and|with|without|no){_GAP})(.*{_GAP})?({_MASK})({_GAP}.*)?")
_ROLE_AT_ENDS = re.compile(rf"^(({_ROLE})({_GAP}+|$))+|({_GAP}+({_ROLE}))+$")
_PHOTOGRAPH = re.compile(rf"(.*){_GAP}(label|macro|thumb|thumbnail|overview)")


@dataclass(frozen=True, eq=False)
class NamedFile:
    path: Path
    relative: PurePosixPath

    def __str__(self) -> str:
        return str(self.relative)

    @cached_property
    def full_name(self) -> str:
        return match_key(self.relative.name)

    @cached_property
    def stem(self) -> str:
        return re.sub(r"(?i)\.ome$", "", self.relative.stem)

    @cached_property
    def name(self) -> str:
        return match_key(self.stem)

    @cached_property
    def core(self) -> str:
        """The name without words such as `mask` and `img`."""
        return _ROLE_AT_ENDS.sub("", self.name)

    @cached_property
    def place(self) -> tuple[str, ...]:
        """The folders without such words, so that `Slide_01`, `GT_01` and `masks/01` are one place."""
        folders = (_ROLE_AT_ENDS.sub("", match_key(folder)) for folder in self.relative.parts[:-1])
        return tuple(filter(None, folders))

    def has_suffix(self, suffixes: Iterable[str]) -> bool:
        return self.full_name.endswith(tuple(suffixes))

    @property
    def looks_like_mask(self) -> bool:
        folders = map(match_key, self.relative.parts[:-1])
        return bool(_MASK_NAME.fullmatch(self.name)) or any(map(_MASK_FOLDER.fullmatch, folders))

    @property
    def photograph_of(self) -> str | None:
        """The slide whose label or overview this would show, going by its name."""
        match = _PHOTOGRAPH.fullmatch(self.name)
        return match[1] if match else None

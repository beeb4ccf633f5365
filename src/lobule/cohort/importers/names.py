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
_MASK_NAME = re.compile(rf"({_MASK}){_GAP}.*|.*{_GAP}({_MASK})|{_MASK}|.*{_GAP}masks?{_GAP}.*")
_MASK_FOLDER = re.compile(rf"(?!.*{_GAP}(and|with|without|no){_GAP})(.*{_GAP})?({_MASK})({_GAP}.*)?")
_ROLE_AT_ENDS = re.compile(rf"^(({_ROLE})({_GAP}+|$))+|({_GAP}+({_ROLE}))+$")
_PHOTOGRAPH = re.compile(rf"(.*){_GAP}(label|macro|thumb|thumbnail|overview)")
_MASK_AT_ENDS = re.compile(rf"^(({_MASK})({_GAP}+|$))+|({_GAP}+({_MASK}))+$")
# QuPath names an image that Bio-Formats opened after its file and its series: "x.ome.tif - Image0".
_SERIES = re.compile(r"(.+?\.[a-z][a-z0-9]{1,7}) - (.+)|(.+) - ((?:image|series|scene)[ _#]*\d+)")
_LATER_SERIES = re.compile(
    r".*image[ _]*0*[1-9]\d*|.*(#|series|scene|_)[ _#]*0*([2-9]|[1-9]\d+)|(label|macro|overview|thumbnail).*"
)
_CLASS = re.compile(r"[^\W\d_]{2}([^\W\d]|[ .+-])*\d{0,2}\+?")
_VERSION = re.compile(
    r"(.*[ _.-])?(old|new|v|ver|version|rev|round|final|draft|backup|copy|original|corrected|pred|predicted"
    r"|predictions?|reader|rater|observer|annotator|pathologist|expert|dr|train|val|test)\d*([ _.-].*)?"
)

PICTURES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")


def could_name_class(text: str) -> bool:
    """Whether part of a mask's path reads like `tumour`, and not like a number, a version or a reader."""
    text = _MASK_AT_ENDS.sub("", text)
    return len(text) <= 40 and bool(_CLASS.fullmatch(text)) and not _VERSION.fullmatch(text)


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

    @cached_property
    def folders(self) -> tuple[str, ...]:
        """The folders without words such as `masks`, but with those such as `nuclei`, which may be classes."""
        folders = (_MASK_AT_ENDS.sub("", match_key(folder)) for folder in self.relative.parts[:-1])
        return tuple(filter(None, folders))

    @cached_property
    def series(self) -> tuple[str, str] | None:
        """For an export of a file's first series, the file's name and the series'."""
        for name in (self.name, self.core):
            if match := _SERIES.fullmatch(name):
                file, series = filter(None, match.groups())
                return (
                    None
                    if _LATER_SERIES.fullmatch(_ROLE_AT_ENDS.sub("", series) or series)
                    else (file, series)
                )
        return None

    def image_and_class(self) -> list[tuple[str, str]]:
        """Each way to read the name as an image's name and a class, in either order. Longer images come first."""
        name = _MASK_AT_ENDS.sub("", self.name)
        halves = [(name[: gap.start()], name[gap.end() :]) for gap in re.finditer(f"{_GAP}+", name)]
        readings = [pair for first, last in halves for pair in ((first, last), (last, first))]
        kept = [(image, _MASK_AT_ENDS.sub("", label)) for image, label in readings if could_name_class(label)]
        return sorted(kept, key=lambda pair: -len(pair[0]))

    @property
    def could_be_mask(self) -> bool:
        return self.has_suffix((*PICTURES, ".npy"))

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

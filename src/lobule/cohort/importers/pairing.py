"""Which image each annotation file belongs to, by what their names and folders say."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from lobule.annotations import annotated_images, named_image
from lobule.cohort.identifiers import match_key
from lobule.errors import UserError, listed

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

_AMBIGUITIES_SHOWN = 12

MOST_PIXELS = 50_000_000
# A colour picture that is larger than this is not worth decoding: two colours would compress far better.
_MOST_BYTES_PER_COLOUR_PIXEL = 0.25


def _could_name_class(text: str) -> bool:
    """Whether part of a mask's path reads like `tumour`, and not like a number, a version or a reader."""
    text = _MASK_AT_ENDS.sub("", text)
    return len(text) <= 40 and bool(_CLASS.fullmatch(text)) and not _VERSION.fullmatch(text)


@dataclass(frozen=True, eq=False)
class NamedFile:
    """A file, with what its name and folders say about it. `relative` is its path below the user's folder."""

    path: Path
    relative: PurePosixPath

    def __str__(self) -> str:
        return str(self.relative)

    @cached_property
    def full_name(self) -> str:
        """The file's name with its suffix, as a `match_key`."""
        return match_key(self.relative.name)

    @cached_property
    def stem(self) -> str:
        """The file's name as it is spelt, without its suffix or `.ome`."""
        return re.sub(r"(?i)\.ome$", "", self.relative.stem)

    @cached_property
    def name(self) -> str:
        """The stem, as a `match_key`."""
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
        kept = [
            (image, _MASK_AT_ENDS.sub("", label)) for image, label in readings if _could_name_class(label)
        ]
        return sorted(kept, key=lambda pair: -len(pair[0]))

    @property
    def could_be_mask(self) -> bool:
        return self.has_suffix((*PICTURES, ".npy"))

    def has_suffix(self, suffixes: Iterable[str]) -> bool:
        """Whether the name ends in one of these suffixes, in any case."""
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


class Pairing:
    """Pairs annotation files with images by a series of rules, from the surest to the loosest.

    A file that fits two images is refused, and one that fits none is left in `unpaired`.
    """

    def __init__(
        self, images: Sequence[NamedFile], files: Sequence[NamedFile], left_out: Sequence[NamedFile]
    ) -> None:
        self.files_of: dict[NamedFile, list[NamedFile]] = defaultdict(list)
        self.unpaired = list(files)
        self._ambiguities: list[str] = []
        self._image_folders = {image.place[-1] for image in (*images, *left_out) if image.place}
        self._match(images, lambda image: (image.name, image.full_name), lambda file: file.name)
        self._match(images, lambda image: (image.core, image.full_name), lambda file: file.core)
        self._match_series(images)
        self._match_coco(images)
        self.class_masks = self._match_classes(images, left_out)
        """The masks that were paired as one class each of their image."""
        # Names that were cut at their first dot: the image 0.3_114.jpg has the mask 3_114.jpg.
        bare = [image for image in images if image not in self.files_of and "." in image.name]
        self._match(bare, lambda image: (image.name.partition(".")[2],), lambda file: file.name)
        self.loosely_paired = [image for image in bare if image in self.files_of]
        self._find_rivals()
        if self._ambiguities:
            raise UserError(
                f"Files that cannot be paired for certain ({len(self._ambiguities):,}):\n"
                + "\n".join(self._ambiguities[:_AMBIGUITIES_SHOWN])
                + "\nRename them, narrow pattern= to the right images, or name one folder with annotations=."
            )

    def _match(
        self,
        images: Sequence[NamedFile],
        names_of_image: Callable[[NamedFile], Iterable[str]],
        name_of_file: Callable[[NamedFile], str],
    ) -> None:
        """Look in the same place, or else in a folder of the same name, or else anywhere."""
        in_place, in_folder, anywhere = defaultdict(list), defaultdict(list), defaultdict(list)
        for image in images:
            for name in dict.fromkeys(names_of_image(image)):
                in_place[name, image.place].append(image)
                in_folder[name, image.place[-1:]].append(image)
                anywhere[name].append(image)
        files, self.unpaired = self.unpaired, []
        for file in files:
            name = name_of_file(file)
            fitting = in_place[name, file.place] or in_folder[name, file.place[-1:]]
            # P2/he.xml never belongs to P1/he.svs when P2 is itself a folder of images.
            if not fitting and name and self._image_folders.isdisjoint(file.place[-1:]):
                fitting = anywhere[name]
            if len(fitting) > 1:
                self._ambiguities.append(f"{file} fits both {fitting[0]} and {fitting[1]}")
            elif fitting:
                self.files_of[fitting[0]].append(file)
            else:
                self.unpaired.append(file)

    def _match_series(self, images: Sequence[NamedFile]) -> None:
        """QuPath's exports of images that it opened through Bio-Formats."""
        self._match(
            images,
            lambda image: (image.name, image.full_name),
            lambda file: file.series[0] if file.series else file.name,
        )
        for image, files in self.files_of.items():
            for suffix in {file.relative.suffix for file in files if file.series}:
                # Either several series, of which Lobule reads one, or an old export beside a new one.
                exports = [
                    f for f in files if f.relative.suffix == suffix and (f.series or f.name == image.name)
                ]
                if len(exports) > 1:
                    self._ambiguities.append(f"{image} has several exports: {listed(exports)}")

    def _match_coco(self, images: Sequence[NamedFile]) -> None:
        """A COCO file goes with every image that it lists."""
        by_stem = defaultdict(list)
        for image in images:
            by_stem[match_key(image.relative.stem)].append(image)
        listing = defaultdict(list)
        for file in [file for file in self.unpaired if file.has_suffix([".json"])]:
            found = self._listed_in(file, by_stem)
            for image in found:
                listing[image].append(file)
                self.files_of[image].append(file)
            if found:
                self.unpaired.remove(file)
        self._ambiguities += [
            f"{image} is listed in each of {listed(files)}" for image, files in listing.items() if files[1:]
        ]

    def _listed_in(self, file: NamedFile, by_stem: dict[str, list[NamedFile]]) -> list[NamedFile]:
        try:
            names = annotated_images(file.path) or []
        except UserError:  # some other JSON file, which is then reported as fitting no image
            return []
        namesakes = defaultdict(list)
        for name in names:
            namesakes[match_key(PurePosixPath(name.replace("\\", "/")).stem)].append(name)
        found = []
        for stem, same in namesakes.items():
            meant = defaultdict(list)
            for image in by_stem.get(stem, ()):
                if (position := named_image(same, image.path)) is not None:
                    meant[same[position]].append(image)
            for name, fitting in meant.items():
                # train/1.png and val/1.png are told apart by the name's folders, or by the COCO file's path.
                clues = match_key(f"{name} {file}")
                shared = {
                    image: sum(match_key(folder) in clues for folder in image.relative.parts[:-1])
                    + match_key(name).endswith(image.full_name)
                    for image in fitting
                }
                best = [image for image in fitting if shared[image] == max(shared.values())]
                if best[1:]:
                    self._ambiguities.append(f"{name} in {file} fits both {best[0]} and {best[1]}")
                found.append(best[0])
        return found

    def _match_classes(self, images: Sequence[NamedFile], left_out: Sequence[NamedFile]) -> list[NamedFile]:
        """Masks named IMAGE_CLASS or CLASS_IMAGE, or just CLASS in the image's own folder."""
        names = {name for image in images for name in (image.name, image.core) if name}
        unwanted = {image.core for image in left_out}
        in_place = Counter(image.place for image in images)
        readings: dict[NamedFile, tuple[str, str]] = {}
        for file in self.unpaired:
            if not file.could_be_mask or file.core in unwanted:
                continue
            options = file.image_and_class()
            if _could_name_class(file.name) and file.place:
                options.append((file.place[-1], file.name))
            if reading := next((option for option in options if option[0] in names), None):
                readings[file] = reading
            elif _could_name_class(file.name) and in_place[file.place] == 1:
                readings[file] = ("/".join(("", *file.place)), file.name)
        # A lone P1_CK5_mask.png is rather the mask of a missing slide. A class recurs, or has others beside it.
        of_class = Counter(label for _, label in readings.values())
        of_image = Counter(name for name, _ in readings.values())
        of_image.update(
            image.name for image, own in self.files_of.items() if any(f.could_be_mask for f in own)
        )
        wanted = {
            f: name for f, (name, label) in readings.items() if of_class[label] > 1 or of_image[name] > 1
        }
        others = [file for file in self.unpaired if file not in wanted]
        self.unpaired = list(wanted)
        self._match(
            images, lambda image: {image.name, image.core, "/".join(("", *image.place))}, wanted.__getitem__
        )
        missed = set(self.unpaired)
        self.unpaired += others
        return [file for file in wanted if file not in missed]

    def _find_rivals(self) -> None:
        """Files of one name in several folders are versions or readers, and must not be added up.

        The exception is masks in folders that are named after classes.
        """
        rivals = defaultdict(list)
        for image, files in self.files_of.items():
            for file in files:
                rivals[image, file.full_name].append(file)
        for (image, _), same in rivals.items():
            if same[1:] and _in_class_folders(same):
                self.class_masks += same
            elif same[1:]:
                self._ambiguities.append(f"{image} has rival files: {listed(same)}")


def _in_class_folders(files: Sequence[NamedFile]) -> bool:
    common = set.intersection(*(set(file.folders) for file in files))
    own = [" ".join(folder for folder in file.folders if folder not in common) for file in files]
    are_masks = all(file.could_be_mask for file in files)
    return are_masks and len(set(own)) == len(own) and all(map(_could_name_class, own))


def unmarked_masks(images: Sequence[NamedFile]) -> list[NamedFile]:
    """Find the masks whose names don't say that they are masks, such as `P1_tumour.png` beside `P1.png`.

    They are named like a class of another image, and hold only black and one other value.
    """
    names = Counter(name for image in images for name in {image.name, image.core})
    in_folder = Counter(image.place for image in images)

    def is_named_as_class(file: NamedFile) -> bool:
        in_class_folder = names[file.name] > 1 and any(map(_could_name_class, file.folders[-1:]))
        in_own_folder = bool(file.place) and (in_folder[file.place] > 1 or file.place[-1] in names)
        return (
            in_class_folder
            or (in_own_folder and _could_name_class(file.name))
            or any(image in names for image, _ in file.image_and_class())
        )

    return [f for f in images if f.has_suffix(PICTURES) and is_named_as_class(f) and _is_binary(f.path)]


def _is_binary(path: Path) -> bool:
    try:
        with Image.open(path) as picture:
            pixels = picture.width * picture.height
            too_rich = (
                len(picture.getbands()) > 1 and path.stat().st_size > pixels * _MOST_BYTES_PER_COLOUR_PIXEL
            )
            if pixels > MOST_PIXELS or too_rich:
                return False
            values = np.asarray(picture.convert("L") if len(picture.getbands()) > 1 else picture)
    except (OSError, ValueError, Image.DecompressionBombError):  # `check` says what is wrong with such a file
        return False
    return not values.min() and bool(((values == 0) | (values == values.max())).all())

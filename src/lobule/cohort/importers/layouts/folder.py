"""Any folder of images, with annotation files and masks that are named after them."""

import re
from collections import Counter, defaultdict
from pathlib import Path, PurePosixPath

from lobule.annotations.readers import readable_suffixes
from lobule.cohort.importers.pairing import PICTURES, NamedFile, Pairing, unmarked_masks
from lobule.cohort.importers.source import Found, Request, files_under
from lobule.cohort.manifest import Entry
from lobule.errors import UserError, listed
from lobule.slides import SLIDE_SUFFIXES

SETTINGS = ("pattern", "annotations")

EXAMPLES = "pattern='{patient}_*' reads P01 from P01_left.svs, and pattern='{patient}/**' from P01/left.svs"
FIELDS = ("patient", "site", "label")

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*?", "*": "[^/]*?", "?": "[^/]"}


def find(request: Request) -> Found:
    """List the images that the pattern fits, each with the annotation files that are named after it."""
    found = Found()
    images, files = _images_and_annotations(request, found)
    fields = _fields(request, images)
    left_out = [image for image in images if image not in fields]
    pairing = Pairing(list(fields), files, left_out)
    for image, field in fields.items():
        own = tuple(sorted(file.path for file in pairing.files_of.get(image, ())))
        found.entries.append(
            Entry(field["patient"], "", image.path, own, field.get("label"), field.get("site"))
        )
    found.report("Images left out, as the pattern does not fit them", left_out)
    if files:
        found.report("Images without annotations", fields.keys() - pairing.files_of.keys())
    namesakes = Counter((image.core, image.place) for image in fields)
    found.report(
        "Images that are named alike; if some are masks, end their names in _mask or set annotations=",
        (image for image in fields if namesakes[image.core, image.place] > 1),
    )
    found.report("Annotation files and masks that fit no image", pairing.unpaired)
    found.report(
        "Images with several annotation files, all of which are used",
        (image for image, own in pairing.files_of.items() if len(own) > 1),
    )
    found.report(
        "Pairs made by the end of the image's name, to be checked",
        (f"{image} with {listed(pairing.files_of[image])}" for image in pairing.loosely_paired),
    )
    found.report(
        "Masks that are taken as one class each, named by their file or folder",
        pairing.class_masks,
    )
    return found


def _fields(request: Request, images: list[NamedFile]) -> dict[NamedFile, dict[str, str]]:
    """The patient of each image that the pattern fits."""
    if not images:
        raise UserError(f"{request.path} holds no images ({', '.join(sorted(SLIDE_SUFFIXES))}). Check path=.")
    help_text = f"Its images are {listed(images, most=3)}. For example, {EXAMPLES}."
    if not request.pattern:
        raise UserError(f"Say where the patient is in the paths under {request.path}. {help_text}")
    pattern = _PathPattern(request.pattern)
    fields = {image: field for image in images if (field := pattern.fields(image.relative, image.stem))}
    if not fields:
        raise UserError(f"The pattern {request.pattern} fits no image under {request.path}. {help_text}")
    return fields


def _images_and_annotations(request: Request, found: Found) -> tuple[list[NamedFile], list[NamedFile]]:
    separate = request.annotations if request.annotations != request.path else None
    beside, apart = _named(request.path), _named(separate) if separate else []
    if separate and request.path.is_relative_to(separate):
        apart = _except(apart, beside)
    else:
        beside = _except(beside, apart)
    unread = _unread(beside + apart, found)
    beside, apart = _except(beside, unread), _except(apart, unread)
    images = [
        file
        for file in beside
        if file.has_suffix(SLIDE_SUFFIXES) and not (file.has_suffix(PICTURES) and file.looks_like_mask)
    ]
    images = _except(images, unmarked_masks(images))
    suffixes = readable_suffixes()
    annotations = [file for file in _except(beside, images) if file.has_suffix(suffixes)]
    if separate:
        found.report(f"Annotation files outside {separate}, left out", annotations)
        annotations = [file for file in apart if file.has_suffix(suffixes)]
    return images, annotations


def _unread(files: list[NamedFile], found: Found) -> list[NamedFile]:
    """Files that are neither an image of their own nor an annotation, whatever their suffix."""
    scans = {file.name for file in files if file.has_suffix(SLIDE_SUFFIXES) and not file.has_suffix(PICTURES)}
    # A slide's label can show the patient's name, and must never be taken for a mask.
    photographs = [file for file in files if file.has_suffix(PICTURES) and file.photograph_of in scans]
    found.report("Label and overview photographs, left out", photographs)
    projects = [file for file in files if file.has_suffix([".qpdata"])]
    found.report("QuPath's own files, whose objects must first be exported as GeoJSON", projects)
    # A DICOM slide is a folder with a file per level, any of which opens it.
    series = defaultdict(list)
    for file in files:
        if file.has_suffix([".dcm"]):
            series[file.relative.parent].append(file)
    found.report(
        "Folders of DICOM files, each taken as one slide", (name for name in series if series[name][1:])
    )
    return [*photographs, *projects, *(level for levels in series.values() for level in levels[1:])]


def _named(folder: Path) -> list[NamedFile]:
    depth = len(folder.parts)
    return [NamedFile(file, PurePosixPath(*file.parts[depth:])) for file in files_under(folder)]


def _except(files: list[NamedFile], others: list[NamedFile]) -> list[NamedFile]:
    excluded = {file.path for file in others}
    return [file for file in files if file.path not in excluded]


class _PathPattern:
    """The user's rule for finding the patient in a path: a template with `{patient}`, or a regular expression."""

    def __init__(self, text: str) -> None:
        self._is_template = "{patient}" in text
        template = text.replace("\\", "/").removeprefix("./")
        self._name_only = "/" not in template
        try:
            self._regex = re.compile(_translated(template), re.I) if self._is_template else re.compile(text)
        except re.error as error:
            raise UserError(
                f"The pattern {text} is not valid: {error.msg}. For example, {EXAMPLES}."
            ) from None
        if "patient" not in self._regex.groupindex and (self._regex.groups != 1 or self._regex.groupindex):
            raise UserError(
                f"The pattern {text} must mark the patient with {{patient}}, or be a regular expression with "
                f"one group or a group (?P<patient>...). For example, {EXAMPLES}."
            )

    def fields(self, relative: PurePosixPath, name: str) -> dict[str, str]:
        """The patient, and any site and label; nothing if there is no match. `name` has no extension."""
        if self._is_template:
            folder = PurePosixPath() if self._name_only else relative.parent
            match = self._regex.fullmatch(str(folder / name)) or self._regex.fullmatch(
                str(folder / relative.name)
            )
        else:
            match = self._regex.search(str(relative))
        groups = (match.groupdict() or {"patient": match[1]}) if match else {}
        fields = {key: value.strip() for key, value in groups.items() if value}
        return fields if fields.get("patient") else {}


def _translated(template: str) -> str:
    parts, named = [], set()
    for piece in re.findall(r"\{\w+\}|\*\*/|\*\*|.", template):
        name = piece[1:-1] if piece.startswith("{") else ""
        if name in named:
            parts.append(f"(?P={name})")
        elif name in FIELDS:
            parts.append(f"(?P<{name}>[^/]+?)")
            named.add(name)
        else:
            parts.append(_WILDCARDS.get("*" if name else piece, re.escape(piece)))
    return "".join(parts)

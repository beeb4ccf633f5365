"""Which image each annotation file belongs to."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePosixPath

from lobule.annotations import annotated_images, named_image
from lobule.cohort.identifiers import match_key
from lobule.cohort.importers.names import NamedFile, could_name_class
from lobule.errors import UserError, listed

_AMBIGUITIES_SHOWN = 12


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
            if could_name_class(file.name) and file.place:
                options.append((file.place[-1], file.name))
            if reading := next((option for option in options if option[0] in names), None):
                readings[file] = reading
            elif could_name_class(file.name) and in_place[file.place] == 1:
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
    return are_masks and len(set(own)) == len(own) and all(map(could_name_class, own))

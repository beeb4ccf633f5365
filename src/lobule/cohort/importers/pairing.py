"""Which image each annotation file belongs to."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from lobule.cohort.importers.names import NamedFile
from lobule.errors import UserError, listed

_AMBIGUITIES_SHOWN = 12


class Pairing:
    """Pairs by whole name, then without words such as `mask`, then by the end of the image's name."""

    def __init__(
        self, images: Sequence[NamedFile], files: Sequence[NamedFile], left_out: Sequence[NamedFile]
    ) -> None:
        self.files_of: dict[NamedFile, list[NamedFile]] = defaultdict(list)
        self.unpaired = list(files)
        self._ambiguities: list[str] = []
        self._image_folders = {image.place[-1] for image in (*images, *left_out) if image.place}
        self._match(images, lambda image: (image.name, image.full_name), lambda file: file.name)
        self._match(images, lambda image: (image.core, image.full_name), lambda file: file.core)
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
            for name in names_of_image(image):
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

    def _find_rivals(self) -> None:
        """Files of one name in several folders are versions or readers, and must not be added up."""
        rivals = defaultdict(list)
        for image, files in self.files_of.items():
            for file in files:
                rivals[image, file.full_name].append(file)
        self._ambiguities += [
            f"{image} has rival files: {listed(same)}" for (image, _), same in rivals.items() if same[1:]
        ]

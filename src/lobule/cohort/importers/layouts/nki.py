"""Beck et al.'s cores from the Netherlands Cancer Institute: `images/0.NAME.jpg`, and colour masks `masks/NAME.jpg`."""

from lobule.cohort.importers.source import Found, Request, files_under
from lobule.cohort.manifest import Entry
from lobule.errors import UserError

MPP = 0.5


def find(request: Request) -> Found:
    """List the cores with their masks, taking each core as one patient."""
    found = Found()
    pictures = [file for file in files_under(request.path) if file.suffix == ".jpg"]
    masks = {file.name: file for file in pictures if file.parent.name == "masks"}
    for image in (file for file in pictures if file.parent.name == "images"):
        core = image.name.removeprefix("0.")
        own = (masks[core],) if core in masks else ()
        found.entries.append(Entry(core.removesuffix(".jpg"), "", image, own, mpp=MPP))
    if not found.entries:
        raise UserError(
            f"{request.path} has no images/0.3_114_2_5.jpg or the like. Give the folder of images and masks."
        )
    found.notes.append("The files name no patients, so each core is taken as one.")
    return found

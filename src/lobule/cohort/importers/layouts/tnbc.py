"""Naylor et al.'s triple-negative nuclei: images in `Slide_NN`, masks of the same names in `GT_NN`."""

from lobule.cohort.importers.source import Found, Request, files_under
from lobule.cohort.manifest import Entry
from lobule.errors import UserError

MPP = 0.25


def find(request: Request) -> Found:
    """List the images with their masks. The number of the folder is the patient."""
    found = Found()
    pictures = [file for file in files_under(request.path) if file.suffix == ".png"]
    masks = {file for file in pictures if file.parent.name.startswith("GT_")}
    for image in pictures:
        if image.parent.name.startswith("Slide_"):
            patient = image.parent.name.removeprefix("Slide_")
            mask = image.parent.with_name(f"GT_{patient}") / image.name
            found.entries.append(Entry(patient, "", image, (mask,) if mask in masks else (), mpp=MPP))
            masks.discard(mask)
    if not found.entries:
        raise UserError(
            f"{request.path} has no Slide_01/01_1.png or the like. Give the unpacked TNBC folder."
        )
    found.report(
        "Images without a mask", (entry.image.name for entry in found.entries if not entry.annotations)
    )
    found.report("Masks without an image", (mask.name for mask in masks))
    return found

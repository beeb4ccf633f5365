"""Classification of whole images, of the tissue in outlines, or of cells at given points."""

from lobule.tasks.spec import CLASSIFIER_PATCH_SIDES, TaskSpec

_SETTINGS = ("readers", "loss.function")

OF_IMAGES = TaskSpec("images", _SETTINGS, patch_sides=CLASSIFIER_PATCH_SIDES)
OF_TILES = TaskSpec("areas", (*_SETTINGS, "largest_tile"), patch_sides=CLASSIFIER_PATCH_SIDES)
OF_CELLS = TaskSpec("points", _SETTINGS, patch_sides=CLASSIFIER_PATCH_SIDES)
SPECS = (OF_IMAGES, OF_TILES, OF_CELLS)

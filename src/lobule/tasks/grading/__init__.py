"""Grading: ordered classes for outlined lesions or for whole images, and from those a grade per patient."""

from lobule.tasks.spec import CLASSIFIER_PATCH_SIDES, TaskSpec

_SETTINGS = ("threshold", "readers", "consensus")

OF_LESIONS = TaskSpec(
    "areas", (*_SETTINGS, "margin_um", "crops", "loss.agreement"), patch_sides=CLASSIFIER_PATCH_SIDES
)
OF_IMAGES = TaskSpec("images", _SETTINGS, patch_sides=CLASSIFIER_PATCH_SIDES)
SPECS = (OF_LESIONS, OF_IMAGES)

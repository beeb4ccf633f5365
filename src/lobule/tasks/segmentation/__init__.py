"""Segmentation: a class for every pixel, and touching objects told apart."""

from lobule.tasks.spec import TaskSpec

SPEC = TaskSpec(
    "areas",
    (
        "threshold",
        "loss.function",
        "loss.dice",
        "loss.boundary",
        "loss.boundary_weight",
        "border.of",
        "border.um",
    ),
)
SPECS = (SPEC,)

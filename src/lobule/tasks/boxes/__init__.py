"""Boxes: finding objects without outlining them. The true boxes are those around the annotations' areas."""

from lobule.tasks.spec import TaskSpec

SPEC = TaskSpec("areas", ("threshold",), averages=False)
SPECS = (SPEC,)

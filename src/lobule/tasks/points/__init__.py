"""Points: finding cells and their classes."""

from lobule.tasks.spec import TaskSpec

SPEC = TaskSpec("points", ("threshold", "match_um", "loss.hausdorff"))
SPECS = (SPEC,)

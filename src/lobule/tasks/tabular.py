"""A class for each row of a table of measurements. `lobule.training.table_learner` fits and scores it."""

from lobule.tasks.spec import TaskSpec

SPECS = (TaskSpec(None, ("table", "target", "features"), has_network=False, reads_pixels=False),)

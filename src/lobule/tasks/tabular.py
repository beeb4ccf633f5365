"""A class, number or time for each row of a table. `lobule.training.table_learner` fits and scores it."""

from lobule.tasks.outcome import OUTCOME_SETTINGS
from lobule.tasks.spec import TaskSpec

SPECS = (TaskSpec(None, (*OUTCOME_SETTINGS, "permutations"), has_network=False, reads_pixels=False),)

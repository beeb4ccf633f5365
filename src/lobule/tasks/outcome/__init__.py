"""A patient's class, number or time to an event, from the bags of patch features of all their slides.

`lobule.training.bag_learner` fits and scores it. Tabular models share its `targets`.
"""

from dataclasses import dataclass

from lobule.tasks.spec import TaskSpec

# The settings that say what to predict, and from which columns.
OUTCOME_SETTINGS = ("table", "target", "event", "event_value", "horizon", "features", "covariates")


@dataclass
class BagOptions:
    """The settings under `task_options`.

    Attributes:
        bag_size: The most patches that a training step draws from a patient's slides. Prediction takes them all.
        ensemble_size: How many networks a fold trains. Each is validated on its own share of the training patients.
    """

    bag_size: int = 256
    ensemble_size: int = 5


SPECS = (TaskSpec(None, OUTCOME_SETTINGS, BagOptions, reads_pixels=False),)

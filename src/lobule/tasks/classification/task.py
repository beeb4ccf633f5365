"""The classification task, for each kind of label."""

from lobule.tasks.classification.cells import CellClassification
from lobule.tasks.classification.images import ImageClassification
from lobule.tasks.classification.tiles import TileClassification

TASKS = (ImageClassification(), TileClassification(), CellClassification())

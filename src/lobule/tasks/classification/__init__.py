"""Classification of whole images, of cells at given points, or of the tissue in outlines.

The network gives a patch one logit for each class.
"""

from lobule.tasks.base import Task
from lobule.tasks.classification.cells import CellClassification
from lobule.tasks.classification.images import ImageClassification
from lobule.tasks.classification.tiles import TileClassification

TASK = ImageClassification()
VARIANTS: tuple[Task, ...] = (TASK, TileClassification(), CellClassification())

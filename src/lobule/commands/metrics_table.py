"""The short table that ends a command."""

from rich.table import Table

from lobule.annotations import ClassMap
from lobule.console import console
from lobule.evaluation import Estimate
from lobule.tasks import Task


def print_metrics(
    title: str, synthetic: bool, task: Task, class_map: ClassMap, metrics: dict[str, Estimate]
) -> None:
    table = Table(title + " (synthetic)" * synthetic, "Value (95% interval)")
    main, classes = task.headline[0].removesuffix("_macro"), class_map.names
    for name in [*task.headline, *(f"{main}/{label}" for label in classes if len(classes) > 1)]:
        if name in metrics:
            table.add_row(name, metrics[name].text)
    console.print(table)

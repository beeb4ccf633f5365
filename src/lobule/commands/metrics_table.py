"""The short table that ends a command."""

from collections.abc import Sequence

from rich.table import Table

from lobule.console import console
from lobule.evaluation import Estimate


def print_metrics(
    title: str, synthetic: bool, headline: Sequence[str], classes: Sequence[str], metrics: dict[str, Estimate]
) -> None:
    """Print the headline metrics, and the main one for each class."""
    table = Table(f"{title} (synthetic)" if synthetic else title, "Value (95% interval)")
    main = headline[0].removesuffix("_macro")
    for name in [*headline, *(f"{main}/{label}" for label in classes if len(classes) > 1)]:
        if name in metrics:
            table.add_row(name, metrics[name].text)
    console.print(table)

"""What the user sees in the terminal. Text is never read as markup: it holds users' names and labels."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

Item = TypeVar("Item")

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
say = console.print


def progress_bar() -> Progress:
    """In a terminal it shows while work goes on; in a log it leaves nothing."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    return Progress(
        *columns, TimeRemainingColumn(), console=console, transient=True, disable=not console.is_terminal
    )


def tracked(items: Sequence[Item], description: str) -> Iterator[Item]:
    with progress_bar() as bar:
        yield from bar.track(items, description=description)

"""What the user sees in the terminal. Text is never read as markup: it holds users' names and labels."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

Item = TypeVar("Item")

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
say = console.print


def progress_bar() -> Progress:
    """A bar that counts items. It shows in a terminal while work goes on, and leaves nothing in a log."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    return Progress(
        *columns, TimeRemainingColumn(), console=console, transient=True, disable=not console.is_terminal
    )


@contextmanager
def timed_progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Show the progress of long work and the time left: a bar in a terminal, and a line a minute in a log.

    Yields a function to call with each amount of `total` that is done.
    """
    start, done, lines = time.monotonic(), 0.0, 0
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(description, total=total)

        def advance(amount: float) -> None:
            nonlocal done, lines
            done += amount
            bar.advance(task, amount)
            minutes = (time.monotonic() - start) / 60
            if not console.is_terminal and int(minutes) > lines and 0 < done < total:
                lines = int(minutes)
                say(
                    f"{description}: {done / total:.0%}, about {minutes * (total / done - 1):.1f} minutes left"
                )

        yield advance


def tracked(items: Sequence[Item], description: str) -> Iterator[Item]:
    """Yield the items while a progress bar counts them."""
    with progress_bar() as bar:
        yield from bar.track(items, description=description)

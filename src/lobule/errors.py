"""The one kind of error that users are meant to see."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in the user's files or settings. The message names the place and the remedy."""


@contextmanager
def explained_by(explain: Callable[[Exception], UserError]) -> Iterator[None]:
    """Replace any exception but a `UserError` by the one that `explain` makes of it.

    This is for databases and servers, whose drivers each raise their own types. The original is not chained, since
    its text could hold a password.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise explain(error) from None


def listed(items: Iterable[object], most: int = 12) -> str:
    """Join items for a message, cutting a long list short."""
    names = [str(item) for item in items]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def refuse_newer(source: object, stored_version: int, known_version: int) -> None:
    """Refuse a stored file whose format version is newer than this Lobule knows."""
    if stored_version > known_version:
        raise UserError(f"{source} was written by a newer Lobule. Upgrade to read it.")

"""Keeping passwords out of what is shown or stored."""

import re
from urllib.parse import unquote

HIDDEN = "***"
# Up to the last @, since people leave signs in a password unescaped.
IN_AUTHORITY = re.compile(r"(://[^\s:/]*:)(\S*)(?=@)")
IN_QUERY = re.compile(r"(?i)([?&;]\w*(?:password|pwd|secret|token|signature)=)([^\s&;'\"]+)")
SHORTEST_PIECE = 3
LONGEST_REASON = 400


def redacted(text: str, *uris: str) -> str:
    """Hide the password of every URI in `text`, and the passwords of `uris` wherever they occur.

    A library that misreads a URI may quote part of its password as a host or a port.
    """
    text = IN_QUERY.sub(rf"\1{HIDDEN}", IN_AUTHORITY.sub(rf"\1{HIDDEN}", text))
    passwords = [
        found[2] for uri in uris for rule in (IN_AUTHORITY, IN_QUERY) for found in rule.finditer(uri)
    ]
    pieces = {piece for each in passwords for piece in re.split(r"[@/:#?]", f"{each}@{unquote(each)}")}
    for piece in sorted(pieces, key=len, reverse=True):
        if len(piece) >= SHORTEST_PIECE:
            text = re.sub(re.escape(piece), HIDDEN, text, flags=re.IGNORECASE)
    return text


def redacted_reason(error: BaseException, uri: str) -> str:
    """What went wrong at `uri`, in one short line."""
    return redacted(" ".join(str(error).split()), uri)[:LONGEST_REASON]

"""Fingerprints of content."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash


def digest(*parts: Any) -> str:
    """Of anything that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def digest_files(paths: Iterable[Path]) -> str:
    """Of the files' bytes, whatever their names."""
    each = []
    for path in paths:
        with path.open("rb") as file:
            each.append(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())
    return digest(each)

"""What a label's text means before any class map is applied."""

import re
import unicodedata

UNLABELLED = "unlabelled"
FOREGROUND = "foreground"

# Characters that look like a line feed, a carriage return and a colon, and that QuPath accepts in a class.
_STAND_INS = {"\n": "\u240a", "\r": "\u240d", ":": "\ua789"}
_ORIGINALS = {ord(stand_in): original for original, stand_in in _STAND_INS.items()}
_REGION = re.compile(r"(?:roi|region\*?|regionofinterest)[_#-]?\d*(?::(.*))?")


def label_key(label: object) -> str:
    """The same for all spellings that differ only by case or spaces."""
    return "".join(unicodedata.normalize("NFC", str(label)).casefold().split())


def qupath_class(label: str) -> str:
    """The label as a class that QuPath can import. `label_of_class` undoes it.

    QuPath refuses a whole file over a class with a line break, or with nothing between two colons.
    """
    # Colons between names are QuPath's own way to write a subclass, and stay.
    kept = ":" if all(part.strip() for part in label.split(":")) else ""
    return "".join(letter if letter == kept else _STAND_INS.get(letter, letter) for letter in label)


def label_of_class(name: str) -> str:
    """The label that `qupath_class` wrote as this class."""
    return name if name.isascii() else name.translate(_ORIGINALS)


def is_region(label: str) -> bool:
    return _REGION.fullmatch(label_key(label)) is not None


def region_scope(label: str) -> list[str]:
    """The labels that a region of interest was searched for: 'ROI: duct, fat'. None for a bare one."""
    return [name.strip() for name in re.split("[,;]", label.partition(":")[2]) if name.strip()]

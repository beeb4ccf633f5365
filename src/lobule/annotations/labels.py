"""What a label's text means before any class map is applied."""

import re
import unicodedata

UNLABELLED = "unlabelled"
FOREGROUND = "foreground"

_REGION = re.compile(r"(?:roi|region\*?|regionofinterest)[_#-]?\d*(?::(.*))?")


def label_key(label: object) -> str:
    """The same for all spellings that differ only by case or spaces."""
    return "".join(unicodedata.normalize("NFC", str(label)).casefold().split())


def is_region(label: str) -> bool:
    return _REGION.fullmatch(label_key(label)) is not None


def region_scope(label: str) -> list[str]:
    """The labels that a region of interest was searched for: 'ROI: duct, fat'. None for a bare one."""
    return [name.strip() for name in re.split("[,;]", label.partition(":")[2]) if name.strip()]

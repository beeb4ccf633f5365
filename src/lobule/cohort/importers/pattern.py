"""The user's rule for reading the patient out of an image's path."""

import re
from pathlib import PurePosixPath

from lobule.errors import UserError

EXAMPLES = "pattern='{patient}_*' reads P01 from P01_left.svs, and pattern='{patient}/**' from P01/left.svs"
FIELDS = ("patient", "site", "label")

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*?", "*": "[^/]*?", "?": "[^/]"}


class PathPattern:
    """A template with `{patient}` in it, or else a regular expression with a group."""

    def __init__(self, text: str) -> None:
        self._is_template = "{patient}" in text
        template = text.replace("\\", "/").removeprefix("./")
        self._name_only = "/" not in template
        try:
            self._regex = re.compile(_translated(template), re.I) if self._is_template else re.compile(text)
        except re.error as error:
            raise UserError(
                f"The pattern {text} is not valid: {error.msg}. For example, {EXAMPLES}."
            ) from None
        if "patient" not in self._regex.groupindex and (self._regex.groups != 1 or self._regex.groupindex):
            raise UserError(
                f"The pattern {text} must mark the patient with {{patient}}, or be a regular expression with "
                f"one group or a group (?P<patient>...). For example, {EXAMPLES}."
            )

    def fields(self, relative: PurePosixPath, name: str) -> dict[str, str]:
        """The patient, and any site and label; nothing if there is no match. `name` has no extension."""
        if self._is_template:
            folder = PurePosixPath() if self._name_only else relative.parent
            match = self._regex.fullmatch(str(folder / name)) or self._regex.fullmatch(
                str(folder / relative.name)
            )
        else:
            match = self._regex.search(str(relative))
        groups = (match.groupdict() or {"patient": match[1]}) if match else {}
        fields = {key: value.strip() for key, value in groups.items() if value}
        return fields if fields.get("patient") else {}


def _translated(template: str) -> str:
    parts, named = [], set()
    for piece in re.findall(r"\{\w+\}|\*\*/|\*\*|.", template):
        name = piece[1:-1] if piece.startswith("{") else ""
        if name in named:
            parts.append(f"(?P={name})")
        elif name in FIELDS:
            parts.append(f"(?P<{name}>[^/]+?)")
            named.add(name)
        else:
            parts.append(_WILDCARDS.get("*" if name else piece, re.escape(piece)))
    return "".join(parts)

"""Commands write plain names such as patients.csv, which a user's own files may have too."""

from pathlib import Path

from lobule.errors import UserError, listed
from lobule.files import write_text


def claim_output(out: Path, command: str, *names: str) -> Path:
    """A command may replace its own earlier results, and nothing else."""
    mark = out / f".lobule-{command}"
    if not mark.exists():
        if taken := [name for name in names if (out / name).exists()]:
            raise UserError(
                f"out: {out} has a {listed(taken)} that `lobule {command}` didn't write. Choose another folder."
            )
        write_text(mark, "")
    return out

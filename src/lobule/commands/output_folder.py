"""Commands write plain names such as patients.csv, which a user's own files may have too."""

from os.path import relpath
from pathlib import Path

from lobule.cohort.identifiers import file_stem
from lobule.digests import digest
from lobule.errors import UserError, listed
from lobule.files import remove, write_text
from lobule.study import study_root

# What these commands wrote before their marks listed it.
UNLISTED = ("metrics.json", "report.html", "check.json", "splits.csv", "patients.csv")
UNLISTED_TABLES = ("consensus.csv", "by_reader.csv", "by_pair.csv")


def folder_name(name: str, *sources: str | Path) -> str:
    """Readable, and not shared with the results of other files that happen to be named alike."""
    places = [Path(relpath(Path(source).resolve(), study_root().resolve())).as_posix() for source in sources]
    return f"{file_stem(name)}-{digest(places)[:6]}"


def claim_output(out: Path, command: str, *names: str) -> Path:
    """A command may replace its own earlier results, and nothing else. Those that it won't write again go."""
    mark = out / f".lobule-{command}"
    earlier = mark.read_text(encoding="utf-8").splitlines() if mark.exists() else []
    own = earlier or ([*UNLISTED, *UNLISTED_TABLES] if mark.exists() else [])
    if taken := [name for name in names if (out / name).exists() and name not in own]:
        raise UserError(
            f"out: {out} has a {listed(taken)} that `lobule {command}` didn't write. Choose another folder."
        )
    for stale in [path for path in out.glob("*") if path.name in earlier]:
        if stale.is_dir() or stale.name not in names:
            remove(stale)
    write_text(mark, "\n".join(names))
    return out

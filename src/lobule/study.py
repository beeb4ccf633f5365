"""The study folder: where splits, tiles, runs, the MLflow store and the study's own code lie.

A command works in the study that its data belongs to, which `lobule.commands.study_choice` finds.
"""

import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType

from lobule.errors import UserError, listed

# In the environment, so that worker processes and Slurm jobs are in the same study as their command.
CHOSEN_STUDY = "LOBULE_CHOSEN_STUDY"
LEDGERS = "splits/*/ledger.json"
# The folder of a study's own analyses and annotation readers.
EXTENSIONS = "extensions"
PRETRAINED = "pretrained"


def is_study(folder: Path) -> bool:
    """Whether the folder is under DVC or has splits."""
    return (folder / ".dvc").is_dir() or any(folder.glob(LEDGERS))


def study_around(place: Path) -> Path | None:
    """The nearest study from `place` upwards."""
    return next(filter(is_study, (place, *place.parents)), None)


def working_study() -> Path:
    """The study that the working folder lies in, or else the working folder."""
    return study_around(Path.cwd()) or Path.cwd()


def study_root() -> Path:
    """The study of the command that is running. Outside a command, that of the working folder."""
    return Path(os.environ.get(CHOSEN_STUDY) or working_study())


def studies_in_use() -> list[Path]:
    """The studies whose conf/ and code a command uses: that of its data, and then that of the working folder."""
    return list(dict.fromkeys((study_root(), working_study())))


def put_study_code_on_path() -> None:
    """Let the modules in each study's extensions/, or at its root, be imported. Workers are given the same path."""
    folders = [str(folder) for study in studies_in_use() for folder in (study / EXTENSIONS, study)]
    sys.path += [folder for folder in folders if folder not in sys.path]


@contextmanager
def in_study(root: Path) -> Iterator[None]:
    """Make `root` the study of this process, and of those that it starts. The working folder stays as it is."""
    before = os.environ.get(CHOSEN_STUDY, "")
    os.environ[CHOSEN_STUDY] = str(root)
    try:
        yield
    finally:
        os.environ[CHOSEN_STUDY] = before


def recorded_path(text: str) -> Path:
    """Find a file that a run's config.yaml names. A relative path starts from the study or the working folder."""
    in_root, here = study_root() / text, Path(text)
    # Another study may well have a file of the same name.
    places = (here, in_root) if study_root() == working_study() else (in_root, here)
    return next(filter(Path.exists, places), in_root)


def tracking_root() -> Path:
    """Where mlflow.db lies: the real study, even from the throwaway copy that `dvc exp run --temp` works in."""
    root = study_root()
    return Path(os.environ.get("DVC_ROOT") or root) if root == working_study() else root


def shipped(name: str) -> Path:
    """A file from the top of Lobule's repository. A wheel carries these inside the package."""
    package = Path(__file__).parent
    return package / "shipped" / name if (package / "shipped").is_dir() else package.parents[1] / name


def pretrained_names() -> list[str]:
    """The models that come with Lobule."""
    return sorted(card.parent.name for card in shipped(PRETRAINED).glob("*/model.json"))


def run_folder(given: str | Path) -> Path:
    """The folder that `run` or `start_from` means. A name such as breast_cells is Lobule's unless a run here has it."""
    path = Path(given)
    if str(given) not in pretrained_names() or any(path.glob("model.json")) or any(path.glob("models/*")):
        return path
    return shipped(PRETRAINED) / path


def extension_files(kind: str) -> dict[str, Path]:
    """The study's modules in `extensions/analyses` or `extensions/readers`, by name.

    Args:
        kind: `analyses` or `readers`.
    """
    files: dict[str, Path] = {}
    for study in studies_in_use():
        for path in sorted((study / EXTENSIONS / kind).glob("[!._]*.py")):
            files.setdefault(path.stem, path)
    return files


def import_extension(path: Path, needs: Sequence[str]) -> ModuleType:
    """Import one of `extension_files`, anew if it has been edited, and check that it defines the names in `needs`."""
    module = _module_from(path, path.read_bytes())
    if missing := [name for name in needs if not hasattr(module, name)]:
        raise UserError(
            f"{path} must define {listed(missing)}. If it only serves other modules, move it up to {EXTENSIONS}/."
        )
    return module


@cache
def _module_from(path: Path, source: bytes) -> ModuleType:
    import cloudpickle
    import xxhash

    # Two studies may each have a module of this name, and one process may work in both.
    module = ModuleType(f"{path.stem.replace('.', '_')}_{xxhash.xxh32_hexdigest(bytes(path) + source)}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    put_study_code_on_path()
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        lines = [
            step.lineno for step in traceback.extract_tb(error.__traceback__) if step.filename == str(path)
        ]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(
            f"{place}: {type(error).__name__}: {error}. Correct the file, or move it out of {path.parent}."
        ) from error
    # A worker process can't import it by that name, so its functions and classes are sent whole.
    cloudpickle.register_pickle_by_value(module)
    return module

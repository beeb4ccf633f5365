"""`lobule import`: write a manifest for a folder of images, a known data set or the demo."""

from pathlib import Path

from lobule.cohort.importers import import_cohort, sources
from lobule.commands.inputs import DEMO, ensure_demo
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.settings import ImportSettings
from lobule.study import study_root


def run(settings: ImportSettings) -> Path:
    """Import the source, and return its manifest."""
    source = settings.source
    if source not in (DEMO, *sources()):
        raise UserError(
            f"source: there is no importer '{source}'. Choose from: {listed([DEMO, *sources()])}."
        )
    if source == DEMO:
        manifest = ensure_demo(Path(settings.out or settings.path or study_root() / "data" / DEMO))
    elif not settings.path:
        raise UserError(f"path: say where the files are, as in `lobule import source={source} path=DIR`.")
    else:
        path = Path(settings.path)
        out = Path(
            settings.out or study_root() / "data" / (path.resolve().name if source == "folder" else source)
        )
        annotations = Path(settings.annotations) if settings.annotations else None
        imported = import_cohort(
            source, path, out, pattern=settings.pattern, annotations=annotations, mpp=settings.mpp
        )
        manifest = imported.manifest
        for note in imported.notes:
            say(note)
    say(f"Manifest {manifest}")
    return manifest

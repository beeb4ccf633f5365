"""`lobule convert`."""

from pathlib import Path

from lobule.annotations import read_annotations, write_geojson
from lobule.console import say
from lobule.errors import UserError
from lobule.settings import ConvertSettings
from lobule.slides import open_slide


def run(settings: ConvertSettings) -> Path:
    source = Path(settings.annotations)
    out = Path(settings.out or ".")
    if out.is_dir() or not out.suffix:
        out /= f"{source.stem}.geojson"
    if out.suffix.lower() not in (".geojson", ".json"):
        raise UserError(f"out: {out} should end in .geojson.")
    if out.exists() and (not settings.overwrite or out.samefile(source)):
        raise UserError(
            f"out: {out} exists, and may hold someone's work. Choose another name, or say overwrite=true."
        )
    slide = open_slide(settings.image, settings.mpp) if settings.image else None
    annotations = read_annotations(source, slide, masks=settings.masks.value)
    write_geojson(out, annotations, slide)
    for note in annotations.notes:
        say(note)
    say(f"Wrote {len(annotations)} shapes to {out}")
    return out

"""`lobule convert`: an annotation file of any format to QuPath's GeoJSON."""

from pathlib import Path

from lobule.annotations import read_annotations, write_geojson
from lobule.console import say
from lobule.errors import UserError
from lobule.outputs import Output, writing_results
from lobule.report.glossary import counted
from lobule.settings import ConvertSettings
from lobule.slides import open_slide


def run(settings: ConvertSettings) -> Path:
    """Convert the file, and return the GeoJSON file that was written."""
    source = Path(settings.annotations)
    out = Path(settings.out or ".")
    if out.is_dir() or not out.suffix:
        out /= f"{source.stem}.geojson"
    if out.suffix.lower() not in (".geojson", ".json"):
        raise UserError(f"out: {out} should end in .geojson.")
    if out.exists():
        if Output(out.parent, "convert", out.name).users_files([out.name]) or (
            source.exists() and out.samefile(source)
        ):
            raise UserError(
                f"out: {out} is the input, or was written or edited outside Lobule, so it may hold someone's work. "
                "Choose another name, or remove it yourself."
            )
        if not settings.overwrite:
            raise UserError(f"out: {out} exists. Choose another name, or say overwrite=true.")
    if settings.mpp and not settings.image:
        raise UserError("mpp= is the pixel size of the image. Give that too, with image=.")
    slide = open_slide(settings.image, settings.mpp) if settings.image else None
    annotations = read_annotations(source, slide, masks=settings.masks.value)
    with writing_results(out.parent, "convert", out.name) as staged:
        write_geojson(staged / out.name, annotations, slide)
    for note in annotations.notes:
        say(note)
    say(f"Wrote {counted(len(annotations), 'shape')} to {out}")
    return out

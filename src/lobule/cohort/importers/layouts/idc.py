"""Cruz-Roa et al.'s invasive ductal carcinoma tiles: `<patient>/<0 or 1>/<tile>.png`."""

from lobule.cohort.importers.source import Found, Request, files_under
from lobule.cohort.manifest import Entry
from lobule.errors import UserError


def find(request: Request) -> Found:
    """List the tiles, each labelled 0 or 1 by its folder."""
    tiles: dict[tuple[str, ...], Entry] = {}
    repeats = []
    for file in files_under(request.path):
        place = file.parts[-3:]
        if file.suffix != ".png" or place[-2] not in ("0", "1"):
            continue
        if place in tiles:  # one widely used download holds the whole set twice
            repeats.append(file.relative_to(request.path))
        else:
            tiles[place] = Entry(place[0], "", file, label=place[1])
    if not tiles:
        raise UserError(
            f"{request.path} has no <patient>/0/*.png or <patient>/1/*.png. Give the unpacked IDC folder."
        )
    found = Found(list(tiles.values()), ["Label 1 is invasive carcinoma. The set records no pixel size."])
    found.report("Second copies of tiles, left out", repeats)
    return found

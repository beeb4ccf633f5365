"""Bringing a manifest up to date with a new import, while keeping the user's columns, cells and choice of rows."""

from pathlib import Path

import pandas as pd

from lobule.cohort.manifest.entries import ManifestFolder
from lobule.cohort.manifest.table import manifest_table
from lobule.errors import UserError, listed


def updated_manifest(manifest: Path, before: Path, after: Path) -> tuple[pd.DataFrame, list[str]]:
    """The manifest with what has changed between two imports, and a note for each kind of change.

    A cell that the user edited stays, and so does the absence of a row that they deleted. If the file of the import
    `before` is missing, every cell that is filled counts as the user's.
    """
    table, folder = manifest_table(manifest), ManifestFolder(manifest)

    def by_image(frame: pd.DataFrame) -> pd.DataFrame:
        return frame.set_axis([folder.literal(cell) for cell in frame["image"].tolist()])

    new = by_image(manifest_table(after).frame)
    old = by_image(manifest_table(before).frame) if before.exists() else new.iloc[:0]
    own = by_image(table.frame)
    # The user may have respelt a path, as a spreadsheet on Windows does.
    own.index = pd.Index(
        [
            image if image in new.index else str(next(iter(folder.matches(cell)), image))
            for image, cell in zip(own.index, own["image"], strict=True)
        ]
    )
    if len(own) and not own.index.isin(new.index).any():
        raise UserError(
            f"{manifest} lists none of these images, so it is another cohort's. Set out= to another folder or, "
            "if the images have only moved, rename that manifest."
        )
    is_gone = own.index.isin(old.index) & ~own.index.isin(new.index)
    gone, own = own[is_gone], own[~is_gone].copy()
    added = new[~new.index.isin(old.index) & ~new.index.isin(own.index)]

    # Readers' tables refer to slide ids, so those never change.
    columns = new.columns.union(old.columns, sort=False).drop(["image", "slide_id"], errors="ignore")
    then, now = (
        frame[~frame.index.duplicated()].reindex(index=own.index, columns=columns).fillna("")
        for frame in (old, new)
    )
    theirs = own.reindex(columns=columns).fillna("")
    is_changed = (theirs == then) & (now != then) & own.index.isin(new.index)[:, None]
    for column in columns[is_changed.any()]:
        own[column] = theirs[column].mask(is_changed[column], now[column])

    changes = {"Added": added, "Updated": own[is_changed.any(axis=1)], "Removed, as no longer found": gone}
    notes = [
        f"{what} ({len(rows):,}): {listed((Path(image).name for image in rows.index), 5)}."
        for what, rows in changes.items()
        if len(rows)
    ]
    return pd.concat([own, added]).fillna("").rename(columns=table.headers), notes

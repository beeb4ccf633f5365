"""Predicting a list of slides into a folder, each on its own, and none twice."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from os.path import relpath
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import NamedTuple

import pandas as pd

from lobule.annotations import is_region
from lobule.annotations.labels import label_key
from lobule.annotations.table import of_kind
from lobule.cohort.cases import Case, Reading
from lobule.cohort.identifiers import file_stem
from lobule.cohort.manifest import Entry
from lobule.errors import UserError, listed
from lobule.inference.card import read_card
from lobule.inference.focus import Focus
from lobule.inference.predictions import Outputs, predicted_row, write_prediction
from lobule.inference.predictor import Predictor
from lobule.inference.records import Record
from lobule.inference.runtimes import choose_device, open_runtime
from lobule.lanes import in_lanes
from lobule.settings import Device
from lobule.tasks.plan import Plan

STAGING = ".partial-slide-"
# Images up to this size go through the lanes side by side; a larger one's windows do.
SMALL_PIXELS = 2100**2


class Order(NamedTuple):
    """One slide to predict: by which models' folders for each link, and a fingerprint of all that decides it."""

    entry: Entry
    models: tuple[tuple[Path, ...], ...]
    fingerprint: str
    pixels: int


@dataclass
class Job:
    out: Path
    reading: Reading
    outputs: Outputs
    within: str | None
    flips: bool | None
    device: Device
    reviewed: Plan | None = None
    """For scoring: predict only what was reviewed for this plan's task."""
    _members: dict = field(default_factory=dict)

    def record(self, entry: Entry) -> Record:
        return Record(self.out, f"slide.{file_stem(entry.slide_id)}")

    def row(self, order: Order) -> Entry:
        """A finished slide's row of the manifest. Its own columns are today's, whenever it was predicted."""
        stored = self.record(order.entry).stored["row"]
        models = "; ".join(
            " + ".join(Path(relpath(f, self.out)).as_posix() for f in link) for link in order.models
        )
        files = {column: self.out / name for column, name in stored["files"].items()}
        entry = predicted_row(order.entry)
        return replace(
            entry,
            label=stored["label"] or entry.label,
            mpp=entry.mpp or stored["mpp"],
            annotations=tuple(self.out / name for name in stored["annotations"]),
            extra={**entry.extra, **stored["columns"], **files, "model": models},
        )

    def _run(
        self, orders: Sequence[Order], progress: Callable[[float], None]
    ) -> Iterator[tuple[Order, str | None]]:
        """Each order with the reason why it failed, if it did. `progress` is told of the pixels done."""
        loading = Lock()

        def attempt(order: Order) -> tuple[Order, str | None]:
            with loading:
                links = [Predictor(list(map(self._member, link)), self.flips) for link in order.models]
            done = 0.0

            def advance(share: float) -> None:
                nonlocal done
                done += share
                progress(share * order.pixels)

            try:
                self._predict(order, links, advance)
            except UserError as error:
                return order, str(error)
            # Whatever a strange file provokes in a library, the other slides are still wanted. Not so a full disk.
            except Exception as error:
                if isinstance(error, OSError) and not isinstance(error, FileNotFoundError | PermissionError):
                    raise
                return order, repr(error)
            finally:
                advance(1 - done)
            return order, None

        for small, group in groupby(orders, lambda order: order.pixels <= SMALL_PIXELS):
            listed_group = list(group)
            yield from (in_lanes if small and len(listed_group) > 1 else map)(attempt, listed_group)

    def failures(
        self, orders: Sequence[Order], progress: Callable[[float], None] = lambda _: None
    ) -> dict[str, str]:
        return {order.entry.slide_id: reason for order, reason in self._run(orders, progress) if reason}

    def _member(self, folder: Path) -> tuple:
        if folder not in self._members:
            self._members[folder] = read_card(folder), open_runtime(folder, choose_device(self.device))
        return self._members[folder]

    def _predict(self, order: Order, links: list[Predictor], progress: Callable[[float], None]) -> None:
        record, case = self.record(order.entry), Case(order.entry, self.reading)
        record.refuse_edited()
        regions = self._regions(case) if self.within else None
        wanted = links[0].task.labels(case, self.reviewed).touches if self.reviewed else None
        focus = Focus(case, None if regions is None else regions["geometry"].to_numpy(), wanted=wanted)
        with TemporaryDirectory(prefix=STAGING, dir=self.out) as staged:
            bare = replace(focus, case=replace(case, entry=replace(case.entry, label=None, extra={})))
            entry = write_prediction(links, bare, Path(staged), self.outputs, regions, progress)
            files = {key: value.name for key, value in entry.extra.items() if isinstance(value, Path)}
            row = {
                "label": entry.label,
                "mpp": self.reading.mpp and case.slide.mpp,
                "annotations": [path.name for path in entry.annotations],
                "files": files,
                "columns": {key: value for key, value in entry.extra.items() if key not in files},
            }
            record.commit(Path(staged), order.fingerprint, row)

    def _regions(self, case: Case) -> pd.DataFrame:
        within = str(self.within)
        areas = of_kind(case.annotations.shapes, "areas")
        found = areas["label"].unique()
        labels = [
            x for x in found if label_key(x) == label_key(within) or (is_region(within) and is_region(x))
        ]
        if not labels:
            raise UserError(
                f"within={within}: it has no such outline. Its labels: {listed(found) or 'none'}."
            )
        regions = areas.loc[areas["label"].isin(labels), ["id", "label", "geometry", "origin", "file"]]
        # A region of interest now says where this model searched, whatever it was drawn for.
        return regions.assign(
            id="region-" + regions["id"], label="ROI" if is_region(within) else regions["label"]
        )

"""Predicting a list of slides into a folder. A slide that fails spares the rest, and a finished one is kept."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from os.path import relpath
from pathlib import Path
from threading import Lock, get_ident
from typing import NamedTuple

import pandas as pd

from lobule.annotations import is_region
from lobule.annotations.classes import label_key
from lobule.annotations.table import of_kind
from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.identifiers import file_stem
from lobule.cohort.manifest import Entry
from lobule.errors import UserError, listed
from lobule.files import remove
from lobule.inference.card import ModelCard, read_card
from lobule.inference.predictions import Outputs, predicted_row, write_prediction
from lobule.inference.predictor import Predictor, Runtime, choose_device
from lobule.inference.runs import open_runtime
from lobule.inference.windows import InferenceRegion, Progress
from lobule.outputs import Output, staging_folder
from lobule.settings import Device
from lobule.tasks.plan import Plan
from lobule.threads import thread_map

COMMAND = "predict"
# Images up to this size are predicted several at a time. Of a larger one, the threads share the windows.
SMALL_PIXELS = 2100**2


class SlideJob(NamedTuple):
    """One slide to predict.

    Attributes:
        models: For each stage of the chain, the folders of the models that are averaged.
        fingerprint: Of everything that decides the prediction.
        pixels: The slide's level-0 area, for progress and scheduling.
    """

    entry: Entry
    models: tuple[tuple[Path, ...], ...]
    fingerprint: str
    pixels: int


@dataclass
class PredictionJob:
    """Predicts slides into the folder `out`. It can be sent to other processes.

    Attributes:
        within: The label of the outlines to which prediction keeps.
        flips: Whether to average flipped views; None leaves it to each model.
        reviewed: For scoring: predict only what was reviewed for this plan's task.
        trained_mpp: The pixel size of the images that any model working in pixels was trained on.
    """

    out: Path
    read_options: ReadOptions
    outputs: Outputs
    within: str | None
    flips: bool | None
    device: Device
    reviewed: Plan | None = None
    trained_mpp: float | None = None

    def due(self, slides: Sequence[SlideJob]) -> list[SlideJob]:
        """The slides whose files are missing, or were made from other inputs."""
        return [slide for slide in slides if not self._output(slide).is_complete(slide.fingerprint)]

    def is_corrected(self, slide: SlideJob) -> bool:
        """Whether the user has edited an earlier prediction of this slide, and all of its files are still there."""
        output = self._output(slide)
        is_whole = all((self.out / name).is_file() for name in output.files)
        return bool(output.record.get("row")) and is_whole and bool(output.users_files())

    def row(self, slide: SlideJob) -> Entry:
        """A finished slide's row of the predictions' manifest, with the cohort's other columns as they are now."""
        stored = self._output(slide).record["row"]
        models = "; ".join(
            " + ".join(Path(relpath(f, self.out)).as_posix() for f in stage) for stage in slide.models
        )
        files = {column: self.out / name for column, name in stored["files"].items()}
        entry = predicted_row(slide.entry)
        return replace(
            entry,
            label=stored["label"] or entry.label,
            mpp=entry.mpp or stored["mpp"],
            annotations=tuple(self.out / name for name in stored["annotations"]),
            extra={**entry.extra, **stored["columns"], **files, "model": models},
        )

    def predict(self, slides: Sequence[SlideJob], progress: Progress = lambda _: None) -> dict[str, str]:
        """Predict these slides, and return the reason for each that failed. `progress` is told of the pixels done."""
        loading = Lock()

        @cache
        def opened(folder: Path) -> tuple[ModelCard, Runtime]:
            return read_card(folder).in_microns(self.trained_mpp), open_runtime(
                folder, choose_device(self.device)
            )

        @cache
        def predictor(folders: tuple[Path, ...]) -> Predictor:
            return Predictor(list(map(opened, folders)), self.flips)

        def attempt(slide: SlideJob) -> tuple[str, str | None]:
            with loading:
                stages = list(map(predictor, slide.models))
            # One for each thread: making and removing a folder takes longer than predicting a small image.
            staged = staging / str(get_ident())
            return slide.entry.slide_id, self._attempt(slide, stages, staged, progress)

        reasons: dict[str, str | None] = {}
        with staging_folder(self.out, COMMAND) as staging:
            for are_small, grouped in groupby(slides, lambda slide: slide.pixels <= SMALL_PIXELS):
                group = list(grouped)
                reasons.update((thread_map if are_small and len(group) > 1 else map)(attempt, group))
        return {slide_id: reason for slide_id, reason in reasons.items() if reason}

    def _output(self, slide: SlideJob) -> Output:
        return Output(self.out, "slide", file_stem(slide.entry.slide_id))

    def _attempt(
        self, slide: SlideJob, stages: list[Predictor], staged: Path, progress: Progress
    ) -> str | None:
        """Why the slide failed, if it did."""
        done = 0.0

        def advance(share: float) -> None:
            nonlocal done
            done += share
            progress(share * slide.pixels)

        try:
            staged.mkdir(exist_ok=True)
            self._write(slide, stages, staged, advance)
        except UserError as error:
            return str(error)
        # A strange file may raise anything in a library, and the other slides should go on. A full disk stops all.
        except Exception as error:
            if isinstance(error, OSError) and not isinstance(error, FileNotFoundError | PermissionError):
                raise
            return repr(error)
        finally:
            advance(1 - done)
            for leftover in staged.glob("*"):
                remove(leftover)
        return None

    def _write(self, slide: SlideJob, stages: list[Predictor], staged: Path, progress: Progress) -> None:
        output, case = self._output(slide), Case(slide.entry, self.read_options)
        output.refuse_users_files()
        regions = self._regions(case) if self.within else None
        wanted = stages[0].task.labels(case, self.reviewed).touches if self.reviewed else None
        region = InferenceRegion(
            case, None if regions is None else regions["geometry"].to_numpy(), wanted=wanted
        )
        bare = replace(region, case=replace(case, entry=replace(case.entry, label=None, extra={})))
        entry = write_prediction(stages, bare, staged, self.outputs, regions, progress)
        files = {key: value.name for key, value in entry.extra.items() if isinstance(value, Path)}
        row = {
            "label": entry.label,
            "mpp": self.read_options.mpp and case.slide.mpp,
            "annotations": [path.name for path in entry.annotations],
            "files": files,
            "columns": {key: value for key, value in entry.extra.items() if key not in files},
        }
        output.commit(staged, slide.fingerprint, row)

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

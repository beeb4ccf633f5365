"""Predicting a list of slides into a folder. A slide that fails spares the rest, and a finished one is kept."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import groupby
from os.path import relpath
from pathlib import Path
from typing import NamedTuple

import numpy as np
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
from lobule.inference.measurements import UNCERTAINTY
from lobule.inference.predictions import Outputs, classified_together, predicted_row, write_prediction
from lobule.inference.predictor import Predictor, choose_device
from lobule.inference.runs import open_runtime
from lobule.inference.runtimes import Runtime
from lobule.inference.spreading import map_images
from lobule.inference.windows import InferenceRegion, Progress
from lobule.jobs.pool import Mapper, StaysHere
from lobule.jobs.worker import JobLost
from lobule.outputs import Output, staging_folder
from lobule.settings import Device
from lobule.study import PRETRAINED, shipped
from lobule.tasks.plan import Plan

COMMAND = "predict"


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

    def rows(self, slide: SlideJob) -> tuple[Entry, dict[str, object]]:
        """A finished slide's rows: of the manifest, with the cohort's other columns as they are now; and measured."""
        stored = self._output(slide).record["row"]
        files = {column: self.out / name for column, name in stored["files"].items()}
        entry = predicted_row(slide.entry)
        row = replace(
            entry,
            label=stored["label"] or entry.label,
            mpp=entry.mpp or stored["mpp"],
            annotations=tuple(self.out / name for name in stored["annotations"]),
            extra={
                **entry.extra,
                **stored["columns"],
                **files,
                "model": _listed_models(slide.models, self.out.absolute()),
            },
        )
        ids = {"patient_id": entry.patient_id, "slide_id": entry.slide_id}
        chances = {key: value for key, value in stored["columns"].items() if key.startswith("p_")}
        if chances:
            chances[UNCERTAINTY] = round(1 - max(map(float, chances.values())), 3)
        return row, ids | stored.get("measurements", {}) | chances

    def predict(self, slides: Sequence[SlideJob], progress: Progress = lambda _: None) -> dict[str, str]:
        """Predict these slides, and return the reason for each that failed. `progress` is told of the pixels done."""
        # Images that have the same models can share batches.
        slides = sorted(slides, key=lambda slide: slide.models)
        ensembles = {folders for slide in slides for folders in slide.models}
        predictors = open_predictors(ensembles, self.device, self.flips, self.trained_mpp)
        reasons = map_images(
            partial(self._predict_share, predictors, StaysHere(progress)),
            slides,
            [slide.pixels for slide in slides],
            any(each.has_device for each in predictors.values()),
        )
        return {slide.entry.slide_id: reason for slide, reason in zip(slides, reasons, strict=True) if reason}

    def _output(self, slide: SlideJob) -> Output:
        return Output(self.out, "slide", file_stem(slide.entry.slide_id))

    def _predict_share(
        self,
        predictors: dict[tuple[Path, ...], Predictor],
        progress: Progress,
        share: Sequence[SlideJob],
        mapper: Mapper,
    ) -> list[str | None]:
        """For each slide, why it failed, if it did."""
        reasons, done, pixels = [], 0.0, sum(slide.pixels for slide in share)

        def advance(part: float) -> None:
            """A lone slide reports block by block."""
            nonlocal done
            if len(share) == 1:
                done += part
                progress(part * pixels)

        # One for them all: making and removing a folder takes longer than predicting a small image.
        with staging_folder(self.out, COMMAND) as staged:
            for models, grouped in groupby(share, lambda slide: slide.models):
                slides, stages = list(grouped), [predictors[folders] for folders in models]
                cases = [
                    Case(replace(slide.entry, label=None, extra={}), self.read_options) for slide in slides
                ]
                wholes = [] if self.within else list(map(InferenceRegion, cases))
                known = classified_together(stages, wholes, self.outputs.uncertainty) or [None] * len(slides)
                for slide, case, scores in zip(slides, cases, known, strict=True):
                    write = partial(self._write, slide, case, stages, staged, mapper, scores, advance)
                    reasons.append(_failure(write, staged))
        progress((1 - done) * pixels)
        return reasons

    def _write(
        self,
        slide: SlideJob,
        case: Case,
        stages: list[Predictor],
        staged: Path,
        mapper: Mapper,
        scores: np.ndarray | None,
        progress: Progress,
    ) -> None:
        output = self._output(slide)
        output.refuse_users_files()
        regions = self._regions(case) if self.within else None
        wanted = None
        if self.reviewed:
            wanted = stages[0].task.labels(Case(slide.entry, self.read_options), self.reviewed).touches
        region = InferenceRegion(
            case, None if regions is None else regions["geometry"].to_numpy(), wanted=wanted
        )
        entry, measurements = write_prediction(
            stages, region, staged, self.outputs, mapper, scores, regions, progress
        )
        files = {key: value.name for key, value in entry.extra.items() if isinstance(value, Path)}
        row = {
            "label": entry.label,
            "mpp": self.read_options.mpp and case.slide.mpp,
            "annotations": [path.name for path in entry.annotations],
            "files": files,
            "columns": {key: value for key, value in entry.extra.items() if key not in files},
            "measurements": measurements,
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


def open_predictors(
    ensembles: Iterable[tuple[Path, ...]], device: Device, flips: bool | None, trained_mpp: float | None
) -> dict[tuple[Path, ...], Predictor]:
    """A predictor for each set of models' folders. A model that is in several is loaded once."""

    @cache
    def opened(folder: Path) -> tuple[ModelCard, Runtime]:
        return read_card(folder).in_microns(trained_mpp), open_runtime(folder, choose_device(device))

    return {folders: Predictor(list(map(opened, folders)), flips) for folders in ensembles}


@lru_cache(64)
def _listed_models(models: tuple[tuple[Path, ...], ...], out: Path) -> str:
    def name(folder: Path) -> str:
        return folder.name if folder.parent == shipped(PRETRAINED) else Path(relpath(folder, out)).as_posix()

    return "; ".join(" + ".join(map(name, stage)) for stage in models)


def _failure(write: Callable[[], None], staged: Path) -> str | None:
    """Write a slide's files through an empty staging folder, and leave that empty. Returns why it failed, if it did."""
    try:
        write()
    # A strange file may raise anything in a library, and the other slides should go on.
    except Exception as error:
        is_disk_error = isinstance(error, OSError) and not isinstance(
            error, FileNotFoundError | PermissionError
        )
        if is_disk_error or isinstance(error, JobLost):
            raise
        return str(error) if isinstance(error, UserError) else repr(error)
    finally:
        for leftover in staged.iterdir():
            remove(leftover)
    return None

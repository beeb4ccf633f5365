"""Opening a cohort for an analysis, and reading its shapes. Drawn and predicted shapes are treated alike."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import TypeVar

import pandas as pd
import shapely
from threadpoolctl import threadpool_limits

from lobule.analyses.findings import Exclude, Excluded
from lobule.annotations import IGNORE, Annotations, ClassMap, find_review, is_region
from lobule.annotations.areas import Review
from lobule.annotations.classes import label_key
from lobule.annotations.table import Kind, of_kind
from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.checks import missing_image_problems, refuse_errors
from lobule.cohort.identifiers import match_key
from lobule.cohort.identity_checks import image_problems
from lobule.cohort.inventory import Inventory, image_inventory
from lobule.cohort.manifest import Entry, read_manifest
from lobule.cohort.patients import read_patients
from lobule.cohort.plausibility import pixel_size_problems
from lobule.cohort.splits import note_test_scoring, sealed_patients, split_cohort
from lobule.errors import UserError
from lobule.jobs.running import process_map
from lobule.settings import SlideAnalysisSettings, Splitting
from lobule.study import study_root

Result = TypeVar("Result")
Part = TypeVar("Part")
Pooled = TypeVar("Pooled")
SEALED, NOT_SEALED = "sealed for testing; use split=test or split=all to include them", "not a test patient"


@dataclass
class OpenCohort:
    """A checked cohort: the slides to measure, the clinical table, and what has been left out so far."""

    inventory: Inventory
    """The images of every row of the manifest, including rows that are left out."""
    entries: list[Entry]
    splitting: Splitting
    clinical: pd.DataFrame | None
    excluded: list[Excluded]
    is_demo: bool

    @property
    def synthetic(self) -> bool:
        return self.inventory.synthetic

    @property
    def folder(self) -> Path:
        return self.inventory.cohort.path.parent

    def folds(self) -> dict[str, str]:
        """Each patient's fold in the study's split. Sealed patients have the fold "test"."""
        return split_cohort(self.inventory, self.splitting, study_root()).repeats[0]

    def reasons_left_out(self) -> str:
        """The commonest reasons for which slides and patients were left out, as text for a message."""
        counts = Counter(excluded.reason for excluded in self.excluded)
        return " ".join(f"Left out {count}: {reason}." for reason, count in counts.most_common(3))

    def measure(self, function: Callable[[Case], Result]) -> list[tuple[Entry, Result]]:
        """Apply `function` to each slide, and return each manifest entry with its result.

        A slide for which it raises `Exclude` is added to `excluded`. It is an error if no slide is left.
        Slides may be measured in other processes, so `function` must return all that it finds, and change nothing.
        """
        on_slide = partial(_outcome, function, self.inventory.reading, self.inventory.cohort.path)
        return self._kept(process_map(on_slide, self.entries, "Measuring"))

    def measure_patients(
        self, function: Callable[[Case], tuple[Result, Part]], pool: Callable[[list[Part]], Pooled]
    ) -> tuple[list[tuple[Entry, Result]], dict[str, Pooled]]:
        """Like `measure`, where `function` also returns a part that is too large to keep, such as every nucleus.

        Each patient's parts are pooled as soon as they are made. What `pool` makes of them is returned too, by patient.
        """
        on_slide = partial(_outcome, function, self.inventory.reading, self.inventory.cohort.path)

        def on_patient(entries: list[Entry]) -> tuple[list[Result | Excluded], dict[str, Pooled]]:
            outcomes = list(map(on_slide, entries))
            parts = [each[1] for each in outcomes if not isinstance(each, Excluded)]
            results = [each if isinstance(each, Excluded) else each[0] for each in outcomes]
            return results, {entries[0].patient_id: pool(parts)} if parts else {}

        patients = [list(own) for _, own in groupby(self.entries, lambda entry: entry.patient_id)]
        found = process_map(on_patient, patients, "Measuring")
        pooled = {patient: value for _, own in found for patient, value in own.items()}
        return self._kept(list(chain.from_iterable(results for results, _ in found))), pooled

    def _kept(self, outcomes: list[Result | Excluded]) -> list[tuple[Entry, Result]]:
        self.excluded += [each for each in outcomes if isinstance(each, Excluded)]
        pairs = zip(self.entries, outcomes, strict=True)
        results = [(entry, each) for entry, each in pairs if not isinstance(each, Excluded)]
        if not results:
            raise UserError(
                f"{self.inventory.cohort.path}: every slide is excluded. {self.reasons_left_out()}"
            )
        return results


def _outcome(
    function: Callable[[Case], Result], reading: ReadOptions, manifest: Path, entry: Entry
) -> Result | Excluded:
    try:
        # On one thread wherever it runs, since the last digits of k-means depend on their number.
        with threadpool_limits(1):
            return function(Case(entry, reading))
    except Exclude as reason:
        return Excluded(entry.patient_id, entry.slide_id, str(reason))
    except UserError as error:
        raise UserError(f"{manifest}, row {entry.row}: {error}") from error


def open_cohort(
    settings: SlideAnalysisSettings, demo: str = "truth", is_second_manifest: bool = False
) -> OpenCohort:
    """Read and check a manifest, and choose the annotated slides of the patients that `split` asks for.

    Args:
        settings: The analysis's settings.
        demo: The manifest of the demo to use if `settings.cohort` is not given.
        is_second_manifest: Whether it lists further slides of the main cohort's patients, such as serial sections.
    """
    root, patients = study_root(), settings.patients
    if settings.cohort:
        manifest = Path(settings.cohort)
    else:
        from lobule.demo import ensure_manifest

        manifest = ensure_manifest(root / "data" / "demo", demo)
        patients = patients or str(manifest.with_name("patients.csv"))
    unmarked = settings.unmarked and settings.unmarked.value
    reading = ReadOptions(settings.mpp, False, settings.masks.value, unmarked, settings.check_copies)
    cohort = read_manifest(manifest)
    refuse_errors(missing_image_problems(cohort))
    inventory = image_inventory(cohort, reading, root)
    refuse_errors([*image_problems(inventory), *pixel_size_problems(inventory)])
    splitting = Splitting.of(
        settings, patients=patients, same_patients=is_second_manifest or settings.same_patients
    )
    sealed, side = sealed_patients(inventory, splitting, root), settings.split.value
    if sealed and side != "train" and not is_second_manifest:
        note_test_scoring(inventory, root, f"analysis={settings.analysis}")

    entries, excluded = [], []
    for patient, rows in cohort.patients.items():
        if side != "all" and (patient in sealed) != (side == "test"):
            excluded.append(Excluded(patient, "", SEALED if patient in sealed else NOT_SEALED))
            continue
        entries += [entry for entry in rows if entry.annotations]
        excluded += [Excluded(patient, e.slide_id, "no annotation file") for e in rows if not e.annotations]
    clinical = read_patients(patients, settings.patient_column) if patients else None
    if clinical is not None:
        spelling = {match_key(patient): patient for patient in cohort.patients}
        clinical = clinical.rename(index=lambda patient: spelling.get(match_key(patient), patient))
    return OpenCohort(inventory, entries, splitting, clinical, excluded, not settings.cohort)


def class_map_for(settings: SlideAnalysisSettings, *names: str) -> ClassMap:
    """The map from the user's labels to the classes `names`.

    An analysis fixes its own classes, so the setting `classes` can only rename labels.
    """
    given = settings.classes if isinstance(settings.classes, dict) else {}
    return ClassMap(names, {label_key(label): str(target) for label, target in given.items()})


def labelled(case: Case, settings: SlideAnalysisSettings, kind: Kind, *labels: str) -> pd.DataFrame:
    """A slide's shapes of one kind that have any of these labels, after `classes` has renamed them.

    Labels match whatever their case. The result spells them as in `labels`.
    """
    shapes, renamed = case.annotations.shapes, class_map_for(settings).target
    wanted = {label_key(label): label for label in labels}
    spelt = shapes["label"].map(
        {name: wanted.get(label_key(renamed(name))) for name in shapes["label"].unique()}
    )
    return of_kind(shapes.assign(label=spelt.astype("str"))[spelt.notna()], kind).reset_index(drop=True)


def review_of(
    case: Case,
    annotations: Annotations,
    class_map: ClassMap,
    found: pd.DataFrame,
    kind: Kind,
    unmarked: str | None,
) -> Review:
    """The parts of a slide that were searched for some shapes, without the areas marked as ignored.

    A model is taken to have searched the whole slide, unless its own file has regions of interest.

    Args:
        case: The slide.
        annotations: All of its shapes, including the regions of interest.
        class_map: The classes that were searched for.
        found: The shapes of those classes, which tell whether a person or a model made them.
        kind: Whether those shapes are points or areas.
        unmarked: What tissue outside the shapes counts as when there are no regions of interest.
    """
    areas = of_kind(annotations.shapes, "areas")
    labels = areas["label"].unique()
    regions = areas[areas["label"].isin([name for name in labels if is_region(class_map.target(name))])]
    if (found["origin"] == "predicted").any() and not regions["file"].isin(found["file"].unique()).any():
        extent = shapely.box(*case.extent.corners)
        review = Review((extent,) * (len(class_map.names) + 1), extent)
    else:
        if kind == "areas":
            others = {label_key(name): "skip" for name in class_map.unknown(labels)}
            class_map = replace(class_map, targets={**class_map.targets, **others})
        review = find_review(annotations, class_map, case.slide, kind, region=case.extent, unmarked=unmarked)
    is_ignored = areas["label"].isin([name for name in labels if class_map.index(name) == IGNORE])
    ignored = shapely.union_all(areas["geometry"][is_ignored].to_numpy())
    return Review(tuple(area - ignored for area in review.searched), review.complete - ignored)

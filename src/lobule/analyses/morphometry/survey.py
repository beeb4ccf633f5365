"""A cohort's features, a row per patient."""

from dataclasses import dataclass

import pandas as pd

from lobule.analyses.findings import Excluded
from lobule.analyses.morphometry import MorphometrySettings
from lobule.analyses.morphometry.features import FEATURES, measure_nuclei, pooled_features
from lobule.analyses.morphometry.nuclei import find_nuclei
from lobule.analyses.morphometry.summaries import Features, Samples
from lobule.analyses.slides import OpenCohort
from lobule.cohort.cases import Case


@dataclass(frozen=True)
class Survey:
    features: pd.DataFrame
    """Indexed by `patient_id`. A patient with too few nuclei has a row of NaN."""
    slides: pd.DataFrame

    @property
    def measured(self) -> pd.DataFrame:
        return self.features.dropna(how="all")


def survey(cohort: OpenCohort, settings: MorphometrySettings) -> Survey:
    rows: dict[str, Features] = {}
    # A patient's slides come together, so only one patient's nuclei are held at a time.
    waiting: dict[str, list[Samples]] = {}

    def pool() -> None:
        rows.update({patient: pooled_features(slides) for patient, slides in waiting.items()})
        waiting.clear()

    def measure(case: Case) -> dict[str, float]:
        if case.entry.patient_id not in waiting:
            pool()
        nuclei, implausible = find_nuclei(case, settings)
        waiting.setdefault(case.entry.patient_id, []).append(measure_nuclei(nuclei, case.slide, settings))
        return {
            "nuclei": len(nuclei),
            "cut_by_edge": int(nuclei.cut.sum()),
            "wrong_size": implausible,
            "regions": len(set(nuclei.region.tolist())),
            "area_mm2": nuclei.area.area * nuclei.mpp**2 / 1e6,
            "mpp": nuclei.mpp,
        }

    slides = [
        {"patient_id": e.patient_id, "slide_id": e.slide_id, **row} for e, row in cohort.measure(measure)
    ]
    pool()
    patients = pd.Index(dict.fromkeys(entry.patient_id for entry in cohort.entries), name="patient_id")
    features = pd.DataFrame([rows.get(patient, {}) for patient in patients], patients, list(FEATURES), float)
    few = features["graph_nuclei"] < settings.fewest_nuclei
    cohort.excluded += [
        Excluded(patient, "", f"{count:.0f} nuclei, and fewest_nuclei is {settings.fewest_nuclei}")
        for patient, count in features.loc[few, "graph_nuclei"].items()
    ]
    return Survey(features.mask(few, axis="index"), pd.DataFrame(slides))

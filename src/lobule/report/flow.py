"""The flow of patients from the manifest to the results, and who they are."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from lobule.cohort.manifest import Cohort, Entry
from lobule.report.document import TABLES, Section
from lobule.report.glossary import counted
from lobule.report.groups import characteristics, patient_variables


class Step(NamedTuple):
    step: str
    patients: int
    images: int


def flow_section(
    cohort: Cohort,
    sealed: Collection[str],
    labelled: Sequence[Entry],
    unscored: Sequence[Entry],
    scored: Collection[str],
    clinical: pd.DataFrame | None,
) -> Section:
    """Outside the test set, `labelled` images have something to score against, and `unscored` only predictions."""
    with_labels = {entry.patient_id for entry in labelled}
    only_predicted = {entry.patient_id for entry in unscored} - with_labels
    sealed_images = sum(len(cohort.patients[patient]) for patient in sealed)
    scored_images = sum(entry.patient_id in scored for entry in labelled)
    left_out = [
        Step("Sealed for testing", len(sealed), sealed_images),
        Step(
            "Not annotated",
            len(cohort.patients) - len(sealed) - len(with_labels) - len(only_predicted),
            len(cohort.entries) - sealed_images - len(labelled) - len(unscored),
        ),
        Step("Unreviewed predictions: trained on, not scored", len(only_predicted), len(unscored)),
        Step("In folds that were not scored", len(with_labels) - len(scored), len(labelled) - scored_images),
    ]
    steps = [
        Step("In the cohort", len(cohort.patients), len(cohort.entries)),
        *(step for step in left_out if step.images),
        Step("Scored", len(scored), scored_images),
    ]
    table = characteristics(patient_variables(sorted(scored), cohort, clinical))
    shown = table.assign(variable=table["variable"].mask(table["variable"].duplicated(), ""))
    sentences = [
        "The table describes the patients who were scored." if len(table) else "",
        "Sealed patients are only counted." if sealed else "",
    ]
    return Section(
        "Patients",
        " ".join(filter(None, sentences)),
        {f"{TABLES}/flow": pd.DataFrame(steps), f"{TABLES}/characteristics": table},
        {"flow": _diagram(steps)},
        shown={
            f"{TABLES}/flow": pd.DataFrame(),
            f"{TABLES}/characteristics": shown.rename(columns=str.capitalize),
        },
    )


def _diagram(steps: list[Step]) -> Figure:
    figure = Figure(figsize=(6, 0.7 * len(steps) + 0.2))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 1), ylim=(len(steps) - 0.5, -0.5))
    axes.set_axis_off()
    trunk, last = 0.2, len(steps) - 1
    for row, (step, patients, images) in enumerate(steps):
        aside = 0 < row < last
        axes.annotate(
            f"{step}\n{counted(patients, 'patient')}, {counted(images, 'image')}",
            (trunk, row if aside else last - 0.3),
            (0.65 if aside else trunk, row),
            ha="center",
            va="center",
            bbox={
                "boxstyle": "round,pad=0.5",
                "facecolor": "white" if aside else "#e3eef8",
                "edgecolor": "grey",
            },
            arrowprops={"arrowstyle": "<-" if aside else "->", "shrinkB": 0} if row < last else None,
        )
    return figure

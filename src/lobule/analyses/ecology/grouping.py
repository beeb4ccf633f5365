"""The cohort's groups, from its manifest or its clinical table."""

import pandas as pd

from lobule.analyses.ecology import EcologySettings
from lobule.analyses.ecology.serial import concordance
from lobule.analyses.groups.columns import PATIENT, Columns, Grouping, read_grouping
from lobule.analyses.slides import OpenCohort
from lobule.analyses.statistics import false_discovery, refuse_mixed_patients
from lobule.report.document import Section
from lobule.report.figures import new_figure
from lobule.tables import Table

MOST_PANELS = 4


def cohort_grouping(cohort: OpenCohort, settings: EcologySettings) -> Grouping | None:
    """Indexed by slide id. Made before any slide is measured, so that a misspelt column costs no time."""
    if settings.group in (None, "none") or not cohort.entries:
        return None
    rows = [
        {
            **entry.extra,
            PATIENT: entry.patient_id,
            "label": entry.label,
            "site": entry.site,
            "scanner": entry.extra.get("scanner") or cohort.inventory.case(entry).slide.scanner,
        }
        for entry in cohort.entries
    ]
    frame = pd.DataFrame(rows, [entry.slide_id for entry in cohort.entries]).dropna(axis="columns", how="all")
    frame = frame.astype("str").fillna("")
    has_labels = "label" in frame or (cohort.clinical is not None and "label" in cohort.clinical)
    if settings.group == "label" and not has_labels:
        return None
    assert settings.group
    path = cohort.inventory.cohort.path
    columns = Columns(Table(path, frame, {name: name for name in frame}), frame[PATIENT], cohort.clinical)
    grouping = read_grouping(columns, frame.index.to_series(), settings.group, settings)
    group = str(grouping.groups.name)
    source = f"{path} (group=none measures the slides without comparing them)"
    refuse_mixed_patients(frame[[PATIENT]].assign(**{group: grouping.groups}), group, PATIENT, source)
    return grouping


def abundance_section(patients: pd.DataFrame, groups: pd.Series) -> Section:
    """The paper's check that the score is more than lymphocytes' abundance. Both have a row per patient."""
    parts = list(patients[["lymphocyte_share", "colocalisation"]].groupby(groups, observed=True))
    columns = min(len(parts), MOST_PANELS)
    figure = new_figure(columns, -(-len(parts) // columns))[0]
    table = pd.DataFrame(
        {"group": name, **concordance(axes, part, str(name))}
        for axes, (name, part) in zip(figure.axes, parts, strict=False)
    )
    for axes in figure.axes[len(parts) :]:
        axes.remove()
    return Section(
        "Colocalisation against abundance",
        "Spearman's correlation over patients, within each group.",
        {"abundance": table.assign(q=false_discovery(table["p"]))},
        {"abundance": figure},
    )

"""`analysis=inertia`."""

from dataclasses import replace

import pandas as pd

from lobule.analyses.findings import Excluded, Findings
from lobule.analyses.inertia import CLUSTER_COUNTS, InertiaSettings
from lobule.analyses.inertia.detection import detect
from lobule.analyses.inertia.diagnoses import diagnoses, positives
from lobule.analyses.inertia.figures import LEGEND, detection_figure, overlays
from lobule.analyses.inertia.measuring import measure
from lobule.analyses.inertia.tile_map import COMPARTMENTS
from lobule.analyses.slides import OpenCohort, open_cohort
from lobule.analyses.statistics import compare_groups, group_figure, mean_estimate, patient_means
from lobule.analyses.statistics.confounding import tracks
from lobule.cohort.own_split import TEST
from lobule.errors import UserError, listed
from lobule.evaluation import Estimate
from lobule.report.document import Section
from lobule.settings.kinds import Sides

VALUES = [f"{name}_{value}" for name in COMPARTMENTS for value in ("inertia", "per_image", "per_compartment")]
MOST_SLIDES_SHOWN = 6
# A slide scanned this much more coarsely than it is read has lost detail that the others have.
COARSE = 1.25


def run(settings: InertiaSettings) -> Findings:
    settings.check()
    test_only = settings.split == Sides.test
    # Test patients are scored with thresholds from all the others, who must be measured too.
    cohort = open_cohort(replace(settings, split=Sides.all) if test_only else settings, "compartments")
    if test_only and TEST not in cohort.folds().values():
        raise UserError(
            f"split=test: {cohort.inventory.cohort.path} has no test patients. Leave `split` out."
        )
    groups = diagnoses(cohort, settings)
    positive = positives(groups, settings, cohort.synthetic)
    measured = cohort.measure(lambda case: measure(case, settings))
    every = pd.DataFrame(
        {"patient_id": entry.patient_id, "slide_id": entry.slide_id, "group": groups.get(entry.patient_id)}
        | result.row(k, settings.pixel_um)
        for entry, result in measured
        for k in CLUSTER_COUNTS
    )
    slides = every[every["clusters"] == settings.clusters].reset_index(drop=True)
    patients = patient_means(slides, VALUES, "patient_id", "group")
    findings = Findings("Colour inertia", cohort.synthetic, _opening(slides, settings), {}, patients)
    findings.excluded, findings.files = cohort.excluded, {"inertia": every}

    columns = [f"{name}_per_{settings.normalise}" for name in COMPARTMENTS]
    findings.metrics |= {f"mean/{name}": mean_estimate(patients[name]) for name in VALUES}
    if slides["group"].nunique() > 1:
        _add_groups(findings, slides, columns)
        sites = patients["patient_id"].map({entry.patient_id: entry.site for entry, _ in measured})
        if tracks(pd.crosstab(sites, patients["group"])):
            findings.summary += (
                "\n\nWarning: site tracks the diagnoses, so staining alone may tell them apart."
            )
    known = patients.dropna(subset="group").assign(cancer=lambda table: table["group"].isin(positive))
    if min(known["cancer"].sum(), (~known["cancer"]).sum()) >= 2:
        _add_detection(findings, cohort, known, columns, positive, test_only)
    else:
        findings.summary += (
            "\n\nThere is no ROC curve: it needs two or more patients with cancer, and two without. Name the "
            f"column of diagnoses with group=, and those that are cancer with positive=[...]. Found: "
            f"{listed(sorted(groups.unique())) or 'no diagnoses'}."
        )

    pictures = []
    in_turns = slides.groupby("group", dropna=False).cumcount().sort_values(kind="stable")
    for entry, result in (measured[row] for row in in_turns.index[:MOST_SLIDES_SHOWN]):
        name = listed(filter(None, [entry.slide_id, groups.get(entry.patient_id)]))
        drawn = overlays(cohort.inventory.case(entry), result, settings)
        pictures += [(f"{name}: {caption}", picture) for caption, picture in drawn]
    findings.sections += [
        Section("Clusters", LEGEND, pictures=pictures),
        Section("Slides", tables={"slides": slides}),
    ]
    return findings


def _opening(slides: pd.DataFrame, settings: InertiaSettings) -> str:
    text = (
        f"Inertia of {settings.clusters} colour clusters in epithelium and in stroma, on {len(slides)} slides of "
        f"{slides['patient_id'].nunique()} patients, read at {settings.pixel_um:g} µm per pixel."
    )
    if len(coarse := slides["slide_id"][slides["mpp"] > settings.pixel_um * COARSE]):
        text += (
            f" {listed(coarse, 4)} had to be enlarged, which lowers inertia. "
            f"To compare with finer scans, set pixel_um={slides['mpp'].max():g}."
        )
    return text


def _add_groups(findings: Findings, slides: pd.DataFrame, columns: list[str]) -> None:
    compared = compare_groups(slides, VALUES, "group", "patient_id")
    for row in compared.dropna(subset="p_patient").itertuples():
        findings.metrics[f"p_patient/{row.value}"] = Estimate(row.p_patient, None, None)
        findings.metrics[f"q_patient/{row.value}"] = Estimate(row.q_patient, None, None)
    shown = [value for value in VALUES if value in columns or value.endswith("_inertia")]
    text = (
        "Inertia is the squared distance in RGB from each pixel to its cluster's centre, summed. Per pixel of the "
        "compartment it measures the spread of colours alone. Raw, or per pixel of the image, it also grows with "
        "the amount of the compartment. Differences in staining are not corrected."
    )
    figures = {value: group_figure(slides, value, "group", "patient_id") for value in shown}
    findings.sections.append(Section("Inertia by diagnosis", text, {"groups": compared}, figures))


def _add_detection(
    findings: Findings,
    cohort: OpenCohort,
    known: pd.DataFrame,
    columns: list[str],
    positive: list[str],
    test_only: bool,
) -> None:
    known = known.assign(fold=known["patient_id"].map(cohort.folds()))
    detection = detect(known, columns, test_only)
    wanted = known[known["fold"] == TEST] if test_only else known
    unscored = wanted.index.difference(detection.scored.index) if detection else wanted.index
    reason = "measured, but not scored: the fold's training patients all have cancer, or none has"
    findings.excluded += [Excluded(patient, "", reason) for patient in known.loc[unscored, "patient_id"]]
    if detection is None:
        findings.summary += (
            "\n\nThere is no ROC curve: no fold has training patients with and without cancer."
        )
        return
    metrics = detection.metrics
    findings.metrics |= metrics
    findings.patients = findings.patients.join(known[["cancer", "fold"]]).join(
        detection.scored[["score", "called_cancer"]]
    )
    findings.summary += (
        f"\n\nTelling {listed(positive)} from the rest in {len(detection.scored)} held-out patients: AUC "
        f"{metrics['auc'].text}, sensitivity {metrics['sensitivity'].text}, specificity {metrics['specificity'].text}."
    )
    text = (
        "One quadrant is called normal. Its corner and thresholds are fitted on each fold's training patients, so "
        "auc_training flatters; the AUC above is the mean of auc_held_out. Intervals are 95%, over patients."
    )
    figure = detection_figure(known, columns, detection)
    findings.sections.insert(
        0, Section("Cancer detection", text, {"thresholds": detection.thresholds}, {"roc": figure})
    )

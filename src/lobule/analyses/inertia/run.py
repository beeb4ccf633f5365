"""Running `analysis=inertia`: measuring the slides, comparing diagnoses, and drawing the report's figures."""

from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from lobule.analyses.characteristics import characteristics_section, cohort_columns
from lobule.analyses.findings import Excluded, Findings
from lobule.analyses.inertia import CLUSTER_COUNTS, Area, InertiaSettings
from lobule.analyses.inertia.detection import Detection, cancer_diagnoses, chance_p, detect, diagnoses
from lobule.analyses.inertia.measuring import (
    COMPARTMENTS,
    SlideInertia,
    TileMap,
    measure_inertia,
    nearest_centre,
    pixel_grid,
    tile_maps,
)
from lobule.analyses.slides import OpenCohort, open_cohort
from lobule.analyses.statistics import (
    compare_groups,
    estimate_of,
    group_figure,
    group_names,
    mean_estimate,
    patient_means,
)
from lobule.analyses.statistics.comparison import dotted_boxes
from lobule.analyses.statistics.confounding import Batches, confounding_warning
from lobule.analyses.statistics.significance import chance_sentence
from lobule.cohort.cases import Case
from lobule.cohort.own_split import TEST
from lobule.errors import UserError, listed
from lobule.evaluation import Estimate
from lobule.frame import Window
from lobule.palette import PALETTE
from lobule.report.document import Section, new_figure
from lobule.settings.training import Sides
from lobule.tables import column_name

SCALES = {
    "inertia": "raw inertia",
    "per_image": "per image pixel",
    "per_compartment": "per compartment pixel",
}
TITLES = {
    f"{name}_{scale}": f"{name.capitalize()}, {words}"
    for name in COMPARTMENTS
    for scale, words in SCALES.items()
}
VALUES = list(TITLES)
RULE_HEADERS = {
    "training": "Training patients",
    "held_out": "Held-out patients",
    **{f"normal_{name}": f"Normal {name} is" for name in COMPARTMENTS},
    **{name: f"Threshold of {name}" for name in COMPARTMENTS},
    "auc_training": "AUC of training patients",
    "auc_held_out": "AUC of held-out patients",
}
MOST_SLIDES_SHOWN = 6
# A slide scanned this much more coarsely than it is read has lost detail that the others have.
COARSE = 1.25
PICTURE_SIDE, MOST_FOLDS_DRAWN = 640, 10
OVERLAY_LEGEND = (
    "In the tile maps, epithelium is green, stroma yellow and other tissue blue; the box is the field beside "
    "it. Clusters run from the darkest to the lightest: green, yellow, light blue, orange, dark blue."
)


def run(settings: InertiaSettings) -> Findings:
    """Measure each slide's inertia, compare it between diagnoses, and cross-validate the detection of cancer."""
    settings.check()
    test_only = settings.split == Sides.test
    # Test patients are scored with thresholds from all the others, who must be measured too.
    cohort = open_cohort(replace(settings, split=Sides.all) if test_only else settings, "compartments")
    if test_only and TEST not in cohort.folds().values():
        raise UserError(
            f"split=test: {cohort.inventory.cohort.path} has no test patients. Leave `split` out."
        )
    of_slides, groups = diagnoses(cohort, settings)
    positive = cancer_diagnoses(of_slides, settings, cohort.synthetic)
    measured = cohort.measure(lambda case: measure_inertia(case, settings))
    every = pd.DataFrame(
        {"patient_id": entry.patient_id, "slide_id": entry.slide_id}
        | {"group": groups.get(entry.patient_id), "diagnosis": of_slides.get(entry.slide_id)}
        | result.row(k, settings.pixel_um)
        for entry, result in measured
        for k in CLUSTER_COUNTS
    )
    slides = every[every["clusters"] == settings.clusters].reset_index(drop=True)
    patients = patient_means(slides, VALUES, "patient_id", "group")
    findings = Findings("Colour inertia", cohort.synthetic, _opening(slides, settings), {}, patients)
    findings.excluded, findings.files = cohort.excluded, {"inertia": every}
    findings.titles = TITLES

    findings.metrics |= {f"mean/{name}": mean_estimate(patients[name]) for name in VALUES}
    batches, measured_groups = cohort_columns(cohort).batches(), groups.reindex(patients["patient_id"])
    known = patients.dropna(subset="group").assign(cancer=lambda table: table["group"].isin(positive))
    if min(known["cancer"].sum(), (~known["cancer"]).sum()) >= 2:
        finding = _add_detection(findings, cohort, known, batches, positive, settings)
    else:
        finding = _why_no_roc(known, of_slides, positive, cohort)
    findings.summary = f"{finding}\n\n{findings.summary}"
    if slides["group"].nunique() > 1:
        _add_groups(findings, slides, settings)
    if slides["diagnosis"].nunique() > 1:
        findings.sections.append(_images_section(slides))
    findings.sections.append(characteristics_section(cohort, patients["patient_id"], groups))
    remedy = "The AUC and the rank tests don't allow for that. The test against chance does."
    findings.warnings += [
        confounding_warning(name, "the diagnoses", remedy) for name in batches.confounders(measured_groups)
    ]

    pictures = []
    in_turns = slides.groupby("group", dropna=False).cumcount().sort_values(kind="stable")
    for entry, result in (measured[row] for row in in_turns.index[:MOST_SLIDES_SHOWN]):
        name = listed(filter(None, [entry.slide_id, of_slides.get(entry.slide_id)]))
        drawn = _overlays(cohort.inventory.case(entry), result, settings)
        pictures += [(f"{name}: {caption}", picture) for caption, picture in drawn]
    findings.sections += [
        Section("Clusters", OVERLAY_LEGEND, pictures=pictures),
        Section("Each slide", tables={"slides": slides}, folded=True),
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


def _why_no_roc(measured: pd.DataFrame, groups: pd.Series, positive: list[str], cohort: OpenCohort) -> str:
    """Explain a missing ROC curve. `groups` has every slide's diagnosis, and `measured` the patients who are left."""
    text = "There is no ROC curve, since it needs two or more patients with cancer and two without."
    if not positive:
        advice = (
            f"Say which of {listed(sorted(groups.unique()))} are cancer with positive=[...]."
            if len(groups)
            else "No patient has a diagnosis. Name the column that holds them with group=COLUMN."
        )
        return f"{text}\n\n{advice}"
    cancers = measured["cancer"].sum()
    return (
        f"{text}\n\nOf the measured patients, {cancers} have cancer and {len(measured) - cancers} don't. "
        f"{cohort.reasons_left_out()}"
    ).strip()


def _add_groups(findings: Findings, slides: pd.DataFrame, settings: InertiaSettings) -> None:
    compared = compare_groups(slides, VALUES, "group", "patient_id")
    for row in compared.dropna(subset="p_patient").itertuples():
        findings.metrics[f"p_patient/{row.value}"] = Estimate(row.p_patient, None, None)
        findings.metrics[f"q_patient/{row.value}"] = Estimate(row.q_patient, None, None)
    text = (
        "Inertia is the squared distance in RGB from each pixel to its cluster's centre, summed. Per pixel of the "
        "compartment it measures the spread of colours alone. Raw, or per pixel of the image, it also grows with "
        "the amount of the compartment. Differences in staining are not corrected."
    )
    figures = {
        value: group_figure(slides, value, "group", "patient_id", TITLES[value])
        for value in _columns(settings.normalise)
    }
    findings.sections.append(Section("Inertia by diagnosis", text, {"groups": compared}, figures))


def _columns(area: Area) -> list[str]:
    return [f"{name}_per_{area}" for name in COMPARTMENTS]


def _images_section(slides: pd.DataFrame) -> Section:
    """The paper's figure 5: the inertia of every image, by that image's own diagnosis."""
    names, by_diagnosis = group_names(slides["diagnosis"]), slides.groupby("diagnosis")
    figure, _ = new_figure(len(SCALES), len(COMPARTMENTS))
    figure.set_size_inches(11, 6)
    for axes, value in zip(figure.axes, VALUES, strict=True):
        dotted_boxes(axes, [by_diagnosis.get_group(name)[value].to_numpy() for name in names], names)
        axes.set_title(TITLES[value])
    counts = by_diagnosis.agg(images=("slide_id", "size"), patients=("patient_id", "nunique"))
    table = counts.join(by_diagnosis[VALUES].median()).loc[names].reset_index()
    text = (
        "A dot is an image, and the table has their medians. Patients whose images differ in diagnosis are included "
        "here. Nothing is tested, since a patient's images are not independent."
    )
    return Section("Image by image", text, {"images": table}, {"images": figure})


def _add_detection(
    findings: Findings,
    cohort: OpenCohort,
    known: pd.DataFrame,
    batches: Batches,
    positive: list[str],
    settings: InertiaSettings,
) -> str:
    """Add the cross-validated detection of cancer to `findings`, and return its result as a sentence."""
    columns, test_only = _columns(settings.normalise), settings.split == Sides.test
    known = known.assign(fold=known["patient_id"].map(cohort.folds()))
    detections = {area: detect(known, _columns(area), test_only) for area in Area}
    detection = detections[settings.normalise]
    wanted = known[known["fold"] == TEST] if test_only else known
    unscored = wanted.index.difference(detection.scored.index) if detection else wanted.index
    reason = "measured, but not scored: the fold's training patients all have cancer, or none has"
    findings.excluded += [Excluded(patient, "", reason) for patient in known.loc[unscored, "patient_id"]]
    if detection is None:
        return "There is no ROC curve, since no fold has training patients with and without cancer."
    strata = batches.strata(known.set_index("patient_id")["group"].rename(column_name(settings.group)))
    metrics, p = detection.metrics, chance_p(known, columns, test_only, strata)
    aucs = {area: each.metrics["auc"] for area, each in detections.items() if each}
    findings.metrics |= (
        metrics | {"p_chance": estimate_of(p)} | {f"auc/per_{area}": aucs[area] for area in aucs}
    )
    findings.patients = findings.patients.join(known[["cancer", "fold"]]).join(
        detection.scored[["score", "called_cancer"]]
    )
    findings.summary += (
        f" Sensitivity is {metrics['sensitivity'].text}, and specificity {metrics['specificity'].text}. With inertia "
        f"per pixel of the image, as in the paper, the AUC is {aucs[Area.image].text}."
    )
    text = (
        "One quadrant is called normal. Its corner and thresholds are fitted on each fold's training patients, so "
        "their AUC is optimistic. The test against chance refits them to diagnoses that are permuted within each site."
    )
    figure = _detection_figure(known, columns, detection)
    findings.sections.append(
        Section(
            "Cancer detection",
            text,
            {"thresholds": detection.thresholds},
            {"roc": figure},
            headers=RULE_HEADERS,
        )
    )
    sizes = np.bincount(detection.scored["cancer"], minlength=2).tolist()
    return chance_sentence("colour inertia", f"{listed(positive)} from the rest", metrics["auc"], p, sizes)


def _detection_figure(patients: pd.DataFrame, columns: list[str], detection: Detection) -> Figure:
    """The patients in the plane of the two inertias, with each fold's thresholds and ROC curve."""
    figure, (plane, curves) = new_figure(columns=2)
    for group, rows in patients.groupby("group"):
        marker = "^" if rows["cancer"].any() else "o"
        plane.scatter(rows[columns[1]], rows[columns[0]], s=18, marker=marker, label=group)
    plane.set(
        xlabel=TITLES[columns[1]], ylabel=TITLES[columns[0]], title="Patients, and each fold's thresholds"
    )
    plane.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    for position, rule in enumerate(detection.thresholds.head(MOST_FOLDS_DRAWN).itertuples()):
        colour = f"C{(position + patients['group'].nunique()) % 10}"
        for line, limit in ((plane.axhline, rule.epithelium), (plane.axvline, rule.stroma)):
            if np.isfinite(limit):
                line(limit, linestyle=":", color=colour)
        if np.isfinite(rule.auc_held_out):
            rows = detection.scored[detection.scored["fold"] == rule.fold]
            false, true, _ = roc_curve(rows["cancer"], rows["score"])
            curves.plot(
                false, true, color=colour, alpha=0.8, label=f"fold {rule.fold}: {rule.auc_held_out:.2f}"
            )
    curves.plot([0, 1], [0, 1], color="grey", linewidth=0.6, label="chance")
    curves.set(xlabel="1 - specificity", ylabel="sensitivity", title="Held-out patients")
    curves.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    figure.set_figwidth(11)
    return figure


def _overlays(case: Case, measured: SlideInertia, settings: InertiaSettings) -> list[tuple[str, np.ndarray]]:
    """The tile map of the slide, and each compartment's clusters in one field at the scale of the analysis."""
    _, tiles = tile_maps(case, settings)
    field = _field_to_show(tiles, pixel_grid(case, settings))
    whole, window = case.slide.thumbnail(PICTURE_SIDE, case.extent)
    classes = tiles.under(window)
    whole = _tinted(whole, classes > 0, classes[classes > 0] - 1)
    corners = (np.reshape(field.corners, (2, 2)) - window[:2]) / window.downsample
    top_left, bottom_right = corners.round().astype(int).tolist()
    cv2.rectangle(whole, top_left, bottom_right, (0, 0, 0), 2)
    pictures = [("tile map", whole)]

    rgb, classes = case.slide.read_window(field), tiles.under(field)
    for name, index in COMPARTMENTS.items():
        part, inside = measured.compartments[name], classes == index
        if part.halves is not None:
            inside[inside] = nearest_centre(rgb[inside], part.halves) == 0
        clusters = nearest_centre(rgb[inside], part.clusters[settings.clusters].centres)
        pictures.append((f"clusters of {name}", _tinted(rgb, inside, clusters)))
    return pictures


def _tinted(rgb: np.ndarray, inside: np.ndarray, tints: np.ndarray) -> np.ndarray:
    picture = cv2.cvtColor(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    picture[inside] = (picture[inside] + np.array(PALETTE)[tints]) // 2
    return picture


def _field_to_show(tiles: TileMap, pixels: Window) -> Window:
    """A field of view that holds as much as possible of both epithelium and stroma."""
    scale = tiles.grid.downsample / pixels.downsample
    side = max(1, round(PICTURE_SIDE / scale))
    epithelium, stroma = (
        cv2.blur((tiles.classes == index).astype(np.float32), (side, side), borderType=cv2.BORDER_CONSTANT)
        for index in COMPARTMENTS.values()
    )
    row, column = divmod(int(np.minimum(epithelium, stroma).argmax()), tiles.grid.width)
    width, height = min(PICTURE_SIDE, pixels.width), min(PICTURE_SIDE, pixels.height)
    left = min(max(0, round(column * scale - width / 2)), pixels.width - width)
    top = min(max(0, round(row * scale - height / 2)), pixels.height - height)
    return pixels.part(left, top, width, height)

"""The sections that look behind the headline: patients, boundaries, objects' sizes, measures and operating points."""

from collections.abc import Iterator, Mapping, Sequence
from math import ceil

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lobule.evaluation import Counts, Estimate, Scorer, Tallies
from lobule.evaluation.boundaries import REPORTED_TOLERANCES, TOLERANCES, surface_dice
from lobule.evaluation.estimates import counts_by_patient
from lobule.evaluation.objects import SIZE_GROUPS
from lobule.evaluation.patients import per_patient_name
from lobule.report.document import TABLES, Section, new_figure
from lobule.report.glossary import Glossary
from lobule.report.plots import SIZE, class_curves, new_plot

Estimates = Mapping[str, Estimate]

MOST_PANELS, PANELS_IN_ROW = 6, 3
MEASURES = {"area": "Area (%)", "count": "Count per mm²", "size": "Size (µm²)"}
MEASURES_IN_PIXELS = MEASURES | {"count": "Count per megapixel", "size": "Size (pixels)"}
AGREEMENT = {"icc": "ICC", "bias": "Bias", "lower_limit": "Lower limit", "upper_limit": "Upper limit"}
AT_POINT = {
    "operating_sensitivity": "Sensitivity",
    "operating_specificity": "Specificity",
    "operating_ppv": "Positive predictive value",
    "operating_npv": "Negative predictive value",
}


def measure_sections(
    tallies: Tallies, scorer: Scorer, metrics: Estimates, classes: Sequence[str]
) -> Iterator[Section]:
    """Those of these sections that a task's tallies allow."""
    totals = {name: count.sum(axis=0) for name, count in tallies.counts.items()}
    in_pixels = bool(np.any(totals.get("in_pixels", 0)))
    unit = "pixels" if in_pixels else "µm"
    yield from _operating_points(metrics, classes)
    yield from _patient_means(scorer, metrics, Glossary(tallies.counts))
    if np.any(totals.get("boundaries", 0)):
        yield _boundaries(totals, metrics, classes, unit)
    if np.any(totals.get("sizes", 0)) and metrics["f1"].value is not None:
        yield _objects(totals, metrics, classes, unit)
    yield from _agreement(tallies, scorer, metrics, classes, MEASURES_IN_PIXELS if in_pixels else MEASURES)


def _columns(metrics: Estimates, names: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """For each key of `names`, a column of those metrics' values, and two of their limits."""
    parts = (
        pd.DataFrame(
            [metrics[name] for name in each], columns=[key, f"{key}_low", f"{key}_high"], dtype=float
        )
        for key, each in names.items()
    )
    return pd.concat(parts, axis="columns")


def _by_class(metrics: Estimates, names: Sequence[str], classes: Sequence[str]) -> pd.DataFrame:
    table = _columns(metrics, {name: [f"{name}/{label}" for label in classes] for name in names})
    return pd.DataFrame({"class": classes}).join(table).dropna(subset=list(names), how="all")


def _operating_points(metrics: Estimates, classes: Sequence[str]) -> Iterator[Section]:
    if any(name.startswith("operating_") and found.value is not None for name, found in metrics.items()):
        yield Section(
            "At the operating point",
            "The results above take the likeliest class. Here each class is called from the probability in the "
            "predictions' column threshold_CLASS. Lobule chooses that on validation patients, as the threshold "
            "with the highest sum of sensitivity and specificity, and never on the patients who are scored.",
            {f"{TABLES}/operating_points": _by_class(metrics, list(AT_POINT), classes)},
            headers=AT_POINT,
        )


def _patient_means(scorer: Scorer, metrics: Estimates, words: Glossary) -> Iterator[Section]:
    names = [
        name
        for name in scorer.patient_means
        if "/" not in name and name in metrics and metrics[name].value is not None
    ]
    if not names:
        return
    table = _columns(metrics, {"pooled": names, "mean_per_patient": list(map(per_patient_name, names))})
    # They are the same if each patient is one case.
    if np.allclose(table["pooled"], table["mean_per_patient"]):
        return
    text = (
        "A pooled value adds up everyone's counts, so a patient with more annotations weighs more. In the mean each "
        "patient weighs the same. If it is worse, the model does worse on patients who have few."
    )
    mean, sd = (metrics.get(name) for name in ("dice_per_slide", "dice_per_slide_sd"))
    if mean and sd and sd.value is not None:
        text += (
            f" Over images, Dice has a mean of {mean.value:.3f} and a standard deviation of {sd.value:.3f}."
        )
    if (weighted := metrics.get("dice_weighted")) and weighted.value is not None:
        text += f" With each class weighted by its annotated area, Dice is {weighted.text}."
    key = f"{TABLES}/per_patient"
    yield Section(
        "Pooled, and per patient",
        text,
        {key: pd.DataFrame({"metric": names}).join(table)},
        shown={key: pd.DataFrame({"metric": map(words.title, names)}).join(table)},
    )


def _boundaries(totals: Counts, metrics: Estimates, classes: Sequence[str], unit: str) -> Section:
    curves = pd.DataFrame(
        [
            (classes[row], TOLERANCES[step], dice)
            for (row, step), dice in np.ndenumerate(surface_dice(totals))
        ],
        columns=["class", "tolerance", "surface_dice"],
    ).dropna()
    labels = {"xlabel": f"Tolerance ({unit})", "ylabel": "Surface Dice"}
    figure = class_curves(curves, "tolerance", "surface_dice", False, ".", **labels)
    figure.axes[0].set(xlim=(TOLERANCES[0], TOLERANCES[-1]), xscale="log")
    figure.axes[0].set_xticks(TOLERANCES, map(str, TOLERANCES))
    headers = {name: f"Surface Dice at {reach} {unit}" for name, reach in REPORTED_TOLERANCES.items()}
    headers["hd95"] = f"HD95 in {unit}"
    return Section(
        "Boundaries",
        "Surface Dice is the share of the annotated and predicted boundaries that lies within a tolerance of the "
        "other. HD95 is the distance within which 95% of each lies, averaged over images; lower is better. It grows "
        "quickly with missed and false objects, and is the image's diagonal if only one side has the class.",
        {
            f"{TABLES}/boundaries": _by_class(metrics, list(headers), classes),
            f"{TABLES}/surface_dice": curves,
        },
        {"surface_dice": figure},
        shown={f"{TABLES}/surface_dice": pd.DataFrame()},
        headers=headers,
    )


def _objects(totals: Counts, metrics: Estimates, classes: Sequence[str], unit: str) -> Section:
    found, missed, right, false = totals["sizes"].round().astype(int)
    groups = [group.replace("_", " ") for group in SIZE_GROUPS]
    table = pd.DataFrame({"diameter": groups, "annotated": found + missed, "predicted": right + false}).join(
        _columns(
            metrics,
            {name: [f"{name}_size_{group}" for group in SIZE_GROUPS] for name in ("recall", "precision")},
        )
    )[totals["sizes"].any(axis=0)]
    figure, axes = new_plot(ylabel="Share of the objects", xlabel=f"Diameter ({unit})", ylim=(0, 1))
    places = np.arange(len(table))
    for name, label, offset in (("recall", "Sensitivity", -0.1), ("precision", "Precision", 0.1)):
        (dots,) = axes.plot(places + offset, table[name], "o", label=label, clip_on=False)
        limits = table[f"{name}_low"], table[f"{name}_high"]
        axes.vlines(places + offset, *limits, color=dots.get_color(), alpha=0.4)
    axes.set_xticks(places, table["diameter"], rotation=30, ha="right", rotation_mode="anchor")
    figure.legend(frameon=False, fontsize="small", loc="outside lower center", ncols=2)
    section = Section(
        "Objects by size",
        "Sensitivity goes by the size of the annotated object, and precision by that of the predicted one, whatever "
        "their class.",
        {f"{TABLES}/sizes": table},
        {"sizes": figure},
        headers={"diameter": f"Diameter ({unit})"},
    )
    if "splits" in totals:
        section.title += ", splits and merges"
        section.text += (
            " An annotated object is split if it holds most of each of several predictions, and merged if one "
            "prediction holds most of it and most of another."
        )
        section.tables[f"{TABLES}/splits_and_merges"] = _by_class(
            metrics, ["split_rate", "merge_rate"], classes
        )
    return section


def _agreement(
    tallies: Tallies, scorer: Scorer, metrics: Estimates, classes: Sequence[str], titles: Mapping[str, str]
) -> Iterator[Section]:
    measures = scorer.measures(counts_by_patient(tallies))
    names = [name for name in measures if "/" in name and metrics[f"icc_{name}"].low is not None]
    if not names:
        return
    # Class by class, so that a row of plots is one class.
    names.sort(key=lambda name: classes.index(name.partition("/")[2]))
    kinds, labels = zip(*(name.split("/", 1) for name in names), strict=True)
    rows = pd.DataFrame({"measure": [titles.get(kind, kind) for kind in kinds], "class": labels})
    table = rows.join(_columns(metrics, {key: [f"{key}_{name}" for name in names] for key in AGREEMENT}))
    patients = np.unique(tallies.patients)
    points = [
        pd.DataFrame(
            {"patient_id": patients, **row, "annotated": measures[name][0], "predicted": measures[name][1]}
        )
        for name, row in zip(names, rows.to_dict("records"), strict=True)
    ]
    yield Section(
        "Would a study measure the same?",
        "Each patient is measured twice in their reviewed tissue: from the annotations, and from the predictions. "
        + (
            "Area is the share of that tissue, and size the mean area of an object. "
            if "size" in kinds
            else ""
        )
        + "The intraclass correlation (ICC) is 1 if the two agree exactly, and 0 if they are unrelated. The bias is "
        "the mean of predicted less annotated, and about 95% of patients' differences lie between the two limits. "
        "In the Bland-Altman plots a dot is a patient, the solid line is the bias, and dashed ones are the limits.",
        {f"{TABLES}/agreement": table, f"{TABLES}/measures": pd.concat(points).dropna()},
        {"bland_altman": _bland_altman(table[:MOST_PANELS], points)},
        shown={
            f"{TABLES}/agreement": table.drop(columns=table.filter(like="limit_")),
            f"{TABLES}/measures": pd.DataFrame(),
        },
        headers=AGREEMENT,
    )


def _bland_altman(table: pd.DataFrame, points: Sequence[pd.DataFrame]) -> Figure:
    columns, rows = min(len(table), PANELS_IN_ROW), ceil(len(table) / PANELS_IN_ROW)
    figure, _ = new_figure(columns, rows)
    figure.set_size_inches(SIZE[0] * columns, SIZE[1] * rows)
    for axes, row, patients in zip(figure.axes, table.to_dict("records"), points, strict=False):
        true, predicted = patients["annotated"], patients["predicted"]
        axes.plot((true + predicted) / 2, predicted - true, "o", alpha=0.7, markersize=4)
        for name, style in (("bias", "-"), ("lower_limit", "--"), ("upper_limit", "--")):
            axes.axhline(row[name], linestyle=style, color="grey", linewidth=1)
        axes.set(
            title=row["class"], xlabel=f"{row['measure']}, mean of the two", ylabel="Predicted less annotated"
        )
    for axes in figure.axes[len(table) :]:
        axes.remove()
    return figure

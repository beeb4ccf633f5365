"""The sections and figures of a morphometry report: contrasts, chosen features, and maps of what was measured."""

from collections.abc import Iterable

import cv2
import numpy as np
import pandas as pd
import shapely
from matplotlib import colormaps
from matplotlib.figure import Figure

from lobule.analyses.morphometry import MorphometrySettings
from lobule.analyses.morphometry.appearance import measure_shapes, measure_texture
from lobule.analyses.morphometry.contrasts import CONTRASTS, ContrastResult, higher_risk, training_size
from lobule.analyses.morphometry.features import FEATURES, family_of
from lobule.analyses.morphometry.graphs import ClusterGraph, Tessellation
from lobule.analyses.morphometry.nuclei import Nuclei, find_nuclei
from lobule.analyses.statistics import correlation, false_discovery, group_figure, rank_test
from lobule.analyses.statistics.significance import logistic_model
from lobule.cohort.cases import Case
from lobule.cohort.identifiers import file_stem
from lobule.frame import Window
from lobule.palette import colour_of
from lobule.report.document import Section, new_figure
from lobule.report.tables import header_of

FAVOURITES_SHOWN = 5
FEATURES_SHOWN = 8
MAP_SIDE_UM, MAP_SIDE = 140, 560
SUBPIXEL_BITS = 4
AXIS_UM = 4
ENTROPY_SHOWN = (2.0, 5.0)


def contrast_title(contrast: str) -> str:
    """A contrast's name as words."""
    return contrast.replace("_vs_", " against ").replace("rest", "other")


TITLES = {
    **{name: contrast_title(name).capitalize() for name in CONTRASTS},
    **{f"q_{name}": f"q of {contrast_title(name)}" for name in CONTRASTS},
    **{name: header_of(name) for name in FEATURES},
    "higher": "Patients of higher risk",
    "lower": "Patients of lower risk",
    "trained_on_each": "Trained on, from each side",
    "auc_nested": "Nested AUC",
    "p_chance": "p against chance",
    "auc_best_optimistic": "Best AUC of twelve (optimistic)",
    "best": "That ranker and classifier",
    "correlation": "Correlation",
    "wilcoxon": "Wilcoxon",
    "mrmr_mid": "mRMR, difference",
    "mrmr_miq": "mRMR, quotient",
}


def contrast_section(
    contrasts: dict[str, ContrastResult],
    chance: dict[str, float],
    skipped: dict[str, str],
    settings: MorphometrySettings,
) -> Section:
    """The section on each contrast's AUC and its p against chance. `skipped` says why a contrast wasn't run."""
    rows = {name: _contrast_row(contrast, chance[name]) for name, contrast in contrasts.items()}
    rows |= {name: {"not_run": reason} for name, reason in skipped.items()}
    table = pd.DataFrame([{"contrast": name, **rows[name]} for name in CONTRASTS]).convert_dtypes()
    section = Section(
        "Telling the risk groups apart",
        f"In each of {settings.rounds} splits, equal numbers of patients from both sides are used to scale the "
        f"features, rank them, and fit a classifier to the best {settings.top}. The other patients are scored.\n\n"
        "Report the nested AUC, for which each split picks its ranker and classifier within its own training "
        "patients. The best of the twelve is picked on the test patients, so it is optimistic. The test against "
        "chance refits one of them, correlation with LDA, to labels that are permuted within each site.",
        {"contrasts": table},
    )
    if contrasts:
        pairs = stack_contrasts({name: contrast.pairs for name, contrast in contrasts.items()})
        cells = pairs.assign(
            text=[f"{mean:.2f} ± {sd:.2f}" for mean, sd in pairs[["auc", "auc_sd"]].to_numpy()]
        )
        wide = cells.pivot(index=["ranker", "classifier"], columns="contrast", values="text")[list(contrasts)]
        distances = {
            name: contrast.splits.drop_duplicates(["split", "ranker"])
            .groupby("ranker")["bhattacharyya"]
            .agg(["mean", "std", "median"])
            .rename(columns={"std": "sd"})
            for name, contrast in contrasts.items()
        }
        section.tables |= {"classifiers": pairs, "bhattacharyya": stack_contrasts(distances)}
        section.shown = {"classifiers": wide.reset_index()}
        section.headers = {"mean": "Mean Bhattacharyya distance"}
        section.figures = {"auc": _auc_figure(contrasts)}
    return section


def chosen_section(
    contrasts: dict[str, ContrastResult], signature: list[str], patients: pd.DataFrame
) -> Section:
    """The section on how often each feature was kept, with box plots of the signature."""
    ordered = {
        name: each.chosen.assign(share=each.favourites)
        .loc[each.favourites.index]
        .query("share > 0")
        .rename_axis("feature")
        for name, each in contrasts.items()
    }
    figures = {f"chosen_{name}": _chosen_figure(name, contrast) for name, contrast in contrasts.items()}
    figures |= {feature: group_figure(patients, feature, "risk", "patient_id") for feature in signature}
    table = stack_contrasts(ordered)
    return Section(
        "The features that were kept",
        f"The signature is: {', '.join(signature) or 'empty'}. The box plots' p-values take no account of how "
        "these features were picked; feature_tests.csv has q-values.",
        {"chosen": table},
        figures,
        shown={"chosen": table.groupby("contrast").head(FAVOURITES_SHOWN)},
    )


def feature_tests(features: pd.DataFrame, risks: pd.DataFrame) -> pd.DataFrame:
    """Test each feature against the score, and across each contrast. Each column of p is corrected on its own."""
    rho, p = zip(*(correlation(values, risks["score"]) for _, values in features.items()), strict=True)
    table = pd.DataFrame(
        {"feature": features.columns, "family": features.columns.map(family_of), "rho": rho, "p": p}
    )
    table["q"] = false_discovery(p)
    for name in CONTRASTS:
        labels = higher_risk(risks["risk"], name)
        lower, higher = (features.loc[labels.index[labels == label]].to_numpy().T for label in (0, 1))
        table[f"p_{name}"] = [
            rank_test([a[pd.notna(a)], b[pd.notna(b)]]) for a, b in zip(lower, higher, strict=True)
        ]
        table[f"q_{name}"] = false_discovery(table[f"p_{name}"])
    return table.sort_values("p", kind="stable")


def tests_section(tests: pd.DataFrame) -> Section:
    """The section that shows the best of `feature_tests` in each family."""
    columns = ["feature", "rho", "q", *(f"q_{name}" for name in CONTRASTS)]
    return Section(
        "Each feature on its own",
        "The three features of each family that follow the score most closely (Spearman's rho), with the "
        "rank-sum test of each contrast. Each q is corrected over all the features.",
        {"feature_tests": tests},
        shown={"feature_tests": tests.groupby("family").head(3)[columns]},
    )


def clinical_section(covariates: pd.DataFrame, risks: pd.Series) -> Section:
    """The paper's check of whether clinical variables predict the risk groups. Both have a row per patient."""
    models = {}
    for name in CONTRASTS:
        if (labels := higher_risk(risks, name)).nunique() == 2:
            model = logistic_model(labels, covariates.loc[labels.index])
            models[name] = model.set_index("term")
    table = covariates.assign(risk=risks).reset_index()
    figures = {
        f"clinical_{file_stem(name)}": group_figure(table, name, "risk", "patient_id")
        for name in covariates.select_dtypes("number")
    }
    section = Section(
        "Clinical variables against risk",
        "For each contrast, one logistic model of all the covariates, with the odds of the higher risk. A variable "
        "that predicts the risk may also account for what the nuclei tell of it.",
        figures=figures,
    )
    if models:
        stacked = stack_contrasts(models)
        stacked.insert(len(stacked.columns) - 1, "q", false_discovery(stacked["p_likelihood_ratio"]))
        section.tables["clinical_model"] = stacked
    return section


def stack_contrasts(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Join a table per contrast into one, with a column `contrast`."""
    return pd.concat(tables, names=["contrast"]).reset_index()


def _contrast_row(contrast: ContrastResult, p: float) -> dict[str, object]:
    aucs, nested = contrast.pairs["auc"], contrast.nested
    return {
        "higher": contrast.sizes[1],
        "lower": contrast.sizes[0],
        "trained_on_each": training_size(min(contrast.sizes)),
        "auc_nested": nested.value,
        "auc_low": nested.low,
        "auc_high": nested.high,
        "p_chance": p,
        "auc_best_optimistic": aucs.max(),
        "best": " ".join(aucs.idxmax()),
    }


def _auc_figure(contrasts: dict[str, ContrastResult]) -> Figure:
    """Each contrast's AUCs and Bhattacharyya distances."""
    figure, axes = new_figure(columns=2)
    for row, contrast in enumerate(contrasts.values()):
        aucs, nested = contrast.pairs["auc"], contrast.nested
        marks = [
            axes[0].scatter(aucs, np.full(len(aucs), row - 0.2), s=14, color="0.6"),
            axes[0].scatter(aucs.max(), row - 0.2, s=50, facecolors="none", edgecolors="C3"),
            axes[0].scatter(nested.value, row + 0.1, color="C0"),
        ]
        if nested.low is not None:
            axes[0].plot([nested.low, nested.high], [row + 0.1] * 2, color="C0")
    distances = [
        each.splits.drop_duplicates(["split", "ranker"])["bhattacharyya"].dropna()
        for each in contrasts.values()
    ]
    axes[1].boxplot(distances, positions=range(len(contrasts)), orientation="horizontal", showfliers=False)
    for each, names in zip(axes, (map(contrast_title, contrasts), [""] * len(contrasts)), strict=True):
        each.set_yticks(range(len(contrasts)), list(names))
        each.set_ylim(len(contrasts) - 0.5, -0.5)
    axes[0].axvline(0.5, color="0.6", linestyle=":")
    axes[0].set(xlim=(-0.02, 1.02), xlabel="AUC")
    axes[1].set_xlabel("Bhattacharyya distance in the test patients")
    names = ["each of the twelve", "their best (optimistic)", "nested, with 95% interval"]
    figure.legend(marks, names, loc="outside upper center", ncols=3, frameon=False)
    return figure


def _chosen_figure(name: str, contrast: ContrastResult) -> Figure:
    """A bar chart of the features that were kept most often in one contrast."""
    figure, axes = new_figure()
    figure.set_figwidth(6.4)
    shown = contrast.chosen.loc[contrast.favourites.index[:FEATURES_SHOWN]]
    left = np.zeros(len(shown))
    for ranker, shares in (shown / shown.shape[1]).items():
        axes.barh(shown.index, shares, left=left, label=ranker)
        left += shares.to_numpy()
    axes.invert_yaxis()
    axes.set(xlabel="Share of rankings that kept it", title=contrast_title(name))
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def feature_maps(case: Case, settings: MorphometrySettings, title: str) -> list[tuple[str, np.ndarray]]:
    """Captioned pictures of what each family measures, drawn on the slide's most crowded patch."""
    every = find_nuclei(case, settings)[0]
    some = every.tree.data[:: len(every) // 1000 + 1]
    middle = (
        some[every.tree.query_ball_point(some, MAP_SIDE_UM / 2, return_length=True).argmax(), :2] / every.mpp
    )
    side = min(MAP_SIDE_UM / every.mpp, case.extent.width, case.extent.height)
    corner = np.clip(middle - side / 2, case.extent.corners[:2], np.subtract(case.extent.corners[2:], side))
    window = Window(corner[0], corner[1], MAP_SIDE, MAP_SIDE, side / MAP_SIDE)
    near = shapely.box(*window.padded(MAP_SIDE // 2).corners)
    nuclei = Nuclei.within(every.outlines, every.area & near, shapely.box(*case.extent.corners), every.mpp)
    patch = case.slide.read_window(window)

    def pixels(points_um: np.ndarray) -> np.ndarray:
        places = np.stack([points_um.real, points_um.imag], axis=-1) / nuclei.mpp
        return np.rint(((places - corner) / window.downsample - 0.5) * 2**SUBPIXEL_BITS).astype(np.int32)

    def lines(*layers: tuple[Iterable[np.ndarray], int]) -> np.ndarray:
        picture = patch.copy()
        for paths, colour in layers:
            cv2.polylines(
                picture, list(map(pixels, paths)), True, colour_of(colour), 2, cv2.LINE_AA, SUBPIXEL_BITS
            )
        return picture

    points, parts = nuclei.centres_um @ [1, 1j], Tessellation.of(nuclei)
    outlines = [shapely.get_coordinates(each.exterior) @ [1, 1j] * nuclei.mpp for each in nuclei.outlines]
    axes = measure_shapes(nuclei, settings.smoothing_um)[1]
    strokes = (points[:, None] + np.exp(1j * axes)[:, None] * [-AXIS_UM, AXIS_UM])[np.isfinite(axes)]
    entropy, textured = (
        measure_texture(nuclei, case.slide, settings.texture_mpp)["texture_entropy"],
        patch.copy(),
    )
    colours = colormaps["viridis"](np.interp(entropy, ENTROPY_SHOWN, (0, 1)), bytes=True)[:, :3].tolist()
    for index in np.flatnonzero(np.isfinite(entropy)):
        cv2.fillPoly(textured, [pixels(outlines[index])], colours[index], cv2.LINE_AA, SUBPIXEL_BITS)
    maps = {
        "Voronoi cells": lines((np.column_stack([parts.corners, parts.following]), 0)),
        "Delaunay triangles": lines((points[parts.triangles], 2)),
        "spanning tree": lines((points[parts.tree], 1)),
        "outlines and long axes": lines((outlines, 0), (strokes, 1)),
        "cluster graph": lines((points[ClusterGraph.of(nuclei, settings.link_um).edges], 3)),
        "texture entropy, from {:g} (purple) to {:g} (yellow)".format(*ENTROPY_SHOWN): textured,
    }
    return [
        (f"{title}: {name}. {side * nuclei.mpp:.0f} µm across.", picture) for name, picture in maps.items()
    ]

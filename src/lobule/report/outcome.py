"""What a page says of predicted outcomes beyond their metrics: risk groups, net benefit, clinical gain and the site.

Everything is computed from the rows with their truth and predictions. `lobule.tasks.outcome.targets` has the columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from lobule.cohort.manifest import Cohort
from lobule.evaluation import Estimate, Tallies, estimate
from lobule.evaluation.comparison import LEVEL, compare_models
from lobule.evaluation.metrics import ratio
from lobule.evaluation.survival import Censoring
from lobule.report.document import TABLES, Section
from lobule.report.glossary import Glossary, counted, with_interval
from lobule.report.plots import Plot, new_plot
from lobule.report.sections import SITE, patient_variables
from lobule.report.survival import calibration_plot, kaplan_meier_plot
from lobule.tabular.features import is_follow_up
from lobule.tabular.model import CLINICAL, TabularCard, TabularModel, probability_columns
from lobule.tasks.outcome.targets import NumberTarget, Target, TimeTarget

THRESHOLDS = np.arange(1, 81) / 100
MOST_DECISION_CURVES, PERMUTATIONS = 3, 1999
FEWEST_FOLLOWED = 10
CLINICAL_NAME = "Clinical variables alone"


@dataclass
class OutcomeFindings:
    """Sections for a page, the warnings that head it, and further entries for metrics.json."""

    sections: list[Section] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    metrics: dict[str, Estimate] = field(default_factory=dict)


def outcome_findings(
    target: Target, rows: pd.DataFrame, cohort: Cohort, clinical: pd.DataFrame | None
) -> OutcomeFindings:
    """Describe some predicted rows, in which each appears once. `clinical` may give the patients' sites."""
    found, tallies = OutcomeFindings(), target.tallies_by(rows)
    alone = _clinical_rows(rows)
    if isinstance(target, TimeTarget):
        found.sections.append(_plots("Risk groups and calibration", _time_plots(target, tallies)))
        if (followed := int((tallies.counts["time"] >= target.horizon).sum())) < FEWEST_FOLLOWED:
            found.warnings.append(
                f"Only {followed} of the patients were followed to the horizon, {target.horizon:g}, so the results "
                "at that time are unsteady. An earlier `horizon` gives firmer ones."
            )
    if isinstance(target, NumberTarget):
        found.sections.append(_plots("Predicted against true", [_scatter(target, rows)]))
    elif curves := list(_decision_curves(target, rows, alone)):
        found.sections.append(_plots("Decision curves", curves))
    if alone is not None:
        _add_gain(found, target, tallies, target.tallies_by(alone))
    sites = patient_variables(rows["patient_id"].unique().tolist(), cohort, clinical).get(SITE)
    if sites is not None and sites.nunique() > 1:
        _add_site(found, target, rows.assign(site=rows["patient_id"].map(sites.dropna().astype("str"))))
    return found


def drop_outcomes(clinical: pd.DataFrame | None, target: Target) -> None:
    """Take the outcome and any follow-up out of a table of patients, since subgroups by those mean nothing."""
    if clinical is None:
        return
    for name in list(clinical):
        if name in target.plan.values() or is_follow_up(name):
            del clinical[name]


def _clinical_rows(rows: pd.DataFrame) -> pd.DataFrame | None:
    """The same rows with the clinical model's predictions in place of the model's, if there is one."""
    theirs = {
        name.removeprefix(f"{CLINICAL}_"): rows[name] for name in rows if name.startswith(f"{CLINICAL}_")
    }
    return rows.assign(**theirs) if theirs else None


def _plots(title: str, plots: list[Plot]) -> Section:
    tables = {f"{TABLES}/{plot.name}": plot.table for plot in plots}
    text = "\n\n".join(dict.fromkeys(plot.explanation for plot in plots))
    figures = {plot.name: plot.figure for plot in plots}
    return Section(title, text, tables, figures, shown=dict.fromkeys(tables, pd.DataFrame()))


def _time_plots(target: TimeTarget, tallies: Tallies) -> list[Plot]:
    time, event, risk = (tallies.counts[name] for name in ("time", "event", "risk"))
    groups = np.where(risk > 0, "High risk", "Low risk")
    curves = kaplan_meier_plot(time, event, groups, ["Low risk", "High risk"], target.name)
    cut = "A patient is at high risk if their score is above the median of the model's training patients."
    return [
        curves._replace(explanation=f"{cut} {curves.explanation}"),
        calibration_plot(tallies, target.horizon),
    ]


def _scatter(target: NumberTarget, rows: pd.DataFrame) -> Plot:
    figure, axes = new_plot(xlabel=f"Predicted {target.name}", ylabel=f"True {target.name}")
    axes.plot(rows["predicted"], rows["value"], ".", alpha=0.6)
    axes.axline((rows["value"].mean(),) * 2, slope=1, linestyle=":", color="grey", linewidth=1)
    return Plot(
        "predicted", "On the dotted line, a prediction is right.", figure, rows[["predicted", "value"]]
    )


def net_benefit(cases: np.ndarray, weights: np.ndarray, probability: np.ndarray) -> np.ndarray:
    """Vickers and Elkin's net benefit of acting on the patients whose probability reaches each of `THRESHOLDS`."""
    worth = np.where(cases, 1, -(THRESHOLDS / (1 - THRESHOLDS))[:, None])
    return ((probability >= THRESHOLDS[:, None]) * worth) @ weights / weights.sum()


def _decision_curves(target: Target, rows: pd.DataFrame, alone: pd.DataFrame | None) -> Iterator[Plot]:
    if isinstance(target, TimeTarget):
        censoring = Censoring(rows["time"].to_numpy(), rows["event"].to_numpy() > 0, target.horizon)
        questions = [(f"An event by {target.horizon:g}", "p_event", censoring.cases, censoring.weights)]
    else:
        columns = zip(target.classes, probability_columns(target.classes), strict=True)
        questions = [
            (name, column, (rows["label"] == name).to_numpy(), np.ones(len(rows))) for name, column in columns
        ]
    for title, column, cases, weights in questions if len(questions) <= MOST_DECISION_CURVES else ():
        if not (cases.any() and weights[~cases].any()):
            continue
        stated = {"The model": rows[column], **({} if alone is None else {CLINICAL_NAME: alone[column]})}
        curves = {name: net_benefit(cases, weights, each.to_numpy()) for name, each in stated.items()}
        curves["Act on everyone"] = everyone = net_benefit(cases, weights, np.ones(len(rows)))
        figure, axes = new_plot(title=title, xlabel="Probability at which to act", ylabel="Net benefit")
        for name, curve in curves.items():
            axes.plot(THRESHOLDS, curve, label=name, color="grey" if curve is everyone else None)
        axes.axhline(0, linestyle=":", color="grey", linewidth=1, label="Act on nobody")
        share = np.average(cases, weights=weights)
        axes.set(xlim=(0, THRESHOLDS[-1]), ylim=(-0.2 * share, 1.1 * share))
        axes.legend(frameon=False, fontsize="small")
        explanation = (
            "Net benefit is the share of true cases that are acted on, less that of false ones, weighted by the odds "
            "at which one would act. A model is worth using where its curve lies above the others."
        )
        yield Plot(
            f"decision_curve_{column}", explanation, figure, pd.DataFrame({"threshold": THRESHOLDS, **curves})
        )


def _add_gain(found: OutcomeFindings, target: Target, tallies: Tallies, alone: Tallies) -> None:
    differences, words, main = (
        compare_models(alone, tallies, target.scorer),
        Glossary(tallies.counts),
        target.headline[0],
    )
    rows = [
        (name, *differences[name][:2], *differences[name].change, differences[name].p)
        for name in target.headline
    ]
    table = pd.DataFrame(rows, columns=["metric", "clinical", "model", "gain", "low", "high", "p"])
    table = table.astype(dict.fromkeys(table.columns[1:], float))
    found.metrics[f"{main}_gain"] = differences[main].change
    text = (
        f"{words.title(main)} differs by {with_interval(differences[main].change, 3)} from that of a linear model of "
        "the covariates alone. That was fitted on the same patients, and the difference is paired by patient."
    )
    key, headers = f"{TABLES}/gain", {"clinical": CLINICAL_NAME, "model": "The model", "gain": "Difference"}
    shown = {key: table.assign(metric=table["metric"].map(words.title))}
    found.sections.append(
        Section("Gain over clinical variables", text, {key: table}, shown=shown, headers=headers)
    )


def _add_site(found: OutcomeFindings, target: Target, rows: pd.DataFrame) -> None:
    rows, main = rows.dropna(subset="site"), target.headline[0]
    by_patient = pd.DataFrame(target.group_scores(rows), rows.index).groupby(rows["patient_id"]).mean()
    p = groups_p(by_patient.to_numpy(), rows.groupby("patient_id")["site"].first().to_numpy())
    scored = {"The model": target.tallies_by(rows)}
    if not isinstance(target, NumberTarget):
        scored["The model, comparing patients of one site only"] = target.tallies_by(rows, ("fold", "site"))
    if (guessed := _from_site_alone(target, rows)) is not None:
        scored["The site alone, cross-validated"] = target.tallies_by(guessed)
    table = pd.DataFrame(
        [(name, *estimate(each, target.scorer)[main]) for name, each in scored.items()],
        columns=["predictor", main, "low", "high"],
    ).astype(dict.fromkeys([main, "low", "high"], float))
    found.metrics["p_site"] = Estimate(p, None, None)
    sites = counted(rows["site"].nunique(), "site")
    verdict = "differs" if p <= LEVEL else "is not shown to differ"
    text = f"The outcome {verdict} between the {sites} (p = {p:.2g})."
    if p <= LEVEL:
        found.warnings.append(
            f"{text} A model may then score well by recognising the site. See the section on sites, and try "
            "split_by=site."
        )
    found.sections.append(
        Section(
            "Does the site predict the outcome?",
            f"{text} The test permutes patients.",
            {f"{TABLES}/site": table},
        )
    )


def groups_p(scores: np.ndarray, groups: np.ndarray) -> float:
    """The p-value of a difference between groups in their patients' scores (patient, any), by permutation.

    Each group's sum is scaled by its own spread, since a site with a short follow-up has scores nearer 0.
    """
    order, random = np.argsort(groups, kind="stable"), np.random.default_rng(0)
    starts = np.unique(groups[order], return_index=True)[1]

    def statistic(values: np.ndarray) -> float:
        return float(
            np.nansum(ratio(np.add.reduceat(values, starts) ** 2, np.add.reduceat(values**2, starts)))
        )

    centred = scores - scores.mean(axis=0)
    observed = statistic(centred[order]) * (1 - 1e-9)
    as_large = sum(statistic(random.permutation(centred)) >= observed for _ in range(PERMUTATIONS))
    return (1 + as_large) / (1 + PERMUTATIONS)


def _from_site_alone(target: Target, rows: pd.DataFrame) -> pd.DataFrame | None:
    """The rows as predicted, fold by fold, from their site. None if no site is in two folds."""
    if rows.groupby("site")["fold"].nunique().max() < 2:
        return None
    card = TabularCard(
        "site", features=["site"], categories={"site": sorted(rows["site"].unique())}, **target.plan
    )
    parts = []
    for fold, held_out in rows.groupby("fold"):
        if target.variety(others := rows[rows["fold"] != fold]) < 2:
            return None
        model = TabularModel.fit(card, target.linear_model(1), others, target.encode(others))
        parts.append(held_out.assign(**model.predict(held_out)))
    return pd.concat(parts)

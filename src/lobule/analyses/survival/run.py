"""Running `analysis=survival`: the curves, the hazard ratios and their checks, and the finding in words."""

import math

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lobule.analyses.findings import Findings
from lobule.analyses.groups.contrast import MOST_DETAILED
from lobule.analyses.statistics import estimate_of, false_discovery
from lobule.analyses.statistics.significance import ALPHA, p_text
from lobule.analyses.survival import SurvivalSettings
from lobule.analyses.survival.follow_up import FollowUp, read_follow_up
from lobule.analyses.survival.hazards import (
    CROWDED,
    OUT_OF_FOLD_INFLATION,
    CoxModel,
    cox_model,
    cumulative_incidence,
    equal_shares_p,
    log_rank,
)
from lobule.cohort.identifiers import file_stem
from lobule.errors import UserError, listed
from lobule.evaluation import Estimate
from lobule.evaluation.comparison import holm
from lobule.evaluation.survival import c_index, default_horizon
from lobule.report.document import Section
from lobule.report.glossary import counted
from lobule.report.plots import forest
from lobule.report.survival import curve_at, curves_with_numbers_at_risk, kaplan_meier, stacked

EVERYONE = "All patients"
MOST_IN_FOREST = 30
RATIO = ["hazard_ratio", "low", "high"]


def run(settings: SurvivalSettings) -> Findings:
    """Describe the follow-up, compare the groups, and fit a Cox model for the group and for each value."""
    data = read_follow_up(settings)
    times, horizon = data.outcomes["time"], settings.horizon
    if horizon is not None and not 0 < horizon <= times.max():
        raise UserError(
            f"horizon={horizon:g} is outside the follow-up. Give a {settings.time} up to {times.max():g}."
        )
    report = _Report(data, settings.time, horizon or default_horizon(times, settings.time))
    lines = report.test_variables() if data.tested.size else []
    lines += [report.compare_groups(data.tested.iloc[:, 0])] if settings.group else []
    lines += [report.describe_follow_up(), data.reading]
    if data.covariates.size and not data.tested.size:
        report.show_models({"covariates": cox_model(data.outcomes, data.covariates)})
    variables = data.tested.join(data.covariates.drop(columns=data.tested.columns, errors="ignore"))
    outcomes = data.outcomes[["time", "event", *(["competing"] if report.competes else [])]]
    return Findings(
        "Time to the event" + (f" by {listed(data.tested, 3)}" if data.tested.size else ""),
        data.synthetic,
        "\n\n".join(lines),
        report.metrics,
        outcomes.join(variables.rename(columns={name: f"{name}_given" for name in outcomes})).reset_index(),
        data.excluded,
        # The curves come first and the models' details last.
        sorted(
            report.sections, key=lambda section: (not section.title.startswith("Groups"), not section.figures)
        ),
        report.files,
        report.warnings,
    )


class _Report:
    """Gathers the parts of the analysis. A method that has something to say returns it for the summary."""

    def __init__(self, data: FollowUp, time_name: str, horizon: float) -> None:
        self.data, self.time_name, self.horizon = data, time_name, horizon
        self.competes = bool(data.outcomes["competing"].any())
        self.metrics: dict[str, Estimate] = {"horizon": estimate_of(horizon)}
        self.sections: list[Section] = []
        self.files: dict[str, pd.DataFrame] = {}
        self.warnings: list[str] = []

    def describe_follow_up(self) -> str:
        outcomes = self.data.outcomes
        curves, table = self._curves_and_summary(pd.Series(EVERYONE, outcomes.index), "")
        follow_up = _median(kaplan_meier(outcomes["time"], ~(outcomes["event"] | outcomes["competing"])))
        self.metrics["median_follow_up"], self.files["curve"] = estimate_of(*follow_up), stacked(curves)
        text = (
            "With a competing event, curves show the cumulative incidence, which Kaplan-Meier would overstate."
            if self.competes
            else "The Kaplan-Meier curve, with its 95% band. A median time is given only once it has been reached."
        )
        if math.isfinite(follow_up[0]):
            text += f" The median follow-up, by reverse Kaplan-Meier, is {follow_up[0]:g}."
        self._add("Follow-up", text, "follow_up", table, {"survival": self._figure(curves, EVERYONE)})
        share = self.metrics["event_by_horizon"]
        interval = "" if share.low is None else f" (95% interval {share.low:.0%} to {share.high:.0%})"
        return (
            f"{outcomes['event'].sum():,} of {len(outcomes):,} patients had the event, and its probability by "
            f"{self.time_name} = {self.horizon:g} is {share.value:.0%}{interval}."
        )

    def compare_groups(self, groups: pd.Series) -> str:
        curves, table = self._curves_and_summary(groups, "/{}")
        name = str(groups.name)
        p = log_rank(self.data.outcomes, groups, self._inflation(name))
        self.metrics["p_log_rank"], self.files["curves"] = estimate_of(p), stacked(curves)
        text = f"The log-rank test of {name} " + (
            f"gives {p_text(p)}." if math.isfinite(p) else "can't be made."
        )
        if self.competes:
            shares = pd.DataFrame([curve_at(curve, self.horizon) for curve in curves.values()])
            p = equal_shares_p(shares, self._inflation(name))
            self.metrics["p_incidence"] = estimate_of(p)
            text += " It compares the hazards of those who have had neither event."
            if math.isfinite(p):
                text += f" Comparing the cumulative incidence at {self.horizon:g} gives {p_text(p)}."
        figures = {f"survival_{file_stem(name)}": self._figure(curves, name)}
        self._add(f"Groups by {name}", text, "groups", table, figures)
        return text

    def test_variables(self) -> list[str]:
        data = self.data
        models = self._models(data.outcomes, data.covariates)
        table = _tests(models)
        if data.covariates.size:
            same_patients = data.covariates.dropna()[[]]
            plain = _tests(self._models(data.outcomes, same_patients))
            plain = plain.set_index(["variable", "term"])
            table = table.join(plain[RATIO].add_prefix("unadjusted_"), on=["variable", "term"])
        self._record_tests(table)
        self._show_tests(table)
        self._show_halves()
        self.show_models(models)
        if self.competes:
            swapped = data.outcomes.assign(event=data.outcomes["competing"])
            text = "The same models for the competing event. What raises its hazard leaves fewer to have the other."
            table_of_other = _tests(self._models(swapped, data.covariates))
            self._add("The competing event", text, "competing", table_of_other, hidden=("term",))
        self.warnings += [
            f"The outcome differs by {name}, so a measurement that depends on staining or scanning can seem to "
            f"predict it. Compare patients within it, by strata={name}."
            for name in data.batches
            if log_rank(data.outcomes, data.batches[name]) < ALPHA
        ]
        name, model = next(iter(models.items()))
        if (model.terms["note"] == CROWDED).any():
            self.warnings.append(f"The model of {name} has {CROWDED}. Use fewer groups or covariates.")
        adjusted = [*data.covariates.columns.drop(name, errors="ignore"), *data.strata]
        lines = [_finding(name, model, table["q"].iloc[0], len(models), adjusted)]
        if (
            table["q"][0] < ALPHA
            and table["low"][0] < 1 < table["high"][0]
            and (table["variable"] == name).sum() == 1
        ):
            lines.append(
                "Its interval is Wald's, which is too wide when events are few. p is the better guide."
            )
        if len(models) > 1:
            passed = table.loc[table["q"] < ALPHA, "variable"].unique()
            lines.append(
                f"Associated with the event at a false-discovery rate of {ALPHA:.0%}: "
                f"{listed(passed, MOST_DETAILED) or 'none'} ({len(passed)} of {len(models)})."
            )
        if data.out_of_fold:
            lines.append(
                f"The tests and hazard ratios of {listed(data.out_of_fold)} use twice the usual variance, because "
                "out-of-fold predictions come from models that learnt from each other's patients."
            )
        return lines

    def show_models(self, models: dict[str, CoxModel]) -> None:
        """Every term of every model, with the check of proportional hazards and the first model's C-index."""
        terms = pd.concat(
            [model.terms.assign(model=name) for name, model in models.items()], ignore_index=True
        )
        terms.insert(0, "model", terms.pop("model"))
        checked = terms.drop_duplicates("term")  # a covariate is in every model, and is judged in the first
        drifting = checked.loc[holm(checked["p_proportional"].to_numpy(float)) < ALPHA, "column"].unique()
        if len(drifting):
            self.warnings.append(
                f"The hazard ratio of {listed(drifting, 5)} changes with time, so the one given is an average. "
                "Read the curves too. A covariate of categories can go in `strata` instead."
            )
        text = (
            "Every term of each model. A small p against proportional hazards means that the term's ratio changes "
            f"with time (Grambsch and Therneau's test). A warning needs p < {ALPHA} after Holm's correction."
        )
        if (scores := next(iter(models.values())).scores) is not None:
            rows = self.data.outcomes.loc[scores.index]
            apparent = c_index(rows["time"], rows["event"], scores)
            self.metrics["apparent_c_index"] = estimate_of(apparent)
            text += (
                f"\n\nThe first model's C-index is {apparent:.3f} on the patients that it was fitted to, which "
                "flatters it. To score held-out patients, train model=cox."
            )
        hidden = ("term", "model") if len(models) == 1 else ("term",)
        self._add("Cox models", text, "cox_models", terms, hidden=hidden)

    def _record_tests(self, table: pd.DataFrame) -> None:
        """Metrics are NAME/VARIABLE, or NAME/VARIABLE=LEVEL among several levels. The first row's are also NAME."""
        several = table["variable"].duplicated(keep=False)
        for position, row in enumerate(table.to_dict("records")):
            term = row["term"] if several[position] else row["variable"]
            for name, key, numbers in (
                ("hazard_ratio", term, [row[column] for column in RATIO]),
                ("p", row["variable"], [row["p"]]),
                ("q", row["variable"], [row["q"]]),
                ("p_proportional", term, [row["p_proportional"]]),
            ):
                self.metrics[f"{name}/{key}"] = estimate_of(*numbers)
                self.metrics.setdefault(name, estimate_of(*numbers))

    def _show_tests(self, table: pd.DataFrame) -> None:
        text = (
            "Each variable has a Cox model of its own, with any covariates. A hazard ratio above 1 means earlier "
            "events, and the unit says what it compares; SD is the standard deviation. p is the likelihood-ratio "
            "test of the variable, and q corrects it for the number of variables."
        )
        figures, drawn = {}, table.dropna(subset=RATIO).head(MOST_IN_FOREST)
        if len(drawn) > 1:
            labels = [f"{row.variable}, {row.unit}" for row in drawn.itertuples()]
            figures["hazard_ratios"] = forest(
                labels, drawn.rename(columns={RATIO[0]: "value"}), 1, "Hazard ratio"
            )
            axes = figures["hazard_ratios"].axes[0]
            axes.set_xscale("log")
            # Matplotlib would mark only powers of ten, and most ratios lie between two of those.
            ticks = np.exp(MaxNLocator(6).tick_values(*np.log(axes.get_xlim())))
            axes.set_xticks(ticks, [f"{float(f'{tick:.2g}'):g}" for tick in ticks])
            axes.minorticks_off()
        self._add("Hazard ratios", text, "hazard_ratios", table, figures, hidden=("term", "p_proportional"))

    def _show_halves(self) -> None:
        values = self.data.tested.select_dtypes("number").iloc[:, :MOST_DETAILED]
        figures = {
            f"survival_{file_stem(name)}": self._figure(self._curves(_halves(values[name].dropna())), name)
            for name in values
            if values[name].nunique() > 1
        }
        if figures:
            text = (
                "For illustration only. The tests use each value as it is, and no cut-point is searched for."
            )
            self.sections.append(Section("Values cut at their median", text, figures=figures))

    def _models(self, outcomes: pd.DataFrame, covariates: pd.DataFrame) -> dict[str, CoxModel]:
        """A model for each tested variable, of the patients in `covariates`."""
        models = {}
        for name, column in self.data.tested.items():
            predictors = column.to_frame().join(covariates.drop(columns=name, errors="ignore"), how="inner")
            models[name] = cox_model(outcomes, predictors, self._inflation(name))
        return models

    def _inflation(self, name: str) -> float:
        return OUT_OF_FOLD_INFLATION if name in self.data.out_of_fold else 1.0

    def _curves(self, groups: pd.Series) -> dict[str, pd.DataFrame]:
        return {
            str(name): cumulative_incidence(rows)
            if self.competes
            else kaplan_meier(rows["time"], rows["event"])
            for name, rows in self.data.outcomes.groupby(groups)
        }

    def _figure(self, curves: dict[str, pd.DataFrame], title: str) -> Figure:
        share = "Cumulative incidence of the event" if self.competes else "Share free of the event"
        return curves_with_numbers_at_risk(curves, self.time_name, share, title)

    def _curves_and_summary(
        self, groups: pd.Series, suffix: str
    ) -> tuple[dict[str, pd.DataFrame], pd.DataFrame]:
        """Each group's curve, and a row of its estimates. Those become metrics too, with the group in `suffix`."""
        curves, rows = self._curves(groups), []
        for name, own in self.data.outcomes.groupby(groups):
            share, low, high = curve_at(curves[name], self.horizon)
            found: dict[str, tuple] = {"patients": (len(own),), "events": (own["event"].sum(),)}
            if self.competes:
                found |= {
                    "competing_events": (own["competing"].sum(),),
                    "event_by_horizon": (share, low, high),
                }
            else:
                found |= {
                    "event_by_horizon": (1 - share, 1 - high, 1 - low),
                    "median_time": _median(curves[name]),
                }
            rows.append({"group": name})
            for metric, numbers in found.items():
                self.metrics[metric + suffix.format(name)] = estimate_of(*numbers)
                rows[-1] |= zip((metric, f"{metric}_low", f"{metric}_high"), numbers, strict=False)
        return curves, pd.DataFrame(rows)

    def _add(
        self,
        title: str,
        text: str,
        stem: str,
        table: pd.DataFrame,
        figures: dict[str, Figure] | None = None,
        hidden: tuple[str, ...] = (),
    ) -> None:
        """Add a section with one table, whose `hidden` columns are in its file but not on the page."""
        headers = {
            "column": "Variable",
            "event_by_horizon": f"Probability of the event by {self.horizon:g}",
            "median_time_low": "Lower 95% limit of the median",
            "p_wald": "Wald's p",
            "p_proportional": "p against proportional hazards",
        }
        shown = {stem: table.drop(columns=list(hidden))}
        self.sections.append(Section(title, text, {stem: table}, figures or {}, shown=shown, headers=headers))


def _tests(models: dict[str, CoxModel]) -> pd.DataFrame:
    """The terms of each model's own variable, with its test, corrected over all the variables."""
    q = false_discovery([model.p for model in models.values()])
    table = pd.concat(
        model.terms[model.terms["column"] == name].assign(
            variable=name, patients=model.patients, events=model.events, p=model.p, q=corrected
        )
        for (name, model), corrected in zip(models.items(), q, strict=True)
    )
    columns = ["variable", "term", "unit", "patients", "events", *RATIO, "p", "q", "p_proportional", "note"]
    return table[columns].reset_index(drop=True)


def _finding(name: str, model: CoxModel, q: float, variables: int, adjusted: list[str]) -> str:
    """The result for the first variable, in one sentence."""
    terms, counts = (
        model.terms[model.terms["column"] == name],
        f"{counted(model.events, 'event')} in {counted(model.patients, 'patient')}",
    )
    first = terms.iloc[0]
    if math.isnan(q):
        return f"{name} could not be tested, with {counts}: {first['note']}."
    claim, effect = "associated with the time to the event", ""
    if len(terms) == 1 and pd.notna(first["hazard_ratio"]):
        ratio, low, high = first[RATIO]
        effect = f"hazard ratio {ratio:.2f} (95% interval {low:.2f} to {high:.2f}), "
        name = f"{name} ({first['unit']})"
        claim = f"associated with {'earlier' if ratio > 1 else 'later'} events" if q < ALPHA else claim
    adjustment = f", adjusted for {listed(adjusted, 4)}" if adjusted else ""
    correction = f" after correcting for {variables} variables" if variables > 1 else ""
    verb = "is" if q < ALPHA else "is not clearly"
    return f"{name} {verb} {claim}{adjustment}: {effect}{p_text(q)}{correction}, from {counts}."


def _median(curve: pd.DataFrame) -> tuple[float, ...]:
    """When a Kaplan-Meier curve, and each edge of its band, first falls to a half. NaN if it never does."""
    return tuple(curve["time"].where(curve[name] <= 0.5 + 1e-12).min() for name in ("share", "low", "high"))


def _halves(values: pd.Series) -> pd.Series:
    """Each patient's side of the median. If that is also the highest value, the cut is just below it."""
    cut = min(values.median(), values[values < values.max()].max())
    return pd.cut(values, [-math.inf, cut, math.inf], labels=[f"up to {cut:.3g}", f"above {cut:.3g}"])

"""Figures of times to an event: Kaplan-Meier curves, and calibration at a horizon."""

from collections.abc import Mapping, Sequence
from textwrap import shorten

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike
from scipy.special import ndtri

from lobule.evaluation.estimates import CONFIDENCE
from lobule.evaluation.tallies import Tallies
from lobule.report.plots import Plot, new_plot

Z = float(ndtri((1 + CONFIDENCE) / 2))  # a 95% interval reaches this many standard errors each way
MOST_CALIBRATION_GROUPS, EVENTS_PER_GROUP = 10, 20
# With more patients than this, the marks of censoring would hide the curves.
MOST_CENSORED_MARKED = 200
LONGEST_GROUP_NAME = 28


def kaplan_meier(time: ArrayLike, event: ArrayLike) -> pd.DataFrame:
    """A row for time 0 and for each observed time, with the `share` still free of the event and its 95% band."""
    from statsmodels.duration.survfunc import SurvfuncRight

    fitted = SurvfuncRight(np.asarray(time, float), np.asarray(event, float))
    return curve_table(time, event, fitted.surv_times, fitted.surv_prob, fitted.surv_prob_se, start=1.0)


def curve_table(
    time: ArrayLike, event: ArrayLike, steps: np.ndarray, share: np.ndarray, error: np.ndarray, start: float
) -> pd.DataFrame:
    """A curve that is `start` until its first step, with its counts and a band on the log-log scale."""
    counts = pd.Series(np.asarray(event, int)).groupby(np.asarray(time, float)).agg(["size", "sum"])
    counts = counts.reindex(counts.index.union([0.0]), fill_value=0)
    place = np.searchsorted(steps, counts.index, side="right")
    share, error = np.append(start, share)[place], np.append(0.0, error)[place]
    with np.errstate(divide="ignore", invalid="ignore"):
        factor = np.exp(Z * error / (share * -np.log(share)))
    band = np.where((share > 0) & (share < 1), share ** np.stack([factor, 1 / factor]), np.nan)
    return pd.DataFrame(
        {
            "time": counts.index,
            "at_risk": counts["size"].to_numpy()[::-1].cumsum()[::-1],
            "events": counts["sum"].to_numpy(),
            "censored": (counts["size"] - counts["sum"]).to_numpy(),
            "share": share,
            "low": band[0],
            "high": band[1],
        }
    )


def curve_at(curve: pd.DataFrame, time: float) -> pd.Series:
    """A curve's `share`, `low` and `high` at a time. They are undefined after the last patient was censored."""
    row = curve.loc[curve["time"] <= time, ["share", "low", "high"]].iloc[-1]
    return row * np.nan if time > curve["time"].iloc[-1] and curve["censored"].iloc[-1] else row


def kaplan_meier_plot(
    time: ArrayLike,
    event: ArrayLike,
    groups: ArrayLike,
    order: Sequence[str] | None = None,
    time_label: str = "Time",
    title: str = "",
) -> Plot:
    """A curve for each group of patients, with numbers at risk. Groups are in the given `order`, or else sorted."""
    rows = pd.DataFrame({"time": np.asarray(time), "event": np.asarray(event)})
    found = {
        str(name): kaplan_meier(each["time"], each["event"])
        for name, each in rows.groupby(np.asarray(groups))
    }
    curves = {name: found[name] for name in order or found if name in found}
    explanation = (
        "Each Kaplan-Meier curve shows the share of a group that is still free of the event, with its 95% band. "
        "Below are the numbers of patients who are still followed; a curve is unreliable where they are few."
    )
    figure = curves_with_numbers_at_risk(curves, time_label, "Share free of the event", title)
    return Plot("kaplan_meier", explanation, figure, stacked(curves))


def stacked(curves: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Groups' curves as one table, with a first column `group`."""
    return pd.concat(curves, names=["group"]).reset_index("group").reset_index(drop=True)


def curves_with_numbers_at_risk(
    curves: Mapping[str, pd.DataFrame], time_label: str, share_label: str, title: str
) -> Figure:
    """Step curves from `curve_table`, above a table of the patients at risk."""
    heights = 3.0, 0.22 * (len(curves) + 1)
    figure = Figure(figsize=(6.4, sum(heights) + 0.8), layout="constrained")
    axes, below = figure.subplots(2, height_ratios=heights)
    end = max(curve["time"].iloc[-1] for curve in curves.values()) or 1.0
    ticks = [tick for tick in MaxNLocator(7, steps=[1, 2, 5, 10]).tick_values(0, end) if tick <= end]
    names = [shorten(name, LONGEST_GROUP_NAME, placeholder="…") for name in curves]
    marked = sum(curve["censored"].sum() for curve in curves.values()) <= MOST_CENSORED_MARKED
    lines = []
    for row, curve in enumerate(curves.values()):
        colour, censored = f"C{row}", curve[curve["censored"] > 0]
        lines += axes.step(curve["time"], curve["share"], where="post", color=colour)
        axes.fill_between(
            curve["time"], curve["low"], curve["high"], step="post", color=colour, alpha=0.15, lw=0
        )
        if marked:
            axes.plot(censored["time"], censored["share"], "|", color=colour, markersize=5)
        at_risk = np.append(curve["at_risk"], 0)[np.searchsorted(curve["time"], ticks)]
        for tick, number in zip(ticks, at_risk, strict=True):
            below.text(tick, row, f"{number:,}", ha="center", va="center", color=colour, fontsize="small")
    limits = -0.05 * end, 1.02 * end
    axes.set(xlim=limits, ylim=(0, 1.02), xticks=ticks, xlabel=time_label, ylabel=share_label, title=title)
    axes.spines[["top", "right"]].set_visible(False)
    if len(curves) > 1:
        axes.legend(lines, names, frameon=False, fontsize="small")
    below.set(xlim=limits, ylim=(len(curves) - 0.5, -0.5), xticks=[], frame_on=False)
    below.set_yticks(range(len(curves)), names, fontsize="small")
    below.tick_params(length=0)
    below.set_title("Number at risk", loc="left", fontsize="small", pad=2)
    return figure


def calibration_plot(tallies: Tallies, horizon: float) -> Plot:
    """Predicted against observed probability of an event by the horizon, in equal groups of `survival_tallies`."""
    rows = (
        pd.DataFrame(tallies.counts)
        .groupby(tallies.patients)
        .agg({"time": "first", "event": "first", "probability": "mean"})
    )
    events = rows.loc[rows["time"] <= horizon, "event"].sum()
    number = int(np.clip(events // EVENTS_PER_GROUP, 2, MOST_CALIBRATION_GROUPS))
    table = pd.DataFrame(
        [
            (
                len(each),
                each["probability"].mean(),
                *(1 - curve_at(kaplan_meier(each["time"], each["event"]), horizon)),
            )
            for _, each in rows.groupby(np.ceil(rows["probability"].rank(pct=True) * number))
        ],
        columns=["patients", "predicted", "observed", "high", "low"],
    )[["patients", "predicted", "observed", "low", "high"]]
    top = min(1.0, 0.02 + 1.05 * table[["predicted", "observed", "high"]].max(axis=None))
    labels = {"xlabel": "Predicted probability of the event", "ylabel": "Observed, by Kaplan-Meier"}
    figure, axes = new_plot(title=f"Calibration at {horizon:g}", xlim=(0, top), ylim=(0, top), **labels)
    axes.plot([0, 1], [0, 1], ":", color="grey", linewidth=1)
    axes.vlines(table["predicted"], table["low"], table["high"])
    axes.plot(table["predicted"], table["observed"], "o", clip_on=False)
    explanation = (
        "Patients are grouped by their predicted probability of an event by the horizon. Where the 95% intervals "
        "cross the dotted line, as many had the event as were predicted to."
    )
    return Plot("calibration", explanation, figure, table)

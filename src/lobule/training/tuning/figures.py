"""A search's history, and which of its settings mattered."""

from collections.abc import Sequence

import numpy as np
import optuna
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from optuna.trial import FrozenTrial, TrialState

from lobule.report.figures import new_figure
from lobule.training.tuning.search import Search
from lobule.training.tuning.trials import is_defaults, outcome

FEWEST_FOR_IMPORTANCE = 2


def history_figure(search: Search, trials: Sequence[FrozenTrial]) -> Figure:
    figure, axes = new_figure()
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    numbers, scores = [trial.number for trial in complete], np.array([trial.value for trial in complete])
    best = search.sign * np.maximum.accumulate(search.sign * scores)
    axes.step([*numbers, trials[-1].number], [*best, best[-1]], "C1", where="post", label="best so far")
    axes.plot(numbers, scores, "C0o", label="complete")
    for trial in filter(is_defaults, complete):
        axes.axhline(trial.value, color="grey", linestyle=":", label="defaults")
    for kind, style in (("pruned", "k|"), ("failed", "C3x")):
        if stopped := [trial.number for trial in trials if outcome(trial) == kind]:
            axes.plot(stopped, [0.03] * len(stopped), style, transform=axes.get_xaxis_transform(), label=kind)
    axes.set(xlabel="trial", ylabel=f"{search.metric} (optimistic)", ymargin=0.15)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(frameon=False, loc="outside upper center", ncols=3, fontsize="small")
    return figure


def importances(search: Search, trials: Sequence[FrozenTrial]) -> dict[str, float]:
    """From the trials' ranks, by how far each got and then by its score, since most are pruned and have no other."""
    scored = [
        trial for trial in trials if trial.value is not None and trial.params.keys() == search.space.keys()
    ]
    if len(scored) < FEWEST_FOR_IMPORTANCE:
        return {}
    scored.sort(key=lambda trial: (trial.last_step, search.sign * trial.values[0]))
    ranked = optuna.create_study(direction="maximize")
    ranked.add_trials(
        optuna.create_trial(value=rank, params=trial.params, distributions=trial.distributions)
        for rank, trial in enumerate(scored)
    )
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
    return optuna.importance.get_param_importances(ranked, evaluator=evaluator)


def importance_figure(shares: dict[str, float]) -> Figure:
    figure, axes = new_figure()
    axes.barh([key.removeprefix("model.network.") for key in shares], list(shares.values()), height=0.6)
    axes.set(xlabel="share of importance", xlim=(0, 1))
    axes.invert_yaxis()
    return figure

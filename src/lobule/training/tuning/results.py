"""What a search leaves: `best.yaml`, and a page of its trials."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import optuna
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from optuna.trial import FrozenTrial, TrialState

from lobule.cohort.identifiers import match_key
from lobule.errors import UserError
from lobule.evaluation import Estimate
from lobule.files import digest, write_text
from lobule.report.document import Section, new_figure, write_document
from lobule.report.glossary import FEWEST_PATIENTS, counted, too_few, with_interval
from lobule.settings_text import flattened, plain
from lobule.training.results import experiment_text
from lobule.training.tuning.search import BEST, PARTS, Search, values_text, with_values
from lobule.training.tuning.trials import error_of, is_defaults, outcome

# A search's history, and which of its settings mattered.

FEWEST_FOR_IMPORTANCE = 2


def history_figure(search: Search, trials: Sequence[FrozenTrial]) -> Figure:
    """Each trial's score in order, with the best so far."""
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
    """How much each setting mattered."""
    figure, axes = new_figure()
    axes.barh([key.removeprefix("model.network.") for key in shares], list(shares.values()), height=0.6)
    axes.set(xlabel="share of importance", xlim=(0, 1))
    axes.invert_yaxis()
    return figure


# What a search leaves: `best.yaml`, and a page of its trials.

OPTIMISTIC = (
    "Optimistic: the best trial was chosen on the patients that score it, so part of its lead is luck. "
    "Nested cross-validation (nested=true) or the sealed test set gives an honest figure."
)


def best_of(search: Search, trials: Sequence[FrozenTrial]) -> FrozenTrial:
    """The complete trial with the best score. The defaults win a tie."""
    if complete := [trial for trial in trials if trial.state == TrialState.COMPLETE]:
        return max(complete, key=lambda trial: (search.sign * trial.values[0], is_defaults(trial)))
    reason = next(filter(None, map(error_of, trials)), "")
    raise UserError(f"None of {counted(len(trials), 'trial')} got to its end. The first failure: {reason}")


def trial_line(search: Search, trial: FrozenTrial) -> str:
    """What the terminal says of a finished trial."""
    result = {
        "complete": f"{search.metric} {trial.value or 0:.3f}",
        "pruned": f"pruned {_where(trial)}",
        "failed": f"failed: {error_of(trial)}",
        "interrupted": "interrupted; a new trial carries it on",
    }[outcome(trial)]
    return f"trial {trial.number:<2} {result}  ({'the defaults' if is_defaults(trial) else values_text(trial.params)})"


def verdict(search: Search, trials: Sequence[FrozenTrial]) -> str:
    """The best trial against the defaults, in words."""
    best, defaults = best_of(search, trials), next(filter(is_defaults, trials), None)
    score = f"an optimistic {search.metric} of {with_interval(_score(best), 3)}"
    text = f"Trial {best.number} is the best of {len(trials)}, with {score}"
    if best is defaults:
        return f"{text}; it is the defaults."
    if defaults and defaults.state == TrialState.COMPLETE:
        return f"{text}; the defaults have {_score(defaults).text}."
    return f"{text}; the defaults failed."


def train_command(search: Search) -> str:
    """The command that trains with the best settings."""
    return f"lobule train {shlex.quote(f'experiment={search.folder / BEST}')}"


def write_search_results(search: Search, trials: Sequence[FrozenTrial]) -> None:
    """Write `best.yaml`, and the page with its tables and figures."""
    learner, best = search.learner, best_of(search, trials)
    kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(Counter(map(outcome, trials)).items()))
    finding = verdict(search, trials)
    if len(search.patients) < FEWEST_PATIENTS:
        finding = f"{too_few(len(search.patients), 'which settings are best')}\n\n{finding}"
    summary = (
        f"{finding}\n\nTrials were cross-validated on {counted(len(search.patients), 'patient')} "
        f"in {counted(len(search.folds), 'fold')} ({kinds}). No sealed test patient took part."
    )
    table, shares = _trials_table(search, trials), importances(search, trials)
    figures = {"history": history_figure(search, trials)}
    figures |= {"importance": importance_figure(shares)} if shares else {}
    sections = [
        Section(
            "The search",
            "A pruned trial was stopped for being in the worse half so far, and has no score. Importance is how "
            "strongly the best trials cluster in a setting's range (PED-ANOVA); with few trials it is only a hint.",
            figures=figures,
        ),
        Section(
            "The best settings",
            f"{BEST} holds these and all other settings. A run from it says that it was tuned on these patients.",
            {"settings": _settings_table(search, best, shares)},
            code=f"lobule train experiment=SEARCH/{BEST}   # with this page's folder for SEARCH",
        ),
        Section(
            "Each trial", tables={"trials": table}, shown={"trials": table.dropna(axis="columns", how="all")}
        ),
    ]
    within = f", within the training patients of {search.within}" if search.within else ""
    title = f"Tuning {learner.settings.model.name} on {learner.split.cohort_name}{within}"
    with search.turn(), search.results.staging() as staged:
        write_text(staged / BEST, _best_yaml(search, trials))
        write_document(staged, title, learner.inventory.synthetic, summary, sections, [OPTIMISTIC])


def _best_yaml(search: Search, trials: Sequence[FrozenTrial]) -> str:
    settings = with_values(search.learner.settings, best_of(search, trials).params)
    chose = {digest(search.learner.split.cohort_id, match_key(patient)) for patient in search.patients}
    package, _, body = experiment_text(
        replace(settings, tuned_on=sorted(chose.union(settings.tuned_on)))
    ).partition("\n")
    # With no model's file beneath it, no other network's settings can mix in.
    return f"{package}\n# {verdict(search, trials)}\ndefaults:\n  - override /model: null\n\n{body}"


def _score(trial: FrozenTrial) -> Estimate:
    return Estimate(*trial.user_attrs["estimate"])


def _where(trial: FrozenTrial) -> str:
    folds = (trial.last_step or 0) // PARTS
    return (
        f"after {counted(folds, 'fold')}"
        if folds
        else f"at step {trial.user_attrs.get('steps')} of its first fold"
    )


def _trials_table(search: Search, trials: Sequence[FrozenTrial]) -> pd.DataFrame:
    rows = [
        {
            "trial": trial.number,
            "outcome": f"{outcome(trial)} (defaults)" if is_defaults(trial) else outcome(trial),
            f"optimistic_{search.metric}": trial.value if trial.state == TrialState.COMPLETE else None,
            "steps": trial.user_attrs.get("steps") or None,
            **{key: trial.params.get(key) for key in search.space},
            "error": error_of(trial) or None,
        }
        for trial in trials
    ]
    return pd.DataFrame(rows, dtype=object)


def _settings_table(search: Search, best: FrozenTrial, shares: dict[str, float]) -> pd.DataFrame:
    defaults = flattened(plain(search.learner.settings))
    rows = [
        (key, str(span), defaults.get(key), (defaults | best.params).get(key), shares.get(key))
        for key, span in search.space.items()
    ]
    return pd.DataFrame(rows, columns=["setting", "range", "default", "best", "importance"], dtype=object)

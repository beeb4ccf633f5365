"""`lobule tune`: search for a model's best settings with Optuna."""

from pathlib import Path

from lobule.commands.train import open_learner
from lobule.console import say
from lobule.settings.tuning import TuneSettings
from lobule.training.tuning.search import Search
from lobule.training.tuning.storage import chosen_database


def run(settings: TuneSettings) -> Path:
    """Run the search, and return the folder of `best.yaml`, or with `nested` that of the cross-validated run."""
    with chosen_database(settings.storage, settings.launcher) as in_database:
        search = Search.of(open_learner(settings.training), settings, in_database)
        say(f"Space    {'; '.join(f'{key} {span}' for key, span in search.space.items())}")
        folder = _search_in_each_fold(search, settings) if settings.nested else _search_once(search)
    say(f"Results  {folder} (open report.html)")
    return folder


def _search_once(search: Search) -> Path:
    from lobule.training.tuning.results import OPTIMISTIC, train_command, verdict
    from lobule.training.tuning.running import run_search

    synthetic = " (synthetic)" if search.learner.inventory.synthetic else ""
    say(f"Best     {verdict(search, run_search(search))}{synthetic}")
    say(OPTIMISTIC, style="yellow")
    say(f"Next     {train_command(search)}")
    return search.folder


def _search_in_each_fold(search: Search, settings: TuneSettings) -> Path:
    from lobule.training.tuning.running import cross_validate_search

    folder, metrics = cross_validate_search(search, settings)
    synthetic = " (synthetic)" if search.learner.inventory.synthetic else ""
    say(
        f"Nested   {search.metric} {metrics[search.metric].text}{synthetic}, each fold tuned without its own patients"
    )
    return folder

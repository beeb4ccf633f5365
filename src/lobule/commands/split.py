"""`lobule split`: assign a cohort's patients to folds."""

from collections import Counter
from pathlib import Path

from lobule.cohort.checks import refuse_errors
from lobule.cohort.splits import split_cohort
from lobule.commands.inputs import chosen_manifest
from lobule.commands.train import outcome_data
from lobule.console import say
from lobule.errors import listed
from lobule.outputs import writing_results
from lobule.settings import Settings
from lobule.study import study_root
from lobule.tasks import task_specs
from lobule.training.preparation import survey


def run(settings: Settings) -> Path:
    """Check and split the cohort, and return the `splits.csv` that was written."""
    if task_specs(settings.model.task)[0].reads_pixels:
        inventory, problems = survey(chosen_manifest(settings), settings)
        refuse_errors(problems)
        split = split_cohort(inventory, settings, study_root())
    else:
        split = outcome_data(settings)[0].split
    out = Path(settings.out or study_root() / "splits" / split.cohort_name)
    path = out / "splits.csv"
    with writing_results(out, "split") as staged:
        split.write(staged / path.name)
    sizes = sorted(Counter(split.repeats[0].values()).items())
    say(f"Patients per fold: {listed(f'{fold}: {count}' for fold, count in sizes)}\nWrote {path}")
    return path

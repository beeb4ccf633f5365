"""`lobule train`."""

import shlex
from pathlib import Path

from lobule.commands.manifest_choice import chosen_manifest
from lobule.commands.metrics_table import print_metrics
from lobule.console import say
from lobule.settings import Settings
from lobule.study import tracking_root
from lobule.training.preparation import prepare


def run(settings: Settings) -> Path:
    if settings.model.task == "tabular":
        from lobule.training import tabular

        return tabular.run(settings)
    prepared = prepare(chosen_manifest(settings), settings)
    # Only now, so that a mistake in the cohort is reported without waiting for torch.
    from lobule.training.cross_validation import cross_validate

    folder, metrics = cross_validate(prepared)
    print_metrics(
        "Out of fold", prepared.inventory.synthetic, prepared.task, prepared.plan.class_map, metrics
    )
    root = tracking_root()
    say(f"Results  {folder} (open report.html)")
    go_there = "" if root == Path.cwd() else f"cd {shlex.quote(str(root))} && "
    say(f"MLflow   {go_there}mlflow ui   # then choose Model training")
    return folder

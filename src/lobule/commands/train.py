"""`lobule train`."""

import shlex
from pathlib import Path

from rich.table import Table

from lobule.commands.manifest_choice import chosen_manifest
from lobule.console import console, say
from lobule.evaluation import Estimate
from lobule.settings import Settings
from lobule.study import tracking_root
from lobule.training.preparation import Prepared, prepare


def run(settings: Settings) -> Path:
    prepared = prepare(chosen_manifest(settings), settings)
    # Only now, so that a mistake in the cohort is reported without waiting for torch.
    from lobule.training.cross_validation import cross_validate

    folder, metrics = cross_validate(prepared)
    console.print(_table(prepared, metrics))
    root = tracking_root()
    say(f"Results  {folder} (open report.html)")
    say(f"MLflow   {'' if root == Path.cwd() else f'cd {shlex.quote(str(root))} && '}mlflow ui")
    return folder


def _table(prepared: Prepared, metrics: dict[str, Estimate]) -> Table:
    classes, headline = prepared.plan.class_map.names, prepared.task.headline
    table = Table("Out of fold" + " (synthetic)" * prepared.inventory.synthetic, "Value (95% interval)")
    for name in [*headline, *(f"{headline[0]}/{label}" for label in classes if len(classes) > 1)]:
        table.add_row(name, metrics[name].text)
    return table

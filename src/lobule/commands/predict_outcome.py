"""`lobule predict` for a run on a table or on bags: a score for each new patient or row."""

from pathlib import Path

from lobule.cohort.identifiers import file_stem
from lobule.commands.outcome_models import OutcomeModels
from lobule.console import say
from lobule.errors import UserError
from lobule.outputs import folder_name, writing_results
from lobule.settings import PredictSettings
from lobule.study import study_root
from lobule.tables import write_table
from lobule.training.tabular_data import open_columns, with_ids

PREDICTIONS = "predictions.csv"


def run(folder: Path, settings: PredictSettings) -> Path:
    """Predict the rows of `table` or the patients of `cohort`, and return the table of predictions."""
    models = OutcomeModels.open(folder)
    needed = "cohort" if models.of_bags else "table"
    if not (source := getattr(settings, needed)):
        raise UserError(
            f"run={folder} predicts from {'bags' if models.of_bags else 'a table'}. Give {needed}=FILE."
        )
    table, manifest = (Path(path) if path else None for path in (settings.table, settings.cohort))
    inventory, columns, patients = open_columns(
        table, manifest, settings, models.of_bags, bool(models.card.event)
    )
    models.refuse_seen(inventory, set(patients), settings.same_patients, Path(source))
    name = folder_name(file_stem(f"{Path(source).stem}-{models.card.name}"), Path(source), models.folder)
    out = Path(settings.out or study_root() / "predictions" / name)
    with writing_results(out, "predict") as staged:
        predicted = models.predict(inventory, columns, patients, settings.device, staged)
        write_table(staged / PREDICTIONS, with_ids(predicted, columns, patients))
    say(f"Results  {out / PREDICTIONS}{' (synthetic)' if inventory.synthetic else ''}")
    return out / PREDICTIONS

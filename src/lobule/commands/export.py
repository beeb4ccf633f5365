"""`lobule export`."""

from pathlib import Path

from lobule.cohort.identifiers import file_stem
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.inference.card import ONNX
from lobule.inference.runs import FINAL, open_run
from lobule.outputs import folder_name, writing_results
from lobule.settings import ExportSettings
from lobule.study import study_root
from lobule.tabular import outcome_run


def run(settings: ExportSettings) -> Path:
    """Write one of a run's models as ONNX, and return the file."""
    source = Path(settings.run)
    if outcome_run(source):
        raise UserError(
            f"run: {source} is a run on a table or on bags, which has no ONNX form. Hand over its folder, "
            "which `lobule predict` runs."
        )
    models = {model.folder.name: model.folder for model in open_run(source).models}
    wanted = [settings.fold, f"fold_{file_stem(settings.fold)}"] if settings.fold else [FINAL, *models]
    name = next((name for name in wanted if name in models), None)
    if name is None:
        raise UserError(f"fold: {source} has no model '{settings.fold}'. Choose from: {listed(models)}.")
    from lobule.inference.export import export_onnx
    from lobule.inference.model import load_model

    out = Path(
        settings.out or study_root() / "exports" / folder_name(file_stem(source.resolve().name), models[name])
    )
    model = load_model(models[name])
    with writing_results(out, "export") as staged:
        export_onnx(model, staged / ONNX)
    plan = model.card.plan
    say(
        f"Wrote {out / ONNX}, from {name}. "
        f"It takes uint8 RGB at {plan.scale}, and scores {listed(plan.class_map.names)}."
    )
    return out / ONNX

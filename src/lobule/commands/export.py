"""`lobule export`: the models that a run deploys, as a folder that `predict` runs, with ONNX and a model card."""

from pathlib import Path

import yaml

from lobule.cohort.identifiers import file_stem
from lobule.commands.evaluation_results import stored_settings
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.files import write_text
from lobule.inference.card import ONNX
from lobule.inference.runs import FINAL, open_run
from lobule.outputs import copy_file, folder_name, writing_results
from lobule.report.model_card import MODEL_CARD, model_card
from lobule.settings import ExportSettings
from lobule.study import run_folder, study_root
from lobule.tabular import outcome_run
from lobule.training.run_folder import CONFIG, INCIDENTAL


def run(settings: ExportSettings) -> Path:
    """Write the bundle, and return its model.onnx if it has one, or else its folder."""
    source, of_outcome = run_folder(settings.run), outcome_run(settings.run)
    if of_outcome:
        saved = sorted(card.parent for card in source.glob("models/[!.]*/tabular.json"))
    else:
        saved = [model.folder for model in open_run(source).models]
    models = _chosen(saved, settings)
    out = Path(
        settings.out or study_root() / "exports" / folder_name(file_stem(source.resolve().name), *models)
    )
    if out.resolve() in (source.resolve(), *(path.resolve() for path in saved)):
        raise UserError(f"out: {out} is the run itself. Choose another folder.")
    with writing_results(out, "export") as staged:
        for model in models:
            for path in model.rglob("[!.]*"):
                copy_file(path, staged / "models" / model.name / path.relative_to(model))
        # `evaluate` needs to know whom the settings were tuned on. The rest of a run has paths and patients' ids.
        if recipe := stored_settings(source):
            public = {key: value for key, value in recipe.items() if key not in {*INCIDENTAL, "table"}}
            write_text(staged / CONFIG, yaml.safe_dump(public, sort_keys=False, allow_unicode=True))
        copy_file(source / "metrics.json", staged / "metrics.json")
        has_graph = not of_outcome and _write_graph(models, staged / ONNX)
        write_text(staged / MODEL_CARD, model_card(source, models, has_graph))
    say(
        f"Results  {out}, with {listed(model.name for model in models)}: read {MODEL_CARD}, or give it as `run`"
    )
    return out / ONNX if has_graph else out


def _chosen(saved: list[Path], settings: ExportSettings) -> list[Path]:
    """The fold that was asked for; or else the models that predict a new patient."""
    if not settings.fold:
        return [path for path in saved if path.name == FINAL] or saved
    if named := [path for path in saved if path.name in (settings.fold, f"fold_{file_stem(settings.fold)}")]:
        return named
    names = listed(path.name for path in saved)
    raise UserError(f"fold: {settings.run} has no model '{settings.fold}'. Choose from: {names}.")


def _write_graph(models: list[Path], path: Path) -> bool:
    """Write the models' mean as one ONNX graph, if they translate."""
    from lobule.inference.export import export_onnx
    from lobule.inference.model import load_model

    first, *others = map(load_model, models)
    try:
        export_onnx(first, path, others, first.card.settings.flips)
    except UserError as error:
        say(f"Warning  The bundle has no {ONNX}. {error}", style="yellow")
    return path.exists()

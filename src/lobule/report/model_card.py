"""The model card of an export: what the model does, how it was validated, how to run it, and its limits."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lobule.evaluation import Estimate
from lobule.evaluation.tallies import TALLIES_FILE, TRUTH_FILE, Tallies, Truths
from lobule.inference.card import CARD, ONNX, ModelCard, read_card
from lobule.report.glossary import Glossary, counted, optimism
from lobule.report.methods import aim, in_words, network_options
from lobule.tabular.model import BAGS, load_tabular
from lobule.tasks.base import PatchTask
from lobule.tasks.outcome.targets import target_of

MODEL_CARD = "MODEL_CARD.md"
LIMITS = """\
- It is for research, and not for diagnosis.
- Stain, scanner, fixation and the mix of cases all change its accuracy. Before relying on it at another site,
  score it there with `lobule evaluate`.
- The bundle holds no patient's id and no image. It holds hashes of them, by which Lobule refuses to score the model
  on the images that it was trained on."""


def model_card(run: Path, models: Sequence[Path], has_graph: bool) -> str:
    """The card, as Markdown, of these models' folders in a run. A card that came with the model is kept as it is."""
    record = _json(run / "run.json")
    if (models[0] / CARD).is_file():
        cards = [read_card(folder) for folder in models]
        name, headline, classes = (
            cards[0].settings.name,
            cards[0].task.headline,
            cards[0].plan.class_map.names,
        )
        what, given = _network(cards), "'images=slides/*.svs'"
        graph = _graph(cards[0]) if has_graph else ""
    else:
        card, target, graph = load_tabular(models[0]).card, target_of(record["plan"]), ""
        name, headline, classes = card.name, target.headline, tuple(target.classes)
        of_bags = (models[0] / BAGS).exists()
        inputs = "bags of patch features" if of_bags else f"the columns {in_words(list(card.features))}"
        what = _plain(f"It predicts {target.aim}, from {inputs}.")
        given = "cohort=bags/cohort.csv" if of_bags else "table=measurements.csv"
    use = f"```sh\nlobule predict run=THIS_FOLDER {given}\n```\n\n{graph}".strip()
    if (run / MODEL_CARD).is_file() and not record:
        own = (run / MODEL_CARD).read_text(encoding="utf-8").partition("\n## Running it")[0]
        return f"{own.rstrip()}\n\n## Running it\n\n{use}\n"
    if record.get("tags", {}).get("synthetic") == "true":
        what += " **It was trained and scored on synthetic data.**"
    parts = {
        "Validation": _validation(run, models, record, headline, classes),
        "Limits": LIMITS,
        "Running it": use,
    }
    return (
        "\n\n".join([f"# {_plain(name)}", what, *(f"## {title}\n\n{text}" for title, text in parts.items())])
        + "\n"
    )


def _network(cards: Sequence[ModelCard]) -> str:
    card, patients = cards[0], {patient for each in cards for patient in each.seen.get("patients", ())}
    network = card.settings.network["_target_"].rpartition(".")[2]
    sentences = [
        f"It was trained to {aim(card.plan)}, at {card.plan.scale}, on {counted(len(patients), 'patient')}.",
        f"The network is {network} ({network_options(card.settings.network) or 'with no options'}).",
    ]
    if len(cards) > 1:
        joined = "their scores are averaged" if card.task.spec.averages else "each patient gets one"
        sentences.append(f"There is one for each of {len(cards)} folds, and {joined}.")
    if card.settings.flips:
        sentences.append("Scores are averaged over four flipped views.")
    return _plain(" ".join(sentences))


def _validation(
    run: Path, models: Sequence[Path], record: dict[str, Any], headline: Sequence[str], classes: Sequence[str]
) -> str:
    metrics, tallies = _json(run / "metrics.json"), run / TALLIES_FILE
    if not (metrics and record and tallies.is_file()):
        return "No results came with this model. Export its whole run to include them."
    scored = Tallies.load(tallies)
    words, patients = Glossary(scored.counts), len(set(scored.patients.tolist()))
    per_class = [f"{metric}/{name}" for metric in headline[:2] for name in classes if len(classes) > 1]
    rows = [
        f"| {_plain(words.title(name))} | {Estimate(**metrics[name]).text} |"
        for name in (*headline, *per_class)
        if name in metrics
    ]
    text = (
        f"These are the results of the run's cross-validation, on {counted(patients, 'patient')}. Each was predicted "
        f"by one fold's model that had not seen them. This bundle has {_plain(in_words([m.name for m in models]))}, "
        "and any scores on a test set or an external cohort are not included."
    )
    if (run / TRUTH_FILE).is_file() and (tuned_on := Truths.load(run / TRUTH_FILE).tuned_on):
        text += f" **{optimism('this run', tuned_on)}**"
    tags = record["tags"]
    made = f"Trained by Lobule {tags['version.lobule']}, on the data with the hash {tags['data_hash'][:12]}."
    return "\n".join([text, "", "| Metric | Value (95% interval) |", "|---|---|", *rows, "", made])


def _graph(card: ModelCard) -> str:
    sides = f"are {card.plan.patch}" if isinstance(card.task, PatchTask) else "are multiples of 32"
    classes = _plain(in_words(card.plan.class_map.names))
    return (
        f"Elsewhere, run `{ONNX}`, which gives the same scores. Its input `pixels` is uint8 RGB (batch, height, "
        f"width, 3) at {card.plan.scale}, whose sides {sides}. Its output `scores` starts with a channel from 0 to 1 "
        f"for each of {classes}. Its metadata `lobule` has the thresholds by which Lobule turns scores into results."
    )


def _json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _plain(text: str) -> str:
    """Text that Markdown shows as it is, since it holds users' names for classes and columns."""
    return re.sub(r"([\\`*\[\]<>|#&]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))

"""A tabular run's methods in words, from the settings that it really had."""

from typing import Any

from lobule.cohort.splits import Split
from lobule.report.glossary import counted
from lobule.report.methods import in_words, metrics_sentence, network_options, split_sentence
from lobule.settings import Settings


def tabular_methods_text(settings: Settings, split: Split, record: dict[str, Any], scored: int) -> str:
    plan, tags, network = record["plan"], record["tags"], settings.model.network
    estimator = "; ".join(filter(None, [network["_target_"].rpartition(".")[2], network_options(network)]))
    sentences = [
        f"The classifier {settings.model.name} ({estimator}) was trained to predict {plan['target']} as "
        f"{in_words(plan['classes'], 'or')}, from {counted(len(plan['features']), 'feature')}.",
        split_sentence(settings, split, scored, "rows"),
        "Each fold's model was fitted on its training patients alone, and gave each row its likeliest class.",
        metrics_sentence(has_auc=True),
        f"The analysis used Lobule {tags['version.lobule']} and scikit-learn {tags['version.scikit-learn']} "
        f"with seed {settings.seed}.",
    ]
    return " ".join(sentences)

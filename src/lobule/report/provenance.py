"""What every run's page says of its test set, and of how to get the run again."""

from typing import Any

import pandas as pd

from lobule.report.document import TABLES, Section
from lobule.report.glossary import counted

EXPERIMENT = "experiment.yaml"


def sealed_set_sentence(sealed: int, scorings: int) -> str:
    if not sealed and not scorings:
        return "The cohort has no sealed test set."
    history = f"had been scored {counted(scorings, 'time')}" if scorings else "had never been scored"
    return f"When this page was written, the study's sealed test set {history}."


def reproduction_section(record: dict[str, Any], inputs: str) -> Section:
    """`inputs` says what the run learnt from."""
    name = f"rerun_{record['fingerprint'][:8]}"
    command = "tune" if "tuning" in record else "train"
    return Section(
        "How to reproduce it",
        f"Run this in the study, with this run's folder for RUN. Its {EXPERIMENT} is under All settings below. "
        f"With the same {inputs} and folds, the new run has the same data_hash and split_hash.",
        {f"{TABLES}/provenance": pd.DataFrame(record["tags"].items(), columns=["record", "value"])},
        code=f"lobule {command} experiment=RUN/{EXPERIMENT} out={name}",
    )

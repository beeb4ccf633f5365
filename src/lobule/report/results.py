"""The one writer of results: for a cross-validated run, a test set, an external cohort or another tool alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from lobule.cohort.inventory import Inventory
from lobule.evaluation import Estimate, Scorer, Tallies, estimate
from lobule.evaluation.estimates import by_patient, is_better_lower, write_metrics
from lobule.evaluation.tallies import TALLIES_FILE
from lobule.report.document import Section, write_document
from lobule.report.glossary import Glossary
from lobule.report.scores import score_finding, score_sections


@dataclass(frozen=True)
class Results:
    """Some patients' tallies, with what is needed to turn them into metrics and subgroups.

    Attributes:
        headline: The metrics that the page leads with, the main one first.
        clinical: The table of patients, whose columns make subgroups.
    """

    inventory: Inventory
    tallies: Tallies
    scorer: Scorer
    headline: tuple[str, ...]
    classes: Sequence[str]
    clinical: pd.DataFrame | None

    @cached_property
    def metrics(self) -> dict[str, Estimate]:
        return estimate(self.tallies, self.scorer)

    @cached_property
    def patients(self) -> pd.DataFrame:
        """A row for each patient, with their fold and every metric."""
        return by_patient(self.tallies, self.scorer)

    @property
    def words(self) -> Glossary:
        return Glossary(self.tallies.counts)

    @property
    def patient_metric(self) -> str:
        """The metric that ranks patients."""
        return self.words.of_one_patient(self.headline)

    @property
    def worst_first(self) -> pd.DataFrame:
        metric = self.patient_metric
        return self.patients.sort_values(metric, ascending=not is_better_lower(metric), kind="stable")


@dataclass(frozen=True)
class Page:
    """What one kind of results adds to the page that they all share.

    Attributes:
        context: Follows the finding: what was scored, and against what.
        pictures: Sections that come straight after the headline metrics.
        sections: Those that follow the plots and subgroups, such as the methods.
        who: What the finding calls one of the scored patients.
        chance_p: The main metric's p-value against permuted labels, where refitting is cheap enough for one.
    """

    title: str
    context: str
    sections: Sequence[Section]
    pictures: Sequence[Section] = ()
    warnings: Sequence[str] = ()
    who: str = "held-out patient"
    chance_p: float | None = None


def write_results(folder: Path, results: Results, page: Page) -> None:
    """Write metrics.json, tallies.npz, patients.csv, and report.html with its tables and figures."""
    tallies, cohort = results.tallies, results.inventory.cohort
    headline, *details = score_sections(
        tallies, results.scorer, results, results.classes, cohort, results.clinical
    )
    sections = [headline, *page.pictures, *details, *page.sections, _patients_section(results)]
    # The parts for specialists go last.
    sections.sort(key=lambda section: section.folded)
    finding = score_finding(tallies, results.metrics, results.headline, page.who, page.chance_p)
    summary = f"{finding}\n\n{page.context}"
    write_document(folder, page.title, results.inventory.synthetic, summary, sections, page.warnings)
    tallies.save(folder / TALLIES_FILE)
    write_metrics(folder / "metrics.json", results.metrics)


def _patients_section(results: Results) -> Section:
    names = list(dict.fromkeys([results.patient_metric, *results.headline]))
    shown = results.worst_first[["patient_id", "fold", *names]].dropna(axis="columns", how="all")
    headers = {"patient_id": "Patient", "fold": "Fold"} | {name: results.words.title(name) for name in names}
    return Section(
        "Each patient",
        "The worst come first. An empty cell is undefined." if results.patient_metric in shown else "",
        {"patients": results.patients},
        shown={"patients": shown.rename(columns=headers)},
        folded=True,
    )

"""Words for the columns of the analyses' tables. The CSV files keep the columns' names."""

from collections.abc import Mapping
from dataclasses import replace

from lobule.report.document import Section
from lobule.report.tables import header_of

STATISTICS = {
    "value": "Measure",
    "higher": "Highest in",
    "mean": "Mean",
    "first": "First group",
    "second": "Second group",
    "mean_first": "Mean of the first",
    "mean_second": "Mean of the second",
    "p_patient": "p over patients",
    "q_patient": "q (corrected p)",
    "p_slide": "p over slides",
    "cohens_d": "Cohen's d over slides",
    "cohens_d_patient": "Cohen's d over patients",
    "cohens_dz": "Cohen's d within patients",
    "one_slide_significant": "One slide each: share with p < 0.05",
    "one_slide_median_p": "One slide each: median p",
    "size_matched_significant": "Equal groups: share with p < 0.05",
    "size_matched_median_p": "Equal groups: median p",
    "p_wald": "p (Wald)",
    "p_likelihood_ratio": "p (likelihood ratio)",
    "rho": "Spearman's rho",
    "spearman": "Spearman's rho",
}
# The cells of these columns are names of other columns.
NAMING_COLUMNS = ("value", "measure", "term", "contrast", "feature", "ranker")


def in_words(section: Section, titles: Mapping[str, str]) -> Section:
    """The section with words on its page for the names of columns. `titles` has those of one analysis."""
    known = STATISTICS | dict(titles)

    def title(name: str) -> str:
        first, *others = name.split("/")
        parts = [known.get(first, header_of(first)), *(titles.get(part, part) for part in others)]
        return known.get(name, ", ".join(parts))

    def cell(name: object) -> object:
        return title(name) if isinstance(name, str) and name.partition("/")[0] in titles else name

    tables = section.tables | section.shown
    shown = {
        key: table.assign(**{name: table[name].map(cell) for name in NAMING_COLUMNS if name in table})
        for key, table in tables.items()
    }
    columns = (str(name) for table in tables.values() for name in table)
    headers = {name: title(name) for name in columns if name.partition("/")[0] in known}
    return replace(section, shown=shown, headers=headers | section.headers)

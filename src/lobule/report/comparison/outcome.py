"""Everything that a comparison found."""

from dataclasses import dataclass

import pandas as pd

from lobule.evaluation.comparison_runs import Contender, ScoredRun
from lobule.report.glossary import Glossary


@dataclass(frozen=True)
class Comparison:
    runs: list[ScoredRun]
    pairs: list[tuple[Contender, Contender]]
    table: pd.DataFrame
    patients: pd.DataFrame
    left_out: dict[str, str]

    @property
    def words(self) -> Glossary:
        return Glossary(self.runs[0].tallies.counts)

    @property
    def main(self) -> pd.DataFrame:
        return self.table[self.table["main"]]

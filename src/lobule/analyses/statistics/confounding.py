"""Sites, scanners and other batches, which change how a slide looks and so can pass for a finding."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from lobule.analyses.statistics.significance import ALPHA, association_p


def is_confounded(batch: pd.Series, variable: pd.Series) -> bool:
    """Whether a batch, such as the site, tracks a variable. Both have a value for each patient.

    It does if they go together more than chance allows, or if the variable differs between batches and within none.
    """
    known = pd.DataFrame({"batch": batch, "variable": variable}).dropna()
    within = known.groupby("batch")["variable"].nunique()
    if known["variable"].nunique() > 1 and (within == 1).all() and len(known) >= 2 * len(within):
        return True
    return association_p(known["batch"], known["variable"]) < ALPHA


@dataclass(frozen=True)
class Batches:
    """Each patient's site, scanner and the like: a row for each patient, and a column for each kind of batch."""

    table: pd.DataFrame

    def confounders(self, variable: pd.Series) -> list[str]:
        """The kinds of batch that track a variable, which has a value for some or all of the patients."""
        others = (name for name in self.table if name != variable.name)
        return [name for name in others if is_confounded(self.table[name], variable)]

    def strata(self, groups: pd.Series) -> np.ndarray:
        """A number for each patient of `groups`, which is the same for those who share a site and every confounder.

        Labels that are permuted only within these strata keep whatever staining alone can tell of them.
        """
        names = self.table.columns.intersection([*{"site"} - {groups.name}, *self.confounders(groups)])
        levels = self.table.loc[groups.index, names].assign(everyone=0)
        return levels.groupby(list(levels), dropna=False).ngroup().to_numpy()


def confounding_warning(batch: str, tracked: str, remedy: str) -> str:
    """The warning that a kind of batch tracks what a study compares."""
    doubt = "so a finding may come from staining or scanning and not from the tissue"
    return f"The column {batch} tracks {tracked}, {doubt}. {remedy}"

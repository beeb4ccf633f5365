"""Where lymphocytes lie in relation to DCIS ducts (Narayanan et al. 2021)."""

from dataclasses import dataclass
from enum import StrEnum

from lobule.analyses.groups import DESIGN_HELP, Design
from lobule.settings import FileName, SlideAnalysisSettings

Partition = StrEnum("Partition", ["ducts", "squares", "seeded"])
Invasive = StrEnum("Invasive", ["auto", "drawn", "inferred"])


@dataclass(kw_only=True)
class EcologySettings(Design, SlideAnalysisSettings):
    """The settings of `analysis=ecology`. docs/studies/ecology.md describes them."""

    group: FileName | None = "label"
    ihc: FileName | None = None
    ck5: FileName | None = None
    aligned: bool = False
    ducts: bool = True
    min_cells: int = 10
    min_ducts: int = 5
    invasive: Invasive = Invasive.auto
    spare_lobules: bool = True
    partition: Partition | None = None
    square_um: float = 250.0
    seeds: int | None = None
    matched: float | None = None
    maps: int = 4

    def headline_partition(self) -> str:
        return self.partition.value if self.partition else "ducts" if self.ducts else "squares"


SETTINGS = EcologySettings
EXAMPLE = "cohort=predictions/cohort.csv group=label"
HELP = {
    "group=label": "the column of the manifest or of `patients` to compare by; null for none",
    "ihc=MANIFEST": "CD4, CD8 and FOXP3 sections, with a column `stain`",
    "aligned=false": "true if each IHC section is registered to its H&E slide, and takes its outlines",
    "ck5=MANIFEST": "ducts outlined on CK5 sections, to check count and area against",
    "ducts=true": "false for slides without ducts: all tissue and all epithelial cells count",
    "min_cells=10": "the fewest epithelial cells in a duct",
    "min_ducts=5": "the fewest ducts for proximity and colocalisation scores",
    "invasive=auto": "drawn or inferred; auto is drawn if any slide has an `invasive` shape",
    "spare_lobules=true": "false infers invasion from normal epithelium too, as the paper does",
    "partition=ducts": "the regions of the Morisita-Horn score: ducts, squares or seeded",
    "square_um=250": "the side of a square",
    "seeds=N": "random seeds per slide; by default one for each square's area",
    "matched=N": "lymphocytes per region in the count-matched score; by default the cohort's fewest",
    "maps=4": "how many slides get maps",
    **DESIGN_HELP,
}

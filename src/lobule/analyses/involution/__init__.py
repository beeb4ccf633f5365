"""Involution of terminal duct lobular units: nine measures per lobule, its level, and what they go with."""

from dataclasses import dataclass, field

from lobule.settings import FileName, SlideAnalysisSettings


@dataclass(kw_only=True)
class InvolutionSettings(SlideAnalysisSettings):
    """The settings of `analysis=involution`. docs/studies/involution.md describes them."""

    regions: FileName | None = None
    find: bool = False
    readers: FileName | None = None
    age: str = "age"
    variables: list[str] | None = None
    covariates: list[str] = field(default_factory=list)
    # 800 pixels at 0.495 microns, as in de Bel et al.
    smallest_acinus_um2: float = 196.0
    large_lumen_um2: float = 500.0
    widest_acinus_um: float = 100.0
    fewest_acini: int = 3
    gap_um: float = 6.0
    seed: int = 0


SETTINGS = InvolutionSettings
EXAMPLE = "cohort=predictions/cohort.csv regions=lobules.csv readers=reads.csv patients=patients.csv"
HELP = {
    "regions=": "a manifest whose `lobule` areas say where the lobules are; else the cohort's own, if it has any",
    "find=false": "find the lobules over the whole slide, even where regions are given",
    "readers=": "levels 0 to 5, or ungradable, by slide_id, object_id and reader; the forest learns them",
    "age=age": "the column of `patients` to adjust for",
    "variables=": "the columns of `patients` to test; by default all that can be",
    "covariates=[site]": "further columns to adjust for, beside age",
    "smallest_acinus_um2=196": "an acinus has more epithelium than this",
    "large_lumen_um2=500": "a large lumen has more area than this",
    "widest_acinus_um=100": "in finding lobules, wider epithelium is a duct",
    "fewest_acini=3": "in finding lobules, fewer acini are a duct or a speck",
    "gap_um=6": "in finding lobules, narrower gaps are closed",
    "seed=0": "of the forest",
}

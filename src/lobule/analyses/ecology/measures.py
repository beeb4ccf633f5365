"""What is measured on an H&E slide and on each of its ducts."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import shapely

from lobule.analyses.ecology import EcologySettings, Partition
from lobule.analyses.ecology.habitat import COUNTED, FEW_CELLS, Habitat
from lobule.analyses.ecology.overlap import authors_code, corrected, morisita_horn
from lobule.analyses.ecology.partitions import Partitions, region_counts
from lobule.analyses.ecology.shapes import EPITHELIAL, LYMPHOCYTE, STROMAL
from lobule.evaluation.ratios import ratio

Counts = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Measures:
    row: dict[str, float]
    ducts: pd.DataFrame
    counts: Counts | None
    """Lymphocytes and in situ cells per region of the headline partition, if the slide has a score."""
    unscored: str | None


def partition_names(settings: EcologySettings) -> list[str]:
    return [name.value for name in Partition if settings.ducts or name != Partition.ducts]


def too_few_ducts(habitat: Habitat, settings: EcologySettings) -> str | None:
    found = len(habitat.centres)
    if settings.ducts and found < max(settings.min_ducts, 1):
        return f"{found} ducts have {settings.min_cells} epithelial cells or more; min_ducts is {settings.min_ducts}"
    return None


def why_unscored(counts: Counts) -> str | None:
    immune, epithelial = counts
    if not immune.any() or not epithelial.any():
        return "no epithelial cells" if immune.any() else "no lymphocytes"
    return "all cells lie in one region, which would always score 1" if len(immune) < 2 else None


def score(counts: Counts) -> float:
    return math.nan if why_unscored(counts) else float(morisita_horn(*counts))


def measure(partitions: Partitions) -> Measures:
    habitat, settings = partitions.habitat, partitions.settings
    in_situ, invasive, ducts = habitat.in_situ, habitat.invasive, _duct_rows(partitions)
    counts = {
        name: region_counts(getattr(partitions.of_cells, name), in_situ, LYMPHOCYTE)
        for name in partition_names(settings)
    }
    headline, few_ducts = counts[settings.headline_partition()], too_few_ducts(habitat, settings)
    unscored = few_ducts or why_unscored(headline)
    lymphocytes, area = (in_situ.classes == LYMPHOCYTE).sum(), habitat.mm2(in_situ.area)
    has_dcis = in_situ.tumour.any() if settings.ducts else len(in_situ.classes) > 0
    outlined = ducts["area_mm2"][ducts["status"] != FEW_CELLS]
    row = {
        "colocalisation": math.nan if unscored else score(headline),
        "colocalisation_matched": math.nan,  # It needs the whole cohort's counts.
        "lymphocyte_share": (in_situ.classes == LYMPHOCYTE).mean() if has_dcis else math.nan,
        "lymphocytes": lymphocytes,
        "in_situ_cells": in_situ.tumour.sum(),
        "ducts": len(habitat.centres),
        "regions": len(headline[0]),
        "invasive_mm2": habitat.mm2(invasive.area),
        "analysed_mm2": area,
        "lymphocytes_per_mm2": ratio(lymphocytes, area) if has_dcis else math.nan,
        **{f"colocalisation_{name}": math.nan if few_ducts else score(each) for name, each in counts.items()},
        "colocalisation_corrected": math.nan if unscored else corrected(*headline),
        "colocalisation_authors_code": math.nan if unscored else authors_code(*headline),
        "stromal_cells": (in_situ.classes == STROMAL).sum(),
        "other_epithelial_cells": ((in_situ.classes == EPITHELIAL) & ~in_situ.tumour).sum(),
        "invasive_cells": invasive.tumour.sum(),
        "outlined_ducts": len(outlined),
        "outlined_ducts_mm2": outlined.sum(),
    }
    plain = {name: np.asarray(value).item() for name, value in row.items()}
    return Measures(plain, ducts, None if unscored else headline, unscored)


def _duct_rows(partitions: Partitions) -> pd.DataFrame:
    habitat = partitions.habitat
    ducts, cells = habitat.ducts, habitat.in_situ
    outlines = ducts["geometry"].to_numpy()
    x, y = shapely.get_coordinates(shapely.centroid(outlines)).T
    table = pd.DataFrame(
        {
            "duct_id": ducts["id"],
            "status": ducts["status"],
            "x": x,
            "y": y,
            "area_mm2": habitat.mm2(outlines),
            "epithelial_cells": ducts["epithelial"],
        }
    )
    counted, region = ducts.index[ducts["status"] == COUNTED], partitions.of_cells.ducts

    def tally(regions: np.ndarray) -> np.ndarray:
        return np.bincount(regions, minlength=len(counted))[: len(counted)]

    lymphocytes = tally(region[cells.classes == LYMPHOCYTE])
    area = tally(partitions.of_grid.ducts) * (partitions.window.downsample * habitat.mpp / 1000) ** 2
    regions = {
        "region_mm2": area,
        "region_in_situ_cells": pd.array(tally(region[cells.tumour])),
        "region_stromal_cells": pd.array(tally(region[cells.classes == STROMAL])),
        "region_lymphocytes": pd.array(lymphocytes),
        "lymphocyte_share": ratio(lymphocytes, tally(region)),
        "lymphocytes_per_mm2": ratio(lymphocytes, area),
    }
    return table.join(pd.DataFrame(regions, counted))

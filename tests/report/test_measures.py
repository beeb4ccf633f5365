import numpy as np
import pandas as pd
import pytest
from shapely import box

from lobule.annotations import ClassMap
from lobule.evaluation import Tallies, estimate
from lobule.report.document import write_document
from lobule.report.measures import measure_sections
from lobule.tasks import load_task
from lobule.tasks.base import Scoring
from tests.tasks.test_segmentation_scores import on_slide


def test_the_sections_behind_the_headline_hold_each_patients_own_numbers(tmp_path):
    """Each patient has one more square duct than the last. The first is missed, and the others are 1 µm off."""
    task, class_map, slides = load_task("segmentation"), ClassMap.build(["duct"]), []
    for ducts in range(2, 6):
        drawn, found = (
            [("duct", box(30 * n + x, 10, 30 * n + x + 20, 30)) for n in range(ducts)] for x in (10, 12)
        )
        pair = on_slide(tmp_path, [("ROI", box(0, 0, 200, 100)), *drawn], found[1:], name=str(ducts))
        slides.append((str(ducts), task.tally(*pair, class_map, Scoring(True, 3))))
    tallies, scorer = Tallies.of_fold("0", slides), task.scorer(class_map)
    sections = list(measure_sections(tallies, scorer, estimate(tallies, scorer), ["duct"]))
    write_document(tmp_path, "", True, "", sections)
    tables = {path.stem: pd.read_csv(path) for path in tmp_path.glob("tables/*")}
    dice = [0.9 * 2 * (ducts - 1) / (2 * ducts - 1) for ducts in range(2, 6)]
    assert tables["per_patient"].loc[0, ["pooled", "mean_per_patient"]].tolist() == pytest.approx(
        [0.75, np.mean(dice)]
    )
    assert tables["sizes"].iloc[:, :4].to_numpy().tolist() == [["10 to 20", 14, 10, pytest.approx(10 / 14)]]
    counts = tables["measures"].query("measure == 'Count per mm²'")
    assert counts[["annotated", "predicted"]].to_numpy().tolist() == [
        [200 * n, 200 * n - 200] for n in range(2, 6)
    ]
    assert tables["agreement"]["bias"].tolist() == pytest.approx([-2, -200])
    assert "HD95 in µm" in (tmp_path / "report.html").read_text(encoding="utf-8")

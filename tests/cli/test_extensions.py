"""An analysis and an annotation reader that live in the study, each as one module."""

from functools import partial
from pathlib import Path

import pytest
import shapely

from lobule import UserError, api, read_annotations
from lobule.analyses import load_analysis
from lobule.annotations.readers import readable_suffixes, study_reader_digests
from lobule.cli.compose import compose_settings
from lobule.cli.main import main
from lobule.jobs import worker
from lobule.study import in_study
from tests.cohorts import read_csv, write_cohort

READER = """
import shapely

from lobule.annotations import shape_table

FORMAT, SUFFIXES = "WKT", (".wkt",)


def read(source):
    return shape_table(shapely.from_wkt(source.path.read_text().splitlines()), "duct", origin="drawn")
"""
ANALYSIS = '''"""The area of each patient's ducts."""

from dataclasses import dataclass

import pandas as pd

from lobule.analyses.findings import Findings
from lobule.analyses.slides import open_cohort
from lobule.settings import SlideAnalysisSettings


@dataclass(kw_only=True)
class Settings(SlideAnalysisSettings):
    factor: float = 1.0


SETTINGS = Settings


def area(settings, case):
    return settings.factor * sum(shape.area for shape in case.annotations.shapes["geometry"])


def run(settings):
    cohort = open_cohort(settings)
    rows = [(entry.patient_id, value) for entry, value in cohort.measure(lambda case: area(settings, case))]
    return Findings("Ducts", True, "Measured.", {}, pd.DataFrame(rows, columns=["patient_id", "area"]))
'''


def save(study, name, text):
    path = study / "extensions" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def home(study):
    """A study inside the working folder, whose two patients have ducts of 200 and 400 square pixels."""
    home = study / "home"
    (home / ".dvc").mkdir(parents=True)
    save(home, "readers/wkt.py", READER)
    save(home, "analyses/duct_area.py", ANALYSIS)
    write_cohort(home / "data", 2, annotations=lambda n: f"{n}.wkt")
    for n in range(2):
        (home / "data" / f"{n}.wkt").write_text(shapely.box(0, 0, 20, 10 + 10 * n).wkt)
    return home


def test_a_studys_analysis_measures_what_its_reader_reads(home, monkeypatch, capsys):
    def areas(cohort):
        out = api.analyse(analysis="duct_area", cohort=cohort, factor=2)
        return read_csv(out / "patients.csv")["area"].astype(float).tolist()

    assert areas("home/data/cohort.csv") == [400, 800]
    monkeypatch.chdir(home)
    save(home, "analyses/duct_area.py", ANALYSIS.replace("settings.factor *", "settings.factor +"))
    assert areas("data/cohort.csv") == [202, 402]
    with pytest.raises(SystemExit):
        main(["analyse", "--help"])
    assert "The area of each patient's ducts." in capsys.readouterr().out


def test_both_work_in_a_worker_that_starts_afresh(home, monkeypatch):
    """As on macOS, beside a GPU or under Slurm. A forked worker would just inherit them."""

    def measure(area, path):
        from types import SimpleNamespace

        from lobule import read_annotations

        return area(SimpleNamespace(annotations=read_annotations(path)))

    monkeypatch.setattr(worker, "_can_fork", lambda: False)
    with in_study(home):
        analysis = load_analysis("duct_area")
        settings = compose_settings(analysis.SETTINGS, ["analysis=duct_area", "factor=3"])
        area = partial(analysis.run.__globals__["area"], settings)
        fresh = worker.Worker(1)
        try:
            assert fresh.call(partial(measure, area, home / "data" / "1.wkt")) == 1200
        finally:
            fresh.stop()


def test_a_reader_belongs_to_its_study_and_an_edit_changes_only_its_files_fingerprints(home):
    wkt = home / "data" / "0.wkt"
    with pytest.raises(UserError, match="not a known annotation format"):
        read_annotations(wkt)
    with in_study(home):
        before = study_reader_digests([wkt])
        save(home, "readers/wkt.py", READER.replace('"duct"', '"nest"'))
        assert read_annotations(wkt).shapes["label"].tolist() == ["nest"]
        assert study_reader_digests([wkt]) != before
        assert study_reader_digests([Path("a.geojson")]) == []
        assert {".wkt", ".geojson"} <= set(readable_suffixes())


def test_import_pairs_a_readers_files_and_editing_the_reader_rebuilds_the_tiles(home, monkeypatch, capsys):
    monkeypatch.chdir(home)
    Path("scans").mkdir()
    for n in range(2):
        Path(f"data/P0{n}.png").rename(f"scans/P0{n}.png")
        Path(f"data/{n}.wkt").rename(f"scans/P0{n}.wkt")
    cohort = api.import_cohort(source="folder", path="scans", pattern="{patient}.png", mpp=0.5)
    assert [Path(name).name for name in read_csv(cohort)["annotations"]] == ["P00.wkt", "P01.wkt"]

    def tiles():
        capsys.readouterr()
        api.tiles(cohort=cohort, folds=2, check_alignment=False, scale=0.5, patch=64)
        return capsys.readouterr().out

    assert "built 2" in tiles()
    assert "built" not in tiles()
    save(home, "readers/wkt.py", READER.replace("splitlines())", "replace('20', '30').splitlines())"))
    assert "built 2" in tiles()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("readers/a.py", "FORMAT = 'A'", "a.py must define SUFFIXES, read"),
        ("readers/a.py", READER.replace('(".wkt",)', '".wkt"'), "a.py: SUFFIXES must be a tuple"),
        ("readers/a.py", "\nimport absent", "a.py, line 2: ModuleNotFoundError"),
        ("analyses/a.py", "def run(:", "a.py: SyntaxError"),
        ("analyses/a.py", "SETTINGS = dict\nrun = print", "must be a dataclass that extends AnalyseSettings"),
        ("analyses/a.py", "run = id", "must return"),
        ("analyses/grading.py", "run = id", "Rename the file"),
    ],
)
def test_a_faulty_module_is_named(study, name, text, message):
    save(study, name, text)
    Path("a.wkt").write_text("POINT (1 2)")
    with pytest.raises(UserError, match=message):
        read_annotations("a.wkt") if "readers" in name else api.analyse(analysis=Path(name).stem)

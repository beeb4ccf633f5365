"""The manual's commands, links and examples. test_study_life.py runs its walkthrough."""

import re
import sys
import tarfile
from pathlib import Path
from urllib.parse import unquote

import pytest
import shapely
import yaml

from lobule import api, load_model, read_annotations, tasks
from lobule.cli.main import main
from lobule.cohort.importers import layouts
from lobule.demo import generate_cohort
from lobule.slides import write_pyramid
from tests.cohorts import discs, read_csv, write_cohort, write_outlines
from tests.manual import (
    FENCED,
    RELEASED_STUDY,
    REPOSITORY,
    blocks,
    lobule_arguments,
    section,
    shell_lines,
    write_files,
)
from tests.terminal import Terminal

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")])
PLACEHOLDER = re.compile(r"\b(NAME|N)\b|\.\.\.|=( |$)")
EXAMPLE_FILES = [
    *(("extending.md", heading) for heading in ("A network", "MONAI's", "An analysis")),
    ("adding-a-task.md", "An example"),
    ("configuration.md", "Your study's own files"),
]


@pytest.fixture(autouse=True)
def _examples_are_forgotten(monkeypatch):
    """Other tests have modules of the same names, in other studies."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    for name in ("screening", "plain", "lobule.cohort.importers.layouts.by_folder"):
        sys.modules.pop(name, None)
    tasks.task_variants.cache_clear()
    tasks._task_module.cache_clear()


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def commands(page):
    """Every line of a shell block, and those within sentences that give settings."""
    inline = [text for text in re.findall(r"`([^`\n]+)`", prose(page)) if "=" in text]
    lines = shell_lines(page.read_text(encoding="utf-8")) + [t for t in inline if not PLACEHOLDER.search(t)]
    return list(filter(None, map(lobule_arguments, lines)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_command_is_accepted(study, capsys):
    found = {tuple(arguments): page for page in PAGES for arguments in commands(page)}
    assert len(found) > 60
    for page, heading in EXAMPLE_FILES:
        write_files(section(page, heading), study)
    refused = []
    for arguments, page in found.items():
        # A file that an earlier command would have written.
        for file in re.findall(r"experiment=(\S+\.yaml)", " ".join(arguments)):
            Path(file).parent.mkdir(parents=True, exist_ok=True)
            Path(file).write_text("steps: 1")
        only_print = [] if "--info" in arguments else ["--cfg", "job"]
        if "--help" not in arguments and main([*arguments, *only_print]):
            refused.append(f"{page.name}: {' '.join(arguments)}: {capsys.readouterr().err}")
    capsys.readouterr()
    assert not refused, "\n".join(refused)


def test_every_link_leads_somewhere_and_every_page_is_linked():
    broken, reached = [], set()
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
            name, _, anchor = unquote(link).partition("#")
            target = (page.parent / name).resolve() if name else page
            reached |= {target} - {page}
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []
    assert set(REPOSITORY.glob("docs/**/*.md")) <= reached


def test_the_task_in_the_manual_is_the_one_that_is_tested():
    (code,) = blocks(section("adding-a-task.md", "An example"), "python")
    assert code == "# screening.py\n" + (REPOSITORY / "tests/tasks/screening.py").read_text(encoding="utf-8")


def test_monais_network_and_loss_train_as_the_manual_says(study):
    write_files(section("extending.md", "MONAI's"), study)
    quick = {"folds": 2, "only_fold": 0, "steps": 1, "patch": 64, "batch_size": 2}
    run = api.train(model="attention", cohort=write_cohort(study / "data", 2, side=64), **quick)
    assert type(load_model(run / "models" / "fold_0").network).__name__ == "AttentionUnet"
    assert "monai.losses.DiceFocalLoss" in (run / "report.html").read_text(encoding="utf-8")


def test_an_annotation_format_is_added_as_the_manual_says(study):
    write_files(section("extending.md", "An annotation format"), study)
    Path("duct.wkt").write_text(shapely.box(0, 0, 4, 5).wkt)
    (shape,) = read_annotations("duct.wkt").shapes.itertuples()
    assert (shape.label, shape.geometry.area) == ("duct", 20)


def test_an_importer_is_added_as_the_manual_says(study, monkeypatch):
    write_files(section("extending.md", "An importer"), study)
    folder = study.joinpath("src", *layouts.__name__.split("."))
    monkeypatch.setattr(layouts, "__path__", [*layouts.__path__, str(folder)])
    Path("scans/P7").mkdir(parents=True)
    Path("scans/P7/left.svs").touch()
    rows = read_csv(api.import_cohort(source="by_folder", path="scans"))
    assert rows[["patient_id", "slide_id"]].to_numpy().tolist() == [["P7", "left"]]


def test_an_analysis_is_added_as_the_manual_says(study):
    write_files(section("extending.md", "An analysis"), study)
    cohort = write_cohort(study / "data", 2, annotations=lambda n: f"{n}.geojson")
    for n in range(2):
        write_outlines(study / "data" / f"{n}.geojson", [("duct", shapely.box(0, 0, 20, 10 + 10 * n))])
    patients = read_csv(api.analyse(analysis="duct_area", cohort=cohort) / "patients.csv")
    assert patients["area_um2"].astype(float).tolist() == [50, 100]


def test_the_first_page_runs_as_written(study, monkeypatch, capsys):
    terminal = Terminal(monkeypatch, capsys)
    start, enter, *lines = (line for step in "234" for line in shell_lines(section("start.md", f"{step}. ")))
    terminal(start, enter)
    # A small demo and short runs, so that the page's commands need no change to be quick.
    generate_cohort(Path("data/demo"), patients=3, side_um=448, mpp=2)
    Path("conf/demo").mkdir()
    quick = {"steps": 1, "patch": 64, "batch_size": 2, "scale": 4, "launcher": {"jobs": 1}}
    Path("conf/demo/segmentation.yaml").write_text(f"# @package _global_\n{yaml.safe_dump(quick)}")
    for model in ("imnet", "unet"):
        network = {"name": model, "network": {"_target_": "lobule.networks.nuclei_cnn.NucleiCNN", "width": 2}}
        Path("conf/model").mkdir(exist_ok=True)
        Path(f"conf/model/{model}.yaml").write_text(
            f"# @package _global_\n{yaml.safe_dump({'model': network})}"
        )
    terminal(*lines)
    assert Path("runs/ducts/report.html").is_file()
    assert len(list(Path("predictions/ducts").glob("*.geojson"))) == len(read_csv("data/demo/cohort.csv"))
    (comparison,) = Path("comparisons").glob("*/comparison.csv")
    assert read_csv(comparison)[["first", "second"]].iloc[0].tolist() == ["ducts", "unet"]


def test_an_experiment_is_saved_as_the_manual_says(study, capsys):
    write_files(section("configuration.md", "Your study's own files"), study)
    assert main(["train", "experiment=wide", "cohort=cohort.csv", "steps=7", "--cfg", "job"]) == 0
    settings = yaml.safe_load(capsys.readouterr().out)
    assert (settings["model"]["name"], settings["model"]["network"]["width"]) == ("unet", 32)
    assert (settings["optimizer"], settings["steps"]) == ("muon", 7)


def test_the_python_examples_run_as_written(study):
    with tarfile.open(RELEASED_STUDY) as archive:
        tabular = [each for each in archive if each.name.startswith(("runs/forest", "data/features.csv"))]
        archive.extractall(study, tabular, filter="data")
    Path("conf").mkdir()
    Path("conf/config.yaml").write_text("{folds: 2, steps: 1, patch: 64, batch_size: 2, only_fold: 0}")
    write_cohort(study / "data" / "dcis", 2, annotations=lambda n: f"{n}.geojson")
    for n in range(2):
        write_outlines(study / f"data/dcis/{n}.geojson", [("duct", shapely.box(0, 0, 20, 20))])
    write_pyramid(Path("new.svs"), discs(9, side=128)[0], 0.5)
    names = {}
    for code in blocks((REPOSITORY / "docs" / "python.md").read_text(encoding="utf-8"), "python"):
        exec(code, names)
    assert read_csv(names["predictions"])["annotations"].tolist() == ["new.geojson"]
    assert names["patch"].shape == (512, 512, 3)
    assert names["tissue"].mask.any()
    assert names["annotations"].unreviewed_predictions == len(names["annotations"].shapes)
    assert names["scores"].shape == (512, 512, 2)
    assert names["model"].scores(names["pixels"][:50, :70]).shape == (50, 70, 2)
    assert {"label", "geometry"} <= set(names["shapes"])
    assert set(names["rows"]) == {"predicted", "p_high", "p_low"}
    assert names["outcomes"] == {0: 0, 1: 1, 2: 4, 3: 9}

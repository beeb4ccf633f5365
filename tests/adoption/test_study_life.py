"""A small, messy, synthetic study, taken through docs/your-cohort.md as it is written."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
import yaml

from lobule import read_annotations
from lobule.slides import write_pyramid
from tests.annotations.samples import asap_xml, imagescope_xml, region_xml
from tests.cohorts import read_csv, write_outlines
from tests.manual import section, shell_lines, write_files
from tests.terminal import Terminal

SIDE = 128
CENTRES = np.array([(x, y) for x in (32, 96) for y in (32, 96)])
GRADE_COLOURS = [(150, 100, 180), (105, 60, 150), (60, 25, 110)]
STROMAL_NUCLEUS = (205, 140, 185)
WHOLE, LEFT_HALF = shapely.box(0, 0, SIDE, SIDE), shapely.box(0, 0, SIDE // 2, SIDE)
FIRST, LATER = [f"P{n:02}" for n in range(6)], [f"P{n:02}" for n in range(6, 16)]
UNANNOTATED, CORRECTED = "P05", "P03"
# A study's own conf/ wins, so the page's commands need no change to be quick.
SMALL = {
    "config": {"folds": 2, "steps": 2, "scale": 2, "patch": 64, "batch_size": 2, "launcher": {"jobs": 1}},
    "model/imnet": {"model": {"name": "unet", "network": {"_target_": "lobule.networks.unet.UNet", "width": 2}}},
    "model/densenet_grader": {
        "model": {
            "name": "grader",
            "task": "grading",
            "network": {"_target_": "lobule.networks.grader.Grader", "encoder": "test_resnet", "weights": "random"},
        },
        "labels": "areas",
        "crops": 1,
    },
}  # fmt: skip


def grade(number, duct):
    return (number + duct) % 3 + 1


def ducts_of(slide):
    """Two in each half. They lie elsewhere on each slide, or the slides would be near copies of each other."""
    shifts = np.random.default_rng(list(slide.encode())).integers(-7, 8, CENTRES.shape)
    return list(shapely.buffer(shapely.points(CENTRES + shifts), 18))


def scan(folder, slide, number):
    random = np.random.default_rng([*slide.encode(), 0, 1])
    pixels = np.full((SIDE, SIDE, 3), (235, 180, 210))
    rows, columns = np.mgrid[:SIDE, :SIDE]
    for x, y in random.integers(0, SIDE, (60, 2)):
        pixels[np.hypot(columns - x, rows - y) < 2.5] = STROMAL_NUCLEUS
    for position, duct in enumerate(ducts_of(slide)):
        pixels[shapely.contains_xy(duct, columns, rows)] = GRADE_COLOURS[grade(number, position) - 1]
    noise = random.integers(-12, 13, pixels.shape)
    write_pyramid(folder / f"{slide}.tif", (pixels + noise).astype(np.uint8), 2.0, downsamples=(1, 2))


def annotate(folder, slide, number):
    """QuPath with half the slide reviewed and a fold, or ImageScope, or ASAP. Returns the ducts' ids."""
    ducts = ducts_of(slide)
    if number % 3 == 0:
        shapes = [*(("DCIS", duct) for duct in ducts[:2]), ("Fold", shapely.box(0, 58, 30, 70))]
        path = write_outlines(folder / f"{slide}.geojson", [*shapes, ("ROI", LEFT_HALF)])
    else:
        path = folder / f"{slide}.xml"
        write = imagescope_layers if number % 3 == 1 else asap_groups
        path.write_text(write({"DCIS": ducts, "ROI": [WHOLE]}))
    shapes = read_annotations(path).shapes
    return shapes["id"][shapes["label"] == "DCIS"]


def imagescope_layers(layers):
    parts = (
        imagescope_xml(*(region_xml(shape.exterior.coords) for shape in shapes), name=name)
        for name, shapes in layers.items()
    )
    return (
        "".join(parts).replace("</Annotations><Annotations>", "").replace('"1" Name="ROI"', '"2" Name="ROI"')
    )


def asap_groups(groups):
    parts = (
        asap_xml(*(("Polygon", shape.exterior.coords[:-1]) for shape in shapes)).replace("duct", name)
        for name, shapes in groups.items()
    )
    return "".join(parts).replace("</Annotations></ASAP_Annotations><ASAP_Annotations><Annotations>", "")


def admit(archive, folder, patients):
    """Scans and annotates the patients, and returns two readers' grades."""
    outlines, reads = archive / "qupath" / "annotations", []
    outlines.mkdir(parents=True, exist_ok=True)
    for patient in patients:
        number = int(patient[1:])
        for slide in [f"{patient}_left", f"{patient}_right"] if number == 1 else [f"{patient}_left"]:
            scan(archive / folder, slide, number)
            for position, name in enumerate(
                annotate(outlines, slide, number) if patient != UNANNOTATED else ()
            ):
                true = grade(number, position)
                reads.append((slide, name, true, min(true + (position == 1), 3) if number else None))
    return pd.DataFrame(reads, columns=["slide_id", "object_id", "Dr A", "Dr B"])


def stamps(pattern):
    """Files are written aside and renamed, so one that was written again has another inode."""
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path().glob(pattern)}


def changed(before, pattern):
    return sorted(name[:3] for name, stamp in stamps(pattern).items() if before.get(name) != stamp)


def folds(path):
    return dict(read_csv(path)[["patient_id", "fold"]].to_numpy())


def test_a_study_grows_and_moves_and_only_what_must_rerun_does(study, monkeypatch, capsys):
    terminal, archive = Terminal(monkeypatch, capsys), study / "archive"

    def follow(*steps):
        lines = [line for step in steps for line in shell_lines(section("your-cohort.md", f"{step}. "))]
        return terminal(*(line.replace("/archive", str(archive)) for line in lines))

    grades = admit(archive, "slides", FIRST)
    follow(2)
    grades.to_excel("data/grades.xlsx", index=False)
    Path("conf/model").mkdir(exist_ok=True)
    for name, settings in SMALL.items():
        Path(f"conf/{name}.yaml").write_text(f"# @package _global_\n{yaml.safe_dump(settings)}")
    small = Path("conf/config.yaml").read_text()
    # Only the model whose ducts are graded has to learn anything.
    Path("conf/config.yaml").write_text(small.replace("steps: 2", "steps: 60\nlr: 0.02"))
    follow(3, 4)
    Path("conf/config.yaml").write_text(small)
    follow(5, 6)

    assert Path("checks/dcis/report.html").exists()
    # The ducts outside the reviewed halves are found, and would cost a fifth of this if they counted as false.
    assert json.loads(Path("runs/ducts/metrics.json").read_text())["ppv"]["value"] > 0.85
    assert len(read_annotations("predictions/dcis/P00_left.geojson").shapes) == len(CENTRES)
    first_folds = folds("runs/ducts/splits.csv")
    assert folds("runs/grades/splits.csv") == first_folds
    graded = read_csv("analyses/grading/patients.csv").set_index("patient_id")
    assert graded["Dr A"].to_dict() == {"P00": "2", "P01": "3", "P02": "3", "P03": "2", "P04": "3"}
    assert set(graded["model"]) <= {"1", "2", "3"}
    assert read_csv("analyses/grading/excluded.csv")["patient_id"].tolist() == [UNANNOTATED]

    write_files(section("your-cohort.md", "7. "), Path())
    follow(7)
    assert terminal.stages == ["split", "tiles", "train@imnet"]
    in_git = {Path(name).name for name in terminal("git ls-files data").split()}
    assert not [name for name in in_git if name.endswith((".tif", ".csv", ".xlsx"))]
    assert {"cohort.csv.dvc", "grades.xlsx.dvc"} <= in_git
    slides = {path.read_bytes() for path in archive.glob("slides/*")}
    assert not [path for path in Path().rglob("*") if is_copy(path, slides)]

    (study / "elsewhere").mkdir()
    monkeypatch.chdir(Path.cwd().rename(study / "elsewhere" / "renamed"))
    terminal("dvc repro")
    assert terminal.stages == []

    admit(archive, "new-slides", LATER)
    first, second, *_ = ducts_of(f"{CORRECTED}_left")
    corrected = [("DCIS", first.buffer(1)), ("DCIS", second), ("ROI", LEFT_HALF)]
    write_outlines(archive / "qupath" / "annotations" / f"{CORRECTED}_left.geojson", corrected)
    predicted = stamps("predictions/dcis/*.geojson")
    tiles = {path.stem: path.read_bytes() for path in Path("results/tiles").rglob("*.arrow")}
    printed = follow(8)

    assert changed(predicted, "predictions/dcis/*.geojson") == LATER
    assert terminal.stages == ["split", "tiles", "train@imnet"]
    assert f"built 11 ({CORRECTED}, P06" in printed
    assert "kept 4," in printed
    now = {path.stem: path.read_bytes() for path in Path("results/tiles").rglob("*.arrow")}
    assert sorted(name for name in now if now[name] != tiles.get(name)) == [CORRECTED, *LATER]
    later_folds = folds("results/imnet/splits.csv")
    assert first_folds.items() < later_folds.items()
    assert sorted(later_folds.values()) == ["0"] * 8 + ["1"] * 8
    assert len(read_csv("results/imnet/patients.csv")) == 15
    terminal("dvc repro")
    assert terminal.stages == []


def is_copy(path, contents):
    return path.is_file() and not path.is_symlink() and path.read_bytes() in contents

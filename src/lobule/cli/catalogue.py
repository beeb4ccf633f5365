"""The commands: what each does, and the settings that users most often need."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from lobule.settings import (
    AnalyseSettings,
    ConvertSettings,
    EvaluateSettings,
    ImportSettings,
    InitSettings,
    Settings,
)


@dataclass(frozen=True)
class Command:
    module: str
    schema: type
    summary: str
    example: str
    settings: dict[str, str]

    def run(self, settings: Any) -> Any:
        return import_module(f"lobule.commands.{self.module}").run(settings)


COHORT = {
    "cohort=FILE": "the manifest, CSV or xlsx (default: the synthetic demo)",
    "data=NAME": "a preset for a known data set",
}
LABELS = {
    "classes={A:duct,B:ignore}": "rename, merge or ignore labels (default: each label is a class)",
    "unmarked=background|unknown": "what unmarked tissue is, on whole slides without regions of interest",
    "mpp=0.5": "the pixel size of images that state none",
    "scale=2": "microns per pixel for the network, or `pixels` (default: from the objects' size)",
}
SPLIT = {
    "folds=3 repeats=1": "stratified k-fold over patients",
    "split_by=site|patient": "leave one site or one patient out instead",
    "splits=FILE": "your own table of patient_id and fold",
    "test_fraction=0.2": "seal a test set",
}

COMMANDS = {
    "init": Command(
        "init",
        InitSettings,
        "Start a study folder under git and DVC",
        "out=my-study",
        {"out=DIR": "the new folder"},
    ),
    "import": Command(
        "import_cohort",
        ImportSettings,
        "Write a manifest for a folder of images or a known data set",
        "source=folder path=slides pattern={patient}_*",
        {
            "source=NAME": "folder, demo, tnbc, brca_m2c or idc",
            "path=DIR": "where the images are",
            "pattern=TEXT": "for source=folder, where the patient's id is in each image's path",
            "annotations=DIR": "for source=folder, if the annotation files lie elsewhere",
            "out=DIR": "where cohort.csv goes (default: data/NAME)",
        },
    ),
    "check": Command(
        "check",
        Settings,
        "List every problem in a cohort, and draw its annotations",
        "cohort=data/cohort.csv patients=data/patients.xlsx",
        COHORT
        | LABELS
        | {
            "patients=FILE readers=FILE": "tables to match against the cohort",
            "out=DIR": "default: checks/NAME",
        },
    ),
    "convert": Command(
        "convert",
        ConvertSettings,
        "Convert an annotation file to GeoJSON for QuPath",
        "annotations=slide.xml out=slide.geojson",
        {
            "annotations=FILE": "any annotation format or mask",
            "image=FILE": "the slide; needed for NDPA, scaled masks, and scans whose bounds don't start at 0",
            "out=FILE": "default: the same name with .geojson, in the working folder",
        },
    ),
    "split": Command(
        "split",
        Settings,
        "Assign patients to folds",
        "cohort=data/cohort.csv folds=5",
        COHORT | SPLIT | {"out=DIR": "default: splits/NAME"},
    ),
    "tiles": Command(
        "tiles",
        Settings,
        "Build the tiles that training samples from",
        "cohort=data/cohort.csv",
        COHORT
        | LABELS
        | {"tile_budget=64": "most megapixels stored per slide", "out=DIR": "default: tiles/"},
    ),
    "train": Command(
        "train",
        Settings,
        "Train and score a model by patient-level cross-validation",
        "model=imnet cohort=data/cohort.csv",
        {
            "model=NAME": "a file in conf/model (default: imnet)",
            "experiment=NAME": "a file in conf/experiment",
        }
        | COHORT
        | LABELS
        | SPLIT
        | {
            "steps=N seed=0": "per fold (default: from the amount of data)",
            "out=DIR": "default: runs/COHORT/MODEL-HASH",
        },
    ),
    "evaluate": Command(
        "evaluate",
        EvaluateSettings,
        "Score any tool's predictions against a cohort",
        "cohort=data/cohort.csv predictions=theirs/cohort.csv task=points",
        COHORT
        | {
            "predictions=FILE": "a manifest of the same images, with predicted shapes, masks or labels",
            "task=NAME": "segmentation (default), points or classification",
            "split=test": "score the sealed patients, and log that",
            "match_um=3": "how near a predicted point must be to a true one",
            "out=DIR": "default: evaluations/TASK-SPLIT-HASH",
        },
    ),
    "analyse": Command(
        "analyse",
        AnalyseSettings,
        "Run an analysis",
        "analysis=agreement table=readers.csv",
        {
            "analysis=agreement": "kappas between readers",
            "table=FILE": "readers' labels, long or wide",
            "consensus=median|mean": "what settles a case with no majority",
            "model=NAME": "a reader that is a model, and has no vote",
            "order=[low,mid,high]": "the labels' order, if they aren't numbers",
            "out=DIR": "default: analyses/NAME",
        },
    ),
}

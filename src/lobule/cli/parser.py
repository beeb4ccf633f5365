"""The command line's flags, and what `--help` says of each command. Settings are left over, for Hydra."""

import argparse
from pathlib import Path
from typing import NamedTuple

from lobule.analyses import analysis_names, load_analysis
from lobule.cli.catalogue import COMMANDS, analysis_named
from lobule.errors import UserError

INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


class HelpPage(NamedTuple):
    """What a command does, an example, and the settings that users most often need."""

    summary: str
    example: str
    settings: dict[str, str]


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

PAGES = {
    "init": HelpPage(
        "Start a study folder under git and DVC",
        "out=my-study",
        {
            "out=DIR": "the new folder (default: the working folder)",
            "studies=[grading,ecology]": "published studies' pipelines to bring, or to add to a study that exists",
        },
    ),
    "import": HelpPage(
        "Write a manifest for a folder of images or a known data set",
        "source=folder path=slides pattern={patient}_*",
        {
            "source=NAME": "folder, demo, tnbc, brca_m2c, idc or nki",
            "path=DIR": "where the images are",
            "pattern=TEXT": "for source=folder, where the patient's id is in each image's path",
            "annotations=DIR": "for source=folder, if the annotation files lie elsewhere",
            "out=DIR": "where cohort.csv goes (default: data/NAME)",
        },
    ),
    "check": HelpPage(
        "List every problem in a cohort, and draw its annotations",
        "cohort=data/cohort.csv patients=data/patients.xlsx",
        COHORT
        | LABELS
        | {
            "patients=FILE readers=FILE": "tables to match against the cohort",
            "out=DIR": "default: checks/NAME",
        },
    ),
    "convert": HelpPage(
        "Convert an annotation file to GeoJSON for QuPath",
        "annotations=slide.xml out=slide.geojson",
        {
            "annotations=FILE": "any annotation format or mask",
            "image=FILE": "the slide; needed for NDPA, scaled masks, and scans whose bounds don't start at 0",
            "out=FILE": "default: the same name with .geojson, in the working folder",
        },
    ),
    "split": HelpPage(
        "Assign patients to folds",
        "cohort=data/cohort.csv folds=5",
        COHORT | SPLIT | {"out=DIR": "default: splits/NAME"},
    ),
    "tiles": HelpPage(
        "Build the tiles that training samples from",
        "cohort=data/cohort.csv",
        COHORT
        | LABELS
        | {"tile_budget=64": "most megapixels stored per slide", "out=DIR": "default: tiles/"},
    ),
    "embed": HelpPage(
        "Turn each slide into a bag of patch features",
        "cohort=data/cohort.csv encoder=uni",
        {
            "cohort=FILE": COHORT["cohort=FILE"],
            "encoder=NAME": "dinov2 (default), uni, uni2, virchow2, h_optimus, gigapath, phikon, or any of timm's",
            "weights=FILE": "the encoder's weights, instead of downloading them",
            "scale=0.5": "microns per pixel for the encoder, or `pixels`",
            "patch=224": "the side of a patch, in pixels at that scale",
            "mpp=0.5": LABELS["mpp=0.5"],
            "launcher=NAME": "where slides are embedded",
            "out=DIR": "default: embeddings/NAME",
        },
    ),
    "train": HelpPage(
        "Train and score a model by patient-level cross-validation",
        "model=imnet cohort=data/cohort.csv",
        {
            "model=NAME": "a file in conf/model (default: imnet)",
            "experiment=NAME": "a file in conf/experiment, or the path of one, such as a search's best.yaml",
        }
        | COHORT
        | LABELS
        | SPLIT
        | {
            "steps=N seed=0": "per fold (default: from the amount of data)",
            "start_from=DIR": "fine-tune a run, or breast_cells or breast_nuclei",
            "train_fraction=0.5": "train on this share of the patients, for a learning curve",
            "final=true": "also fit one model on all patients outside the test set",
            "table=FILE target=COLUMN": "for a tabular model, the measurements and what to predict",
            "patients=FILE target=COLUMN": "for a model of bags, such as abmil, the outcome to predict",
            "event=COLUMN": "makes the target a time, and says who had the event then",
            "covariates=[A,B]": "clinical columns that join in, and over which the gain is measured",
            "launcher=NAME": "where folds run",
            "out=DIR": "default: runs/COHORT/MODEL-HASH",
        },
    ),
    "tune": HelpPage(
        "Search for a model's best settings with Optuna",
        "model=imnet cohort=data/cohort.csv trials=30",
        {"model=NAME": "a file in conf/model; any setting of `train` that you give is not searched"}
        | COHORT
        | {
            "trials=30 minutes=N": "the budget; whichever ends first",
            "'search.lr=0.001 to 0.01 log'": "change a range of conf/search, or drop it with null",
            "metric=NAME": "what to optimise (default: the task's main metric)",
            "prune=false": "run every trial to its end",
            "nested=true": "search within each fold, for an honest score",
            "storage=URI": "a team's PostgreSQL (default: a file in `out`)",
            "launcher=NAME": "where trials run",
            "out=DIR": "default: runs/COHORT/tune-MODEL-HASH",
        },
    ),
    "predict": HelpPage(
        "Apply a run, or a chain of runs, to slides",
        "run=breast_cells 'images=slides/*.svs'",
        {
            "run=DIR or run=[A,B,C]": "a run's folder, one model's, breast_cells or breast_nuclei; or a chain",
            "cohort=FILE or images=GLOB": "the slides (default: the synthetic demo)",
            "table=FILE": "for a tabular run, the rows to predict",
            "mpp=0.5": "the pixel size of images that state none",
            "trained_mpp=0.25": "for a model trained in pixels, the pixel size of its training images",
            "same_patients=true|false": "whether ids that the run was trained on are the same people here",
            "within=LABEL": "only inside the cohort's outlines with this label, such as ROI",
            "models=best|ensemble|one|any": "which folds predict a patient (default: best)",
            "flips=true": "average four flipped views",
            "probabilities=true": "also write probability maps",
            "uncertainty=true": "also write how much folds and flips disagree",
            "launcher=NAME": "where slides are predicted",
            "out=DIR": "default: predictions/NAME",
        },
    ),
    "evaluate": HelpPage(
        "Score a run, or any tool's predictions, against a cohort",
        "cohort=data/cohort.csv predictions=theirs/cohort.csv task=points",
        COHORT
        | {
            "run=DIR": "a run to score on the test patients, or on an external cohort",
            "predictions=FILE": "or else a manifest of the same images, with predicted shapes, masks or labels",
            "task=NAME": "segmentation (default), points, boxes, classification or grading",
            "table=FILE": "for a tabular run, the measurements to score it on",
            "split=test": "score the sealed patients, and log that",
            "match_um=3": "how near a predicted point must be to a true one",
            "out=DIR": "default: evaluations/TASK-SPLIT-HASH",
        },
    ),
    "compare": HelpPage(
        "Compare runs, patient by patient",
        "runs=[runs/demo/imnet-1a2b3c4d,runs/demo/unet-5e6f7a8b]",
        {
            "runs=[A,B,...]": "run folders, MLflow ids, or DVC experiments as NAME or NAME:results/MODEL",
            "metric=NAME": "the main one (default: the task's)",
            "out=DIR": "default: comparisons/HASH",
        },
    ),
    "analyse": HelpPage(
        "Run an analysis",
        "analysis=agreement table=readers.csv",
        {"analysis=NAME --help": "that analysis's settings"},
    ),
    "view": HelpPage(
        "Look at slides, predictions and errors in a browser",
        "run=runs/demo/imnet-1a2b3c4d",
        {
            "cohort=FILE": COHORT["cohort=FILE"],
            "run=DIR": "or a folder that train, evaluate or predict wrote",
            "predictions=FILE": "any tool's predictions, to show over the cohort",
            "slide=ID": "the slide to start at",
            "split=test": "show the sealed patients' predictions too, and log that",
            "port=N": "default: any free one",
        },
    ),
    "propose": HelpPage(
        "Choose the regions most worth correcting, and write them for QuPath",
        "run=breast_cells cohort=data/cohort.csv",
        {
            "run=DIR": "a model that finds points, outlines or boxes",
            "cohort=FILE": "the slides; sealed patients and reviewed tissue are left out",
            "regions=20": "how many uncertain and varied regions to choose, for training",
            "random_regions=N": "how many to draw at random, for scoring (default: 10 if nothing is annotated)",
            "region_um=128": "a region's side (default: two of the model's patches)",
            "out=DIR": "default: proposals/NAME",
        },
    ),
    "merge": HelpPage(
        "Add the regions that were reviewed in QuPath to the cohort",
        "proposals=proposals/round1",
        {
            "proposals=DIR": "the folder that `lobule propose` wrote",
            "corrections=DIR": "where QuPath's exports are, if they weren't saved in that folder",
            "cohort=FILE": "default: the manifest that the regions were proposed from",
            "out=DIR": "where the merged cohort.csv goes (default: data/NAME-corrected)",
        },
    ),
    "export": HelpPage(
        "Hand over a run's models, with ONNX and a model card",
        "run=runs/demo/imnet-1a2b3c4d",
        {
            "run=DIR": "a run's folder, or one model's",
            "fold=NAME": "only this fold (default: the final model, or else the ensemble of all folds)",
            "out=DIR": "default: exports/RUN",
        },
    ),
}


def build_parser(arguments: list[str]) -> argparse.ArgumentParser:
    """The parser of all commands. The `arguments` decide which analysis `lobule analyse --help` describes."""
    describes_analyses = "analyse" in arguments and not {"-h", "--help"}.isdisjoint(arguments)
    parser = argparse.ArgumentParser(
        "lobule",
        description="Train and evaluate the networks of breast histopathology, patient by patient.",
        epilog="Settings are Hydra overrides: key=value. `lobule COMMAND --help` lists the main ones.",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name in COMMANDS:
        page = _analysis_page(arguments) if name == "analyse" and describes_analyses else PAGES[name]
        lines = "".join(f"\n  {setting:29} {meaning}" for setting, meaning in page.settings.items())
        each = commands.add_parser(
            name,
            help=page.summary,
            usage=f"lobule {name} [key=value ...]",
            description=f"{page.summary}.\n\nmain settings:{lines}",
            epilog=f"example:\n  lobule {name} {page.example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        _add_flags(each)
    return parser


def _add_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("Hydra's flags").add_argument
    add("-m", "--multirun", action="store_true", help="run every combination, as in seed=0,1,2")
    add("-c", "--cfg", choices=["job"], help="print all settings and stop")
    add("-p", "--package", metavar="KEY", help="with --cfg, print only this part, as in -p model")
    add("--resolve", action="store_true", help="with --cfg, print the values of interpolations")
    add(
        "-i",
        "--info",
        nargs="?",
        const="all",
        choices=INFO_TOPICS,
        metavar="TOPIC",
        help=f"print where the settings come from and stop: {', '.join(INFO_TOPICS)}",
    )
    add(
        "-cn", "--config-name", default="config", metavar="NAME", help="start from the study's conf/NAME.yaml"
    )

    add = command.add_argument_group("flags for DVC's stages").add_argument
    add("--params", type=Path, metavar="FILE", help="also take settings from DVC's params.yaml")
    add("--section", metavar="NAME", help="take that section of it, as a study's stages do")
    add("--inputs", type=Path, metavar="DIR", help="refuse a cohort with files outside DIR")


def parse_arguments(
    parser: argparse.ArgumentParser, arguments: list[str]
) -> tuple[argparse.Namespace, list[str]]:
    """The flags, and the settings that are left over. They can come in any order."""
    # A setting that follows `--info` would be taken for its topic.
    arguments = [
        "--info=all" if text in ("-i", "--info") and "=" in following else text
        for text, following in zip(arguments, [*arguments[1:], ""], strict=False)
    ]
    options, overrides = parser.parse_known_args(arguments)
    if options.command and (options.package or options.resolve) and not options.cfg:
        raise UserError(
            "--package and --resolve change what `--cfg job` prints. Add that, or leave them out."
        )
    if options.command and options.cfg and options.info:
        raise UserError("Give either --cfg or --info. `--info config` prints the settings too.")
    return options, overrides


def _analysis_page(arguments: list[str]) -> HelpPage:
    """The settings of the analysis that is named, or else the list of analyses."""
    if (name := analysis_named(arguments)) in analysis_names():
        analysis = load_analysis(name)
        return HelpPage(analysis.summary.rstrip("."), f"analysis={name} {analysis.EXAMPLE}", analysis.HELP)
    listing = {f"analysis={name}": load_analysis(name).summary for name in analysis_names()}
    return PAGES["analyse"]._replace(settings=listing | PAGES["analyse"].settings)

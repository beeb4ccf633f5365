"""What the manual's `git add -A` takes, in a new study and in a checkout."""

import shutil
import subprocess
from pathlib import Path

import pytest

from lobule.commands.init import TEMPLATE
from tests.manual import REPOSITORY

PRIVATE = [
    "clinical.xlsx",
    "data/Clinical Data.XLSX",
    "data/~$grades.xlsx",
    "data/dcis/cohort.csv",
    "data/splits.csv",
    "data/clinical.tsv",
    "data/clinical.csv.bak",
    "data/clinical.cart.json",
    "data/nationwidechildrens.org_clinical_patient_brca.txt",
    "data/follow-up.sav",
    "studies/grading/inputs/readers.xls",
    "paper/patients.csv",
    "paper/report.html",
    "results/imnet/tables/characteristics.csv",
    "data/dcis/slides/P01.SVS",
]
SHARED = [
    "data/clinical.xlsx.dvc",
    "data/dcis/cohort.csv.dvc",
    "data/dcis/annotations/P01.geojson",
    "splits/dcis/ledger.json",
    "splits/dcis/splits.csv",
    "results/split/splits.csv",
    "results/imnet/curves.csv",
    "results/imnet/headline.csv",
    "results/imnet/metrics.json",
    "params.yaml",
    "requirements.txt",
]


def git(*arguments):
    return subprocess.run(["git", *arguments], check=True, capture_output=True, text=True).stdout.splitlines()


@pytest.mark.parametrize(
    "rules", [TEMPLATE / "gitignore", REPOSITORY / ".gitignore"], ids=["study", "checkout"]
)
def test_git_takes_no_table_of_patients(study, rules):
    shutil.copy(rules, ".gitignore")
    for name in (*PRIVATE, *SHARED):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("synthetic")
    git("init")
    git("add", "-A")
    assert git("ls-files") == sorted([".gitignore", *SHARED])

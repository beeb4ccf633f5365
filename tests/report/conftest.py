"""One study of two tiny trained runs, whose patients, sites and class have awkward names."""

import pandas as pd
import pytest

from lobule import api
from lobule.cohort.identifiers import match_key
from lobule.files import digest
from tests.cohorts import TINY, write_cohort

PATIENT, SITE, LABEL = "<b>=1+1", r"$\north{$", "=<i>$a_$"


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Patients 0 to 5 are scored, 6 is unannotated and 7 is sealed. The run `tuned` was tuned on patient 1."""
    root = tmp_path_factory.mktemp("reported")
    names = [PATIENT, "=1+1", *(f"P{number:02}" for number in range(2, 7)), "SEALED"]
    write_cohort(
        root / "data",
        8,
        side=64,
        patient_id=names.__getitem__,
        annotations=lambda n: "" if n == 6 else f"P{n:02}_mask.png",
        site=lambda n: [SITE, "南"][n % 2],
        split=lambda n: "test" * (n == 7),
    )
    clinical = {
        "patient": names,
        "age": [40, 45, 50, 55, 60, 65, 70, 987],
        "name": [f"Doe{n}" for n in range(8)],
    }
    pd.DataFrame(clinical).to_csv(root / "data" / "patients.csv", index=False)
    quick = {"cohort": "data/cohort.csv", "patients": "data/patients.csv", "folds": 2, "steps": 2}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        for variable in ("DVC_ROOT", "MLFLOW_TRACKING_URI"):
            patch.delenv(variable, raising=False)
        api.train(*TINY, **quick, classes={"foreground": LABEL}, out="plain")
        api.evaluate(cohort="data/cohort.csv", predictions="data/cohort.csv", split="test")
        cohort_id = pd.read_json(root / "splits" / "data" / "ledger.json", typ="series")["cohort_id"]
        tuned_on = [digest(cohort_id, match_key(names[1])), "someone else"]
        api.train(
            *TINY,
            **quick,
            classes={"foreground": LABEL},
            threshold=0.1,
            set_aside=0,
            tuned_on=tuned_on,
            out="tuned",
        )
        api.compare(runs=["plain", "tuned"], out="compared")
    return root


@pytest.fixture
def in_trained(trained, study, monkeypatch):
    monkeypatch.chdir(trained)
    return trained

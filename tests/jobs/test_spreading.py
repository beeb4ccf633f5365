import json
import os
import signal

import pytest

from lobule import UserError, api
from lobule.jobs import running as spreading
from lobule.jobs import shares
from lobule.jobs.running import process_map
from tests.cohorts import write_cohort


def hurry(monkeypatch):
    """Everything after the first item goes to two processes, one at a time."""
    for module in (shares, spreading):
        monkeypatch.setattr(module, "usable_cores", lambda: 2)
    monkeypatch.setattr(shares, "_memory", lambda: 1e11)
    for name, seconds in (("TRIAL_SECONDS", 0), ("WORTHWHILE_SECONDS", 0), ("SHARE_SECONDS", 1e-9)):
        monkeypatch.setattr(spreading, name, seconds)


def test_short_work_stays_here_and_long_work_comes_back_in_order(monkeypatch):
    def square(number):
        return number**2, os.getpid()

    assert process_map(square, range(9), "") == [(number**2, os.getpid()) for number in range(9)]
    hurry(monkeypatch)
    squares, processes = zip(*process_map(square, range(9), ""), strict=True)
    assert squares == (0, 1, 4, 9, 16, 25, 36, 49, 64) and len(set(processes)) == 3


def test_a_workers_error_or_death_is_told(monkeypatch):
    hurry(monkeypatch)
    with pytest.raises(ZeroDivisionError):
        process_map(lambda number: 1 / number, [1, 2, 0, 3], "")
    with pytest.raises(UserError, match="OMP_NUM_THREADS=1"):
        process_map(lambda fatal: fatal and os.kill(os.getpid(), signal.SIGKILL), [False, False, True], "")


def test_processes_give_the_findings_tiles_and_scores_of_one(study, monkeypatch):
    def prepared(name):
        (study / name).mkdir()
        monkeypatch.chdir(study / name)
        with pytest.raises(UserError, match=r"P03\.png"):
            api.check(cohort=broken, out="checked")
        api.tiles(cohort=whole, model="unet")
        scored = api.evaluate(cohort=whole, predictions=shifted, task="segmentation") / "patients.csv"
        findings = json.loads((study / name / "checked/check.json").read_text())
        tiles = {path.name: path.read_bytes() for path in (study / name).rglob("*.arrow")}
        return findings, tiles, scored.read_text()

    whole, broken = write_cohort(study / "whole", 5), write_cohort(study / "broken", 5)
    (study / "broken/P03.png").write_bytes(b"not an image")
    shifted = write_cohort(study / "shifted", 5, annotations=lambda n: f"P{(n + 1) % 5:02}_mask.png")
    findings, tiles, scores = prepared("alone")
    assert len(tiles) == 5 and findings["tiles"]["bytes"] > 0
    hurry(monkeypatch)
    assert prepared("spread") == (findings, tiles, scores)

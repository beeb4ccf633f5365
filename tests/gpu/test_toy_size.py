"""The GPU's checks and benchmark run on the CPU too, so that they still work when a GPU is at hand."""

import re

from benchmarks import gpu
from tests.gpu import checks


def test_the_checks_pass(study, capsys):
    assert checks.main(["--toy"]) == 0, capsys.readouterr().out
    assert capsys.readouterr().out.endswith("6 passed, 0 failed\n")


def test_the_benchmark_fills_its_table(study, capsys):
    gpu.main(["--toy"])
    table = capsys.readouterr().out.rpartition("PyTorch")[2]
    for row in (r"\d ms a step", r"MONAI script.*Dice \d", r"Lobule.*Dice \d", r"\d Mpx/s"):
        assert re.search(row, table), table

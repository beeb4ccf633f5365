"""A user's shell, in which `lobule` and `dvc` run in this process to save importing PyTorch each time."""

import os
import shlex
import subprocess
from contextlib import chdir
from unittest.mock import patch

import dvc.stage.run
from dvc.repo import Repo

from lobule.cli.main import main
from tests.manual import lobule_arguments

AUTHOR = {
    f"GIT_{who}_{what}": value
    for who in ("AUTHOR", "COMMITTER")
    for what, value in (("NAME", "A"), ("EMAIL", "a@example.org"))
}


class Terminal:
    """`stages` lists those that the last `dvc` command ran."""

    def __init__(self, monkeypatch, capsys):
        self.monkeypatch, self.capsys, self.stages = monkeypatch, capsys, []
        monkeypatch.setattr(dvc.stage.run, "_run", self._run_stage)
        for name, value in AUTHOR.items():
            monkeypatch.setenv(name, value)

    def __call__(self, *lines):
        """Returns what Lobule and the shell's commands printed, on one line."""
        self.capsys.readouterr()
        for line in lines:
            words = shlex.split(line, comments=True)
            if arguments := lobule_arguments(line):
                assert main(arguments) == 0, line
            elif words[0] == "cd":
                self.monkeypatch.chdir(words[1])
            elif words == ["dvc", "repro"]:
                with self.dvc() as repo:
                    repo.reproduce()
            elif words[:2] == ["dvc", "add"]:
                with self.dvc() as repo:
                    repo.add(words[2:])
            else:
                done = subprocess.run(line, shell=True, capture_output=True, text=True)
                assert done.returncode == 0, done.stdout + done.stderr
                print(done.stdout)
        return " ".join(self.capsys.readouterr().out.split())

    def dvc(self):
        self.stages = []
        return Repo()

    def _run_stage(self, executable, command, *, cwd, env, **_):
        self.stages.append(env["DVC_STAGE"])
        with chdir(cwd), patch.dict(os.environ, env):
            assert main(lobule_arguments(command)) == 0, command

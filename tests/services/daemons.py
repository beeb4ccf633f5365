"""Servers that the tests start on loopback, kill and start again."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

LOOPBACK = "127.0.0.1"
PASSWORD = "violet-walrus-73"
PATIENCE_SECONDS = 600


def program(name, package):
    """Debian keeps daemons off a user's PATH."""
    folders = [Path(sys.executable).parent, os.environ["PATH"], "/usr/sbin"]
    folders += sorted(Path("/usr/lib/postgresql").glob("*/bin"))
    return shutil.which(name, path=os.pathsep.join(map(str, folders))) or pytest.skip(
        f"no {name}; install {package}"
    )


def free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def listens(port):
    with socket.socket() as client:
        return client.connect_ex((LOOPBACK, port)) == 0


def slurm_says(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)


class Daemon:
    """Runs for the length of a `with`. `options` are Popen's."""

    def __init__(self, command, log, ready, uri=None, **options):
        self.command, self.log, self.ready, self.uri = list(map(str, command)), log, ready, uri
        self.options = options

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, **self.options)
        wait_until(lambda: self.process.poll() is not None or self.ready())
        assert self.process.poll() is None, self.log.read_text()

    def kill(self, gently=False):
        """The process and all that descend from it."""
        if self.process.poll() is not None:
            return
        family = psutil.Process(self.process.pid).children(recursive=True)
        if gently:
            self.process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(20)
        self.process.kill()
        for child in family:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self.process.wait()
        psutil.wait_procs(family, 10)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill(gently=True)

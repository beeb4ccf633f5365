"""Installs Lobule with all its dependencies, from a wheel and from a git URL, and uses each in an empty folder.

python benchmarks/installs.py [ARGUMENTS OF uv pip install]

It needs `uv`, whose second install links the packages of the first. The git URL gives the last commit.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

REPOSITORY = Path(__file__).parents[1].resolve()
STEPS = 5
SERVER_SECONDS = 180


def run(*command: str | Path, **options: Any) -> str:
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\nFailed: {command}")
    print(f"{time.perf_counter() - start:6.0f} s  {' '.join(map(str, command))}", flush=True)
    return done.stdout


def ask(url: str, body: dict[str, Any] | None = None) -> bytes:
    request = Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
        return response.read()


@contextmanager
def mlflow_ui(**options: Any) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + SERVER_SECONDS
    command = "mlflow", "ui", "--port", str(port), "--workers", "1"
    # In a session of its own, so that its workers can be stopped with it.
    with subprocess.Popen(command, start_new_session=True, stdout=subprocess.DEVNULL, **options) as server:
        try:
            while not answers(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit("mlflow ui did not start.")
                time.sleep(1)
            yield url
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGTERM)


def answers(url: str) -> bool:
    try:
        return b"<html" in ask(url)
    except OSError:
        return False


def check_tracking(url: str) -> None:
    api = f"{url}/api/2.0/mlflow"
    experiment = json.loads(ask(f"{api}/experiments/get-by-name?experiment_name=demo"))["experiment"]
    query = {"experiment_ids": [experiment["experiment_id"]], "filter": "metrics.dice_low >= 0"}
    runs = [each["info"] for each in json.loads(ask(f"{api}/runs/search", query))["runs"]]
    assert [each["status"] for each in runs] == ["FINISHED"] * 2, runs
    for each in runs:
        assert b"<html" in ask(f"{url}/get-artifact?run_id={each['run_id']}&path=report.html")
    print("          mlflow ui serves both runs and their reports", flush=True)


def use(environment: Path, study: Path) -> None:
    """As in a shell where `environment` is activated."""
    study.mkdir()
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW", "PYTHON"))
    }
    variables["PATH"] = f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}"
    options: dict[str, Any] = {"cwd": study, "env": variables | {"MLFLOW_DISABLE_TELEMETRY": "true"}}
    assert run("python", "-c", "import lobule; print(lobule.__file__)", **options).startswith(
        str(environment)
    )
    run("lobule", "init", **options)
    run("lobule", "train", f"steps={STEPS}", "only_fold=0", **options)
    params = study / "params.yaml"
    params.write_text(params.read_text().replace("steps: null", f"steps: {STEPS}\n  only_fold: 1"))
    assert "Running stage 'train@imnet'" in run("dvc", "repro", **options)
    assert "Running stage" not in run("dvc", "repro", **options)
    with mlflow_ui(**options) as url:
        check_tracking(url)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        run("uv", "build", "--wheel", "--out-dir", scratch, REPOSITORY)
        sources = {"wheel": next(scratch.glob("*.whl")), "git": f"git+{REPOSITORY.as_uri()}"}
        for name, source in sources.items():
            print(f"\nFrom {name}", flush=True)
            run("uv", "venv", "--python", sys.executable, scratch / name)
            run("uv", "pip", "install", "--python", scratch / name, *sys.argv[1:], source)
            use(scratch / name, scratch / f"{name}-study")

"""A viewer on a free port of this machine, and an evaluation whose errors are known."""

import io
import json
import threading
from contextlib import ExitStack
from urllib.request import urlopen

import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image

from lobule import api
from lobule.annotations import shape_table, write_geojson
from lobule.cli.planning import plan_jobs
from lobule.commands.view import collect
from lobule.study import in_study
from lobule.viewer.server import Viewer
from tests.cohorts import discs, write_outlines

NAME, CLASS = '<img src=x> "a&b" #1', "<b>$a</b>"
# At 0.5 µm to a pixel, the first two match within 3 µm.
TRUE = [(CLASS, (20, 20)), (CLASS, (60, 20)), ("other", (20, 60))]
PREDICTED = [(CLASS, (22, 20)), ("other", (60, 22)), ("other", (70, 70))]


class Client:
    def __init__(self, viewer):
        self.address, self.port = viewer.address, viewer.port

    def get(self, path):
        with urlopen(self.address + path) as response:
            return response.read()

    def json(self, path):
        return json.loads(self.get(path))

    def picture(self, path):
        return np.array(Image.open(io.BytesIO(self.get(path))))

    def rows(self):
        listed = self.json("cohort")
        return pd.DataFrame(listed["rows"], columns=listed["columns"]).set_index("slide_id")

    def layers(self, slide):
        return {layer["name"]: layer for layer in self.json(f"slides/{slide}/layers")["layers"]}


@pytest.fixture
def serve(study):
    with ExitStack() as stack:

        def start(**settings):
            (job,) = plan_jobs("view", [f"{key}={value}" for key, value in settings.items()])
            with in_study(job.study):
                viewer = Viewer(collect(job.settings), 0)
            thread = threading.Thread(target=viewer.run)
            thread.start()
            stack.callback(thread.join)
            stack.callback(viewer.stop)
            return Client(viewer)

        yield start


@pytest.fixture(scope="session")
def evaluated(tmp_path_factory):
    """Four patients with the same points. The last is sealed in the ledger, and no longer marked in the manifest."""
    root = tmp_path_factory.mktemp("viewed")
    write_outlines(root / "true.geojson", [(label, shapely.Point(xy)) for label, xy in TRUE])
    labels, places = zip(*PREDICTED, strict=True)
    write_geojson(root / "predicted.geojson", shape_table(shapely.points(places), labels, origin="predicted"))
    for number in range(4):
        Image.fromarray(discs(number)[0]).save(root / f"{number}.png")
    columns = {"patient_id": list("ABCD"), "slide_id": [NAME, "b", "c", "sealed"], "mpp": 0.5}
    rows = pd.DataFrame(columns | {"image": [f"{n}.png" for n in range(4)], "age": ["9", "", "100", "-2.5"]})
    rows.assign(annotations="predicted.geojson").to_csv(root / "predicted.csv", index=False)
    rows.assign(annotations="true.geojson", split=["", "", "", "test"]).to_csv(
        root / "cohort.csv", index=False
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        for variable in ("DVC_ROOT", "MLFLOW_TRACKING_URI"):
            patch.delenv(variable, raising=False)
        checks = {"check_alignment": False, "check_copies": False}
        api.evaluate(cohort="cohort.csv", predictions="predicted.csv", task="points", out="scored", **checks)
    rows.assign(annotations="true.geojson").to_csv(root / "cohort.csv", index=False)
    return root


@pytest.fixture
def in_evaluated(evaluated, study, monkeypatch):
    monkeypatch.chdir(evaluated)
    return evaluated

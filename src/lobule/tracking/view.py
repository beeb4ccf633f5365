"""The saved view of MLflow's run list, and the link that opens it.

Left to itself, MLflow opens on its page for generative AI, and its run list shows no metrics.
"""

import json
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from lobule.tracking.store import chosen_uri, explained

if TYPE_CHECKING:
    from mlflow import MlflowClient

VIEW_KEY = "lobule"
# MLflow's interface keeps each saved view in such a tag of the experiment.
VIEW_TAG = f"mlflow.sharedViewState.{VIEW_KEY}"
# Where `mlflow ui` serves, unless it is told otherwise.
LOCAL_ADDRESS = "http://127.0.0.1:5000"
# In order, with widths in pixels. They are narrow because MLflow's side panels leave the list little room.
COLUMNS = {
    **{f"metrics.`{name}`": 76 for name in ("dice", "f1", "kappa", "auc")},
    "metrics.`patients`": 84,
    "metrics.`folds`": 62,
    "tags.`model`": 100,
    "attributes.`Dataset`": 110,
    "tags.`error`": 600,
}


@explained()
def save_view(client: "MlflowClient", experiment_id: str) -> None:
    """Give the experiment the saved view "Lobule", unless it has it. A user's changes to it are kept."""
    if VIEW_TAG not in client.get_experiment(experiment_id).tags:
        state = {"selectedColumns": list(COLUMNS), "columnOrder": list(COLUMNS), "columnWidths": COLUMNS}
        view = {"name": "Lobule", "createdAt": int(time.time() * 1000), "state": json.dumps(state)}
        client.set_experiment_tag(experiment_id, VIEW_TAG, json.dumps(view))


def how_to_open(root: Path, experiment_id: str) -> str:
    """The link to the view, after the command that serves it if there is no MLflow server.

    Args:
        root: The study.
    """
    page = f"#/experiments/{experiment_id}/runs?workflowType=machine_learning&viewStateShareKey={VIEW_KEY}"
    uri = chosen_uri()
    if uri.startswith(("http://", "https://")):
        # Without the user's name and password, which may have any signs in them.
        scheme, _, rest = uri.partition("://")
        server = urlsplit(f"//{rest.rpartition('@')[2]}")
        return f"{scheme}://{server.netloc}{server.path.rstrip('/')}/{page}"
    go_there = "" if root == Path.cwd() else f"cd {shlex.quote(str(root))} && "
    store = ' --backend-store-uri "$MLFLOW_TRACKING_URI"' if uri else ""
    return f"run `{go_there}mlflow ui{store}`, then open {LOCAL_ADDRESS}/{page}"

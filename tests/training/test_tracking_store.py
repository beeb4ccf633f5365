import sqlite3
from contextlib import closing

import pytest
from mlflow import MlflowClient
from sqlalchemy import Engine, event

from lobule.tracking import Tracker
from lobule.tracking.store import open_experiment
from lobule.tracking.view import VIEW_TAG, how_to_open, save_view


def test_a_study_stopped_while_mlflow_makes_its_tables_can_start_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def stop(_connection, _cursor, statement, *_):
        # A migration that makes several tables, none of which it can make twice.
        if "CREATE TABLE input_tags" in statement:
            raise KeyboardInterrupt

    event.listen(Engine, "before_cursor_execute", stop)
    try:
        with pytest.raises(KeyboardInterrupt):
            open_experiment(tmp_path, "cohort")
    finally:
        event.remove(Engine, "before_cursor_execute", stop)
    client, experiment = open_experiment(tmp_path, "cohort")
    assert client.get_experiment(experiment).name == "cohort"

    # The next study copies the empty tables, and nothing of this one.
    event.listen(Engine, "before_cursor_execute", stop)
    try:
        (tmp_path / "next").mkdir()
        client, _ = open_experiment(tmp_path / "next", "another")
    finally:
        event.remove(Engine, "before_cursor_execute", stop)
    assert {each.name for each in client.search_experiments()} == {"Default", "another"}


def log_report(root):
    """Returns the run's id, and the files that the study then has in mlruns/."""
    root.mkdir(exist_ok=True)
    (report := root / "report.html").write_text(root.name)
    with Tracker(root, "cohort").run(root.name, "run", {}) as run:
        run.log_artifact(report)
    return run.id, [path.read_text() for path in root.glob(f"mlruns/*/{run.id}/artifacts/report.html")]


@pytest.mark.parametrize("name", ["why?", "My%20Study", "a#b & 100%"])
def test_a_study_with_signs_in_its_name_keeps_its_store_inside_it(study, monkeypatch, name):
    (study / name).mkdir()
    monkeypatch.chdir(name)
    run_id, reports = log_report(study / name)
    assert reports == [name]
    assert [path.name for path in study.iterdir()] == [name]
    with closing(sqlite3.connect(study / name / "mlflow.db")) as database:
        assert database.execute("SELECT run_uuid FROM runs").fetchall() == [(run_id,)]
        locations = database.execute("SELECT artifact_location FROM experiments").fetchall()
    assert locations == [("mlruns/0",), ("mlruns/1",)]


def test_a_saved_view_that_the_user_changed_is_kept(study):
    client, experiment = open_experiment(study, "cohort")
    save_view(client, experiment)
    assert "metrics.`kappa`" in client.get_experiment(experiment).tags[VIEW_TAG]
    client.set_experiment_tag(experiment, VIEW_TAG, "changed")
    save_view(client, experiment)
    assert client.get_experiment(experiment).tags[VIEW_TAG] == "changed"


@pytest.mark.parametrize(
    ("uri", "start"),
    [
        ("https://ann:p@ss/w#rd@example.org/mlflow/", "https://example.org/mlflow/#/experiments/7/runs?"),
        (
            "postgresql://ann:secret@example.org/db",
            'run `mlflow ui --backend-store-uri "$MLFLOW_TRACKING_URI"`',
        ),
    ],
)
def test_the_link_suits_a_teams_store_and_has_no_password(study, monkeypatch, uri, start):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert how_to_open(study, "7").startswith(start)


def test_with_a_teams_database_each_study_keeps_its_own_artifacts(study, monkeypatch):
    for folder in ("team", "first"):
        (study / folder).mkdir()
    open_experiment(study / "team", "other")
    uri = f"sqlite:///{study}/team/../team/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.chdir("first")
    client = MlflowClient(uri)
    # As a colleague's earlier Lobule made it.
    client.create_experiment("cohort")
    chosen = client.create_experiment("on the server", str(study / "server"))
    assert [log_report(study / name)[1] for name in ("ann", "ben")] == [["ann"], ["ben"]]
    assert not list(study.glob("first/**/report.html"))
    open_experiment(study / "ann", "on the server")
    assert client.get_experiment(chosen).artifact_location == str(study / "server")

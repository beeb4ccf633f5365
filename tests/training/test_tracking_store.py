import pytest
from sqlalchemy import Engine, event

from lobule.tracking.store import open_experiment


def test_a_study_stopped_while_mlflow_makes_its_tables_can_start_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)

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

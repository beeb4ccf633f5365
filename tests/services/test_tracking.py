import pytest
from mlflow import MlflowClient

from lobule import api, load_model
from lobule.cli.main import main
from tests.cohorts import write_cohort
from tests.services.daemons import LOOPBACK, PASSWORD
from tests.training.test_launchers import QUICK, at_step, written


def holds_password(folder):
    return [path for path in folder.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()]


@pytest.mark.parametrize("through", ["server", "database"])
def test_killing_mlflow_in_mid_run_loses_nothing_and_shows_no_password(
    through, request, study, monkeypatch, capfd
):
    if through == "server":
        victim = request.getfixturevalue("mlflow_server")
        uri = victim.uri.replace("://", f"://ann:{PASSWORD}@")
    else:
        victim, uri = request.getfixturevalue("postgres"), request.getfixturevalue("database")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    write_cohort(study / "data", 4)
    with monkeypatch.context() as patch:
        at_step(patch, 2, lambda _: (study / "run" / "tallies" / "fold_0.npz").exists() and victim.kill())
        assert main(["train", *QUICK, "out=run"]) == 2
    assert (study / "run" / "metrics.json").exists()
    before = written(study / "run" / "models")
    assert main(["train", *QUICK, "out=run"]) == 2

    victim.start()
    api.train(*QUICK, "out=run")
    assert written(study / "run" / "models") == before
    client = MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name("data").experiment_id], order_by=["start_time"])
    assert [run.info.status for run in runs] == ["FINISHED"] * 3
    assert [len(client.get_metric_history(run.info.run_id, "loss")) for run in runs] == [0, 4, 4]
    assert load_model(client.download_artifacts(runs[2].info.run_id, "model", str(study)))

    printed = capfd.readouterr()
    assert printed.err.count(f":***@{LOOPBACK}") >= 2
    assert printed.err.count("run the same command again") == 2
    assert "Traceback" not in printed.err
    assert PASSWORD not in printed.out + printed.err + str([run.to_dictionary() for run in runs])
    assert not holds_password(study)
    assert not (study / "mlflow.db").exists()


def test_a_wrong_password_is_refused_before_training_and_not_shown(database, study, monkeypatch, capfd):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database.replace(PASSWORD, "amber-heron"))
    write_cohort(study / "data", 4)
    assert main(["train", *QUICK, "out=run"]) == 2
    printed = capfd.readouterr()
    assert "password authentication failed" in printed.err
    assert "amber-heron" not in printed.out + printed.err
    assert not (study / "run").exists()

import optuna

from lobule.cli.main import main
from lobule.training.tuning import running
from tests.cohorts import read_csv
from tests.services.daemons import PASSWORD
from tests.training.test_tune import FOREST, tracked_trials, write_table_study


def files_with(secret, folder):
    return [path for path in folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


def test_killing_the_database_loses_no_trial_and_shows_no_password(
    postgres, database, study, monkeypatch, capfd
):
    write_table_study(study)
    command, line = ["tune", *FOREST, "trials=8", f"storage={database}"], running.trial_line

    def killing(search, trial):
        if trial.number == 2:
            postgres.kill()
        return line(search, trial)

    with monkeypatch.context() as patch:
        patch.setattr(running, "trial_line", killing)
        try:
            assert main([*command, "out=mine"]) == 2
        finally:
            postgres.kill()
            postgres.start()
    (name,) = optuna.get_all_study_names(database)
    kept = optuna.load_study(study_name=name, storage=database).trials[:3]
    assert all(trial.value is not None for trial in kept)

    assert not main([*command, "out=mine"])
    assert optuna.load_study(study_name=name, storage=database).trials[:3] == kept
    assert len(read_csv("mine/trials.csv")) == 8 and not (study / "mine/study.journal").exists()
    # A colleague has only the database in common.
    assert not main([*command, "out=theirs"])
    assert read_csv("theirs/trials.csv").equals(read_csv("mine/trials.csv"))
    assert not main([*command, "nested=true", "only_fold=0", "trials=1"])
    shown = "".join(capfd.readouterr())
    assert "Finished trials are kept" in shown and PASSWORD not in shown
    assert not files_with(PASSWORD, study)


def test_a_wrong_password_is_refused_and_not_shown(database, study, capfd):
    write_table_study(study)
    assert main(["tune", *FOREST, f"storage={database.replace(PASSWORD, 'mauve-otter')}"]) == 2
    shown = "".join(capfd.readouterr())
    assert "authentication failed" in shown and "mauve" not in shown


def test_trials_on_slurm_give_the_local_search_and_no_job_file_has_the_password(
    slurm, database, study, monkeypatch
):
    write_table_study(study)
    command, line, leaks = ["tune", *FOREST, "trials=3"], running.trial_line, []

    def looking(search, trial):
        leaks.extend(files_with(PASSWORD, study))
        return line(search, trial)

    monkeypatch.setattr(running, "trial_line", looking)
    assert not main([*command, *slurm, f"storage={database}", "out=cluster"])
    assert not leaks and len(tracked_trials(study)[1]) == 3
    assert not main([*command, "out=local"])
    assert read_csv("cluster/trials.csv").equals(read_csv("local/trials.csv"))

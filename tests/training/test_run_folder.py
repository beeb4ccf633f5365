from lobule.files import write_text
from lobule.training.run_folder import claim_run_folder

RECORD = {"fingerprint": "same"}


def test_a_run_clears_its_own_leftovers_and_not_those_of_a_run_beneath_it(tmp_path):
    with claim_run_folder(tmp_path, RECORD, overwrite=False):
        for name in (
            ".partial-1",
            "models/.partial-2/weights",
            "predictions/fold_0/.partial-3",
            "other/.partial-4",
        ):
            write_text(tmp_path / name, "")
    with claim_run_folder(tmp_path, RECORD, overwrite=False):
        assert list(tmp_path.glob("**/.partial-*")) == [tmp_path / "other/.partial-4"]

import pytest

from lobule import api
from lobule.annotations import read_annotations
from lobule.errors import UserError
from tests.annotations.samples import saved


def test_convert_replaces_only_its_own_unchanged_file(tmp_path):
    given = {"annotations": saved(tmp_path / "a.csv", "x,y,label\n1,2,duct\n"), "out": tmp_path / "b.geojson"}
    out = api.convert(**given)
    saved(tmp_path / "a.csv", "x,y,label\n1,2,duct\n3,4,duct\n")
    with pytest.raises(UserError, match="overwrite=true"):
        api.convert(**given)
    assert len(read_annotations(api.convert(**given, overwrite=True))) == 2

    for edited in out.read_bytes().replace(b"duct", b"DCIS", 1), b"[]":
        out.write_bytes(edited)
        with pytest.raises(UserError, match="someone's work"):
            api.convert(**given, overwrite=True)
        assert out.read_bytes() == edited

import json

import pytest

from lobule.annotations import IGNORE, SKIP, ClassMap
from lobule.errors import UserError


def test_found_labels_become_classes_in_any_order():
    found = ["tumour ", "Tumour", "in situ", "In  Situ", "Ignore*", "Background", "ROI: tumour", "g10", "g2"]
    classes = ClassMap.build(None, found)
    assert classes.names == ("g2", "g10", "In Situ", "Tumour")
    assert classes == ClassMap.build(None, reversed(found))
    assert classes.indices(found).tolist() == [4, 4, 3, 3, IGNORE, 0, SKIP, 2, 1]


def test_a_dict_renames_merges_and_passes_predictions_through():
    spec = {2: "duct", "DCIS": "Duct", "fold": "ignore", "fat": "background", "note": "skip", 1: "stroma"}
    classes = ClassMap.build(spec, [])
    assert classes.names == ("duct", "stroma")
    assert classes.indices(["2", "dcis", "duct", "fold", "fat", "note", "1"]).tolist() == [
        1,
        1,
        1,
        IGNORE,
        0,
        SKIP,
        2,
    ]
    assert ClassMap.from_json(json.loads(json.dumps(classes.to_json()))) == classes


def test_an_unknown_label_lists_what_was_found():
    classes = ClassMap.build(["duct"], ["duct", "dcut"])
    assert classes.unknown(["duct", "dcut", "Region*"]) == ["dcut"]
    with pytest.raises(UserError, match=r"no class for 'dcut'. Labels found: dcut, duct"):
        classes.indices(["duct", "dcut"])


@pytest.mark.parametrize(
    ("spec", "found", "message"),
    [
        ({"a": "b", "b": "c"}, [], "predictions would be misread"),
        ({"a": "b", "A ": "c"}, [], "maps to both"),
        ({"a": None}, [], "target of 'a'"),
        (None, map(str, range(300)), "limit is 254"),
        (None, ["foreground", "1"], "different kinds of mask"),
        (None, ["red", "160"], "different kinds of mask"),
    ],
)
def test_unclear_maps_are_refused(spec, found, message):
    with pytest.raises(UserError, match=message):
        ClassMap.build(spec, found)

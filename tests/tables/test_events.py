import pytest

from lobule.cohort.identifiers import read_patient_rows
from lobule.errors import UserError
from lobule.tables import read_table
from lobule.tables.events import read_outcomes


def outcomes(tmp_path, name, cells, event_value=None, times=None):
    times = times or range(10, 10 + len(cells))
    rows = [f"P{row},{time},{cell}" for row, (time, cell) in enumerate(zip(times, cells, strict=True))]
    (tmp_path / "t.csv").write_text("\n".join([f"id,Months,{name}", *rows]))
    return read_outcomes(read_table(tmp_path / "t.csv"), "Months", name, event_value)


@pytest.mark.parametrize(
    ("name", "event", "censored", "event_value"),
    [
        ("Vital status", "Dead", "Alive", None),
        ("censored", "dead", "censored", None),
        ("OS_STATUS", "1:DECEASED", "0:LIVING", None),
        ("DFS_STATUS", "1:Recurred/Progressed", "0:DiseaseFree", None),
        ("outcome", "Recurred", "No recurrence", None),
        ("outcome", "Relapse", "None", None),
        ("recurrence", "yes", "No", None),
        ("Died?", "TRUE", "FALSE", None),
        ("event", "1.0", "0.0", None),
        ("status", "1", "0", None),
        ("PFI", "1", "0", None),
        ("recurrence_free_survival_event", "1", "0", None),
        ("cens", "1", "0", 1),
        ("censorship", "0", "1", 0),
        ("status", "2", "1", "2"),
        ("alive", "no", "yes", False),
        ("OS_STATUS", "1:DECEASED", "0:LIVING", "deceased"),
        ("state", "verstorben", "lebt", ["Verstorben"]),
        ("recurrence", "x", "", "x"),
    ],
)
def test_codes_are_read_the_right_way_round(tmp_path, name, event, censored, event_value):
    found = outcomes(tmp_path, name, [event, censored, censored, "unknown", "NA"], event_value)
    assert found.event.to_dict() == {2: True, 3: False, 4: False}
    assert found.time.tolist() == [10, 11, 12]
    assert f"the event is {event} (1 rows)" in found.reading


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        *((name, ["1", "0"]) for name in ("cens", "Censored", "alive", "vital_status", "overall_survival")),
        *(
            (name, ["yes", "no"])
            for name in ("recurrence_free", "no_recurrence", "DFS", "status", "event free")
        ),
        ("event", ["1", "2"]),
        ("event", ["0", "1", "2"]),
        ("event", ["0", "0"]),
        ("event", ["yes", ""]),
        ("event", ["Dead", "Recurred", "Alive"]),
        ("event", ["Died of Disease", "Died of Other Causes", "Living"]),
    ],
)
def test_a_coding_in_doubt_is_refused(tmp_path, name, cells):
    with pytest.raises(UserError, match="event_value="):
        outcomes(tmp_path, name, cells)


def test_several_values_can_mean_the_event_and_each_must_occur(tmp_path):
    cells = ["local", "distant", "none", ""]
    assert outcomes(tmp_path, "site", cells, ["local", "distant"]).event.tolist() == [True, True, False]
    with pytest.raises(UserError, match=r"event_value=distnat.*Choose from: local, distant, none\."):
        outcomes(tmp_path, "site", cells, ["local", "distnat"])


def test_a_time_of_zero_is_kept_and_a_blank_one_left_out(tmp_path):
    found = outcomes(tmp_path, "event", "110000", times=[3, 4, 0, "", 5, 6])
    assert found.time.tolist() == [3, 4, 0, 5, 6]


@pytest.mark.parametrize(
    ("times", "problem"),
    [
        ([3, -7, 4, 5], "negative in row 3"),
        (["2019-03-01"] * 4, "is a date"),
        ([1, 1, 0, 0], "no times other than 0 and 1"),
        ([3, 4, "", ""], "2 of the 2 rows without the event"),
        ([3, 4, 0, 0], "2 of the 2 rows without the event"),
        (["", "", 3, 4], "2 of the 2 rows with the event"),
    ],
)
def test_unusable_times_are_refused(tmp_path, times, problem):
    with pytest.raises(UserError, match=problem):
        outcomes(tmp_path, "event", "1100", times=times)


@pytest.mark.parametrize(
    ("header", "cells", "is_numbered"),
    [
        ("age", [30 + row * 7 % 31 for row in range(60)], True),
        ("Slide", range(60), False),
        ("woman", [f"W{row % 30}" for row in range(60)], False),
        ("woman", [row // 2 for row in range(60)], False),
    ],
)
def test_rows_stand_for_patients_only_if_no_column_could_name_them(tmp_path, header, cells, is_numbered):
    (tmp_path / "trial.csv").write_text("\n".join([f"{header},event", *(f"{cell},1" for cell in cells)]))
    if is_numbered:
        ids = read_patient_rows(tmp_path / "trial.csv", number_rows=True).identifiers("patient_id")
        assert ids.tolist() == [f"trial row {row}" for row in range(2, 62)]
    else:
        with pytest.raises(UserError, match="has no column patient_id"):
            read_patient_rows(tmp_path / "trial.csv", number_rows=True)

import pandas as pd
import pytest

from lobule.report.tables import header_of, page_table


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("patient_id", "Patient"),
        ("tdlus_per_mm2", "TDLUs per mm²"),
        ("median_span_um", "Median span (µm)"),
        ("p_patient", "p patient"),
        ("tpr", "Sensitivity"),
        ("ER_status", "ER_status"),
    ],
)
def test_headers_are_words(name, header):
    assert header_of(name) == header


def test_a_value_shares_a_cell_with_its_interval_but_not_with_grades():
    def shown(table):
        (columns,) = page_table(pd.DataFrame(table), {"rho": "Spearman's rho"})
        return {column.header: column.cells for column in columns}

    assert shown({"rho": [0.5, 0.1], "low": [0.25, None], "high": [0.75, None], "sure": [True, False]}) == {
        "Spearman's rho (95% interval)": ["0.5 (0.25 to 0.75)", "0.1"],
        "Sure": ["yes", "no"],
    }
    assert list(shown({"age": [50.0], "low": [0.25], "high": [0.75]})) == ["Age", "Low", "High"]

"""Running `analysis=agreement`: kappas between the readers of one table."""

import numpy as np
import pandas as pd

from lobule.analyses.agreement import AgreementSettings
from lobule.analyses.agreement.readers import KAPPA_TITLES, Agreement, agreement_of, refuse_other_columns
from lobule.analyses.findings import Findings
from lobule.cohort.readers import scan_readers
from lobule.errors import listed
from lobule.evaluation import Estimate
from lobule.evaluation.readers import MISSING, votes


def run(settings: AgreementSettings) -> Findings:
    """Read the table of reads, and measure how well its readers agree."""
    reads, notes = scan_readers(settings.table, by_row=True, model=settings.model)
    refuse_other_columns(reads, settings.table)
    found = agreement_of(
        reads, model=settings.model, rule=settings.consensus, order=settings.order, source=settings.table
    )
    patients = _patients(found)
    kappas = " ".join(
        f"{KAPPA_TITLES[name]} is {found.metrics[name].text}." for name in ("kappa_fleiss", *found.weightings)
    )
    return Findings(
        title="Agreement between readers",
        synthetic=False,
        summary=f"{found.finding(found.weightings[-1], 'these cases')}\n\n"
        f"Readers {listed(found.readers)}; {len(found.cases)} cases, {len(patients)} patients; "
        f"labels {listed(found.labels)}. {kappas}" + "".join(f"\n\n{note}" for note in notes),
        metrics=found.metrics,
        patients=patients,
        sections=[found.section("Kappa")],
        files={
            "consensus": found.consensus,
            "by_reader": _kappas(found, "reader", found.readers),
            "by_pair": _kappas(found, "pair", [f"{first} v {second}" for first, second in found.pairs]),
        },
    )


def _kappas(found: Agreement, heading: str, compared: list[str]) -> pd.DataFrame:
    rows = [(who, name, *found.metrics[f"{name}/{who}"]) for who in compared for name in found.weightings]
    return pd.DataFrame(rows, columns=[heading, "metric", *Estimate._fields])


def _patients(found: Agreement) -> pd.DataFrame:
    counts = {
        "cases": 1,
        "reads": (found.reads != MISSING).sum(axis=1),
        "disputed_cases": np.count_nonzero(votes(found.reads, len(found.labels)), axis=1) > 1,
    }
    return found.cases[["patient_id"]].assign(**counts).groupby("patient_id", as_index=False).sum()

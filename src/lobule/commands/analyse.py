"""`lobule analyse`: run an analysis, and write its findings as tables, a report and an MLflow run."""

from pathlib import Path

import pandas as pd

from lobule.analyses import load_analysis
from lobule.analyses.findings import Excluded, Findings
from lobule.analyses.headers import in_words
from lobule.cohort.identifiers import file_stem
from lobule.cohort.ledger import cohort_name
from lobule.console import say
from lobule.errors import UserError
from lobule.evaluation.estimates import write_metrics
from lobule.files import digest, digest_files, write_text
from lobule.outputs import Output, folder_name, writing_results
from lobule.report.document import FIGURES, Section, write_document
from lobule.settings import AnalyseSettings
from lobule.settings_text import as_yaml, flattened, plain
from lobule.study import study_root, tracking_root
from lobule.tables import write_table


def run(settings: AnalyseSettings) -> Path:
    """Run the analysis that the settings name, and return the folder of its results."""
    findings = load_analysis(settings.analysis).run(settings)
    if not isinstance(findings, Findings):
        raise UserError(
            f"analysis={settings.analysis}: its `run` must return lobule.analyses.findings.Findings."
        )
    inputs = (getattr(settings, key, None) for key in ("table", "cohort", "predictions"))
    source = next(filter(None, inputs), "demo")
    name = f"{settings.analysis}-{cohort_name(Path(source))}"
    reads_cohort = hasattr(settings, "cohort") and source != "demo"
    folder = folder_name(file_stem(name), source) if reads_cohort else file_stem(name)
    out = Path(settings.out or study_root() / "analyses" / folder)
    excluded = pd.DataFrame(findings.excluded, columns=Excluded._fields)
    sections = [
        *findings.sections,
        Section("Each patient", tables={"patients": findings.patients}, folded=True),
        Section("Left out", "" if len(excluded) else "Nobody and nothing.", tables={"excluded": excluded}),
    ]
    sections = [in_words(section, findings.titles) for section in sections]
    sections.sort(key=lambda section: section.folded)
    with writing_results(out, "analyse") as staged:
        for stem, table in findings.files.items():
            write_table(staged / f"{stem}.csv", table)
        write_text(staged / "config.yaml", as_yaml(settings))
        write_document(
            staged, findings.title, findings.synthetic, findings.summary, sections, findings.warnings
        )
        write_metrics(staged / "metrics.json", findings.metrics)
    say(f"{findings.summary}\nSynthetic data." if findings.synthetic else findings.summary)
    for warning in findings.warnings:
        say(f"Warning  {warning}", style="yellow")
    if len(excluded):
        say(f"Left out {len(excluded)} slides or patients; excluded.csv says why.", style="yellow")
    say(f"Results  {out} (open report.html)")
    _track(name, settings, findings, out)
    return out


def _track(name: str, settings: AnalyseSettings, findings: Findings, out: Path) -> None:
    from lobule.tracking import Tracker

    key = digest(plain(settings), digest_files([out / "metrics.json", out / "patients.csv"]))
    tags = {"analysis": settings.analysis, "synthetic": str(findings.synthetic).lower()}
    with Tracker(tracking_root(), "analyses").run(key, name, tags) as tracked:
        tracked.log_params(flattened(plain(settings)))
        tracked.log_metrics({name: metric.value for name, metric in findings.metrics.items()})
        figures = [name for name in Output(out, "analyse").files if name.startswith(f"{FIGURES}/")]
        tracked.log_results(out, ["report.html", "metrics.json", "patients.csv", "excluded.csv", *figures])

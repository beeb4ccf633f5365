"""`lobule compare`."""

from pathlib import Path
from tempfile import TemporaryDirectory

from lobule.commands.compared_runs import EXPERIMENT, read_runs
from lobule.console import say
from lobule.digests import digest, digest_files
from lobule.errors import UserError, listed
from lobule.evaluation import estimate
from lobule.evaluation.comparison_runs import ScoredRun, on_shared_patients, pairs_of
from lobule.evaluation.comparison_tables import comparison_table, patient_table
from lobule.outputs import Output, writing_results
from lobule.report.comparison import Comparison, comparison_sections, comparison_summary, comparison_warnings
from lobule.report.document import write_document
from lobule.report.glossary import Glossary, main_metric
from lobule.settings.comparison import CompareSettings
from lobule.study import study_root, tracking_root
from lobule.tracking import Tracker

MOST_PAIRS = 120


def run(settings: CompareSettings) -> Path:
    with TemporaryDirectory() as scratch:
        runs, left_out = on_shared_patients(read_runs(settings.runs, Path(scratch)))
    pairs, metrics = pairs_of(runs), _metrics(runs[0], settings.metric)
    if len(pairs) > MOST_PAIRS:
        raise UserError(
            f"runs: these make {len(pairs)} pairs, and the limit is {MOST_PAIRS}. Give fewer runs."
        )
    ranking = Glossary(runs[0].tallies.counts).of_one_patient(metrics)
    comparison = Comparison(
        runs, pairs, comparison_table(pairs, metrics), patient_table(pairs, ranking), left_out
    )
    summary, sections = comparison_summary(comparison), comparison_sections(comparison)
    warnings, synthetic = comparison_warnings(comparison), any(run.synthetic for run in runs)

    key = digest([run.settings for run in runs], metrics[0])
    out = Path(settings.out or study_root() / "comparisons" / key[:8])
    names = dict.fromkeys(side.name for pair in pairs for side in pair)
    title = " against ".join(names) if len(names) == 2 else f"Comparison of {listed(names, 4)}"
    with writing_results(out, "compare") as staged:
        write_document(staged, title, synthetic, summary, sections, warnings)
    say(summary + "\nSynthetic data." * synthetic)
    for warning in warnings:
        say(warning, style="yellow")
    say(f"Results  {out} (open report.html)")
    _track(title, comparison, synthetic, out)
    return out


def _metrics(run: ScoredRun, chosen: str | None) -> list[str]:
    """The main one first."""
    known = estimate(run.tallies, run.scorer)
    if chosen and chosen not in known:
        raise UserError(f"metric: these runs have no '{chosen}'. Choose from: {listed(known, 40)}.")
    return list(dict.fromkeys([chosen or main_metric(run.headline, known), *run.headline]))


def _track(name: str, comparison: Comparison, synthetic: bool, out: Path) -> None:
    key, tags = digest_files([out / "comparison.csv"]), {"synthetic": str(synthetic).lower()}
    with Tracker(tracking_root(), EXPERIMENT).run(key, name, tags) as tracked:
        tracked.log_params(
            {"runs": [run.source for run in comparison.runs], "metric": comparison.main["metric"].iloc[0]}
        )
        tracked.log_results(out, Output(out, "compare").files)

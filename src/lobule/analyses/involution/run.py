"""Running `analysis=involution`: measuring lobules, grading them, and relating them to clinical variables."""

from dataclasses import replace

import pandas as pd

from lobule.analyses.agreement.readers import Agreement, agreement_of
from lobule.analyses.characteristics import characteristics_section
from lobule.analyses.findings import Findings
from lobule.analyses.involution import InvolutionSettings
from lobule.analyses.involution.associations import add_associations, van_der_waerden
from lobule.analyses.involution.levels import LEVELS, forest_levels, with_levels
from lobule.analyses.involution.lobules import IDS, measure_lobules, with_demo_files
from lobule.analyses.involution.measures import MEASURE_TITLES, MEASURES
from lobule.analyses.involution.report import correlations_section, gallery_section, measures_against
from lobule.analyses.slides import OpenCohort, open_cohort
from lobule.evaluation import Estimate
from lobule.report.document import Section
from lobule.settings import Consensus
from lobule.settings.training import Sides

DEMO, FOREST = "truth_tdlu", "forest"


def run(settings: InvolutionSettings) -> Findings:
    """Measure every lobule, compare the readers' levels with the forest's, and test the clinical variables."""
    cohort = open_cohort(settings, DEMO)
    settings = with_demo_files(settings, cohort)
    lobules, reads = _measured(cohort, settings)
    measures = [name for name in MEASURES if lobules[name].notna().any()]
    by_patient = lobules.groupby("patient_id")
    scores = van_der_waerden(by_patient[measures].mean())
    findings = Findings(
        title="TDLU involution",
        synthetic=cohort.synthetic,
        summary=f"{len(lobules)} lobules of {len(scores)} patients were measured, "
        f"with a median of {lobules['acini_count'].median():g} acini.",
        metrics={"lobules": Estimate(len(lobules), None, None)},
        patients=by_patient[MEASURES].mean(),
        excluded=cohort.excluded,
        sections=[gallery_section(lobules, cohort, settings)],
        files={"lobules": lobules.drop(columns="outline")},
        titles={
            name: title + (" (µm²)" if name.endswith("_um2") else "")
            for name, title in MEASURE_TITLES.items()
        }
        | {f"score_{name}": f"{MEASURE_TITLES[name]}, as a score" for name in MEASURES},
    )
    agreement = ""
    if reads is not None:
        agreement = _add_levels(
            findings, lobules, reads, _forest(lobules, measures, cohort, settings), measures
        )
    findings.sections.append(correlations_section(scores))
    associations = add_associations(
        findings, findings.patients.dropna(axis="columns", how="all"), cohort, settings
    )
    findings.summary = "\n\n".join(filter(None, [agreement, associations, findings.summary]))
    findings.sections.append(characteristics_section(cohort, scores.index))
    findings.patients.insert(0, "lobules", by_patient.size())
    findings.patients = findings.patients.join(scores.add_prefix("score_")).reset_index()
    return findings


def lobule_table(settings: InvolutionSettings) -> pd.DataFrame:
    """The table lobules.csv alone, without the forest, the statistics or the figures."""
    cohort = open_cohort(settings, DEMO)
    return _measured(cohort, with_demo_files(settings, cohort))[0].drop(columns="outline")


def _measured(cohort: OpenCohort, settings: InvolutionSettings) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    lobules = measure_lobules(cohort, settings)
    return with_levels(lobules, settings.readers, cohort) if settings.readers else (lobules, None)


def _forest(
    lobules: pd.DataFrame, measures: list[str], cohort: OpenCohort, settings: InvolutionSettings
) -> pd.Series:
    training = lobules
    if settings.split == Sides.test:
        others = replace(settings, split=Sides.train)
        training, _ = _measured(open_cohort(others, DEMO), others)
    return forest_levels(lobules, training, measures, cohort.folds(), settings.seed)


def _add_levels(
    findings: Findings, lobules: pd.DataFrame, reads: pd.DataFrame, forest: pd.Series, measures: list[str]
) -> str:
    """Add the levels to `findings`, and return their agreement as a sentence, if two readers give them."""
    levels = lobules[[*IDS, "level"]].assign(**{FOREST: forest})
    findings.files["levels"] = levels
    means = levels.groupby("patient_id")[["level", FOREST]].mean().astype(float)
    findings.patients = findings.patients.join(means.set_axis(["mean_level", "mean_forest_level"], axis=1))
    read = lobules[lobules["level"].notna()]
    counts = read["level"].value_counts().reindex(range(len(LEVELS)), fill_value=0)
    findings.sections.append(
        Section(
            "Levels",
            "Level 0 is no involution and 5 is complete. A dot is a lobule, at its readers' consensus. "
            "The forest learns that consensus from the measures, and never sees the patient whom it grades.",
            tables={"level_counts": counts.rename_axis("level").reset_index(name="lobules")},
            figures={"measures_by_level": measures_against(read, measures, "level", "Consensus level")},
        )
    )
    if not (agreement := _agreement(reads, levels.dropna())):
        return ""
    findings.metrics |= agreement.metrics
    findings.sections.append(agreement.section("Agreement"))
    return agreement.finding("kappa_linear", "lobules' levels of involution")


def _agreement(reads: pd.DataFrame, graded: pd.DataFrame) -> Agreement | None:
    by_forest = graded[IDS].assign(reader=FOREST, label=graded[FOREST].astype("str"))
    everyone = pd.concat([reads[by_forest.columns], by_forest], ignore_index=True)
    if everyone["reader"].nunique() < 2:
        return None
    return agreement_of(everyone, model=FOREST if len(graded) else None, rule=Consensus.mean, order=LEVELS)

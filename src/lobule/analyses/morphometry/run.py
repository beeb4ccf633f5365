"""Running `analysis=morphometry`: nuclear features, their relation to Oncotype DX risk, and a second cohort."""

import numpy as np
import pandas as pd

from lobule.analyses.characteristics import characteristics_section, cohort_columns
from lobule.analyses.findings import Excluded, Findings, require_within
from lobule.analyses.morphometry import Distance, MorphometrySettings
from lobule.analyses.morphometry.clustering import cluster_section
from lobule.analyses.morphometry.contrasts import (
    CONTRASTS,
    FEWEST_IN_CLASS,
    chance_p,
    higher_risk,
    read_risks,
    run_contrast,
)
from lobule.analyses.morphometry.features import FEATURES, CohortFeatures, survey
from lobule.analyses.morphometry.report import (
    TITLES,
    chosen_section,
    clinical_section,
    contrast_section,
    contrast_title,
    feature_maps,
    feature_tests,
    stack_contrasts,
    tests_section,
)
from lobule.analyses.morphometry.second_cohort import add_second_cohort, learnt_signature, open_second
from lobule.analyses.slides import OpenCohort, open_cohort
from lobule.analyses.statistics import estimate_of
from lobule.analyses.statistics.confounding import Batches, confounding_warning
from lobule.analyses.statistics.significance import chance_sentence
from lobule.errors import UserError, listed
from lobule.evaluation import Estimate
from lobule.jobs.running import process_map
from lobule.report.document import Section
from lobule.report.glossary import counted, too_few
from lobule.settings.training import Sides

RANGES = {
    "smallest_um2": (0.1, 1000),
    "largest_um2": (1, 10_000),
    "fewest_nuclei": (1, 1_000_000),
    "link_um": (1, 50),
    "smoothing_um": (0.1, 20),
    "texture_mpp": (0.1, 4),
    "rounds": (2, 10_000),
    "top": (1, 20),
    "components": (2, 50),
}


def run(settings: MorphometrySettings) -> Findings:
    """Compute each patient's features and, if they have scores, test whether the features predict their risk."""
    _check(settings)
    cohort = open_cohort(settings, demo="truth_nuclei")
    known = read_risks(cohort.clinical, settings.score, settings.patients)
    if len(known) and not known.index.isin(list(cohort.inventory.cohort.patients)).any():
        raise UserError(
            f"{settings.patients}: none of its patients with a score ({listed(known.index, 3)}) is in the cohort "
            f"({listed(cohort.inventory.cohort.patients, 3)}). Give them the same ids in both."
        )
    if settings.covariates and not len(known):
        raise UserError(
            "covariates= are tested against the risk groups, and no patient has a score or a risk group."
        )
    columns = cohort_columns(cohort)
    covariates = columns.covariates(settings.covariates)
    second = open_second(cohort, settings) if settings.second_cohort else None
    found = survey(cohort, settings)

    # Sorted, so that the splits don't depend on the order of anyone's rows.
    risks = known.loc[sorted(set(known.index) & set(found.measured.index))].rename_axis("patient_id")
    features, patients = found.features.loc[risks.index], found.features
    if len(known):
        patients = patients.assign(risk=known["risk"].reindex(patients.index))
        unscored = found.measured.index.difference(risks.index)
        cohort.excluded += [
            Excluded(patient, "", "no score: measured, but in no contrast") for patient in unscored
        ]
    findings = Findings(
        "Nuclear morphometry",
        cohort.synthetic,
        f"{len(FEATURES)} features were measured in {counted(len(found.measured), 'patient')}, "
        f"from {found.measured['graph_nuclei'].sum():,.0f} nuclei.",
        {"patients": Estimate(len(found.measured), None, None)},
        patients.reset_index(),
        cohort.excluded,
        titles=TITLES,
    )
    signature = settings.signature or []
    if len(risks):
        signature = _add_risk_study(findings, features, risks, columns.batches(), settings)
        if settings.covariates:
            findings.sections.append(clinical_section(covariates.loc[risks.index], risks["risk"]))
    elif len(known):
        findings.summary += (
            "\n\nNo patient with a score could be measured, so the features are given alone. "
            f"{cohort.reasons_left_out()}"
        )
    elif cohort.clinical is not None:
        findings.summary += (
            "\n\nThe patients' table has no scores or risk groups, so the features are given alone. "
            "They are read from its column `score` or `risk`, or from the one that score=COLUMN names."
        )
    else:
        findings.summary += "\n\nNo patient has a score (patients=FILE), so the features are given alone."
    if second:
        add_second_cohort(findings, second, features[signature], risks["risk"], settings)
    findings.sections.append(characteristics_section(cohort, found.measured.index, risks["risk"]))
    findings.sections.append(_slides_section(cohort, found, risks, settings))
    return findings


def _add_risk_study(
    findings: Findings,
    features: pd.DataFrame,
    risks: pd.DataFrame,
    batches: Batches,
    settings: MorphometrySettings,
) -> list[str]:
    """Add the contrasts, the tests of each feature and the clusters to `findings`, and return the signature."""
    sides = {name: higher_risk(risks["risk"], name) for name in CONTRASTS}
    skipped: dict[str, str] = {}
    for name, labels in sides.items():
        lower, higher = np.bincount(labels, minlength=2)
        if min(lower, higher) < FEWEST_IN_CLASS:
            skipped[name] = f"{higher} against {lower} patients; each side needs {FEWEST_IN_CLASS}"
    strata = pd.Series(batches.strata(risks["risk"]), risks.index)

    protocol = settings.rounds, settings.top, settings.seed
    tried = {
        name: (features.loc[sides[name].index], sides[name].to_numpy())
        for name in sides
        if name not in skipped
    }
    names, chance = list(tried), {}
    results = process_map(
        lambda sample: run_contrast(*sample, *protocol), list(tried.values()), "Classifying"
    )
    contrasts = dict(zip(names, results, strict=True))
    for name, contrast in contrasts.items():
        chance[name] = chance_p(*tried[name], strata[sides[name].index].to_numpy(), *protocol)
        findings.metrics |= {
            f"auc/{name}": contrast.nested,
            f"p_chance/{name}": estimate_of(chance[name]),
            f"auc_optimistic/{name}": estimate_of(contrast.pairs["auc"].max()),
        }
    finding = too_few(len(risks), "whether the nuclei predict their risk")
    if names:
        first, sides_in_words = (
            contrasts[names[0]],
            f"{contrast_title(names[0]).replace('against', 'from')} risk",
        )
        finding = chance_sentence(
            "nuclear morphometry", sides_in_words, first.nested, chance[names[0]], first.sizes
        )
        findings.summary += (
            " That AUC is nested. The best of twelve classifiers, which the paper reports and which is optimistic, "
            f"is {first.pairs['auc'].max():.3f}."
        )
    findings.summary = f"{finding}\n\n{findings.summary}"
    if names and skipped:
        findings.summary += f" The patients are too few for {listed(map(contrast_title, skipped))}."
    remedy = "The AUCs and the features' tests don't allow for that. The tests against chance do."
    findings.warnings += [
        confounding_warning(name, "the risk groups", remedy) for name in batches.confounders(risks["risk"])
    ]

    signature = list(dict.fromkeys(settings.signature or learnt_signature(contrasts, settings.top)))
    findings.sections.append(contrast_section(contrasts, chance, skipped, settings))
    if contrasts:
        findings.sections.append(chosen_section(contrasts, signature, findings.patients))
        findings.files["rounds"] = stack_contrasts(
            {name: each.splits.set_index("split") for name, each in contrasts.items()}
        )
    findings.sections += [
        tests_section(feature_tests(features, risks)),
        cluster_section(features, risks, settings),
    ]
    findings.files["signature"] = pd.DataFrame({"feature": signature})
    return signature


def _slides_section(
    cohort: OpenCohort, found: CohortFeatures, risks: pd.DataFrame, settings: MorphometrySettings
) -> Section:
    fullest = found.slides.sort_values("nuclei").groupby("patient_id")["slide_id"].last()
    shown = {fullest.index[0]: ""}
    if len(risks):
        ends = (risks["score"].idxmin(), risks["score"].idxmax())
        shown = {patient: f", {risks['risk'][patient]} risk" for patient in ends}
    entries = {entry.slide_id: entry for entry in cohort.entries}
    pictures = []
    for patient, risk in shown.items():
        case = cohort.inventory.case(entries[fullest[patient]])
        pictures += feature_maps(case, settings, f"{fullest[patient]}{risk}")
    return Section("What was measured", tables={"slides": found.slides}, pictures=pictures)


def _check(settings: MorphometrySettings) -> None:
    require_within(settings, RANGES)
    if settings.split == Sides.test:
        raise UserError(
            "split=test: this analysis would fit its classifiers on the test patients. Measure everyone with "
            "split=all, or score a trained odx_classifier by `lobule evaluate run=DIR split=test`."
        )
    if settings.distance == Distance.pearson and settings.components < 3:
        raise UserError(
            "distance=pearson needs components=3 or more: two numbers always correlate by +1 or -1, so it would "
            "only ask which component is the larger. Raise components, or use distance=euclidean."
        )
    if unknown := [name for name in settings.signature or [] if name not in FEATURES]:
        raise UserError(
            f"signature: {listed(unknown)} is not a feature. Use names from the header of patients.csv."
        )
    for key, needed in (("outcome", "second_patients"), ("second_patients", "second_cohort")):
        if getattr(settings, key) and not getattr(settings, needed):
            raise UserError(f"{key}= needs {needed}=FILE as well.")

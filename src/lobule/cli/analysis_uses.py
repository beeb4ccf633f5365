"""When each setting of the shipped analyses takes effect. `lobule.cli.uses` explains the notation."""

from lobule.cli.uses import MPP_LACKING, Condition, Uses, needs, never, uses


def needs_or_demo(*keys: str) -> Condition:
    """The demo brings its own tables and further manifests."""
    given = needs(*keys)
    return Condition(lambda settings: given.holds(settings) or not settings.cohort, given.reason)


DRAWN_FOLDS = Condition(lambda s: not s.splits, "`splits` already decides the folds")
OF_TABLES = uses("analysis out")
OF_SLIDES = OF_TABLES | {
    **uses("cohort patients masks unmarked split splits check_copies distinct_ids same_patients"),
    **uses("mpp", MPP_LACKING),
    **uses("patient_column", needs("patients")),
    **uses(
        "classes",
        Condition(
            lambda s: isinstance(s.classes, dict),
            "an analysis has its own classes; rename labels to them as in classes={theirs:ours}",
        ),
    ),
    **uses("folds split_seed", never("this analysis fits nothing on the study's folds")),
}

GROUPED = Condition(lambda s: s.group not in (None, "none"), "it goes with `group`")
DUCTS = Condition(lambda s: s.ducts, "it goes with ducts=true")
ECOLOGY = OF_SLIDES | {
    **uses("group ihc ck5 ducts partition square_um seeds matched maps seed"),
    **uses("order strata covariates resamples", GROUPED),
    **uses(
        "aligned",
        Condition(lambda s: s.ihc or not s.aligned or (s.ducts and not s.cohort), "it goes with `ihc`"),
    ),
    **uses("min_cells min_ducts invasive", DUCTS),
    **uses(
        "spare_lobules",
        DUCTS,
        Condition(lambda s: s.invasive != "drawn", "with invasive=drawn nothing is inferred"),
    ),
}

GRADING = OF_SLIDES | uses("readers predictions order percentile consensus")

INERTIA = OF_SLIDES | {
    **uses("group positive clusters normalise cleanup majority tile_um pixel_um min_area_um2"),
    **uses("folds split_seed", DRAWN_FOLDS),
}

FOREST = Condition(
    lambda s: s.readers or not (s.cohort or s.find or s.regions),
    "it is the forest's, which learns from `readers`",
)
INVOLUTION = OF_SLIDES | {
    **uses("find readers smallest_acinus_um2 large_lumen_um2 widest_acinus_um gap_um"),
    **uses("regions", Condition(lambda s: not s.find, "find=true finds the lobules instead")),
    **uses(
        "fewest_acini", Condition(lambda s: s.find or (s.cohort and not s.regions), "it goes with find=true")
    ),
    **uses("age variables", needs_or_demo("patients")),
    **uses("seed", FOREST),
    **uses("folds split_seed", FOREST, DRAWN_FOLDS),
}

SCORED = needs_or_demo("patients")
MORPHOMETRY = OF_SLIDES | {
    **uses(
        "regions nuclei smallest_um2 largest_um2 fewest_nuclei link_um smoothing_um texture_mpp second_cohort"
    ),
    **uses("rounds top components", SCORED),
    **uses("score", needs_or_demo("patients", "second_patients")),
    **uses("seed distance signature", needs_or_demo("patients", "second_cohort")),
    **uses("patient_column", needs("patients", "second_patients")),
    **uses("second_patients", needs("second_cohort")),
    **uses("outcome", needs("second_patients")),
    **uses("event", needs("outcome")),
}

GROUPS = OF_TABLES | {
    **uses("table value group patient patients paired order strata covariates"),
    **uses("patient_column", needs("patients")),
    **uses("resamples seed", Condition(lambda s: not s.paired, "a paired comparison draws nothing")),
}

ANALYSIS_USES: dict[str, Uses] = {
    "agreement": OF_TABLES | uses("table consensus model order"),
    "ecology": ECOLOGY,
    "grading": GRADING,
    "groups": GROUPS,
    "inertia": INERTIA,
    "involution": INVOLUTION,
    "morphometry": MORPHOMETRY,
}

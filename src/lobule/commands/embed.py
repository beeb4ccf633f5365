"""`lobule embed`: bring a folder of bags up to date, with a manifest that lists them."""

from dataclasses import replace
from pathlib import Path

from lobule.cohort.bags import FORMAT_VERSION
from lobule.cohort.cases import ReadOptions
from lobule.cohort.checks import missing_image_problems, refuse_errors
from lobule.cohort.identifiers import file_stem
from lobule.cohort.inventory import Inventory, image_inventory, share_cache
from lobule.cohort.ledger import cohort_name
from lobule.cohort.manifest import Cohort, manifest_frame, scan_manifest
from lobule.cohort.plausibility import pixel_size_problems
from lobule.commands.inputs import DEMO, ensure_demo
from lobule.console import say, timed_progress
from lobule.data.tiling import Scale
from lobule.errors import UserError, listed
from lobule.files import digest
from lobule.inference.embedding import COMMAND, EmbeddingJob, SlideToEmbed
from lobule.inference.launching import launch, refuse_failures
from lobule.outputs import Output, claim_folder, folder_name
from lobule.settings import EmbedSettings
from lobule.study import study_root
from lobule.tables import write_table

MANIFEST = "cohort.csv"
DEFAULT_ENCODER, DEFAULT_MPP = "dinov2", 0.5
# The demo's ducts are 100 µm across or more, and a small network embeds it in seconds.
DEMO_ENCODER, DEMO_MPP, DEMO_PATCH = "resnet18.a1_in1k", 1.0, 64


def run(settings: EmbedSettings) -> Path:
    """Embed the slides that have no bag yet, and return the manifest. Failures are raised once it is written."""
    if not (settings.cohort or settings.encoder or settings.weights != "hub"):
        scale, patch = settings.scale or DEMO_MPP, settings.patch or DEMO_PATCH
        settings = replace(settings, encoder=DEMO_ENCODER, scale=scale, patch=patch)
    settings = replace(settings, encoder=settings.encoder or DEFAULT_ENCODER)
    cohort, unusable = scan_manifest(settings.cohort or ensure_demo(study_root() / "data" / DEMO))
    refuse_errors(missing_image_problems(cohort))
    if not cohort.entries:
        raise UserError("\n".join(unusable[:20]))
    if settings.out and Path(settings.out, MANIFEST).resolve() == cohort.path.resolve():
        raise UserError(f"out: the bags' manifest would replace {cohort.path}. Choose another folder.")
    cohort = Cohort(cohort.path, tuple(replace(entry, embeddings=None) for entry in cohort.entries))
    inventory = image_inventory(cohort, ReadOptions(settings.mpp, settings.icc), study_root())
    job = EmbeddingJob(settings, inventory.reading, _scale(inventory, settings), settings.device)
    say(f"Encoder  {job.encoder.identity}, on patches of {job.patching}")
    recipe = digest(FORMAT_VERSION, job.encoder.identity, job.patching)
    name = file_stem(f"{cohort_name(cohort.path)}-{job.encoder.identity.split()[0]}-{recipe[:4]}")
    job.out = Path(settings.out or study_root() / "embeddings" / folder_name(name, cohort.path))
    slides = [
        SlideToEmbed(
            entry,
            digest(recipe, facts.inputs, entry.region),
            facts.extent[2] * facts.extent[3],
            None if facts.blank or entry.region else facts.content,
        )
        for entry, facts in inventory.rows()
    ]

    manifest = job.out / MANIFEST
    with claim_folder(job.out, COMMAND):
        listing, due = Output(job.out, COMMAND), job.due(slides)
        listing.refuse_users_files([MANIFEST])
        say(f"Slides   {len(due)} to embed, {len(slides) - len(due)} done earlier")
        with timed_progress("Embedding", sum(slide.pixels for slide in due)) as advance:
            failures = inventory.unreadable | launch(job, job.embed, due, settings.launcher, advance)
        # A pixel size that the user gave stays with the rows, for whatever draws on their slides.
        rows = [
            replace(
                slide.entry,
                embeddings=job.bag_path(slide),
                mpp=inventory.facts[slide.entry.slide_id].mpp if settings.mpp else slide.entry.mpp,
            )
            for slide in slides
            if slide.entry.slide_id not in failures
        ]
        with listing.staging() as staged:
            write_table(staged / MANIFEST, manifest_frame(manifest, rows))
    share_cache(cohort.path, manifest, study_root())
    refuse_failures(failures, unusable, len(cohort.entries), "embedded", manifest)
    say(f"Results  {manifest}{' (synthetic)' if inventory.synthetic else ''}")
    return manifest


def _scale(inventory: Inventory, settings: EmbedSettings) -> Scale:
    """The scale that was asked for. Plain images that state no pixel size are by default taken as they are."""
    rows = inventory.rows()
    if settings.scale == "pixels" or not (settings.scale or any(f.mpp or f.whole_slide for _, f in rows)):
        return Scale(None)
    if lacking := sorted(entry.row for entry, facts in rows if not facts.mpp):
        raise UserError(
            f"{inventory.cohort.path}, row {listed(lacking)}: the images state no pixel size. Give it as mpp=0.25, "
            "or in a column `mpp`. If all images have the same unknown size, say scale=pixels."
        )
    refuse_errors(pixel_size_problems(inventory))
    return Scale(float(settings.scale or DEFAULT_MPP))

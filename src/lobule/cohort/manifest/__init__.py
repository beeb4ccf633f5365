"""The table that lists a cohort: a row per image."""

from lobule.cohort.manifest.entries import Cohort, Entry, is_image_label
from lobule.cohort.manifest.table import manifest_frame, read_manifest, scan_manifest, write_manifest

__all__ = [
    "Cohort",
    "Entry",
    "is_image_label",
    "manifest_frame",
    "read_manifest",
    "scan_manifest",
    "write_manifest",
]

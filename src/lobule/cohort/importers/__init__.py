"""From a folder in a known layout to a manifest."""

from lobule.cohort.importers.importing import Imported, import_cohort, sources

__all__ = ["Imported", "import_cohort", "sources"]

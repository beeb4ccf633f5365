"""A seeded synthetic cohort of H&E-like breast slides that keeps its ground truth."""

from lobule.demo.cohort import generate_cohort
from lobule.demo.manifests import MANIFESTS, ensure_manifest

__all__ = ["MANIFESTS", "ensure_manifest", "generate_cohort"]

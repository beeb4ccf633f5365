"""A seeded synthetic cohort of H&E-like breast slides that keeps its ground truth."""

from lobule.demo.cohort import generate_cohort

__all__ = ["generate_cohort"]

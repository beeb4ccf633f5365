"""Runs in MLflow."""

from lobule.tracking.runs import TrackedRun, Tracker

__all__ = ["TrackedRun", "Tracker"]

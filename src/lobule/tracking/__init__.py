"""Runs in MLflow, which is imported only when a store is opened."""

from lobule.tracking.runs import TrackedRun, Tracker
from lobule.tracking.store import TrackingFailed

__all__ = ["TrackedRun", "Tracker", "TrackingFailed"]

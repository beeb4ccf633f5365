"""Running a list of calls here, in local processes or on Slurm."""

from lobule.jobs.running import run_calls, runs_here
from lobule.jobs.shares import settled

__all__ = ["run_calls", "runs_here", "settled"]

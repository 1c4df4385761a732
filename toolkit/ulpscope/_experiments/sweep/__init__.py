"""Every side against the exact result, over a grid of cases."""

from .executors import cluster, processes
from .job import Job, check_cells
from .result import Sweep, is_saved, read_saved
from .rows import as_frame, side_names, trial_rows
from .running import run_job, sweep

__all__ = [
    "Job",
    "Sweep",
    "as_frame",
    "check_cells",
    "cluster",
    "is_saved",
    "processes",
    "read_saved",
    "run_job",
    "side_names",
    "sweep",
    "trial_rows",
]

"""Every side against the exact result, over a grid of cases."""

from .executors import cluster, processes
from .job import Job, check_cells, grid
from .result import Sweep, is_saved, read_saved
from .rows import as_frame, rows_of, side_names, trial_rows
from .running import fitted_job, run_job, sweep

__all__ = [
    "Job",
    "Sweep",
    "as_frame",
    "check_cells",
    "cluster",
    "fitted_job",
    "grid",
    "is_saved",
    "processes",
    "read_saved",
    "rows_of",
    "run_job",
    "side_names",
    "sweep",
    "trial_rows",
]

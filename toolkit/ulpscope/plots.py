"""Pictures of results. Each draws on `ax` or a new figure, and returns the axes."""

from ._ui.plots.comparison import gap_map, gaps
from ._ui.plots.results import error_against, error_distribution, error_map, tolerance_lines
from ._ui.plots.trace import error_along

__all__ = [
    "error_against",
    "error_along",
    "error_distribution",
    "error_map",
    "gap_map",
    "gaps",
    "tolerance_lines",
]

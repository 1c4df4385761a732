"""Writing files safely, and sweeps on disk."""

from .files import MAX_HEADER, as_path, check_free, check_version, write_file, write_text
from .parts import Journal, is_begun, read_begun
from .table import COLUMNS, MAX_ROWS, Row, SweepFile, as_table, frame_of, sweep_file, typed, write_sweep

__all__ = [
    "COLUMNS",
    "MAX_HEADER",
    "MAX_ROWS",
    "Journal",
    "Row",
    "SweepFile",
    "as_path",
    "as_table",
    "check_free",
    "check_version",
    "frame_of",
    "is_begun",
    "read_begun",
    "sweep_file",
    "typed",
    "write_file",
    "write_sweep",
    "write_text",
]

"""PaddleAPITest's one-line cases: read without `eval`, and run on Paddle against torch and exact."""

from .batch import diagnose_cases
from .grammar import ApiCall, case_lines, parse
from .results import ApiCase, Cases
from .running import DRAWS, run_case

__all__ = ["DRAWS", "ApiCall", "ApiCase", "Cases", "case_lines", "diagnose_cases", "parse", "run_case"]

"""Find out which side of a failing numerical test is wrong, and measure the tolerance it needs.

The names in `__all__` and in `ulpscope.plots` are the public interface.
"""

from ._backends import on
from ._calibrate import calibrate
from ._compare import Comparison, assert_close, compare
from ._errors import UlpscopeError, UlpscopeWarning
from ._explore import explore
from ._references import Reference, exact
from ._sweep import Sweep, load, sweep
from ._tolerance import Tolerance
from ._ulp import ulp_distance
from ._verdict import Verdict, diagnose

__all__ = [
    "Comparison",
    "Reference",
    "Sweep",
    "Tolerance",
    "UlpscopeError",
    "UlpscopeWarning",
    "Verdict",
    "assert_close",
    "calibrate",
    "compare",
    "diagnose",
    "exact",
    "explore",
    "load",
    "on",
    "sweep",
    "ulp_distance",
]

"""Find out which side of a failing numerical test is wrong, and measure the tolerance it needs.

The names in `__all__` and in `ulpscope.plots` are the public interface.

PYTEST_DONT_REWRITE keeps pytest from warning when this package, as a plugin's, was imported before it.
"""

from ._apitest import Cases, diagnose_cases
from ._behaviour import Behaviour, behaviour
from ._builds import live_or_recorded
from ._calibrate import calibrate
from ._compare import Comparison, assert_close, compare
from ._define import define
from ._diagnose import assert_accurate, diagnose
from ._errors import UlpscopeError, UlpscopeWarning
from ._explore import explore, investigate
from ._load import load
from ._logs import Triage, triage
from ._pair import Pair
from ._record import record
from ._recording import Recording
from ._references import Reference, exact
from ._report import report
from ._safe_range import SafeRange, safe_range
from ._search import Search, search
from ._sides import on
from ._sweep import Sweep, sweep
from ._tolerance import Tolerance
from ._trace import Trace, trace
from ._ulp import ulp_distance
from ._verdict import Verdict

__all__ = [
    "Behaviour",
    "Cases",
    "Comparison",
    "Pair",
    "Recording",
    "Reference",
    "SafeRange",
    "Search",
    "Sweep",
    "Tolerance",
    "Trace",
    "Triage",
    "UlpscopeError",
    "UlpscopeWarning",
    "Verdict",
    "assert_accurate",
    "assert_close",
    "behaviour",
    "calibrate",
    "compare",
    "define",
    "diagnose",
    "diagnose_cases",
    "exact",
    "explore",
    "investigate",
    "live_or_recorded",
    "load",
    "on",
    "record",
    "report",
    "safe_range",
    "search",
    "sweep",
    "trace",
    "triage",
    "ulp_distance",
]

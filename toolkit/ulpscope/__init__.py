"""Find out which side of a failing numerical test is wrong, and measure the tolerance it needs.

The names in `__all__` and in `ulpscope.plots` are the public interface.

PYTEST_DONT_REWRITE keeps pytest from warning when this package, as a plugin's, was imported before it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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

# Each module is loaded when one of its names is first used.
_HOMES = {
    "_apitest": "Cases diagnose_cases",
    "_behaviour": "Behaviour behaviour",
    "_builds": "live_or_recorded",
    "_calibrate": "calibrate",
    "_compare": "Comparison assert_close compare",
    "_define": "define",
    "_diagnose": "assert_accurate diagnose",
    "_errors": "UlpscopeError UlpscopeWarning",
    "_explore": "explore investigate",
    "_load": "load",
    "_logs": "Triage triage",
    "_pair": "Pair",
    "_record": "record",
    "_recording": "Recording",
    "_references": "Reference exact",
    "_report": "report",
    "_safe_range": "SafeRange safe_range",
    "_search": "Search search",
    "_sides": "on",
    "_sweep": "Sweep sweep",
    "_tolerance": "Tolerance",
    "_trace": "Trace trace",
    "_ulp": "ulp_distance",
    "_verdict": "Verdict",
}


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "plots":
            return importlib.import_module(".plots", __name__)
        for module, names in _HOMES.items():
            if name in names.split():
                return globals().setdefault(
                    name, getattr(importlib.import_module(f".{module}", __name__), name)
                )
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Find out which side of a failing numerical test is wrong, and measure the tolerance it needs.

The names in `__all__` and in `ulpscope.plots` are the public interface.

PYTEST_DONT_REWRITE keeps pytest from warning when this package, as a plugin's, was imported before it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._common.errors import UlpscopeError, UlpscopeWarning
    from ._compare.compare import assert_close, compare
    from ._compare.comparison import Comparison
    from ._compare.pair import Pair
    from ._compare.ulp import ulp_distance
    from ._experiments.behaviour import Behaviour, behaviour
    from ._experiments.paddleapitest import Cases, diagnose_cases
    from ._experiments.record import record
    from ._experiments.safe_range import SafeRange, safe_range
    from ._experiments.search.search import Search, search
    from ._experiments.sweep import Sweep, sweep
    from ._experiments.tolerance.calibrate import calibrate
    from ._experiments.tolerance.tolerance import Tolerance
    from ._operators.define import define
    from ._readers.logs import Triage, triage
    from ._references.reference import Reference
    from ._references.truth import exact
    from ._sides.builds import live_or_recorded
    from ._sides.recording import Recording
    from ._sides.resolve import on
    from ._trace import Trace, trace
    from ._ui.explore import explore, investigate
    from ._ui.load import load
    from ._ui.report import report
    from ._verdict.diagnose import assert_accurate, diagnose
    from ._verdict.verdict import Verdict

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
    "_common.errors": "UlpscopeError UlpscopeWarning",
    "_compare.compare": "assert_close compare",
    "_compare.comparison": "Comparison",
    "_compare.pair": "Pair",
    "_compare.ulp": "ulp_distance",
    "_experiments.behaviour": "Behaviour behaviour",
    "_experiments.paddleapitest": "Cases diagnose_cases",
    "_experiments.record": "record",
    "_experiments.safe_range": "SafeRange safe_range",
    "_experiments.search.search": "Search search",
    "_experiments.sweep": "Sweep sweep",
    "_experiments.tolerance.calibrate": "calibrate",
    "_experiments.tolerance.tolerance": "Tolerance",
    "_operators.define": "define",
    "_readers.logs": "Triage triage",
    "_references.reference": "Reference",
    "_references.truth": "exact",
    "_sides.builds": "live_or_recorded",
    "_sides.recording": "Recording",
    "_sides.resolve": "on",
    "_trace": "Trace trace",
    "_ui.explore": "explore investigate",
    "_ui.load": "load",
    "_ui.report": "report",
    "_verdict.diagnose": "assert_accurate diagnose",
    "_verdict.verdict": "Verdict",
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

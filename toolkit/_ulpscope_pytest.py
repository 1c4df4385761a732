"""The entry point of `pytest --ulpscope`. PYTEST_DONT_REWRITE

It stands outside the package because pytest imports it on every run, and the package imports NumPy.
"""

from typing import Any


def pytest_addoption(parser: Any) -> None:
    add = parser.getgroup("ulpscope").addoption
    add(
        "--ulpscope",
        action="store_true",
        help="report tolerances that are nearly failing, far too loose or satisfied by zeros",
    )
    add("--ulpscope-json", metavar="FILE", help="turn --ulpscope on, and write the full report here")
    add("--ulpscope-dir", metavar="DIR", help="with --ulpscope, save failing pairs here (default: .ulpscope)")
    add(
        "--ulpscope-tighten",
        metavar="FILE",
        help="turn --ulpscope on, and write a patch for the loose tolerances here",
    )
    add(
        "--ulpscope-pool",
        metavar="REPORT",
        action="append",
        default=[],
        help="make the patch leave room for the gaps in this report of another run; may be repeated",
    )


def pytest_configure(config: Any) -> None:
    if any(map(config.getoption, ("ulpscope", "ulpscope_json", "ulpscope_tighten", "ulpscope_pool"))):
        from ulpscope._ui.pytest.session import Session

        config.pluginmanager.register(Session(config), "ulpscope-session")

"""A pytest plugin that pins the answers given during the tests, so that a change shows which ones it moves.

    make answers                 # compare with benchmarks/answers.json
    make answers PIN=--repin     # accept the present answers

The tests assert what must hold on every machine. A pin also holds details and grades that may depend on the
processor, so a difference is something to read, and fails nothing.
"""

import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

import ulpscope as us

PINS = Path(__file__).with_suffix(".json")


def of_verdict(verdict: Any) -> str:
    grades = f"{verdict.actual.grade}/{verdict.expected.grade}"
    return " ".join(filter(None, [verdict.culprit, verdict.cause, verdict.detail, grades]))


def of_trace(trace: Any) -> str:
    return str(trace).splitlines()[0]


def of_tolerance(tolerance: Any) -> str:
    return f"{tolerance.culprit} rtol={tolerance.rtol} atol={tolerance.atol}"


def of_search(search: Any) -> str:
    """Its tally is left out, as that varies between runs of the suite."""
    return f"found {search.found}"


def counts_of(column: str) -> Callable[[Any], str]:
    def counts(result: Any) -> str:
        if "frame" not in vars(result):
            return "on disk"
        return str(result.frame[column].value_counts().sort_index().to_dict())

    return counts


SUMMARIES = {
    "diagnose": of_verdict,
    "trace": of_trace,
    "calibrate": of_tolerance,
    "search": of_search,
    "sweep": counts_of("grade"),
    "behaviour": counts_of("outcome"),
}
of_this_test: list[str] = []
found: dict[str, list[str]] = {}


def watched(function: Callable[..., Any], summary: Callable[[Any], str]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        of_this_test.append(summary(result))
        return result

    return call


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--repin", action="store_true", help="Accept the present answers.")


def pytest_configure() -> None:
    for name, summary in SUMMARIES.items():
        setattr(us, name, watched(getattr(us, name), summary))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Iterator[None]:
    of_this_test.clear()
    try:
        return (yield)
    finally:
        item.user_properties.append(("answers", (item.name, list(of_this_test))))


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    name, answers = dict(report.user_properties).get("answers", ("", []))
    if answers:
        found[name] = list(answers)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):  # with xdist, only the controller has all answers
        return
    pinned = json.loads(PINS.read_text()) if PINS.exists() else {}
    compared = moved = 0
    for name in sorted(found.keys() & pinned.keys()):
        for before, now in zip(pinned[name], found[name], strict=False):
            compared += 1
            if before != now:
                moved += 1
                terminalreporter.line(f"{name}\n  was: {before}\n  now: {now}")
    terminalreporter.line(f"{moved} of {compared} pinned answers moved")
    if config.option.repin:
        lines = [f"{json.dumps(name)}: {json.dumps(each)}" for name, each in sorted((pinned | found).items())]
        PINS.write_text("{\n" + ",\n".join(lines) + "\n}\n")

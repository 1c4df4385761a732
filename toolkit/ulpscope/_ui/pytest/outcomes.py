"""What became of the tests that can reach each test function: by running, calling or inheriting it."""

import ast
import contextlib
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import CodeType
from typing import Any

import pytest

from .report import Report
from .source import parsed


def _called(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _called(inner)


def _borrowed(collector: Any) -> Iterator[str]:
    """The names under which a class or module may take tests from elsewhere."""
    if isinstance(collector, pytest.Class):
        yield from (base.__name__ for base in collector.cls.__mro__)
        return
    for node in ast.walk(parsed(str(collector.path))):
        match node:
            case ast.ImportFrom(module=str(module), names=[ast.alias(name="*")]):
                yield module.rpartition(".")[2]
            case ast.Attribute(attr=name) | ast.alias(name=name):
                yield name


class Outcomes:
    def __init__(self, report: Report, name: Callable[[CodeType], str]) -> None:
        self._report, self._name = report, name
        self._code: dict[str, CodeType] = {}
        # The classes and modules whose tests are unknown, as they were skipped, broken or not asked for.
        self._unopened: dict[str, Any] = {}

    def add(self, item: Any, outcome: str) -> None:
        # Collectors and doctests have no function.
        with contextlib.suppress(Exception):
            code = self._code[item.nodeid] = inspect.unwrap(item.function).__code__
            self._report.add_outcome(self._name(code), item.nodeid, outcome)

    def add_collected(self, collected: pytest.CollectReport) -> None:
        if collected.passed:
            self._unopened[collected.nodeid] = None
        for node in collected.result:
            if isinstance(node, pytest.Class | pytest.Module):
                self._unopened.setdefault(node.nodeid, node)
            self.add(node, "not run")

    def add_callers(self) -> None:
        """A test that calls a test function, as with super(), counts among that function's tests."""
        tests, functions = self._report.tests, defaultdict(list)
        for function in tests:
            functions[re.split(r"[:.]", function)[-1]].append(function)
        for test, code in self._code.items():
            for name in functions.keys() & set(_called(code)):
                for function in functions[name]:
                    self._report.add_outcome(function, test, tests[self._name(code)][test])

    def add_unopened(self) -> None:
        """So does a class or module that was not collected, if it names the function or a class with it."""
        functions = defaultdict(set)
        for function, tests in self._report.tests.items():
            for place in (function, *tests):
                file, _, names = place.partition("[")[0].partition("::")
                for name in (PurePath(file).stem, *re.split(r"::|\.", names)):
                    functions[name].add(function)
        for collector in filter(None, self._unopened.values()):
            with contextlib.suppress(SyntaxError, ValueError):
                for name in functions.keys() & set(_borrowed(collector)):
                    for function in functions[name]:
                        self._report.add_outcome(function, collector.nodeid, "not run")

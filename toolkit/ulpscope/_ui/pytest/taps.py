"""Observes calls of assert_allclose and assert_close, however and whenever they were imported.

The public functions stay the same objects. Only a helper that each looks up on every call is wrapped.
"""

import contextlib
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy.testing

from ulpscope._compare import compare

from . import calls

_TORCH = "torch.testing._comparison"
# The checker's name and frame, a function that reads the call, and whether the call passed.
Listener = Callable[[str, FrameType, Callable[[], calls.CheckerCall], bool], None]


class Taps:
    def __init__(self, listener: Listener, notes: list[str]) -> None:
        self._listener, self._notes, self._undo = listener, notes, contextlib.ExitStack()
        self._finding = False
        self._torch: Any = None
        self._tap(
            "ulpscope.assert_close",
            lambda: (compare.assert_close, compare.Tally, "add", 2),
            calls.from_ulpscope,
            failures=lambda tally, *_: tally.mismatched + len(tally.problems),
        )
        checker = inspect.unwrap(numpy.testing.assert_allclose)
        helper = checker, sys.modules[checker.__module__], "assert_array_compare", 1
        self._tap("numpy.testing.assert_allclose", lambda: helper, calls.from_numpy)
        if _TORCH in sys.modules:
            self._tap_torch(sys.modules[_TORCH])
        else:
            sys.meta_path.insert(0, self)

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)
        self._undo.close()

    def _compiling(self) -> bool:
        """Inside torch.compile, our own code would be traced, and would warn and break graphs."""
        if self._torch is None:
            return False
        try:
            return bool(
                self._torch.compiler.is_dynamo_compiling()
                or self._torch._C._dynamo.eval_frame.get_eval_frame_callback()
            )
        except AttributeError:
            return False

    def _tap_torch(self, module: Any) -> None:
        self._torch = sys.modules.get("torch")
        for kind in ("TensorLikePair", "NumberPair"):
            self._tap(
                "torch.testing.assert_close",
                lambda kind=kind: (module.assert_close, getattr(module, kind), "compare", 2),
                calls.from_torch,
            )

    def _tap(
        self,
        name: str,
        locate: Callable[..., tuple[Any, Any, str, int]],
        read: Callable[[FrameType, tuple[Any, ...]], calls.CheckerCall],
        failures: Callable[..., int] = lambda *_: 0,
    ) -> None:
        """`locate` gives the checker, the owner and name of its helper, and the frames between the two."""
        try:
            checker, owner, step, depth = locate()
            code, original = inspect.unwrap(checker).__code__, vars(owner)[step]
        except (AttributeError, KeyError):
            self._notes.append(f"this version of {name} cannot be watched")
            return

        @functools.wraps(original)
        def tapped(*arguments: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            if self._compiling():
                return original(*arguments, **options)
            frame = sys._getframe(1)
            for _ in range(depth - 1):
                frame = frame.f_back or frame
            if frame.f_code is not code:
                return original(*arguments, **options)
            before, reader = failures(*arguments), functools.partial(read, frame, arguments)
            try:
                result = original(*arguments, **options)
            except Exception:
                self._listener(name, frame, reader, False)
                raise
            self._listener(name, frame, reader, failures(*arguments) == before)
            return result

        setattr(owner, step, tapped)
        self._undo.callback(setattr, owner, step, original)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """As an import hook, tap torch at the moment when the project imports it."""
        if name != _TORCH or self._finding:
            return None
        self._finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None:
            loader = spec.loader

            def exec_module(module: Any) -> None:
                del loader.exec_module
                loader.exec_module(module)
                self._tap_torch(module)

            loader.exec_module = exec_module
        return spec

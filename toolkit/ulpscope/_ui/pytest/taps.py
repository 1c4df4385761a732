"""Observes calls of the checkers, however and whenever they were imported.

The public functions stay the same objects. Only a helper that each looks up on every call is wrapped.
"""

import contextlib
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

import numpy as np
import numpy.testing

from ulpscope._compare import compare

from . import calls

_TORCH = "torch"
_DEVICES = ("CPU", "CUDA", "MPS", "XPU")
# The checkers that return their answer instead of raising.
PREDICATES = ("numpy.allclose", "torch.allclose")
# The checker's name and frame, a function that reads the call, and whether the call passed.
Listener = Callable[[str, FrameType, Callable[[], calls.CheckerCall], bool], None]
Reader = Callable[[FrameType, tuple[Any, ...]], calls.CheckerCall]
# Each checker's public name and reader, by the module and name of its code.
Checkers = Mapping[tuple[str, str], tuple[str, Reader]]


def _checkers(module: str, public: str, readers: Mapping[str, Reader]) -> dict[Any, tuple[str, Reader]]:
    return {(module, name): (f"{public}.{name}", read) for name, read in readers.items()}


def _home(function: Any) -> str:
    return inspect.unwrap(function).__globals__["__name__"]


class Taps:
    def __init__(self, listener: Listener, notes: list[str]) -> None:
        self._listener, self._notes, self._undo = listener, notes, contextlib.ExitStack()
        self._finding = False
        self._torch: Any = None
        self._wrappers = {self._compiling.__code__}
        own = _checkers(_home(compare.assert_close), "ulpscope", {"assert_close": calls.from_ulpscope})
        self._tap(compare.Tally, "add", 2, own, lambda tally, *_: tally.mismatched + len(tally.problems))
        with self._watching("numpy.testing"):
            readers = {
                "assert_allclose": calls.from_assert_allclose,
                "assert_array_equal": calls.from_array_equal,
                "assert_array_almost_equal": calls.from_almost_equal,
            }
            home = _home(numpy.testing.assert_allclose)
            self._tap(sys.modules[home], "assert_array_compare", 1, _checkers(home, "numpy.testing", readers))
        with self._watching("numpy.allclose"):
            # Its other step, isclose, warns in the name of its caller.
            home = _home(np.allclose)
            self._tap(
                sys.modules[home], "all", 1, _checkers(home, "numpy", {"allclose": calls.from_numpy_allclose})
            )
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

    @contextlib.contextmanager
    def _watching(self, name: str) -> Iterator[None]:
        try:
            yield
        except (AttributeError, KeyError, RuntimeError):
            self._notes.append(f"this version of {name} cannot be watched")

    def _tap_torch(self, torch: Any) -> None:
        self._torch = torch
        with self._watching("torch.testing"):
            module = torch.testing._comparison
            checkers = _checkers(module.__name__, "torch.testing", {"assert_close": calls.from_torch})
            test_case = "torch.testing._internal.common_utils"
            checkers |= _checkers(test_case, "torch.TestCase", {"assertEqual": calls.from_torch})
            for kind in (module.TensorLikePair, module.NumberPair):
                self._tap(kind, "compare", 2, checkers)
        with self._watching("torch.allclose"):
            for code in self._wrappers:
                self._never_compile(code, "DEFAULT")
            self._tap_dispatcher(torch)

    def _never_compile(self, code: CodeType, callees: str) -> None:
        """After a graph break, dynamo compiles each frame that it meets, and a test may count them."""
        dynamo = self._torch._C._dynamo.eval_frame
        actions = dynamo._FrameAction.SKIP, getattr(dynamo._FrameAction, callees)
        dynamo.set_code_exec_strategy(code, dynamo._FrameExecStrategy(*actions))

    def _tap_dispatcher(self, torch: Any) -> None:
        """torch.allclose has no step in Python, and TorchScript, dynamo and subclasses know it by identity.

        So each device gets a kernel for it, which runs torch's own.
        """
        run, generic = torch.ops.aten.allclose.default._op_dk, torch.DispatchKey.CompositeExplicitAutograd

        def kernel(*arguments: Any) -> bool:
            __tracebackhide__ = True
            passed, frame = run(generic, *arguments), sys._getframe()
            while frame.f_back and frame.f_back.f_code.co_name == "__torch_function__":
                frame = frame.f_back
            self._listener("torch.allclose", frame, lambda: calls.from_torch_allclose(*arguments), passed)
            del frame  # or it would keep itself, and the tensors, alive
            return passed

        self._never_compile(kernel.__code__, "SKIP")
        library = torch.library.Library("aten", "IMPL")
        self._undo.callback(library._destroy)
        for device in _DEVICES:
            if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::allclose", device):
                library.impl("allclose", kernel, device)

    def _tap(
        self,
        owner: Any,
        step: str,
        depth: int,
        checkers: Checkers,
        failures: Callable[..., int] = lambda *_: 0,
    ) -> None:
        """Wrap the helper `step` of `owner`, which runs `depth` frames below each of the checkers."""
        original = vars(owner)[step]

        def tapped(*arguments: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            if self._compiling():
                return original(*arguments, **options)
            frame = sys._getframe(1)
            for _ in range(depth - 1):
                frame = frame.f_back or frame
            if not (checker := checkers.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name))):
                return original(*arguments, **options)
            name, read = checker
            before, reader = failures(*arguments), functools.partial(read, frame, arguments)
            try:
                result = original(*arguments, **options)
            except Exception:
                self._listener(name, frame, reader, False)
                raise
            passed = bool(result) if name in PREDICATES else failures(*arguments) == before
            self._listener(name, frame, reader, passed)
            return result

        self._wrappers.add(tapped.__code__)
        setattr(owner, step, functools.wraps(original)(tapped))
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

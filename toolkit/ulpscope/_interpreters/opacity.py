"""Whether a side is a black box, which must never be given another dtype or shape in this process.

One run on the given inputs finds out. It is repeated only for other dtypes or shapes.
"""

import contextlib
import dataclasses
import functools
import re
import sys
from collections.abc import Sequence
from typing import Any

from ulpscope._arrays.blocks import same_bits
from ulpscope._arrays.convert import framework_of
from ulpscope._arrays.formats import is_integer
from ulpscope._common.errors import NoReference
from ulpscope._sides.side import Inputs, Local, Outcome, Side

from .foreign_calls import ForeignCalls

_RUNTIMES = {"onnxruntime": "it runs in ONNX Runtime", "paddlelite": "it runs in Paddle-Lite"}
_JAX_KERNEL = re.compile(r"\b(pure_callback|io_callback|pallas_call|ffi_call)\[")


@dataclasses.dataclass(frozen=True)
class Opacity:
    reason: str = ""
    # Only torch.compile hides it, so its Python source can still be interpreted.
    has_eager_source: bool = False
    # It is torch code, and was seen to run no backward pass.
    is_forward_only: bool = False


def why_opaque(side: Side, inputs: Inputs) -> str:
    """What hides some of the side's operations, as a clause for a message. It is "" if all are seen.

    The side may be run on `inputs`, so they must have dtypes and shapes that the user gave.
    """
    side, inputs = side.underlying(inputs)
    return _opacity(side, inputs).reason if isinstance(side, Local) else "it does not run in this process"


def refuse_black_box(side: Side, inputs: Inputs) -> None:
    """Raise NoReference if interpreting the side would give another dtype to a kernel in this process."""
    inner, given = side.underlying(inputs)
    found = _opacity(inner, given) if isinstance(inner, Local) else Opacity()
    # Only a function that is interpreted here has its compiled code switched off.
    if found.reason and not (found.has_eager_source and isinstance(side, Local)):
        raise NoReference(f"it is a black box ({found.reason})")


def is_forward_only(side: Side, inputs: Inputs) -> bool:
    inner, given = side.underlying(inputs)
    return isinstance(inner, Local) and _opacity(inner, given).is_forward_only


def runs_kernels_directly(side: Local, inputs: Inputs) -> bool:
    """Whether it is a black box for another reason than torch.compile."""
    found = _opacity(side, inputs)
    return bool(found.reason) and not found.has_eager_source


def refers_to_kernel(side: Side, inputs: Inputs) -> bool:
    """For a side that raises on `inputs`: whether it reached, or could go on to, a kernel in this process."""
    if not isinstance(side, Local) or side.source:
        return False
    calls = ForeignCalls(side.function, in_numpy=True, on_paddle=side.backend == "paddle")
    with contextlib.suppress(Exception), side.keeping_state():
        calls.follow(side.call, inputs)
    return bool(calls.reason or calls.uses_torch_compile)


def repeated_trial(side: Side, inputs: Inputs) -> Outcome | None:
    """Once, the result of the side's costly trial run, if following its operations gives the same bits."""
    if type(side) is not Local or side.key not in inputs.trial_runs:
        return None
    _opacity(side, inputs)
    return trial if (trial := inputs.trial_runs.pop(side.key)).is_repeated else None


def _compare_with_trial(side: Local, inputs: Inputs, result: Any) -> None:
    if (trial := inputs.trial_runs.get(side.key)) and (first := trial.outputs):
        again = side.read_all(result, inputs).outputs
        if first.keys() == again.keys() and all(same_bits(x, again[path]) for path, x in first.items()):
            inputs.trial_runs[side.key] = dataclasses.replace(trial, is_repeated=True)


def _opacity(side: Local, inputs: Inputs) -> Opacity:
    if side.backend in _RUNTIMES:
        return Opacity(_RUNTIMES[side.backend])
    if side.source:
        return Opacity()
    # These are kept with the answer, so that their ids stay their own.
    parts = side.function, side.keywords, inputs.options or side.options
    forms = [(type(given), x.dtype, x.shape) for given, x in zip(inputs.given, inputs.arrays, strict=True)]
    key = (*map(id, parts), side.backend, side.device, side.wrt, *forms)
    if key not in side.opacities:
        with side.keeping_state():
            side.opacities[key] = _observe(side, inputs), parts
    return side.opacities[key][0]


def _observe(side: Local, inputs: Inputs) -> Opacity:
    try:
        side = side.prepared(inputs)
        arguments = side.arguments(inputs)
        if side.framework == "jax":
            with contextlib.suppress(Exception):  # it branches on values, or takes them out of JAX
                return _observe_jaxpr(side, arguments)
        return _observe_run(side, inputs, arguments)
    except Exception as error:
        return Opacity(f"it raises {type(error).__name__} when its operations are followed")


def _observe_jaxpr(side: Local, arguments: Sequence[Any]) -> Opacity:
    jax, function = sys.modules["jax"], side.function
    assert function is not None

    def traced(*values: Any, **keywords: Any) -> str:
        return str(jax.make_jaxpr(lambda *x: function(*x, **keywords))(*values))

    found = _JAX_KERNEL.search(dataclasses.replace(side, function=traced, wrt=None).apply(arguments))
    return Opacity(f"it uses JAX's {found[1]}" if found else "")


def _observe_run(side: Local, inputs: Inputs, arguments: list[Any]) -> Opacity:
    owners = set(map(framework_of, arguments))
    calls = ForeignCalls(side.function, not owners & {"torch", "paddle"}, "paddle" in owners)
    apply, escapes = functools.partial(calls.follow, side.apply), None
    with contextlib.ExitStack() as stack:
        if "jax" in sys.modules:
            stack.enter_context(sys.modules["jax"].disable_jit())
        if "torch" in sys.modules:
            from .torch.escapes import Escapes

            result = (escapes := Escapes()).follow(apply, arguments)
        else:
            result = apply(arguments)
    # Compiled code was switched off, so this run does not repeat it.
    if not calls.uses_torch_compile and side.framework != "jax":
        _compare_with_trial(side, inputs, result)
    if reason := calls.reason or (escapes and escapes.reason):
        return Opacity(reason)
    if calls.uses_torch_compile:
        return Opacity("it runs code compiled by torch.compile", has_eager_source=side.framework == "torch")
    if escapes and escapes.makes_blanks and _returns_blanks(side, inputs, result):
        return Opacity("it returns values that no torch operation wrote")
    return Opacity(is_forward_only=escapes is not None and not escapes.differentiates)


def _returns_blanks(side: Local, inputs: Inputs, result: Any) -> bool:
    from .torch.blanks import Marking, still_marked

    plain, arguments = side.read_all(result, inputs).outputs, side.arguments(inputs)
    with Marking():
        again = side.apply(arguments)
    pairs = zip(side.read_all(again, inputs).outputs.values(), plain.values(), strict=False)
    return any(x.size == y.size and not is_integer(x.dtype) and still_marked(x, y).any() for x, y in pairs)

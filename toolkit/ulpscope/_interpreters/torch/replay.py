"""The handler that replays a torch function. It runs as usual, while each storage's shadow holds balls."""

import contextlib
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table

from ulpscope._arrays.convert import to_array
from ulpscope._arrays.formats import Array, as_dtype
from ulpscope._common.errors import NoReference
from ulpscope._interpreters import exact_arithmetic as forms
from ulpscope._interpreters.exact_arithmetic import Budget, Unsettled
from ulpscope._interpreters.generic_forms import as_fraction
from ulpscope._interpreters.traits import Trait
from ulpscope._interpreters.watch import compared
from ulpscope._operators.balls import flint

from .calls import Call, leaves, mapped, tensors
from .exact_forms import FORMS
from .generic_forms import by_class
from .interpreter import Handler, OperationMode
from .shadows import is_dense, is_float, wide_dtype
from .special_forms import SPECIAL

# These arguments say where a result goes, and nothing about its value.
_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "driver", "out"}
# Operations with these tags let values out of torch, as a shape or a Python number.
_LEAKS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_WRITTEN_DIGITS = 6  # A constant with no more digits, such as an eps, was written out and not computed.
_CONSTANT_RTOL = 2.0**-51  # A computed constant has been rounded a few times.


def _stored_values(tensor: Any) -> Array:
    """The values as they lie in the storage, before any pending conjugate or sign."""
    plain = tensor.conj() if tensor.is_conj() else tensor
    return to_array(torch._neg_view(plain) if plain.is_neg() else plain).ravel()


def _resolved(tensor: Any, balls: Array) -> Array:
    balls = forms.apply("conjugate", balls) if tensor.is_conj() else balls
    return forms.exact("negative", balls) if tensor.is_neg() else balls


def _each_tensor(value: Any, change: Callable[[Any], Any]) -> Any:
    return mapped(value, lambda x: change(x) if isinstance(x, torch.Tensor) else x)


def _looks_rounded(number: float) -> bool:
    """Whether it has more digits than float32 holds or anyone writes, as 1/sqrt(2) has and 0.1 has not."""
    is_written = float(f"{number:.{_WRITTEN_DIGITS}g}") == number
    return math.isfinite(number) and math.frexp(number)[0] * 2**24 % 1 != 0 and not is_written


def _recognised(number: float, given: Sequence[float]) -> Array:
    """What a decomposition's constant stands for: a simple multiple of a given or a well-known number."""
    pi, log2 = flint().arb.pi(), flint().arb(2).log()
    known = [pi, log2, pi.log(), pi.sqrt(), (2 * pi).sqrt(), *forms.as_balls([x for x in given if x])]
    for unit in (1, *known, *(1 / x for x in known)):
        ratio = number / float(unit) if float(unit) else math.nan
        if math.isfinite(ratio) and (fraction := as_fraction(ratio, _CONSTANT_RTOL * abs(ratio))) is not None:
            return np.asarray(flint().arb(fraction.numerator) * unit / fraction.denominator, object)
    raise NoReference("a rounded constant is no exact form")


class Replay(Handler):
    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self.budget = budget
        # Inside a decomposition, the floats that the decomposed operation itself was given.
        self._numbers: list[float] | None = None

    def _cells(self, tensor: Any) -> tuple[Array, ...]:
        """The tensor's places in its storage, then that storage's balls, real values and known places."""
        rows, size = self.shadows.of(tensor).rows, tensor.untyped_storage().nbytes() // tensor.element_size()
        if tensor.dtype not in rows or rows[tensor.dtype][0].size < size:
            self.budget.spend(size / 8)
            rows[tensor.dtype] = [np.zeros(size, dtype) for dtype in (object, as_dtype(tensor.dtype), bool)]
        self.budget.spend(tensor.numel() / 2 + 20)
        steps = zip(np.indices(tensor.shape, sparse=True), tensor.stride(), strict=True)
        places = np.ravel(sum(index * stride for index, stride in steps) + tensor.storage_offset())
        return places.astype(int), *rows[tensor.dtype]

    def read(self, tensor: Any) -> Array:
        shadow, now = self.shadows.of(tensor), _stored_values(tensor)
        places, balls, seen, known = self._cells(tensor)
        if shadow.missing:
            raise NoReference(f"{shadow.missing} has no exact form")
        if (new := ~known[places]).any():
            balls[places[new]] = self.budget.constant(now[new], weight=not shadow.made)
            seen[places[new]], known[places] = now[new], True
        if seen[places].tobytes() != now.tobytes():
            raise NoReference("something other than ATen writes to its tensors")
        return _resolved(tensor, balls[places].reshape(tensor.shape))

    def write(self, tensor: Any, values: Any, varies: bool) -> None:
        shadow, (places, balls, seen, known) = self.shadows.of(tensor), self._cells(tensor)
        values = forms.stored(forms.held(values, as_dtype(tensor.dtype)), tensor.is_complex())
        if not varies and self.budget.rng and tensor.is_floating_point() and values.size == places.size > 1:
            values = self.budget.perturbed(values.reshape(tensor.shape), to_array(tensor))
        values = values if values.size == places.size else np.broadcast_to(values, tensor.shape)
        balls[places] = _resolved(tensor, values).ravel()
        seen[places], known[places] = _stored_values(tensor), True
        shadow.made, shadow.varies = True, shadow.varies or varies

    def _take_as_exact(self, tensor: Any) -> None:
        places, _, _, known = self._cells(tensor)
        known[places], self.shadows.of(tensor).made = False, True

    def escape(self, name: str, tensor: Any, exposed: bool) -> Any:
        if self.shadows.of(tensor).varies:
            raise NoReference(f"it takes values out of torch with {name}()")
        return tensor

    def operation(self, call: Call) -> Any:
        title, returns = call.op.rstrip("_"), call.func._schema.returns
        if call.is_seeded and Trait.ATTENTION not in call.traits:
            raise NoReference(f"{title} is random")
        constants = self._constants(call)
        if call.is_view:
            return self._viewed(call)
        if not returns and call.is_mutable:
            raise NoReference(f"{title} has no exact form")
        named = {key: value for key, value in call.named.items() if key not in _PLACEMENT}
        if not (operands := tensors(named)) or Trait.FILLS in call.traits or not returns:
            for tensor in tensors(result := call.run()):
                self._take_as_exact(tensor)
            return result

        varies = any(self.shadows.of(tensor).varies for tensor in operands)
        missing = next(filter(None, (self.shadows.of(tensor).missing for tensor in operands)), "")
        if missing and not _LEAKS.intersection(call.func.tags) and tensors(result := call.run()):
            self._lacks_form(call.results, missing)  # which matters only if they are used
            return result
        balls = _each_tensor(named, self.read) | constants
        before = call.args[0].clone() if call.name.endswith("_") and "self" in balls else None
        result = call.run()
        if not call.is_dense:
            raise NoReference("sparse, nested, quantized and subclassed tensors have no exact form")
        if not (outputs := tensors(result)):
            # A Python number leaves the replay, so it has to be exact already.
            if varies and (call.name != "_local_scalar_dense" or not isinstance(result, int)):
                raise NoReference(f"it takes a number out of torch ({title}), which has no exact form")
            if varies and forms.wholes(balls["self"]).item() != result:
                raise Unsettled
            return result
        if Trait.COSTLY in call.traits:
            self.budget.spend(outputs[0].numel() * max(x.shape[-1] if x.ndim else 0 for x in operands) / 10)
        found = None
        with contextlib.suppress(TypeError, IndexError):
            found = _exact(call, named, balls, result)
        if found is None and call.func.namespace in ("aten", "prims"):
            with contextlib.suppress(TypeError):
                found = by_class(call, named, balls, self.budget)
        if found is None and before is not None:
            self.write(before, balls["self"], varies)
        found = self._decomposed(call, before) if found is None else found
        found = found if isinstance(found, tuple | list) else [found]
        for index, tensor in enumerate(call.results):
            if index < min(len(found), len(outputs)) and found[index] is not None and tensor.numel():
                self.write(tensor, found[index], varies)
            elif varies and tensor.numel():
                self._lacks_form([tensor], title)
            else:
                self._take_as_exact(tensor)
        return result

    def _lacks_form(self, written: list[Any], culprit: str) -> None:
        for tensor in written:
            self.shadows.of(tensor).missing, self.shadows.of(tensor).varies = culprit, True

    def _constants(self, call: Call) -> dict[str, Array]:
        """Inside a decomposition, the exact value of an operand that torch has rounded."""
        if (given := self._numbers) is None:
            return {}
        found = {}
        for key, value in call.named.items():
            for x in leaves(value):
                if isinstance(x, float) and x not in given and _looks_rounded(x):
                    if key != "other":
                        raise NoReference("a rounded constant is no exact form")
                    found[key] = _recognised(x, given)
        return found

    def _viewed(self, call: Call) -> Any:
        source, result = call.args[0], call.run()
        varies = self.shadows.of(source).varies
        if call.name == "lift_fresh":
            self._take_as_exact(result)
        elif call.name == "view_as_real":
            parts = [forms.each(lambda z, i=i: (z.real, z.imag)[i], self.read(source)) for i in (0, 1)]
            self.write(result, np.stack(parts, -1), varies)
        elif call.name == "view_as_complex":
            pairs = self.read(source)
            self.write(result, FORMS["complex"](pairs[..., 0], pairs[..., 1]), varies)
        elif isinstance(result, torch.Tensor) and result.dtype != source.dtype:
            raise NoReference("aten.view reads a tensor's bits, which has no exact form")
        return result

    def _decomposed(self, call: Call, before: Any) -> Any:
        """The result by torch's own definition in simpler operations, if those all have forms.

        For an in-place operation, `before` is what its first argument held.
        """
        func, args = call.func, call.args
        if before is not None:
            packet = getattr(torch.ops.aten, call.name[:-1], None)
            func, args = getattr(packet, func._overloadname, None), (before, *args[1:])
        if func not in decomposition_table or func._schema.is_mutable:
            return None
        numbers = [*leaves(call.named), *(each.default_value for each in func._schema.arguments)]
        outer, self._numbers = self._numbers, [x for x in numbers if isinstance(x, float)]
        try:
            with OperationMode(self):
                parts = tensors(decomposition_table[func](*args, **call.kwargs))
            return [None if self.shadows.of(x).missing else self.read(x) for x in parts]
        except NoReference:
            self.budget.spend(0)  # raises again if the budget was the reason
            return None
        finally:
            self._numbers = outer


def _exact(call: Call, named: dict[str, Any], balls: dict[str, Any], result: Any) -> Any:
    """The results' balls. None, a TypeError or an IndexError if no form takes these arguments."""
    name, is_aten, (first, *rest) = call.name.rstrip("_"), call.func.namespace == "aten", balls
    if name in ("_to_copy", "copy", "convert_element_type"):
        source = "src" if name == "copy" else first
        return forms.cast(balls[source], as_dtype(named[source].dtype), as_dtype(result.dtype))
    if name in ("sum", "cumsum", "prod", "cumprod") and not is_float(result) and is_float(named[first]):
        balls = balls | {first: forms.held(balls[first], as_dtype(result.dtype))}
    if name in ("linalg_pinv", "linalg_lstsq") and named[first].dtype != wide_dtype(named[first].dtype):
        return None  # its form keeps clear of float64's threshold only
    if getattr(result, "dtype", None) == torch.bool and name in forms.BOOLEAN:
        return forms.apply(forms.BOOLEAN[name], *balls.values())
    is_users = name in SPECIAL and name in forms.DEFINED
    if not is_users and (form := FORMS.get(name if is_aten else call.op.rstrip("_"))):
        given = {key: balls[key] for key in rest}
        if "real" in inspect.signature(form).parameters:
            given["real"] = _each_tensor(result, to_array)
        return form(balls[first], **given)
    if (call.is_custom and name not in forms.DEFINED) or not (elementwise := forms.elementwise(name)):
        return None
    dtype = as_dtype(tensors(named)[0].dtype)
    found = elementwise(*(compared(name, x, dtype) for x in balls.values()))
    if not isinstance(result, torch.Tensor):
        return found
    return forms.unless_signs_matter(found, to_array(result), _each_tensor(named, to_array).values())


def call_exact(
    function: Callable[..., Any], arguments: list[Any], arrays: Any, balls: Sequence[Array], budget: Budget
) -> Array:
    replay = Replay(budget)
    for argument, own in zip(arguments, balls, strict=True):
        if isinstance(argument, torch.Tensor):
            replay.write(argument, own, varies=True)
        elif not all(isinstance(x, int | float | complex) for x in leaves(argument)):
            raise NoReference(
                "an input is neither one tensor nor Python numbers; on('torch', fn) converts arrays"
            )
    if not isinstance(output := replay.interpret(function, arguments), torch.Tensor) or not is_dense(output):
        raise NoReference("its result is not a dense tensor")
    return replay.read(output)

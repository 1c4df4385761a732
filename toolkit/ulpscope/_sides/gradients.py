"""A function's backward pass as a side of its own, which is then judged like any function."""

import dataclasses
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.convert import is_array, outputs_of, to_array
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, as_dtype, is_code, is_integer, round_to
from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._arrays.frameworks.base import Framework, adapter_of, no_vjp
from ulpscope._common.errors import UlpscopeError, unknown
from ulpscope._common.result import count

from .detect import detect_framework
from .inputs import Inputs, fresh_options
from .outcome import JOINED
from .side import Local, Side, signature_of
from .source import referenced
from .state import MODULE_LOCK
from .tensors import library


def wants_gradients(inputs: Inputs) -> bool:
    """Whether some input was given as a tensor that requires gradients."""
    return any(adapter.requires_grad(x) for x in inputs.given if (adapter := adapter_of(x)))


def _detected(side: Side, inputs: Inputs) -> tuple[Local, Framework]:
    """Raises if the side cannot be differentiated."""
    side = detect_framework(side, inputs)
    if not isinstance(side, Local):
        why = "it is not a function that runs in this process"
    elif not side.framework:
        why = f"its forward pass fails with {side.run(inputs).reason}"
    elif (adapter := FRAMEWORKS[side.framework]).vjp is no_vjp:
        why = f"it is a {side.framework} function. Use on('torch', fn) if it also takes tensors"
    elif not (side.backend == adapter.name or adapter.runner or any(map(adapter.owns, inputs.given))):
        why = f"it is given NumPy arrays, which autograd does not follow. Give it {side.framework} tensors"
    else:
        return side, adapter
    raise UlpscopeError(f"{side.name} cannot be differentiated: {why}.")


def _modules(value: Any, adapter: Framework, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The modules behind a method, partial, closure or global, each with the name it is found under."""
    if id(value) in seen:
        return
    seen.add(id(value))
    members: dict[str, Any] = {}
    if adapter.is_module(value):
        yield name, value
    elif isinstance(value, types.MethodType):
        members = {name: value.__self__}
    elif isinstance(value, functools.partial):
        members = {name: value.func, **{f"args[{i}]": x for i, x in enumerate(value.args)}, **value.keywords}
    elif isinstance(value, types.FunctionType):
        members = referenced(value)
        members |= {f"defaults[{i}]": default for i, default in enumerate(value.__defaults__ or ())}
        # Following global functions of other files would walk through whole libraries.
        closure = value.__code__.co_freevars
        members = {
            key: member
            for key, member in members.items()
            if key in closure
            or type(member) is not types.FunctionType
            or member.__globals__ is value.__globals__
        }
    for key, member in members.items():
        yield from _modules(member, adapter, key, seen)


def _parameters(function: Any, adapter: Framework, taken: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    """The function's modules, and by name their parameters that require gradients.

    Names start with the module's only if there are several, or if an input in `taken` has the same name.
    """
    modules = list(_modules(function, adapter, "self", set()))
    trained = [
        (name, module) for name, module in modules if any(map(adapter.requires_grad, module.parameters()))
    ]
    found: dict[str, Any] = {}
    for prefix, module in trained:
        for path, parameter in module.named_parameters():
            if adapter.requires_grad(parameter) and all(parameter is not other for other in found.values()):
                name = path.replace("_orig_mod.", "")  # torch.compile's wrapper
                name = f"{prefix}.{name}" if len(trained) > 1 or name in taken else name
                while name in found:
                    name += "_"
                found[name] = parameter
    return [module for _, module in trained], found


def input_names(side: Side, inputs: Inputs) -> list[str]:
    """A name for each array: its keyword, or its name in the function's signature, or its position."""
    if inputs.names:
        return list(inputs.names)
    signature = signature_of(side.function)
    named = (
        [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        if signature
        else []
    )
    return [named[i] if i < len(named) else f"input {i}" for i in range(len(inputs.arrays))]


def _float_inputs(inputs: Inputs, names: Sequence[str]) -> dict[str, int]:
    """Their positions by name. Python's numbers are constants, and so are codes and their scales."""
    codes = [*inputs.quantised, *(i for i, x in enumerate(inputs.arrays) if is_code(x.dtype))]
    entries = enumerate(zip(inputs.given, inputs.arrays, strict=True))
    return {
        names[i]: i
        for i, (given, x) in entries
        if not (is_integer(x.dtype) or i in codes) and (is_array(given) or x.ndim)
    }


def differentiable(side: Side, inputs: Inputs) -> list[str]:
    """The names of the float inputs, and then of the parameters that require gradients."""
    side, adapter = _detected(side, inputs)
    names = input_names(side, inputs)
    if not (found := [*_float_inputs(inputs, names), *_parameters(side.function, adapter, names)[1]]):
        raise UlpscopeError(f"{side.name} has no float input, and no parameter that requires gradients.")
    return found


def _float_outputs(result: Any, adapter: Framework) -> list[Any]:
    tensors = (y for _, y in outputs_of(result) if adapter.owns(y))
    return [y for y in tensors if not is_integer(as_dtype(adapter.dtype_of(y)))]


def cotangents(side: Side, inputs: Inputs, rng: np.random.Generator) -> list[Array]:
    """A standard normal dy for each float output, in its dtype. `inputs.followed_by` appends them."""
    side, adapter = _detected(side, inputs)
    found = []
    with side.keeping_state():
        outputs = _float_outputs(side.call(inputs), adapter)
    for y in outputs:
        dtype, values = as_dtype(adapter.dtype_of(y)), np.asarray(rng.standard_normal(tuple(y.shape)))
        if dtype.kind == "c":
            values = np.asarray(values + 1j * rng.standard_normal(values.shape))
        with ieee():
            found.append(np.asarray(round_to(values, dtype)))
    if not found:
        raise UlpscopeError(f"{side.name} cannot be differentiated: it returns no float tensor.")
    return found


def _as_function(side: Local, count: int, names: Sequence[str], function: Any) -> tuple[Any, list[Any]]:
    """The float outputs as a function of `count` inputs and then some parameters, and those parameters."""
    adapter = FRAMEWORKS[side.framework]
    modules, parameters = _parameters(function, adapter, names[:count])
    chosen = [parameters[name] for name in names[count:]]

    def forward(*leaves: Any) -> list[Any]:
        with adapter.swapped(modules, dict(zip(map(id, chosen), leaves[count:], strict=True))):
            result = function(*leaves[:count], **side.keywords, **fresh_options(side.options))
        return _float_outputs(result, adapter)

    return forward, chosen


def _gradients(side: Local, inputs: Sequence[str], wrt: dict[str, str], function: Any, *values: Any) -> Any:
    """`values` are the inputs and then the dys."""
    count, adapter = len(inputs), FRAMEWORKS[side.framework]
    names = list(dict.fromkeys([*inputs, *wrt.values()]))
    with MODULE_LOCK:
        forward, parameters = _as_function(side, count, names, function)
        leaves, positions = [*values[:count], *parameters], [names.index(own) for own in wrt.values()]
        found = adapter.vjp(forward, leaves, positions, values[count:])
    return {
        name: library(adapter.name).zeros_like(leaves[position]) if gradient is None else gradient
        for name, position, gradient in zip(wrt, positions, found, strict=True)
    }


def _shifted(side: Local, inputs: Sequence[str], name: str, function: Any, *values: Any) -> tuple[Any, ...]:
    """The float outputs, once the last of `values` is added to the input or parameter of that name."""
    count, names = len(inputs), list(dict.fromkeys([*inputs, name]))
    with MODULE_LOCK:
        forward, parameters = _as_function(side, count, names, function)
        leaves = [*values[:count], *parameters]
        leaves[names.index(name)] = leaves[names.index(name)] + values[-1]
        return tuple(forward(*leaves))


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class ShiftedSide(Local):
    """`forward` on the first `count` inputs, after a step in float64. It is only ever run promoted."""

    forward: Local
    count: int

    def underlying(self, inputs: Inputs) -> tuple[Side, Inputs]:
        given, arrays = inputs.given[: self.count], inputs.arrays[: self.count]
        return self.forward, Inputs(given, arrays, inputs.bits, layouts=inputs.layouts[: self.count])


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class BackwardSide(Local):
    """It takes the forward inputs and then the dys, and returns the gradients by name."""

    forward: Local
    inputs: Sequence[str]
    # By a gradient's name, this side's own name for the input or parameter.
    own_names: dict[str, str] = dataclasses.field(hash=False)

    def value_of(self, name: str, inputs: Inputs) -> Array:
        if name in self.inputs:
            return inputs.arrays[self.inputs.index(name)]
        return _values(self.forward, self.inputs)[self.own_names[name]]

    def shifted(self, name: str) -> Side:
        """The forward pass, with its outputs joined. After the dys it takes a step for `name`."""
        wrapper = functools.partial(_shifted, self.forward, self.inputs, self.own_names[name])
        function = FRAMEWORKS[self.framework].around(self.forward.function, wrapper)
        fields: dict[str, Any] = {"backend": self.backend, "device": self.device, "framework": self.framework}
        return ShiftedSide(
            self.name, JOINED, function=function, forward=self.forward, count=len(self.inputs), **fields
        )


def _values(side: Local, inputs: Sequence[str]) -> dict[str, Array]:
    parameters = _parameters(side.function, FRAMEWORKS[side.framework], inputs)[1]
    return {name: to_array(each) for name, each in parameters.items()}


def _unreached(side: Local, adapter: Framework, inputs: Inputs, names: Sequence[str]) -> int:
    """How many tensors the result depends on that require gradients and are not among the parameters."""
    with MODULE_LOCK, side.keeping_state():
        modules, parameters = _parameters(side.function, adapter, names)
        with adapter.swapped(modules, {id(each): each.detach() for each in parameters.values()}):
            leaves = adapter.leaves(
                lambda: _float_outputs(side.call(inputs.replaced(inputs.arrays)), adapter)
            )
    for name, parameter in parameters.items():
        if getattr(parameter, "_backward_hooks", None):
            raise UlpscopeError(
                f"The parameter {name} of {side.name} has a gradient hook, which would not run on the copy "
                "that is differentiated. Remove it, or register it on a tensor inside the forward pass."
            )
        if any(parameter is leaf for leaf in leaves):
            raise UlpscopeError(
                f"{side.name} holds the parameter {name} apart from its module, so its gradient would be "
                "missed. Read it from the module in each call, or pass it as an input."
            )
    return len(leaves)


def backward(side: Side, inputs: Inputs, wrt: Sequence[str], lead: Side) -> Side:
    """The backward pass of `side`. Its gradients have the names of `lead`, so that outputs pair up."""
    if side.is_exact:
        return side
    (side, adapter), (lead, _) = _detected(side, inputs), _detected(lead, inputs)
    names, notes = input_names(lead, inputs), side.notes
    floats, own, named = _float_inputs(inputs, names), _values(side, names), _values(lead, names)
    own_names = {}
    for name in wrt:
        # A parameter under another name is known by its values.
        equal = [other for other, x in own.items() if name in named and np.array_equal(x, named[name])]
        if name not in floats and name not in own and len(equal) != 1:
            raise unknown(f"float input or parameter of {side.name}", name, [*floats, *own])
        own_names[name] = name if name in floats or name in own else equal[0]
    if missed := _unreached(side, adapter, inputs, names) + max(len(own) - len(named), 0):
        notes += (f"gradients are not judged for {count(missed, 'other trainable tensor')} that it uses",)
    function = adapter.around(side.function, functools.partial(_gradients, side, names, own_names))
    fields: dict[str, Any] = {
        "backend": side.backend,
        "device": side.device,
        "title": side.title,
        "framework": side.framework,
    }
    return BackwardSide(
        side.name, function=function, notes=notes, forward=side, inputs=names, own_names=own_names, **fields
    )

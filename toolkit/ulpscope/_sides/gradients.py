"""A function's backward pass as a side of its own, which is then judged like any function."""

import dataclasses
import functools
import threading
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.convert import is_array, outputs_of
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, as_dtype, is_integer, round_to
from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._arrays.frameworks.base import Framework, adapter_of, no_vjp
from ulpscope._common.errors import UlpscopeError, unknown
from ulpscope._common.result import count

from .detect import detect_framework
from .inputs import Inputs, fresh_options
from .side import Local, Side, signature_of
from .source import referenced
from .tensors import library

# While a module's parameters are swapped for copies, no other thread may swap them.
_SWAPPING = threading.RLock()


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
    """Their positions by name. Python's numbers are constants."""
    entries = enumerate(zip(inputs.given, inputs.arrays, strict=True))
    return {
        names[i]: i for i, (given, x) in entries if not is_integer(x.dtype) and (is_array(given) or x.ndim)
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
    for y in _float_outputs(side.call(inputs), adapter):
        dtype, values = as_dtype(adapter.dtype_of(y)), np.asarray(rng.standard_normal(tuple(y.shape)))
        if dtype.kind == "c":
            values = np.asarray(values + 1j * rng.standard_normal(values.shape))
        with ieee():
            found.append(np.asarray(round_to(values, dtype)))
    if not found:
        raise UlpscopeError(f"{side.name} cannot be differentiated: it returns no float tensor.")
    return found


def _gradients(side: Local, names: list[str], wrt: list[str], function: Any, *values: Any) -> dict[str, Any]:
    """`values` are one input for each of `names`, and then the dys."""
    adapter, inputs, dys = FRAMEWORKS[side.framework], values[: len(names)], values[len(names) :]

    def forward(*leaves: Any) -> list[Any]:
        with adapter.swapped(modules, dict(zip(map(id, wanted.values()), leaves[len(names) :], strict=True))):
            result = function(*leaves[: len(names)], **side.keywords, **fresh_options(side.options))
        if len(outputs := _float_outputs(result, adapter)) != len(dys):
            raise ValueError(
                f"it has {count(len(outputs), 'float output')}, but {len(dys)} dy follow the inputs"
            )
        return outputs

    with _SWAPPING:
        modules, parameters = _parameters(function, adapter, names)
        wanted = {name: parameters[name] for name in wrt if name not in names}
        leaves, positions = [*inputs, *wanted.values()], [[*names, *wanted].index(name) for name in wrt]
        found = adapter.vjp(forward, leaves, positions, dys)
    return {
        name: library(adapter.name).zeros_like(leaves[position]) if gradient is None else gradient
        for name, position, gradient in zip(wrt, positions, found, strict=True)
    }


def _unreached(side: Local, adapter: Framework, inputs: Inputs, names: Sequence[str]) -> int:
    """How many tensors the result depends on that require gradients and are not among the parameters."""
    with _SWAPPING:
        modules, parameters = _parameters(side.function, adapter, names)
        with adapter.swapped(modules, {id(each): each.detach() for each in parameters.values()}):
            leaves = adapter.leaves(
                lambda: _float_outputs(side.call(inputs.replaced(inputs.arrays)), adapter)
            )
    for name, parameter in parameters.items():
        if any(parameter is leaf for leaf in leaves):
            raise UlpscopeError(
                f"{side.name} holds the parameter {name} apart from its module, so its gradient would be "
                "missed. Read it from the module in each call, or pass it as an input."
            )
    return len(leaves)


def backward(side: Side, inputs: Inputs, wrt: Sequence[str], names: Sequence[str] | None = None) -> Side:
    """A side that takes the arrays of `inputs` and then the dys, and returns {name: gradient} for `wrt`.

    Give both sides the `input_names` of one as `names`, so that their outputs pair up. "exact" is kept.
    """
    if side.is_exact:
        return side
    side, adapter = _detected(side, inputs)
    names = list(names or input_names(side, inputs))
    known = [*_float_inputs(inputs, names), *_parameters(side.function, adapter, names)[1]]
    for name in wrt:
        if name not in known:
            raise unknown(f"float input or parameter of {side.name}", name, known)
    notes = side.notes
    if unreached := _unreached(side, adapter, inputs, names):
        notes += (
            f"gradients are not judged for {count(unreached, 'trainable tensor')} that it uses beside its "
            "inputs and its modules' parameters",
        )
    function = adapter.around(side.function, functools.partial(_gradients, side, names, list(wrt)))
    return dataclasses.replace(side, function=function, notes=notes, keywords={}, names=(), options={})

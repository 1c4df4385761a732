"""Finds an operator by its name."""

import importlib
import pkgutil
from collections.abc import Sequence
from typing import Any

from ulpscope._common.errors import UlpscopeError, unknown

from . import catalogue
from .operator import Operator

# Every module of this package may declare `OPERATORS`.
FAMILIES: dict[str, Sequence[Operator]] = {
    module.name: getattr(importlib.import_module(f"{catalogue.__name__}.{module.name}"), "OPERATORS", ())
    for module in pkgutil.iter_modules(catalogue.__path__)
}
CATALOGUE: dict[str, Operator] = dict(sorted((op.name, op) for ops in FAMILIES.values() for op in ops))
# The exact forms that users supplied, which a replay finds by name.
DEFINED: dict[str, Operator] = {}
_GRADIENTS = {
    variant.gradient_name(name): (op, name)
    for op in CATALOGUE.values()
    for variant in (op, *op.variants)
    for name in variant.gradients
}


def find(op: Any, params: dict[str, Any] | None = None) -> Operator:
    """The operator of that name, with `params` set. The parameter `grad` turns it into its gradient."""
    params = dict(params or {})
    grad = params.pop("grad", None)
    if isinstance(op, Operator):
        grad = op.inputs[op.wrt] if op.wrt is not None and grad is None else grad
        op = op.forward or op
    elif isinstance(op, str) and op in _GRADIENTS:
        op, named = _GRADIENTS[op]
        grad = named if grad is None or grad is True else grad
    elif isinstance(op, str) and (op in DEFINED or op in CATALOGUE):
        op = DEFINED.get(op) or CATALOGUE[op]
    else:
        raise unknown("operator", op, CATALOGUE)
    op = op.bind(params)
    return op if grad is None or grad is False else _gradient(op, op.inputs[0] if grad is True else grad)


def _gradient(op: Operator, name: Any) -> Operator:
    """The gradient of the first variant that has this input. `taking` can still choose another."""
    if op.result:
        raise UlpscopeError(f"{op.name} has no gradient: its result is an integer or a truth value.")
    family = (op, *op.variants)
    for variant in family:
        if isinstance(name, str) and name in variant.gradients:
            return (op if variant is op else op.variant(variant, family)).gradient(name)
    names = ", ".join(dict.fromkeys(each for variant in family for each in variant.gradients))
    if isinstance(name, str) and name in op.inputs:
        raise UlpscopeError(
            f"{op.name} has no gradient for {name}: Arb has no such derivative. It has one for {names}."
        )
    raise UlpscopeError(f"grad is True or an input of {op.name} ({names}), not {name!r:.40}.")


def changed_params(op: Operator) -> dict[str, Any]:
    """The parameters that differ from their defaults."""
    defaults = find((op.forward or op).name).params
    return {name: value for name, value in op.params.items() if repr(value) != repr(defaults[name])}

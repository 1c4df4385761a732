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
_GRADIENTS = {op.gradient(name).name: (op, name) for op in CATALOGUE.values() for name in op.gradients}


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
    if grad is None or grad is False:
        return op
    if not op.gradients:
        why = "its result is an integer or a truth value"
        if not op.result:
            why = "none is declared. Give functions that return the gradient as sides, without op="
        raise UlpscopeError(f"{op.name} has no gradient: {why}.")
    if grad is not True and not (isinstance(grad, str) and grad in op.gradients):
        raise UlpscopeError(
            f"grad is True or an input of {op.name} ({', '.join(op.gradients)}), not {grad!r:.40}."
        )
    return op.gradient(op.inputs[0] if grad is True else grad)


def changed_params(op: Operator) -> dict[str, Any]:
    """The parameters that differ from their defaults."""
    defaults = find((op.forward or op).name).params
    return {name: value for name, value in op.params.items() if repr(value) != repr(defaults[name])}

"""The one reader of op= and of the keywords that go with it."""

from collections.abc import Mapping
from typing import Any

from ulpscope._arrays.quantisation.precisions import Precision, as_precision
from ulpscope._common.errors import UlpscopeError
from ulpscope._operators.lookup import find
from ulpscope._sides.draws import Example
from ulpscope._sides.resolve import resolve

from .function_spec import FunctionSpec
from .gradient_spec import GradientSpec
from .operator_spec import AllGradients, OperatorSpec
from .trial import Spec


def take_precision(op: Any, params: dict[str, Any]) -> Precision | None:
    """Takes `precision` out of `params`, unless a user's operator has a parameter of that name."""
    if "precision" not in params or (op is not None and not callable(op) and "precision" in find(op).params):
        return None
    return as_precision(params.pop("precision"))


def as_spec(op: Any, params: Mapping[str, Any], inputs: Any = None, dtype: Any = None) -> Spec:
    """`op` is an operator or its name, a function or module that serves as the definition, or None.

    `inputs` is an example or a draw function, and `dtype` says how to read its raw bits.
    """
    params, example = dict(params), None if inputs is None else Example(inputs, dtype)
    shared: dict[str, Any] = {"example": example, "precision": take_precision(op, params)}
    if op is not None and not callable(op):
        if isinstance(grad := params.get("grad"), str) and grad == "all":
            return AllGradients(find(op, params | {"grad": True}), **shared)
        return OperatorSpec(find(op, params), **shared)
    grad = params.pop("grad", None)
    if params:
        raise UlpscopeError(
            f"Unknown argument {next(iter(params))!r}. Keywords need op= to name an operator of the "
            "catalogue. Bind your own function's with functools.partial.",
            shell="--param needs --op to name an operator of the catalogue.",
        )
    definition = None if op is None else resolve(op, None)
    if grad is None or grad is False:
        return FunctionSpec(definition, **shared)
    if grad is not True and not isinstance(grad, str):
        raise UlpscopeError(f"grad is True, or the name of an input or a parameter, not {grad!r:.40}.")
    return GradientSpec(definition, () if grad in (True, "all") else (grad,), **shared)

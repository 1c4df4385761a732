"""Operators with an exact form of the user's own."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._common.errors import UlpscopeError

from .balls import balls_of, flint, mapped
from .lookup import CATALOGUE, DEFINED
from .operator import Operator, Shape
from .tape import is_complex, is_traced

RESERVED = {name for name, op in CATALOGUE.items() if not op.definable}


def define(name: str, exact: Callable[..., Any], *, elementwise: bool = False) -> Any:
    """An operator for `op=`, from a function that computes it on python-flint's Arb balls.

    `exact` gets NumPy object arrays of balls, or single balls if `elementwise`. Its arguments with defaults
    are the operator's parameters. A replay also uses it for an ATen operation or a ufunc called `name`.
    `grad=` differentiates `exact`, if it keeps to arithmetic and the usual methods of single balls.
    """
    if not isinstance(name, str) or not name.isidentifier() or name in RESERVED:
        raise UlpscopeError(
            f"An operator's name is an identifier that the catalogue does not have, not {name!r:.60}."
        )
    try:
        arguments = inspect.signature(exact).parameters.values()
    except (TypeError, ValueError):
        raise UlpscopeError(
            "exact must be a Python function of Arb balls, such as lambda x: x.zeta()."
        ) from None
    inputs = tuple(each.name for each in arguments if each.default is each.empty)
    if not inputs or any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in arguments):
        raise UlpscopeError("exact must name each of its inputs, as in lambda x, y: ...")

    def form(*balls: Array, **params: Any) -> Array:
        traced = any(map(is_traced, balls))
        if not traced and any(is_complex(z) for x in balls for z in x.flat[:1]):
            # A real ball's methods take no complex argument.
            balls = tuple(mapped(flint().acb, x) for x in balls)
        try:
            if elementwise:
                found = np.frompyfunc(lambda *items: exact(*items, **params), len(balls), 1)(*balls)
            else:
                found = exact(*balls, **params)
        except Exception as error:
            if traced:
                raise UlpscopeError(
                    f"{name} has no gradient, since its exact form cannot be differentiated: {error}. "
                    "Use arithmetic and the methods of single balls, or define the gradient as an operator."
                ) from error
            needs_single = isinstance(error, AttributeError) and not elementwise
            hint = "; to get single balls, pass elementwise=True" if needs_single else ""
            raise UlpscopeError(
                f"The exact form of {name} raised {type(error).__name__}: {error}{hint}"
            ) from error
        result = np.asarray(found, object)
        if any(x is None or isinstance(x, str) for x in result.flat):
            raise UlpscopeError(f"The exact form of {name} gives no number. Does it return its result?")
        if any(isinstance(x, float | complex) and np.isfinite(x) and x != 0 for x in result.flat):
            raise UlpscopeError(
                f"The exact form of {name} gives floats, which are rounded. Keep to Arb's methods."
            )
        return result

    shapes: dict[str, Shape] = {}

    def domain(*arrays: Array, **params: Any) -> Shape:
        if elementwise:
            return np.broadcast_shapes(*(x.shape for x in arrays))
        if (key := repr(([x.shape for x in arrays], params))) not in shapes:
            rng = np.random.default_rng(0)
            shapes[key] = form(*balls_of([np.asarray(rng.random(x.shape)) for x in arrays]), **params).shape
        return shapes[key]

    params = {each.name: each.default for each in arguments if each.default is not each.empty}
    DEFINED[name] = Operator(name, form, {}, domain, inputs, params, axes=",".join(["..."] * len(inputs)))
    return DEFINED[name]

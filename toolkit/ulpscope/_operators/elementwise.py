"""Builds an elementwise operator from its formula for one finite ball.

An element is a ball, or a Python number for what Arb cannot hold: a NaN, an infinity or a negative zero.
A ball that is not a number stands for "unknown", and so never gives the Python NaN.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array

from .balls import flint
from .operator import Operator, Shape
from .tape import Traced, ball, is_complex

Form = Callable[..., Any]
# (low, high, a number between them), for each interval on which every function has the same special values.
_INTERVALS = ((-math.inf, -1, -2.5), (-1, 0, -0.5), (0, 1, 0.5), (1, math.inf, 2.5))
# A form may lose this many bits of the working precision, which is far above any format's.
_SPARE_BITS = 24
# Enough for cancellation across float64's whole range.
_MOST_BITS = 2400


def is_minus_zero(x: Any) -> bool:
    return isinstance(x, float) and x == 0 and math.copysign(1, x) < 0


def refined(form: Form) -> Form:
    """For a form that cancels: give exact inputs more bits, until the result has the working precision."""

    def with_more_bits(*balls: Any, **params: Any) -> Any:
        context, y = flint().ctx, form(*balls, **params)
        bits = context.prec
        try:
            while y.is_finite() and y.rel_accuracy_bits() < bits - _SPARE_BITS and context.prec < _MOST_BITS:
                if not all(x.is_exact() for x in balls):
                    break
                context.prec *= 2
                y = form(*balls, **params)
        finally:
            context.prec = bits
        return y

    return with_more_bits


def _representatives(x: Any) -> list[float]:
    """A few floats that cover every special case, such as a pole, that some number in `x` falls under."""
    if isinstance(x, int | float):
        return [x] if isinstance(x, float) else _representatives(ball(x))
    if x.is_exact() and x == (value := float(x)):
        return [value]
    if not x.is_finite():
        return [math.nan, math.inf, -math.inf, *_representatives(flint().arb(0, 4))]
    inside = [value for low, high, value in _INTERVALS if not (x <= low or x >= high)]
    if x.contains_integer():
        inside += [n * value / 2.5 for value in inside if abs(value) > 1 for n in (2, 3)]
        inside += [float(n) for n in (-1, 0, 1) if x.contains(n)]
    return inside


def _rule(ieee: Form, items: tuple[Any, ...], params: Mapping[str, Any]) -> Any:
    """What a pole or an infinity makes of the result, if that is the same for all numbers in the balls."""
    points = np.array(list(itertools.product(*map(_representatives, items))))
    values = np.asarray(ieee(*points.T, **params), float).tolist()
    if all(map(math.isnan, values)) or (len(set(values)) == 1 and math.isinf(values[0])):
        return values[0]
    return ball(values[0]) if len(set(values)) == 1 and values[0].is_integer() else None


def _exact(form: Form, on_complex: Form | None, ieee: Form, edge: Form | None, cut: str) -> Form:
    def element(*items: Any, **params: Any) -> Any:
        if type(items[0]) is Traced:
            return traced_element(items, params)
        if any(map(is_complex, items)):
            return complex_element(items, list(map(flint().acb, items)), params)
        balls = list(map(flint().arb, items))
        finite = all(x.is_finite() for x in balls)
        if finite and (y := form(*items if cut == "zeros" else balls, **params)).is_finite():
            return y
        if (not finite or (edge and edge(*balls))) and (y := _rule(ieee, items, params)) is not None:
            return y
        if finite or any(x.is_nan() or not (x.is_finite() or x.is_exact()) for x in balls):
            return ball(math.nan)
        y = form(*items if cut == "zeros" else balls, **params)
        return y if y.is_finite() else ball(math.nan)

    def complex_element(items: tuple[Any, ...], balls: list[Any], params: Mapping[str, Any]) -> Any:
        if on_complex is None or not all(z.is_finite() for z in balls):
            return ball(math.nan) if cut == "zeros" else flint().acb(math.nan, math.nan)
        if cut in ("real", "imag") and is_minus_zero(items[0].imag if cut == "real" else items[0].real):
            others = (z.conjugate(exact=True) for z in balls[1:])
            mirrored = on_complex(balls[0], *others, **params).conjugate(exact=True)
            return mirrored if cut == "real" else -mirrored
        return on_complex(*items if cut == "zeros" else balls, **params)

    def traced_element(items: tuple[Any, ...], params: Mapping[str, Any]) -> Any:
        """Unknown at infinities, and where the sign of a zero, which balls lack, could pick the branch."""
        values = [x.value for x in items]
        if any(map(is_complex, values)):
            chosen, signed = on_complex, [values[0].real, values[0].imag] if cut else []
        else:
            chosen, signed = form, values if cut == "zeros" else []
        if chosen is None or not all(z.is_finite() for z in values) or any(z.is_zero() for z in signed):
            return ball(math.nan)
        return chosen(*items, **params)

    def exact(*arrays: Any, **params: Any) -> Array:
        real, bound = flint().arb, functools.partial(form, **params) if params else form

        # Finite real balls are nearly all the work, so they skip the rules.
        def one(x: Any) -> Any:
            if type(x) is real and x.is_finite() and (y := bound(x)).is_finite():
                return y
            return element(x, **params)

        def two(a: Any, b: Any) -> Any:
            if type(a) is type(b) is real and a.is_finite() and b.is_finite():
                return y if (y := bound(a, b)).is_finite() else element(a, b, **params)
            return element(a, b, **params)

        with np.errstate(all="ignore"):
            each = np.frompyfunc(one if len(arrays) == 1 else two, len(arrays), 1)
            return np.asarray(each(*(np.asarray(x, object) for x in arrays)), object)

    return exact


def _broadcast(*inputs: Array, **params: Any) -> Shape:
    return np.broadcast_shapes(*(x.shape for x in inputs))


def scipy_special(name: str) -> Form:
    def call(*inputs: Array) -> Array:
        import scipy.special

        return getattr(scipy.special, name)(*inputs)

    return call


def limits(ieee: Form, below: float, above: float) -> Form:
    """`ieee` with the limits at the infinities of its last input, where a formula or a library gives NaN."""
    return lambda *inputs, **params: np.where(
        inputs[-1] == -np.inf, below, np.where(inputs[-1] == np.inf, above, ieee(*inputs, **params))
    )


def elementwise(
    name: str,
    form: Form,
    ieee: Form,
    spellings: Mapping[str, Any],
    aliases: str,
    *,
    on_complex: Form | bool = False,
    edge: Form | None = None,
    cut: str = "",
    **fields: Any,
) -> Operator:
    """Declare an operator from its `form` on finite real balls, and `ieee`, the same on float64 arrays.

    `ieee` gives the result at infinities and where `edge` proves balls to be at a pole or outside the domain.
    `on_complex` is the form on complex balls, or True for `form` itself. On a branch cut it gives the side
    of +0, and `cut` names the axis, "real" or "imag"; with "zeros", the forms get negative zeros themselves.
    A spelling may be just a function's name.
    """
    fields = {"inputs": ("x",), "domain": _broadcast, "orders": [ieee], **fields}
    inputs = fields["inputs"]
    complex_form = form if on_complex is True else on_complex or None

    def spelled(backend: str, text: Any) -> Any:
        if callable(text) or "(" in text:
            return text
        return f"{'out = ' if backend == 'onnxruntime' else f'{backend}.'}{text}({', '.join(inputs)})"

    return Operator(
        name,
        exact=_exact(form, complex_form, ieee, edge, cut),
        spellings={backend: spelled(backend, text) for backend, text in spellings.items() if text},
        special=ieee,
        aliases=tuple(aliases.split()),
        complex_inputs=complex_form is not None,
        elementwise=True,
        axes=",".join(["..."] * len(inputs)),
        **fields,
    )


def like_numpy(name: str, form: Form, ufunc: Any, onnx: str = "", more: str = "", **fields: Any) -> Operator:
    """NumPy and JAX name it as `ufunc` does, and torch and Paddle as `name`, unless `fields` differ."""
    usual = {"numpy": ufunc.__name__, "scipy": "", "torch": name, "paddle": name}
    usual |= {"jax": f"numpy.{ufunc.__name__}", "onnxruntime": onnx}
    spellings = {backend: fields.pop(backend, text) for backend, text in usual.items()}
    aliases = " ".join(dict.fromkeys([name, ufunc.__name__, *more.split()]))
    if getattr(ufunc, "nin", 1) == 2:
        fields.setdefault("inputs", ("x", "y"))
    return elementwise(name, form, fields.pop("ieee", ufunc), spellings, aliases, **fields)

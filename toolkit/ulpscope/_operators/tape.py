"""Reverse-mode differentiation of code that computes on Arb balls.

A `Traced` stands in for a ball and records each operation on a tape. The backward pass multiplies balls too,
so it encloses the true derivative. At a kink or a tie it gives NaN, which means "unknown".
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._common.errors import UlpscopeError

from .balls import flint, mapped, pi

Function = Callable[..., Any]


def value_of(z: Any) -> Any:
    return z.value if type(z) is Traced else z


def is_complex(z: Any) -> bool:
    return isinstance(value_of(z), flint().acb | complex)


def is_traced(x: Array) -> bool:
    return x.dtype == object and Traced in set(map(type, x.flat))


def ball(z: Any) -> Any:
    """A Python number as a ball. Balls, traced or not, stay as they are."""
    return z if isinstance(z, Traced | flint().acb) else flint().arb(z)


def differentiable(function: Function, *slopes: Function) -> Function:
    """A function of single balls, with a derivative per argument in terms of the result and the arguments.

    Where libraries add up terms that may cancel, the derivative is a tuple of those terms.
    """

    def recorded(*args: Any, **options: Any) -> Any:
        result = function(*map(value_of, args), **options)
        for arg in args:
            if type(arg) is Traced:
                return Traced(result, arg.tape, (slopes, args, options))
        return result

    return recorded


def _arithmetic(function: Function, *slopes: Function) -> tuple[Function, Function]:
    """The methods for `traced op other` and `other op traced`. An array applies them to each element."""
    recorded = differentiable(function, *slopes)
    return (
        lambda a, b: NotImplemented if isinstance(b, np.ndarray) else recorded(a, b),
        lambda b, a: recorded(a, b),
    )


def _comparison(holds: Function) -> Function:
    def compare(a: "Traced", b: Any) -> bool:
        if not (a.value < value_of(b) or a.value > value_of(b)):
            # The code branches exactly here, so the slope of one branch proves nothing.
            for side in filter(lambda z: type(z) is Traced, (a, b)):
                side.adjoint = math.nan
        return bool(holds(a.value, value_of(b)))

    return compare


def _unknown(*args: Any, **options: Any) -> float:
    return math.nan


def _step(a: Any, b: Any) -> float:
    return 1 if a > b else 0 if a < b else math.nan


def _bessel_i(y: Any, x: Any, v: Any, scaled: bool = False) -> tuple[Any, ...]:
    return x.bessel_i(v - 1, scaled) / 2, x.bessel_i(v + 1, scaled) / 2, -y if scaled else 0


# The derivatives of Arb's methods, from the result y and the argument x.
_SLOPES: dict[str, Function] = {
    "exp": lambda y, x: y,
    "expm1": lambda y, x: (y, 1),
    "log": lambda y, x: 1 / x,
    "log1p": lambda y, x: 1 / (1 + x),
    "log_base": lambda y, x, base: 1 / (x * ball(base).log()),
    "sqrt": lambda y, x: 1 / (2 * y),
    "rsqrt": lambda y, x: -y / (2 * x),
    "root": lambda y, x, n: y / (n * x),
    "sin": lambda y, x: x.cos(),
    "cos": lambda y, x: -x.sin(),
    "tan": lambda y, x: (1, y * y),
    "sin_pi": lambda y, x: pi() * x.cos_pi(),
    "sinc_pi": lambda y, x: 0 if x.is_zero() else (x.cos_pi() / x, -y / x),
    "asin": lambda y, x: (1 - x * x).rsqrt(),
    "acos": lambda y, x: -(1 - x * x).rsqrt(),
    "atan": lambda y, x: 1 / (1 + x * x),
    "sinh": lambda y, x: x.cosh(),
    "cosh": lambda y, x: x.sinh(),
    "tanh": lambda y, x: (1, -y * y),
    "asinh": lambda y, x: (1 + x * x).rsqrt(),
    "acosh": lambda y, x: (x - 1).rsqrt() * (x + 1).rsqrt(),
    "atanh": lambda y, x: 1 / (1 - x * x),
    "erf": lambda y, x: 2 * (-x * x).exp() / pi().sqrt(),
    "erfc": lambda y, x: -2 * (-x * x).exp() / pi().sqrt(),
    "erfinv": lambda y, x: (y * y).exp() * pi().sqrt() / 2,
    "erfcinv": lambda y, x: -(y * y).exp() * pi().sqrt() / 2,
    "gamma": lambda y, x: y * x.digamma(),
    "lgamma": lambda y, x: x.digamma(),
    "digamma": lambda y, x: flint().acb(x).polygamma(1),
    "bessel_i": _bessel_i,
    "bessel_j": lambda y, x, v: (x.bessel_j(v - 1) / 2, -x.bessel_j(v + 1) / 2),
    "bessel_y": lambda y, x, v: (x.bessel_y(v - 1) / 2, -x.bessel_y(v + 1) / 2),
    "hypgeom_u": lambda y, x, a, b: -a * x.hypgeom_u(a + 1, b + 1),
    "nonnegative_part": lambda y, x: _step(x, 0),
}
# The methods whose result does not move with the argument.
_CONSTANT = {"mid", "floor", "ceil", "is_finite", "is_nan", "rel_accuracy_bits"}
# The methods whose result is constant except at zero.
_SIGNS = {"sgn", "contains", "abs_upper"}


class Traced:
    """A ball that records how it was computed. `adjoint` gathers the derivative of the loss by it."""

    __slots__ = ("adjoint", "origin", "tape", "value")

    def __init__(self, value: Any, tape: list[Any], origin: tuple[Any, ...] = ((), (), {})) -> None:
        self.value, self.tape, self.origin = value, tape, origin
        self.adjoint: Any = None
        tape.append(self)

    def gather(self, share: Any) -> None:
        self.adjoint = share if self.adjoint is None else self.adjoint + share

    def __call__(self, convert: Function, dtype: np.dtype) -> None:
        """One step of the backward pass. `convert` turns a slope into the kind of number that it uses."""
        if self.adjoint is None:
            return
        if not is_complex(self.value):
            self.adjoint = self.adjoint.real
        slopes, args, options = self.origin
        for place, arg in enumerate(args):
            if type(arg) is Traced:
                slope = slopes[place] if place < len(slopes) else _unknown
                terms = slope(self.value, *map(value_of, args), **options)
                for term in terms if type(terms) is tuple else (terms,):
                    arg.gather(self.adjoint * convert(term))

    __add__, __radd__ = _arithmetic(operator.add, lambda y, a, b: 1, lambda y, a, b: 1)
    __sub__, __rsub__ = _arithmetic(operator.sub, lambda y, a, b: 1, lambda y, a, b: -1)
    __mul__, __rmul__ = _arithmetic(operator.mul, lambda y, a, b: b, lambda y, a, b: a)
    __truediv__, __rtruediv__ = _arithmetic(
        operator.truediv, lambda y, a, b: 1 / ball(b), lambda y, a, b: -y / b
    )
    __pow__, __rpow__ = _arithmetic(
        operator.pow, lambda y, a, b: b * a ** (ball(b) - 1), lambda y, a, b: y * ball(a).log()
    )
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
    __neg__ = differentiable(operator.neg, lambda y, x: -1)
    __abs__ = differentiable(abs, lambda y, x: x.conjugate() / y if is_complex(x) else 2 * _step(x, 0) - 1)
    max = differentiable(lambda a, b: a.max(b), lambda y, a, b: _step(a, b), lambda y, a, b: _step(b, a))
    min = differentiable(lambda a, b: a.min(b), lambda y, a, b: _step(b, a), lambda y, a, b: _step(a, b))
    union = differentiable(lambda a, b: a.union(b))
    real = property(differentiable(lambda z: z.real, lambda y, z: 1))
    _imag = differentiable(lambda z: z.imag, lambda y, z: flint().acb(-1j))

    @property
    def imag(self) -> Any:
        return self._imag() if is_complex(self) else ball(0)

    def conjugate(self, exact: bool = True) -> Any:
        return self.real - self.imag * flint().acb(1j) if is_complex(self) else self

    def is_exact(self, *other: object) -> bool:
        """Never, since a shortcut for one exact value has the wrong slope."""
        return False

    is_zero = is_integer = __eq__ = is_exact

    def __float__(self) -> float:
        return float(self.value)

    def __getattr__(self, name: str) -> Any:
        method = getattr(type(self.value), name)
        if name in _SLOPES:
            return functools.partial(differentiable(method, _SLOPES[name]), self)
        if name in _SIGNS and self.value.contains(0):
            self.adjoint = math.nan
        if name in _CONSTANT or name in _SIGNS:
            return getattr(self.value, name)
        if name.startswith("_"):
            raise AttributeError(name)
        raise UlpscopeError(f"the derivative of Arb's {name} is not known")


def primitive(*transposes: Function) -> Callable[[Function], Function]:
    """For a function that hands whole arrays to Arb, such as a matrix product.

    Per input, a function of dy, the result and the inputs applies the transposed Jacobian. It need not
    conjugate, nor sum over broadcast axes.
    """

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def recorded(*inputs: Array) -> Any:
            if not (wanted := [i for i, x in enumerate(inputs) if is_traced(x)]):
                return function(*inputs)
            values = [mapped(value_of, x) for x in inputs]
            result = mapped(ball, function(*values))

            def step(convert: Function, dtype: np.dtype) -> None:
                dy = adjoints(outputs).astype(dtype)
                args = [mapped(convert, x).astype(dtype) for x in (result, *values)]
                for i in wanted:
                    for z, share in np.broadcast(inputs[i], transposes[i](dy, *args)):
                        if type(z) is Traced:
                            z.gather(share)

            tape = next(z.tape for z in inputs[wanted[0]].flat if type(z) is Traced)
            tape.append(step)
            outputs = mapped(lambda z: Traced(z, tape), result)
            return outputs

        return recorded

    return decorate


def adjoints(traced: Array) -> Array:
    return mapped(lambda z: 0 if z.adjoint is None else z.adjoint, traced)


def ranked(row: Array) -> list[Any]:
    """Traced balls in rising order. Tied ones all become their union, whose derivative is unknown."""
    groups: list[tuple[Any, int]] = []
    for z in sorted(row, key=lambda z: z.mid()):
        if groups and not value_of(groups[-1][0]) < value_of(z):
            tied, count = groups.pop()
            groups.append((Traced.union(tied, z), count + 1))
        else:
            groups.append((z, 1))
    return [z for z, count in groups for _ in range(count)]

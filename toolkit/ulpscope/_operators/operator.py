"""The declaration of an operator."""

import ast
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ulpscope._arrays.formats import Array, coarsest, round_to
from ulpscope._common.errors import UlpscopeError, unknown

Shape = tuple[int, ...]


class Estimate(NamedTuple):
    """The exact result lies within `radius` of high + low, and `high` is that sum rounded to float64."""

    high: Array
    low: Array
    radius: Array


def _elements(*shapes: Shape) -> float:
    return sum(map(math.prod, shapes))


def _as_literal(name: str, value: Any) -> Any:
    """Parameters are written into generated code, so they must be plain literals."""
    if isinstance(value, list | tuple):
        return tuple(_as_literal(name, item) for item in value)
    try:
        return ast.literal_eval(repr(value.item() if isinstance(value, np.generic) else value))
    except (ValueError, SyntaxError):
        raise UlpscopeError(f"{name} must be a number, string, None or tuple of them.") from None


@dataclass(frozen=True, repr=False)
class Operator:
    """Every callable takes the inputs and then the parameters by name, unless its comment says otherwise."""

    name: str
    # On object arrays of Arb balls, at the current working precision. It has to enclose the result for
    # wide balls too. Where a rule makes an element infinite or NaN, as at a pole, it gives that Python float.
    exact: Callable[..., Any]
    # Per backend, a Python expression in terms of `inputs` and `params`, or a function of `params` for one,
    # which gives None where there is none. For onnxruntime it is ONNX text that computes `out`.
    spellings: Mapping[str, str | Callable[..., str | None]]
    # The result's shape. It raises ValueError outside the domain, and is not given the inputs' values.
    domain: Callable[..., Shape]
    inputs: tuple[str, ...] = ("x",)
    params: Mapping[str, Any] = field(default_factory=dict)
    # A cheap route on float64 arrays, for an elementwise operator or a matrix product. It may give None.
    estimate: Callable[..., Estimate | None] | None = None
    # What IEEE 754 gives where Arb has no answer (infinities, NaN, the sign of zero), in float64.
    special: Callable[..., Array] | None = None
    # Sound NumPy implementations in other evaluation orders, for float32 and wider.
    orders: Sequence[Callable[..., Array]] = ()
    # Per differentiable input, the fields of its gradient's declaration. Their last input is dy.
    gradients: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    # The names under which ATen, NumPy or scipy.special compute it from just `inputs`, for a replay.
    aliases: tuple[str, ...] = ()
    # The same operator with more inputs, such as a bias.
    variants: Sequence["Operator"] = ()

    # Known algorithms are accurate only relative to the largest element over this many last axes.
    # A function gives the result's axes themselves.
    normwise_axes: int | Callable[..., Shape] = 0
    # Its terms can cancel, so that some sound order loses as much as rounding the inputs does.
    cancels: bool = False
    # It copies, counts or compares, so that any error is a fault. It may be a function of `params`.
    unrounded: bool | Callable[..., bool] = False
    # On real numbers it is one instruction, which every implementation rounds correctly.
    correctly_rounded: bool = False
    # Per element, the effect of the roundings that every algorithm makes on the way. It also takes `form`.
    noise: Callable[..., Array] | None = None
    # For results that jump: given an index and a wrong value before the inputs, and `form`, the cause
    # that makes that value sound, or "undecided", or "" for none. A value of None asks about any other.
    excuse: Callable[..., str] | None = None
    # `exact` also takes `form`, the inputs' format.
    reads_format: bool = False
    # Each element depends on its own inputs only. `exact` then has all rules for infinities and NaN, also
    # takes Python numbers for what Arb cannot hold, and needs `special` only for the sign of a zero result.
    elementwise: bool = False

    # The result dtype, if it is the same for all inputs.
    result: str = ""
    # Real inputs give a complex result.
    complex_result: bool = False
    # The result dtype for integer inputs. "int" is int64, or uint64 for unsigned inputs.
    integer_result: str = "float64"
    # Some libraries keep the dtype of integer inputs, and drop the fraction of the result.
    truncates: bool = False
    complex_inputs: bool = True
    # False where libraries give truth values a meaning of their own.
    bool_inputs: bool = True
    # Complex inputs give a real result, which is rounded even if that of real inputs is not.
    real_result: bool = False

    # One shape in a sweep stands for these input shapes.
    input_shapes: Callable[[Shape], tuple[Shape, ...]] | None = None
    # Makes valid inputs, such as a positive definite matrix, of a sweep's draws. It is given no parameters.
    prepare: Callable[..., Sequence[Array]] | None = None
    # The cost of one exact evaluation for these input shapes, in units of one ball operation.
    work: Callable[..., float] = _elements
    # The same, where the parameters decide it. It takes the shapes and then the parameters.
    more_work: Callable[..., float] | None = None
    shapes: tuple[Shape, ...] = ((16,), (256,))
    # For generated cases. Each input's axes: a letter is a shared length, and "..." broadcasts.
    axes: str = "..."
    # Those of them along which it only repeats itself, so that a sample can be judged. "axis" stands for
    # all that the parameter of that name leaves alone.
    repeats: str = ""
    # The dtypes and parameter values to draw from, and from the input shapes, telling values per input.
    dtypes: tuple[str, ...] = ("float32",)
    choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    aims: Callable[..., Mapping[str, Sequence[float]]] | None = None

    # It stands for what a user's function computes.
    inferred: bool = False
    # For such a one, its inputs from a kind of case and a generator. With no generator, the user's example.
    sample: Callable[..., tuple[Array, ...]] | None = None
    # The parameters that the caller set.
    given: frozenset[str] = frozenset()
    # Set on a gradient: its operator, and the position of the input it is for.
    forward: "Operator | None" = None
    wrt: int | None = None

    def __repr__(self) -> str:
        return f"<operator {self.name}({', '.join(self.inputs)})>"

    @property
    def is_unrounded(self) -> bool:
        return self.unrounded(**self.params) if callable(self.unrounded) else self.unrounded

    def taking(self, count: int) -> "Operator":
        """The variant for that many inputs, if there is one."""
        for variant in () if self.forward else self.variants:
            if len(variant.inputs) == count:
                return dataclasses.replace(variant, params=self.params, given=self.given)
        return self

    def spelling(self, backend: str) -> str | None:
        spelling = self.spellings.get(backend)
        try:
            return spelling(**self.params) if callable(spelling) else spelling
        except (ValueError, TypeError) as error:
            raise UlpscopeError(f"{self.name} cannot take these parameters: {error}.") from None

    def gradient(self, name: str) -> "Operator":
        """The vector-Jacobian product for one input, as an operator on the inputs and dy."""
        index = self.inputs.index(name)

        def domain(*inputs: Array, **params: Any) -> Shape:
            if inputs[-1].shape != (shape := self.domain(*inputs[:-1], **params)):
                raise ValueError(f"dy must have the result's shape, {shape}")
            return inputs[index].shape

        fields: dict[str, Any] = {
            "name": f"{self.name}_grad" + f"_{name}" * (len(self.inputs) > 1),
            "inputs": (*self.inputs, "dy"),
            "spellings": {
                key: text for key, text in self.spellings.items() if key in ("torch", "paddle", "jax")
            },
            "domain": domain,
            "work": lambda *shapes: 2 * self.work(*shapes[:-1]) + math.prod(shapes[-1]),
            "cancels": True,
            "forward": self,
            "wrt": index,
        }
        unset: dict[str, Any] = {
            "estimate": None,
            "special": None,
            "orders": (),
            "gradients": {},
            "unrounded": False,
            "noise": None,
            "excuse": None,
        }
        return dataclasses.replace(self, **unset | fields | dict(self.gradients[name]))

    def with_dy(self, shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        """The shapes of all inputs, from those of the forward pass."""
        return (*shapes, self.forward.check(shapes, ())) if self.forward else tuple(shapes)

    def cotangent(self, inputs: Sequence[Array], rng: np.random.Generator) -> Array:
        """An output gradient for these forward inputs: standard normal, or ones for integers."""
        assert self.forward
        dtypes = [x.dtype for x in inputs]
        shape = self.forward.check([x.shape for x in inputs], dtypes)
        if coarsest(*dtypes) is None:
            return np.ones(shape, dtypes[0])
        dtype, values = self.result_dtype(dtypes), np.asarray(rng.standard_normal(shape))
        return round_to(
            np.asarray(values + 1j * rng.standard_normal(shape)) if dtype.kind == "c" else values, dtype
        )

    def cost(self, shapes: Sequence[Shape]) -> float:
        least = max(math.prod(self.check(shapes, ())), self.work(*shapes))
        return max(least, self.more_work(*shapes, **self.params)) if self.more_work else least

    def bind(self, params: Mapping[str, Any]) -> "Operator":
        for name in params:
            if name not in self.params:
                raise unknown(f"{self.name} parameter", name, self.params)
        given = {name: _as_literal(name, value) for name, value in params.items()}
        return dataclasses.replace(self, params={**self.params, **given}, given=self.given | {*given})

    def check(self, shapes: Sequence[Shape], dtypes: Sequence[np.dtype]) -> Shape:
        """Refuse inputs outside the domain, and give the result's shape."""
        if len(shapes) != len(self.inputs):
            raise UlpscopeError(
                f"{self.name} takes {len(self.inputs)} input(s), ({', '.join(self.inputs)}), but got "
                f"{len(shapes)}. Give several inputs as a tuple."
            )
        if not self.complex_inputs and any(dtype.kind == "c" for dtype in dtypes):
            raise UlpscopeError(f"{self.name} is not defined for complex inputs.")
        if not self.bool_inputs and any(dtype.kind == "b" for dtype in dtypes):
            raise UlpscopeError(f"{self.name} is not defined for truth values. Cast them to integers.")
        try:
            return tuple(self.domain(*(np.broadcast_to(0.0, shape) for shape in shapes), **self.params))
        except (ValueError, TypeError) as error:
            given = ", ".join(map(str, shapes))
            raise UlpscopeError(f"{self.name} cannot take shape {given}: {str(error).rstrip('.')}.") from None

    def result_dtype(self, dtypes: Sequence[np.dtype]) -> np.dtype:
        """The widest float among the inputs."""
        if self.result:
            return np.dtype(self.result)
        if self.real_result:
            dtypes = [np.empty(0, dtype).real.dtype for dtype in dtypes]
        floats = {dtype for dtype in dtypes if coarsest(dtype)}
        floats |= {np.dtype(np.complex64)} if floats and self.complex_result else set()
        if len(floats) > 1:
            return np.result_type(*(np.float32 if dtype.itemsize < 4 else dtype for dtype in floats))
        if floats:
            return floats.pop()
        if self.integer_result == "int":
            return np.dtype("uint64" if all(dtype.kind == "u" for dtype in dtypes) else "int64")
        return np.dtype(self.integer_result)


def rational(ball: Any) -> Any:
    """The middle of a finite real ball."""
    import flint

    mantissa, exponent = ball.mid().man_exp()
    return flint.fmpq(mantissa) * flint.fmpq(2) ** int(exponent)


def unknown_where_nan(exact: Callable[..., Any]) -> Callable[..., Array]:
    """For a form whose NaN means that there is no answer, not that NaN is the answer."""

    def form(*inputs: Array, **params: Any) -> Array:
        import flint

        ball = np.frompyfunc(lambda y: flint.arb(y) if isinstance(y, float) else y, 1, 1)
        return np.asarray(ball(exact(*inputs, **params)), object)

    return form


def conjugate(x: Array) -> Array:
    """Of numbers or of balls."""
    if x.dtype != object:
        return np.conj(x)
    return np.asarray(
        np.frompyfunc(lambda z: z.conjugate(exact=True) if type(z).__name__ == "acb" else z, 1, 1)(x), object
    )


def signs_only(x: Array) -> Array:
    """Finite values as -1, 0 or 1, so that only the infinities among the inputs can give one."""
    if x.dtype.kind == "c":
        return signs_only(np.ascontiguousarray(x).view(np.float64)).view(np.complex128).reshape(x.shape)
    return np.where(np.isfinite(x) & (x != 0), np.sign(x), x)


def summed(terms: Array, order: str) -> Array:
    """The sum over the last axis, in the dtype of `terms`: "forward", "backward" or "pairwise"."""
    if order == "pairwise" or terms.shape[-1] == 0:
        return np.ascontiguousarray(terms).sum(axis=-1)
    return np.cumsum(terms if order == "forward" else terms[..., ::-1], axis=-1)[..., -1]


def divided(x: Array, n: int) -> Array:
    """In the dtype of `x`, which NumPy 1 would widen if `x` is a single number."""
    is_float = isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fc"
    return x / (x.dtype.type(n) if is_float else n)


ORDERS = ("forward", "backward", "pairwise")

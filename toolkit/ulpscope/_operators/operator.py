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

from .gradients import TAPE_COST, Backward, like_input

Shape = tuple[int, ...]
# The default of `Operator.gradients`.
_EVERY_INPUT: Mapping[str, Mapping[str, Any]] = {}
# The backends that can differentiate.
_DIFFERENTIATE = ("torch", "paddle", "jax")
_SHARED_WITH_GRADIENT = (
    *("params", "given", "reads_format", "integer_result", "truncates", "complex_inputs", "bool_inputs"),
    *("shapes", "input_shapes", "axes", "repeats", "dtypes", "choices", "aims"),
)


class Estimate(NamedTuple):
    """The exact result lies within `radius` of high + low, and `high` is that sum rounded to float64."""

    high: Array
    low: Array
    radius: Array


class Convention(NamedTuple):
    """A documented way in which one library departs from the plain formula, and which is no fault."""

    libraries: tuple[str, ...]
    note: str
    # From the parameters, the operator's fields that differ in those libraries.
    fields: Callable[..., Mapping[str, Any]] = lambda **params: {}
    # Where `exact` follows the convention itself: inputs like the given ones, on which it plays no part.
    avoided: Callable[..., Sequence[Array]] | None = None
    # A function does not say which parameters it uses. These are tried besides the operator's `choices`.
    choices: Mapping[str, Sequence[Any]] = {}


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
    """All that is known about one operator. Only the first four fields are required.

    A field that is a function takes the inputs and then the parameters by name, unless it says otherwise.
    """

    name: str
    # The operator on object arrays of Arb balls, at the working precision. It must enclose the result for
    # wide balls too. An element that is infinite or NaN by definition, as at a pole, is that Python float.
    exact: Callable[..., Any]
    # Per backend, a Python expression in `inputs` and `params`; for onnxruntime, ONNX text that sets `out`.
    # It may be a function of the parameters, which gives None where the backend lacks the operator.
    spellings: Mapping[str, str | Callable[..., str | None]]
    # The result's shape, from placeholders with the inputs' shapes. It raises ValueError for invalid ones.
    domain: Callable[..., Shape]

    # --- The signature.
    inputs: tuple[str, ...] = ("x",)
    # Each parameter's default, or its value after `bind`.
    params: Mapping[str, Any] = field(default_factory=dict)
    # The same operator with another number of inputs, such as with a bias.
    variants: Sequence["Operator"] = ()
    # The names of the ATen operations and the NumPy or SciPy ufuncs that compute it from just `inputs`.
    aliases: tuple[str, ...] = ()
    # Whether `us.define` may take its name. Set it on a new operator, so that no program breaks.
    definable: bool = False
    # The differentiable inputs: by default all, unless `result` is set. Each gradient is derived from
    # `exact`, apart from the fields given here. A gradient's functions take dy after the inputs.
    gradients: Mapping[str, Mapping[str, Any]] = field(default_factory=lambda: _EVERY_INPUT)

    # --- Other ways to compute it.
    # A fast result with a proven error bound, on float64 arrays. It may give None.
    estimate: Callable[..., Estimate | None] | None = None
    # The IEEE 754 result in float64, used where Arb has none: for infinities, NaN and the sign of zero.
    special: Callable[..., Array] | None = None
    # Sound NumPy implementations in several evaluation orders, for float32 and wider.
    orders: Sequence[Callable[..., Array]] = ()
    # Whether `exact` also takes `form`, the inputs' number format.
    reads_format: bool = False
    # Whether each element depends on its own inputs only. `exact` then handles infinities and NaN itself,
    # takes Python floats for NaN and -0, and needs `special` only for the sign of a zero result.
    elementwise: bool = False

    # --- How much error is sound.
    # The number of last axes over which known algorithms are accurate only relative to the largest element.
    # A function gives the axes themselves.
    normwise_axes: int | Callable[..., Shape] = 0
    # Whether its terms can cancel, so that a sound algorithm loses as much as rounding the inputs does.
    cancels: bool = False
    # Whether it only copies, counts or compares, so that any error is a fault. Or a function of `params`.
    unrounded: bool | Callable[..., bool] = False
    # Whether it is one instruction on real numbers, which every implementation rounds correctly.
    correctly_rounded: bool = False
    # Per element, the error from intermediate roundings that every algorithm makes. It also takes `form`.
    noise: Callable[..., Array] | None = None
    # excuse(index, value, *inputs, form, **params), for results that jump or are not unique: the cause that
    # makes this value sound, or "undecided", or "". A value of None asks whether any other is sound.
    excuse: Callable[..., str] | None = None
    # Where a library documents another result than `exact`.
    conventions: Sequence[Convention] = ()

    # --- Dtypes.
    # The result's dtype, if it is the same for all inputs.
    result: str = ""
    # Whether real inputs give a complex result.
    complex_result: bool = False
    # Whether complex inputs give a real result. That is rounded even if the operator is `unrounded`.
    real_result: bool = False
    # The result's dtype for integer inputs. "int" means int64, or uint64 for unsigned inputs.
    integer_result: str = "float64"
    # Whether some libraries keep the dtype of integer inputs, and drop the result's fraction.
    truncates: bool = False
    # Whether it takes complex inputs, and booleans.
    complex_inputs: bool = True
    bool_inputs: bool = True

    # --- The cost of one exact evaluation in ball operations, from the inputs' shapes. The larger counts.
    work: Callable[..., float] = _elements
    # This one also takes the parameters.
    more_work: Callable[..., float] | None = None

    # --- Generated inputs.
    # The default shapes of a sweep, and the shapes of all inputs that one of them stands for.
    shapes: tuple[Shape, ...] = ((16,), (256,))
    input_shapes: Callable[[Shape], tuple[Shape, ...]] | None = None
    # Turns random arrays into valid inputs, such as a positive definite matrix. It takes no parameters.
    prepare: Callable[..., Sequence[Array]] | None = None
    # Each input's axes as in einsum: a letter is a shared length, and "..." broadcasts.
    axes: str = "..."
    # The batch axes among them, from which a sample can be judged. "axis" means all but `params["axis"]`.
    repeats: str = ""
    # The dtypes and the parameter values that a search tries.
    dtypes: tuple[str, ...] = ("float32",)
    choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    # Per input, values worth trying, such as ties. It takes the inputs' shapes.
    aims: Callable[..., Mapping[str, Sequence[float]]] | None = None

    # --- Set while it is in use, never in a declaration.
    # The parameters that the caller set.
    given: frozenset[str] = frozenset()
    # For a gradient: its operator, and the position of the input that it is for.
    forward: "Operator | None" = None
    wrt: int | None = None

    def __post_init__(self) -> None:
        if self.gradients is _EVERY_INPUT:
            object.__setattr__(self, "gradients", {} if self.result else {name: {} for name in self.inputs})

    def __repr__(self) -> str:
        return f"<operator {self.name}({', '.join(self.inputs)})>"

    @property
    def is_unrounded(self) -> bool:
        return self.unrounded(**self.params) if callable(self.unrounded) else self.unrounded

    def variant(self, other: "Operator", variants: Sequence["Operator"] = ()) -> "Operator":
        """`other` with this operator's parameters."""
        return dataclasses.replace(other, params=self.params, given=self.given, variants=variants)

    def taking(self, count: int, shapes: Sequence[Shape] = (), *, dy: bool = False) -> "Operator":
        """The variant for that many inputs, if there is one.

        A gradient's count may include dy. It does if `dy` says so, if no variant takes that many inputs, or
        if `shapes` are given and only fit that way. The gradient that is returned keeps its variant for good.
        """
        forward = self.forward or self
        by_count = {len(each.inputs): each for each in (*forward.variants, forward)}
        if self.wrt is None:
            return self if by_count.get(count, self) is self else self.variant(by_count[count])
        counts = [n for n in ([count - 1] if dy else [count, count - 1]) if n in by_count and n > self.wrt]
        if not forward.variants or not counts:
            return self
        readings = [self.variant(by_count[n]).gradient(self.inputs[self.wrt]) for n in counts]
        if len(readings) == 2 and not readings[0]._fits(shapes, False) and readings[1]._fits(shapes, True):
            return readings[1]
        return readings[0]

    def _fits(self, shapes: Sequence[Shape], has_dy: bool) -> bool:
        try:
            self.check(shapes if has_dy else self.with_dy(shapes), ())
        except UlpscopeError:
            return False
        return True

    def following(self, convention: Convention) -> "Operator":
        """As the convention's libraries define it."""
        if self.forward and self.wrt is not None:
            return self.forward.following(convention).gradient(self.inputs[self.wrt])
        return dataclasses.replace(self, **convention.fields(**self.params))

    def spelling(self, backend: str) -> str | None:
        spelling = self.spellings.get(backend)
        try:
            return spelling(**self.params) if callable(spelling) else spelling
        except (ValueError, TypeError) as error:
            raise UlpscopeError(f"{self.name} cannot take these parameters: {error}.") from None

    def gradient_name(self, name: str) -> str:
        return f"{self.name}_grad_{name}" if len(self.inputs) > 1 else f"{self.name}_grad"

    def gradient(self, name: str) -> "Operator":
        """The vector-Jacobian product for one input, as an operator on the inputs and dy."""
        index, declared, prepare = self.inputs.index(name), self.gradients[name], self.prepare
        backward = Backward(self.exact, index, self.elementwise, self.reads_format)
        derived = "exact" not in declared
        slowdown = TAPE_COST if derived else 2

        def domain(*inputs: Array, **params: Any) -> Shape:
            if inputs[-1].shape != (shape := self.domain(*inputs[:-1], **params)):
                raise ValueError(f"dy must have the result's shape, {shape}")
            return inputs[index].shape

        def work(*shapes: Shape, **params: Any) -> float:
            return slowdown * dataclasses.replace(self, params=params).cost(shapes[:-1])

        fields: dict[str, Any] = {
            "name": self.gradient_name(name),
            "exact": backward.exact,
            "spellings": {key: text for key, text in self.spellings.items() if key in _DIFFERENTIATE},
            "domain": domain,
            "inputs": (*self.inputs, "dy"),
            "gradients": {},
            "normwise_axes": 2 if self.normwise_axes else 0,
            "cancels": True,
            "work": lambda *shapes: slowdown * self.work(*shapes[:-1]) + math.prod(shapes[-1]),
            "more_work": work if derived else None,
            "prepare": prepare and (lambda *arrays: (*prepare(*arrays[:-1]), arrays[-1])),
            "forward": self,
            "wrt": index,
        }
        if derived and not declared.get("normwise_axes", self.normwise_axes):
            fields |= {"orders": [backward.in_floats], "noise": backward.noise}
        fields |= {key: getattr(self, key) for key in _SHARED_WITH_GRADIENT} | dict(declared)
        fields["exact"] = like_input(fields["exact"], index)
        fields["special"] = fields.get("special") and like_input(fields["special"], index)
        fields["orders"] = [like_input(order, index) for order in fields.get("orders", ())]
        return Operator(**fields)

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
        dtype, values = self.forward.result_dtype(dtypes), np.asarray(rng.standard_normal(shape))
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
            names = ", ".join(self.inputs)
            text = f"{self.name} takes {len(self.inputs)} input(s), ({names}), but got {len(shapes)}."
            raise UlpscopeError(
                f"{text} Give several inputs as a tuple.", shell=f"{text} Give --inputs once for each."
            )
        if self.forward and self.forward.complex_result:
            dtypes = dtypes[:-1]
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
        if self.real_result or (self.wrt is not None and dtypes[self.wrt].kind != "c"):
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


def with_variants(first: Operator, *others: Operator) -> Operator:
    return dataclasses.replace(first, variants=others)


def spelled_in(call: str, *modules: str) -> dict[str, Any]:
    """The spellings of the same call in several modules, by default the four that follow NumPy."""
    modules = modules or ("numpy", "jax.numpy", "torch", "paddle")
    return {module.partition(".")[0]: f"{module}.{call}" for module in modules}

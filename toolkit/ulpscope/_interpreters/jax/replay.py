"""Replays a JAX function. Each equation runs as usual, and on balls too."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._common.errors import NoReference
from ulpscope._interpreters import exact_arithmetic as forms
from ulpscope._interpreters.exact_arithmetic import Budget
from ulpscope._interpreters.traits import Trait, traits_of

from .equations import bind, evaluate, wide_dtype
from .exact_forms import FORMS, RENAMED, by_class

_EQUATION_WORK = 100  # Running one equation takes about as long as this many ball operations.


class Variable(NamedTuple):
    real: Any
    # Or else the name of the primitive without an exact form that made it.
    balls: Array | str
    # It depends on the inputs, unlike a table or a mask.
    varies: bool

    def read(self) -> Array:
        if isinstance(self.balls, str):
            raise NoReference(f"JAX's {self.balls} has no exact form")
        return self.balls

    def whole(self) -> int:
        return int(forms.wholes(self.read()).item())


def _literals(traced: Any) -> Iterator[float]:
    for equation in getattr(traced, "jaxpr", traced).eqns:
        for x in equation.invars:
            if hasattr(x, "val") and x.aval.dtype == np.float64 and not x.aval.shape:
                yield float(x.val)
        for inner in jax.tree_util.tree_leaves(list(equation.params.values())):
            if hasattr(inner, "eqns"):
                yield from _literals(inner)


class JaxReplay:
    def __init__(self, budget: Budget, literals: set[float]) -> None:
        # Tracing rounds a Python number to the arrays' format. These are the numbers as they were written.
        self.budget, self.literals = budget, np.array(list(literals))

    def run(self, traced: Any, inputs: Sequence[Variable]) -> list[Variable]:
        return evaluate(traced, inputs, self._constant, self._step)

    def _constant(self, value: Any, dtype: Any, weight: bool = True) -> Variable:
        if not isinstance(dtype, np.dtype):
            raise NoReference("it takes a key for random numbers")
        real = exact = np.asarray(value, dtype)
        if not real.ndim and wide_dtype(dtype) == np.float64:
            written = self.literals[self.literals.astype(dtype) == real]
            exact = written.reshape(()) if written.size == 1 else real
        return Variable(real, self.budget.constant(exact, weight), False)

    def _step(self, equation: Any, values: list[Variable]) -> list[Variable]:
        self.budget.spend(_EQUATION_WORK + sum(x.aval.size for x in equation.outvars))
        name = equation.primitive.name
        if control := getattr(self, f"_run_{name}", None):
            return list(control(values, **equation.params))
        if Trait.RANDOM in traits_of("jax", name):
            raise NoReference(f"JAX's {name} is random")
        if equation.effects or "callback" in name:
            raise NoReference(f"JAX's {name} has no exact form")
        reals, varies = bind(equation, [x.real for x in values]), any(x.varies for x in values)
        try:
            found = self._exact(equation, values, reals)
        except TypeError:
            found = None
        found = list(found) if isinstance(found, tuple | list) else [found]
        results = []
        for real, balls in zip(reals, found + [None] * len(reals), strict=False):
            if balls is None:
                results.append(
                    Variable(real, name, True) if varies else self._constant(real, real.dtype, False)
                )
                continue
            balls = forms.held(forms.as_balls(balls, keep_nan=True), real.dtype)
            balls = forms.stored(balls, real.dtype.kind == "c").reshape(real.shape)
            if not varies and real.size > 1:
                balls = self.budget.perturbed(balls, np.asarray(real))
            results.append(Variable(real, balls, varies))
        return results

    def _exact(self, equation: Any, values: list[Variable], reals: list[Any]) -> Any:
        name, balls = equation.primitive.name, [x.read() for x in values]
        if name == "convert_element_type":
            return forms.cast(balls[0], values[0].real.dtype, reals[0].dtype)
        if name in ("dot_general", "triangular_solve", "lu", "cholesky", "eigh", "svd"):
            self.budget.spend(reals[0].size * max(balls[0].shape, default=1) / 10)
        if name in FORMS:
            return FORMS[name](*balls, **equation.params)
        is_logic = name in ("and", "or", "xor", "not") and reals[0].dtype == bool
        if form := forms.elementwise(f"logical_{name}" if is_logic else RENAMED.get(name, name)):
            return forms.unless_signs_matter(form(*balls), np.asarray(reals[0]), [x.real for x in values])
        return by_class(equation, balls, self.budget)

    def _run_cond(self, values: list[Variable], branches: Any, **_: Any) -> list[Variable]:
        return self.run(branches[values[0].whole()], values[1:])

    def _run_while(
        self, values: list[Variable], cond_nconsts: int, cond_jaxpr: Any, body_nconsts: int, body_jaxpr: Any
    ) -> list[Variable]:
        fixed = cond_nconsts + body_nconsts
        carry = values[fixed:]
        while self.run(cond_jaxpr, values[:cond_nconsts] + carry)[0].whole():
            carry = self.run(body_jaxpr, values[cond_nconsts:fixed] + carry)
        return carry

    def _run_scan(
        self, values: list[Variable], jaxpr: Any, length: int, num_consts: int, num_carry: int, **more: Any
    ) -> list[Variable]:
        first_row = num_consts + num_carry
        carry, made = values[num_consts:first_row], {}
        for i in sorted(range(length), reverse=more["reverse"]):
            rows = [
                Variable(np.asarray(x.real)[i, ...], x.read()[i, ...], x.varies) for x in values[first_row:]
            ]
            results = self.run(jaxpr, values[:num_consts] + carry + rows)
            carry, made[i] = results[:num_carry], results[num_carry:]
        return carry + [
            Variable(np.stack([x.real for x in column]), np.stack([x.read() for x in column]), True)
            for column in zip(*(made[i] for i in range(length)), strict=True)
        ]

    def _run_custom_linear_solve(self, values: list[Variable], const_lengths: Any, jaxprs: Any) -> Any:
        start = const_lengths.matvec + const_lengths.vecmat
        return self.run(
            jaxprs.solve, values[start : start + const_lengths.solve] + values[sum(const_lengths) :]
        )


def call_exact(
    function: Callable[..., Any], arguments: list[Any], arrays: Any, balls: Sequence[Array], budget: Budget
) -> Array:
    places = [i for i, given in enumerate(arguments) if not isinstance(given, int)]

    def traced(dtype_of: Callable[[Any], Any]) -> Any:
        shapes = {i: jax.ShapeDtypeStruct(arrays[i].shape, dtype_of(arrays[i].dtype)) for i in places}
        has_64_bits = any(x.dtype.itemsize >= 8 and x.dtype != np.complex64 for x in shapes.values())
        with FRAMEWORKS["jax"].settings(True, has_64_bits):
            return jax.make_jaxpr(lambda x: function([x.get(i, y) for i, y in enumerate(arguments)]))(shapes)

    own = traced(lambda dtype: dtype)
    is_wide = all(x.dtype == wide_dtype(x.dtype) for x in arrays)
    replay = JaxReplay(budget, set() if is_wide else set(_literals(traced(wide_dtype))))
    with FRAMEWORKS["jax"].settings(True, True):
        return replay.run(own, [Variable(arrays[i], balls[i], True) for i in places])[0].read()

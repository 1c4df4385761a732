"""Sums of products and differences, in other layouts than matmul's."""

import functools
import math
import operator
import re
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._operators.enclosures import by_signs, enclosing, from_formula, summed
from ulpscope._operators.operator import Operator, Shape, spelled_in, with_variants

from .linalg import product, product_work
from .reductions import along_axis

Labels = tuple[str | int, ...]
_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
_NAMES = ("x", "y", "z", "w")


def labels_of(term: str, rank: int) -> Labels:
    """One label per axis. Those under "..." are numbered from the last, as they broadcast."""
    if not (match := _TERM.fullmatch(term)):
        raise ValueError(f"{term!r:.40} is not made of letters and one '...'")
    spare = rank - len(match[1] + match[3])
    if spare < 0 or (spare and not match[2]):
        raise ValueError(f"{term!r:.40} does not name {rank} axes")
    return *match[1], *range(-spare, 0), *match[3]


def subscripts(equation: Any, shapes: list[Shape]) -> tuple[list[Labels], Labels, dict[str | int, int]]:
    """The labels of each input and of the result, and the length of each label, the result's first."""
    if not isinstance(equation, str):
        raise ValueError("equation must be a string")
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(terms := left.split(",")) != len(shapes):
        raise ValueError(f"the equation names {len(terms)} inputs")
    inputs = [labels_of(term, len(shape)) for term, shape in zip(terms, shapes, strict=True)]
    lengths: dict[str | int, int] = {}
    for labels, shape in zip(inputs, shapes, strict=True):
        if len({*zip(labels, shape, strict=True)}) > len({*labels}):
            raise ValueError("a diagonal needs axes of the same length")
        for label, n in zip(labels, shape, strict=True):
            (lengths[label],) = np.broadcast_shapes((n,), (lengths.get(label, 1),))
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    out = labels_of(right, len(right.replace("...", "")) + sum(isinstance(each, int) for each in lengths))
    if len({*out}) < len(out) or not {*out} <= {*lengths}:
        raise ValueError("each label of the result must be an input's, and appear once")
    return inputs, out, {label: lengths[label] for label in (*out, *lengths)}


def _einsum(*inputs: Array, equation: str = "ij,jk->ik", order: str = "forward") -> Array:
    labels, out, lengths = subscripts(equation, [x.shape for x in inputs])
    full = tuple(lengths.values())
    places = dict(zip(lengths, np.indices(full, sparse=True), strict=True))
    factors = (
        np.asarray(
            x[
                tuple(
                    0 * places[label] if n == 1 else places[label]
                    for label, n in zip(own, x.shape, strict=True)
                )
            ]
        )
        for x, own in zip(inputs, labels, strict=True)
    )
    terms = np.asarray(functools.reduce(operator.mul, factors))
    return summed(terms.reshape(*full[: len(out)], math.prod(full[len(out) :])), order)


def _einsum_domain(*inputs: Array, equation: Any) -> Shape:
    _, out, lengths = subscripts(equation, [x.shape for x in inputs])
    return tuple(lengths[label] for label in out)


def _einsum_work(*shapes: Shape, equation: str) -> float:
    return len(shapes) * math.prod(subscripts(equation, list(shapes))[2].values())


def _contraction(count: int) -> Operator:
    return Operator(
        "einsum",
        inputs=_NAMES[:count],
        spellings=spelled_in(f"einsum(equation, {', '.join(_NAMES[:count])})"),
        params={"equation": "ij,jk->ik"},
        axes=",".join(("mk", "kn", "nj", "ji")[:count]),
        domain=_einsum_domain,
        **from_formula(_einsum),
        cancels=True,
        definable=True,
        integer_result="int",
        input_shapes=lambda shape: (shape, shape[::-1], shape, shape[::-1])[:count],
        more_work=_einsum_work,
        shapes=((4, 4), (4, 32)),
    )


def _linear(x: Array, weight: Array, bias: Any = 0, order: str = "forward") -> Array:
    return product(x, weight, order) + bias


def _linear_domain(x: Array, weight: Array, *bias: Array) -> Shape:
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[:1] or (bias and bias[0].shape != weight.shape[1:]):
        raise ValueError("x, weight and bias must be (..., k), (k, n) and (n,)")
    return *x.shape[:-1], weight.shape[1]


def _layer(bias: bool) -> Operator:
    count, last = (3, "bias") if bias else (2, None)
    return Operator(
        "linear",
        inputs=("x", "weight", "bias")[:count],
        spellings={
            "torch": f"torch.nn.functional.linear(x, weight.T, {last})",
            "paddle": f"paddle.nn.functional.linear(x, weight, {last})",
        },
        axes="...k,kn,n" if bias else "...k,kn",
        repeats="...n",
        domain=_linear_domain,
        **from_formula(_linear),
        cancels=True,
        definable=True,
        integer_result="int",
        input_shapes=lambda shape: (shape, shape[-1:] * 2, shape[-1:])[:count],
        work=lambda x, weight, *rest: product_work(x, weight) + math.prod(x[:-2]) * math.prod(weight),
        shapes=((4, 16),),
    )


def _diff(*parts: Array, n: int = 1, axis: int = -1) -> Array:
    return np.diff(np.concatenate(parts, axis), n, axis)


def _diff_domain(*parts: Array, n: Any, axis: Any) -> Shape:
    shapes = [list(along_axis(x, axis)) for x in parts]
    length = sum(shape.pop(axis) for shape in shapes)
    if type(n) is not int or n < 1 or any(shape != shapes[0] for shape in shapes):
        raise ValueError("n must be at least 1, and the inputs may differ only along the axis")
    shapes[0].insert(axis % parts[0].ndim, max(length - n, 0))
    return tuple(shapes[0])


def _differences(count: int) -> Operator:
    """Several inputs are joined along the axis first, as `prepend` and `append` are."""
    joins = {"numpy": "concatenate", "jax.numpy": "concatenate", "torch": "cat", "paddle": "concat"}
    joined = "{}.{}([" + ", ".join(_NAMES[:count]) + "], axis)" if count > 1 else "x"
    return Operator(
        "diff",
        inputs=_NAMES[:count],
        exact=enclosing(_diff),
        spellings={
            name.partition(".")[0]: f"{name}.diff({joined.format(name, join)}, n, axis)"
            for name, join in joins.items()
        },
        params={"n": 1, "axis": -1},
        choices={"n": (1, 2), "axis": (-1, 0)},
        axes=",".join(["mk"] * count),
        domain=_diff_domain,
        special=by_signs(_diff),
        orders=[_diff],
        bool_inputs=False,
        cancels=True,
        definable=True,
        integer_result="int",
        more_work=lambda *shapes, n, axis: n * max(sum(map(math.prod, shapes)), 1),
    )


OPERATORS = (
    with_variants(*map(_contraction, (2, 1, 3, 4))),
    with_variants(_layer(bias=False), _layer(bias=True)),
    with_variants(*map(_differences, (1, 2, 3))),
)

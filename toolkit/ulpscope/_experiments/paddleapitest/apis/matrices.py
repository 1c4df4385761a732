"""Products and linear algebra."""

import math
from functools import partial

from ulpscope._common.errors import UlpscopeError
from ulpscope._experiments.paddleapitest.arguments import Arguments
from ulpscope._experiments.paddleapitest.grammar import Tensor
from ulpscope._experiments.paddleapitest.plan import Plan, View
from ulpscope._operators.catalogue.contractions import labels_of, subscripts

from .table import add, direct, long_axes, planned, swapped


def _matmul(names: str, a: Arguments) -> Plan:
    inputs = []
    for name, axes in zip(names.split(), ("mK", "Kn"), strict=True):
        rank = len(a.tensor(name).shape)
        turned = f"transpose_{name}" in a.defaults and a.flag(f"transpose_{name}") and rank > 1
        view = View(name, swapped(rank) if turned else None)
        inputs.append((view, "K" if rank == 1 else "..." + (axes[::-1] if turned else axes)))
    return planned(a, "matmul", {}, *inputs)


def _dot(a: Arguments) -> Plan:
    if len(a.tensor("x").shape) == 1:
        return planned(a, "matmul", {}, ("x", "K"), ("y", "K"))
    return planned(a, "einsum", {"equation": "bk,bk->b"}, ("x", "bK"), ("y", "bK"))


def _outer(a: Arguments) -> Plan:
    x, y = (a.tensor(name).shape for name in "xy")
    rows, columns = View("x", shape=(math.prod(x), 1)), View("y", shape=(1, math.prod(y)))
    return planned(a, "matmul", {}, (rows, "abcdefghi"[: len(x)]), (columns, "jklmnopqr"[: len(y)]))


def _einsum(a: Arguments) -> Plan:
    names = a.present("x", "y", "z", "w")
    inputs, out, _ = subscripts(a["equation"], [a.tensor(name).shape for name in names])
    axes = [
        tuple(n if isinstance(n, int) else f"{'m' if n in out else 'K'}{ord(n)}" for n in labels)
        for labels in inputs
    ]
    return planned(a, "einsum", {"equation": a["equation"]}, *zip(names, axes, strict=True))


def _matrix_power(a: Arguments) -> Plan:
    return planned(a, "matrix_power", {"n": a.number("n", -64, 64)}, ("x", "...NN"))


def _logdet(a: Arguments) -> Plan:
    return planned(a, "logdet", {}, ("x", "...NN"), pick=(1, "the logarithm is judged, and not the sign"))


def _triangular(op: str, a: Arguments) -> Plan:
    """The upper triangle of a matrix is the lower one of its transpose."""
    upper = a.flag("upper") if op == "cholesky" else a.among("UPLO", "L", "U") == "U"
    order = swapped(len(a.tensor("x").shape)) if upper else None
    result = View("", order if op == "cholesky" else None)
    return planned(a, op, {}, (View("x", order), "...NN"), result=result)


def _solve(a: Arguments) -> Plan:
    return planned(a, "solve", {}, ("x", "...NN"), ("y", "N" if len(a.tensor("y").shape) == 1 else "...Nk"))


def _cholesky_solve(a: Arguments) -> Plan:
    return planned(a, "cholesky_solve", {"upper": a.flag("upper")}, ("x", "...Nk"), ("y", "...NN"))


def _matrix_rank(a: Arguments) -> Plan:
    params, unused = {"hermitian": a.flag("hermitian")}, {}
    for name in a.present("tol", "atol", "rtol"):
        # No threshold changes the rank of an empty matrix.
        if isinstance(a.raw(name), Tensor) and 0 in a.tensor("x").shape:
            unused[name] = labels_of("...", len(a.tensor(name).shape))
        else:
            params[name] = a[name]
    return planned(a, "matrix_rank", params, ("x", "...MN"), unused=unused)


def _cdist(a: Arguments) -> Plan:
    a.read.add("compute_mode")  # every mode means the same distances
    p = a.number("p", 0, math.inf)
    # From 26 rows on, both libraries change to a matrix product.
    params, least = {"p": "inf" if math.isinf(p) else p}, {"m": 26, "n": 26}
    return planned(a, "cdist", params, ("x", "...mK"), ("y", "...nK"), least=least)


def _cosine(a: Arguments) -> Plan:
    x1, x2 = a.tensor("x1").shape, a.tensor("x2").shape
    if len(x1) != len(x2):
        raise UlpscopeError("inputs with different numbers of axes are not covered")
    # The libraries apply eps to different norms, which a small one never shows.
    params, labels = {"axis": a["axis"], "eps": a.number("eps", 0, 1e-6)}, long_axes(len(x1), a["axis"])
    return planned(a, "cosine_similarity", params, ("x1", labels), ("x2", labels))


add("ptl", "matmul", "x y transpose_x=False transpose_y=False", partial(_matmul, "x y"))
add("t", "__matmul__", "x y", partial(_matmul, "x y"))
add("t", "__rmatmul__", "x y", partial(_matmul, "y x"))
add("pt", "bmm", "x y", partial(_matmul, "x y"))
add("pt", "mm", "input mat2", partial(_matmul, "input mat2"))
add("pt", "mv", "x vec", partial(_matmul, "x vec"))
add("pt", "dot", "x y", _dot)
add("pt", "outer", "x y", _outer)
add("p", "einsum", "equation x y=None z=None w=None", _einsum)
add("l", "inv", "x", direct("inv", "...NN"))
add("pt", "inverse", "x", direct("inv", "...NN"))
add("l", "det", "x", direct("det", "...NN"))
add("lt", "slogdet", "x", _logdet)
add("l", "matrix_exp", "x", lambda a: direct("matrix_exp", "...NN" if a.tensor("x").shape else "")(a))
add("lt", "matrix_power", "x n", _matrix_power)
add("ptl", "cholesky", "x upper=False", partial(_triangular, "cholesky"))
add("ptl", "eigvalsh", "x UPLO='L'", partial(_triangular, "eigvalsh"))
add("l", "svdvals", "x", direct("svdvals", "...MN"))
add("lt", "pinv", "x rcond=1e-15 hermitian=False", direct("pinv", "...MN", "rcond"))
add("lt", "solve", "x y left=True", _solve)
add("lt", "cholesky_solve", "x y upper=False", _cholesky_solve)
add("l", "matrix_rank", "x tol=None hermitian=False atol=None rtol=None", _matrix_rank)
add("pt", "cdist", "x y p=2.0 compute_mode=None", _cdist)
add("f", "cosine_similarity", "x1 x2 axis=1 eps=1e-8", _cosine)

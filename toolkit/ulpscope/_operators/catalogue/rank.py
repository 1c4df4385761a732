"""The rank of a matrix: how many singular values exceed a threshold, counted in rational arithmetic."""

import functools
import math
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, Format
from ulpscope._operators.balls import flint, rational
from ulpscope._operators.enclosures import unknown_where_nan
from ulpscope._operators.operator import Operator, Shape

# After this many halvings of the largest singular value's interval, the count is given up as unknown.
_BISECTIONS = 400


class _Spectrum:
    """The squared singular values of one matrix, as the roots of an integer polynomial."""

    def __init__(self, rows: tuple[tuple[Any, ...], ...], twice: bool) -> None:
        matrix, denominator = flint().fmpq_mat([list(row) for row in rows]).numer_denom()
        matrix = matrix.transpose() if matrix.nrows() > matrix.ncols() else matrix
        gram = matrix * matrix.transpose()
        self.polynomial, self.unit, self.copies = gram.charpoly(), denominator**2, 2 if twice else 1
        diagonal = [gram[i, i] for i in range(gram.nrows())]
        # The largest root lies in (low, high], in units of 1 / unit.
        self.low, self.high = flint().fmpq(max(diagonal) - 1), flint().fmpq(sum(diagonal))

    def _above(self, level: Any) -> int:
        """Descartes' rule of signs is exact here, since every root is real."""
        shifted = flint().fmpq_poly(self.polynomial)(flint().fmpq_poly([level, 1])).numer()
        signs = [term > 0 for term in shifted.coeffs() if term]
        return sum(a != b for a, b in zip(signs, signs[1:], strict=False))  # noqa: RUF007

    def _narrow(self) -> None:
        # A rational root is a whole number, so whole steps find it exactly.
        middle = (self.low + self.high) / 2
        middle = middle.floor() + 0 * middle if self.high - self.low > 1 else middle
        self.low, self.high = (middle, self.high) if self._above(middle) else (self.low, middle)

    def largest(self) -> Any:
        """An upper bound on the largest squared singular value, within a quarter of it."""
        while self.high > 0 and 4 * (self.high - self.low) > self.high:
            self._narrow()
        return self.high / self.unit

    def count(self, absolute: Any, relative: Any) -> int | None:
        """How many singular values exceed both `absolute` and `relative` times the largest."""
        floor = absolute**2 * self.unit
        if relative >= 1:
            return 0
        for _ in range(_BISECTIONS + int(self.high.floor()).bit_length()):
            low, high = self.low, self.high
            fewest = self._above(max(floor, relative**2 * high))
            if not self.polynomial(high) or fewest == self._above(max(floor, relative**2 * low)):
                return fewest // self.copies
            self._narrow()
        return None


_spectrum = functools.lru_cache(512)(_Spectrum)


def _spectrum_of(matrix: Array, hermitian: bool) -> _Spectrum | None:
    """`matrix` holds balls or numbers. Like the libraries, `hermitian` reads the lower triangle only."""
    balls = [[flint().acb(z) for z in row] for row in matrix.tolist()]
    if hermitian:
        n = len(balls)
        balls = [[balls[i][j] if i >= j else balls[j][i] for j in range(n)] for i in range(n)]
    if not all(z.is_finite() for row in balls for z in row):
        return None
    real, imag = (
        np.array([[rational(getattr(z, part)) for z in row] for row in balls]) for part in ("real", "imag")
    )
    if hermitian:
        imag = np.tril(imag, -1) - np.tril(imag, -1).T
    # As a real matrix, a complex one has each singular value twice.
    twice = any(part != 0 for part in imag.flat)
    whole = np.block([[real, -imag], [imag, real]]) if twice else real
    return _spectrum(tuple(map(tuple, whole.tolist())), twice)


def _thresholds(shape: Shape, form: Format, tol: Any, atol: Any, rtol: Any) -> tuple[Any, Any]:
    if tol is not None:
        atol, rtol = tol, 0
    if rtol is None:
        rtol = 0 if atol else form.eps * max(shape[-2:])
    return rational(flint().arb(atol or 0)), rational(flint().arb(rtol))


def _rank(x: Array, form: Format, hermitian: bool, **limits: Any) -> Array:
    ranks = np.zeros(x.shape[:-2], object)
    for index in np.ndindex(ranks.shape) if x.size else ():
        spectrum = _spectrum_of(x[index], hermitian)
        found = spectrum.count(*_thresholds(x.shape, form, **limits)) if spectrum else None
        ranks[index] = math.nan if found is None else found
    return ranks


def _band(
    spectrum: _Spectrum, shape: Shape, limits: tuple[Any, Any], margins: tuple[float, float], form: Format
) -> range:
    """The counts if each singular value moves by these shares of the largest and of itself."""
    largest = rational(flint().arb(spectrum.largest()).sqrt().upper())
    slack, own = (rational(flint().arb(share * form.eps)) for share in margins)
    # A subnormal is known only to the format's last place.
    margin = slack * largest + (rational(flint().arb(2) ** (form.least + 2)) if largest else 0)
    fewest = spectrum.count(limits[0] * (1 + own) + margin, limits[1] * (1 + own) + slack)
    absolute, relative = limits[0] * (1 - own) - margin, limits[1] * (1 - own) - slack
    full = min(shape[-2:]) if largest else 0
    most = (
        full
        if max(absolute, relative) < 0
        else spectrum.count(max(absolute, 0 * own), max(relative, 0 * own))
    )
    return range(fewest or 0, (full if most is None else most) + 1)


def _excuse(index: Shape, got: Any, x: Array, form: Format, hermitian: bool, **limits: Any) -> str:
    """A computed singular value is off by some roundings of the largest, and may cross the threshold."""
    if not x.size or not (spectrum := _spectrum_of(x[index], hermitian)):
        return ""
    thresholds, growth = _thresholds(x.shape, form, **limits), math.sqrt(max(x.shape[-2:]))
    usual = _band(spectrum, x.shape, thresholds, (1.5, 4 * growth), form)
    if got in usual or (got is None and len(usual) > 1):
        return "ill_conditioned"
    return "undecided" if got in _band(spectrum, x.shape, thresholds, (4 * growth, 12 * growth), form) else ""


def _domain(x: Array, hermitian: Any, **limits: Any) -> Shape:
    if x.ndim < 2:
        raise ValueError("a matrix needs two axes")
    if type(hermitian) is not bool:
        raise ValueError("hermitian must be True or False")
    if hermitian and x.shape[-1] != x.shape[-2]:
        raise ValueError("a Hermitian matrix is square")
    given = {name: value for name, value in limits.items() if value is not None}
    if any(type(value) not in (int, float) or value < 0 for value in given.values()):
        raise ValueError("tol, atol and rtol must be numbers of at least 0")
    if "tol" in given and len(given) > 1:
        raise ValueError("tol excludes atol and rtol")
    return x.shape[:-2]


def _call(library: str, hermitian: bool, **limits: Any) -> str:
    """Only what is set is passed, since older releases lack some of the keywords."""
    if library == "numpy" and limits["tol"] is None:
        limits = {"tol": limits["atol"] or None, "rtol": limits["rtol"]}
    keywords = "".join(f", {name}={float(value)!r}" for name, value in limits.items() if value is not None)
    return f"{library}.linalg.matrix_rank(x{keywords}{', hermitian=True' if hermitian else ''})"


def _jax(**params: Any) -> str | None:
    """Its keywords have changed meaning between releases, so only the defaults are spelled."""
    changed = any(value is not None and value is not False for value in params.values())
    return None if changed else "jax.numpy.linalg.matrix_rank(x)"


OPERATORS = (
    Operator(
        "matrix_rank",
        exact=unknown_where_nan(_rank),
        spellings={name: functools.partial(_call, name) for name in ("numpy", "torch", "paddle")}
        | {"jax": _jax},
        params={"hermitian": False, "tol": None, "atol": None, "rtol": None},
        choices={"hermitian": (False, True), "atol": (None, 0.5), "rtol": (None, 0.125)},
        axes="...mn",
        repeats="...",
        domain=_domain,
        result="int64",
        unrounded=True,
        reads_format=True,
        excuse=_excuse,
        work=lambda shape: math.prod(shape) * (5 + min(shape[-2:]) ** 3 / 50),
        shapes=((3, 3), (6, 4)),
    ),
)

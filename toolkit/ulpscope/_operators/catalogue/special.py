"""Error, gamma and Bessel functions."""

import math
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._operators.balls import pi
from ulpscope._operators.elementwise import Form, elementwise, limits, refined, scipy_special
from ulpscope._operators.estimates import taylor
from ulpscope._operators.gradients import saturation_noise
from ulpscope._operators.operator import Operator, Shape
from ulpscope._operators.tape import ball, differentiable

_INF, _NAN = math.inf, math.nan


def ndtr(x: Any) -> Any:
    return (-x / ball(2).sqrt()).erfc() / 2


def _erfcx(x: Any) -> Any:
    if x.real > 16:
        # Tricomi's function has no factors that leave even Arb's range.
        return (x * x).hypgeom_u(0.5, 0.5) / pi().sqrt()
    return (x * x).exp() * x.erfc()


def _log_ndtr(x: Any) -> Any:
    if x < -32:
        return (_erfcx(-x / ball(2).sqrt()) / 2).log() - x * x / 2
    return (-ndtr(-x)).log1p() if x.mid() > 0 else ndtr(x).log()


def _lgamma(x: Any) -> Any:
    return x.lgamma() if x > 0 else (pi() / abs(x.sin_pi())).log() - (1 - x).lgamma()


def _polygamma(x: Any, n: int) -> Any:
    if n == 0:
        return x.digamma()
    zeta = differentiable(ball(n + 1).zeta, lambda y, x: -(n + 1) * ball(n + 2).zeta(x))
    sign = (-1) ** (n + 1)
    if x > 0:
        return sign * math.factorial(n) * zeta(x)
    # Arb would add the terms up to zero one by one. Their sum over all integers has period 1.
    part = x - x.mid().floor()
    if not 0 < part < 1:
        return ball(_NAN)
    return math.factorial(n) * (sign * zeta(part) + zeta(1 - part) - zeta(1 - x))


def _polygamma_ieee(x: Array, n: int) -> Array:
    """Only the poles and limits; any other value is 0.5. A pole of odd order has a sign only at zero."""
    pole = (x <= 0) & (x == np.floor(x)) & np.isfinite(x)
    at_pole = _INF if n % 2 else np.where(x == 0, -np.copysign(_INF, x), _NAN)
    values = np.where(x == _INF, 0.0 if n else _INF, np.where(np.isfinite(x), 0.5, _NAN))
    return np.where(pole, at_pole, values)


def _order(x: Array, n: Any) -> Shape:
    if type(n) is not int or not 0 <= n <= 100:
        raise ValueError("n must be an integer from 0 to 100")
    return x.shape


def _gamma_ieee(x: Array) -> Array:
    """Older SciPy gives inf at every pole."""
    values = scipy_special("gamma")(x)
    if x.dtype.kind == "c":
        return values
    return np.where(x == 0, np.copysign(_INF, x), np.where((x < 0) & (x == np.floor(x)), _NAN, values))


def _bessel_j(v: Any, x: Any) -> Any:
    # Here both of Arb's series cancel beyond any precision that is tried, and take seconds to show it.
    return (
        ball(_NAN) if abs(x) > 2**13 and v * v > 2**13 * abs(x) and x * x > 2**14 * abs(v) else x.bessel_j(v)
    )


def _bessel_j_ieee(v: Array, x: Array) -> Array:
    vanishes = np.isfinite(v) & ((x == _INF) | (x == -_INF) & (v == np.floor(v)))
    return np.where(vanishes, 0.0, np.where(np.isfinite(v), scipy_special("jv")(v, x), _NAN))


def _odd(name: str) -> dict[str, Form]:
    """SciPy drops the sign of a zero."""
    return {"ieee": lambda x: np.where(x == 0, x, scipy_special(name)(x))}


def _pole(x: Any) -> bool:
    return bool(x <= 0 and x.is_integer())


def _special(
    name: str, form: Form, scipy: str, torch: str, others: str, ends: Any = None, **fields: Any
) -> Operator:
    """`scipy` and `torch` are its names in their `special` modules; `others` have the usual name."""
    ieee = fields.pop("ieee", scipy_special(scipy))
    spellings = {"scipy": f"special.{scipy}", "torch": torch and f"special.{torch}"}
    usual = {
        "paddle": name,
        "jax": f"scipy.special.{scipy.replace('psi', name)}",
        "onnxruntime": name.title(),
    }
    spellings |= {backend: usual[backend] for backend in others.split()}
    aliases = dict.fromkeys([scipy, f"special_{torch}" if torch else scipy, *fields.pop("more", "").split()])
    if "on_complex" in fields or name == "bessel_j":
        # SciPy loses digits in these, so as another order it would raise the limit for itself.
        fields["orders"] = ()
    ieee = limits(ieee, *ends) if ends else ieee
    return elementwise(name, refined(form), ieee, spellings, " ".join(aliases), **fields)


def _outside(low: int) -> Form:
    return lambda x: x <= low or x >= 1


OPERATORS = (
    _special(
        "erf",
        lambda x: x.erf(),
        "erf",
        "erf",
        "paddle jax onnxruntime",
        on_complex=True,
        estimate=taylor(lambda x: x.erf()),
    ),
    _special(
        "erfc",
        lambda x: x.erfc(),
        "erfc",
        "erfc",
        "jax",
        on_complex=True,
        estimate=taylor(lambda x: x.erfc()),
    ),
    _special(
        "erfcx", _erfcx, "erfcx", "erfcx", "", on_complex=True, gradients={"x": {"noise": saturation_noise}}
    ),
    _special(
        "erfinv", lambda x: x.erfinv(), "erfinv", "erfinv", "paddle jax", edge=_outside(-1), **_odd("erfinv")
    ),
    _special("ndtr", ndtr, "ndtr", "ndtr", "jax", on_complex=True),
    _special("log_ndtr", _log_ndtr, "log_ndtr", "log_ndtr", "jax"),
    _special(
        "ndtri", lambda x: -ball(2).sqrt() * (2 * x).erfcinv(), "ndtri", "ndtri", "jax", edge=_outside(0)
    ),
    _special("gamma", lambda x: x.gamma(), "gamma", "", "jax", ieee=_gamma_ieee, edge=_pole, on_complex=True),
    _special("lgamma", _lgamma, "gammaln", "gammaln", "paddle jax", (_INF, _INF), edge=_pole, more="lgamma"),
    _special(
        "digamma",
        lambda x: x.digamma(),
        "psi",
        "psi",
        "paddle jax",
        edge=_pole,
        on_complex=True,
        more="digamma",
    ),
    elementwise(
        "polygamma",
        refined(_polygamma),
        _polygamma_ieee,
        {
            "scipy": "scipy.special.polygamma(n, x)",
            "torch": "torch.special.polygamma(n, x)",
            "paddle": "paddle.polygamma(x, n)",
            "jax": "jax.scipy.special.polygamma(n, x)",
        },
        "",
        edge=_pole,
        params={"n": 1},
        choices={"n": (1, 0, 2, 3)},
        domain=_order,
        orders=(),
    ),
    _special("i0", lambda x: x.bessel_i(0), "i0", "i0", "paddle jax", (_INF, _INF)),
    _special("i0e", lambda x: abs(x).bessel_i(0, scaled=True), "i0e", "i0e", "paddle jax"),
    _special("i1", lambda x: x.bessel_i(1), "i1", "i1", "paddle jax", (-_INF, _INF), **_odd("i1")),
    _special(
        "i1e", lambda x: x.sgn() * abs(x).bessel_i(1, scaled=True), "i1e", "i1e", "paddle jax", **_odd("i1e")
    ),
    _special("bessel_j0", lambda x: x.bessel_j(0), "j0", "bessel_j0", "", (0.0, 0.0)),
    _special("bessel_j1", lambda x: x.bessel_j(1), "j1", "bessel_j1", "", (0.0, 0.0), **_odd("j1")),
    _special("bessel_y0", lambda x: x.bessel_y(0), "y0", "bessel_y0", "", (_NAN, 0.0), edge=lambda x: x <= 0),
    _special("bessel_y1", lambda x: x.bessel_y(1), "y1", "bessel_y1", "", (_NAN, 0.0), edge=lambda x: x <= 0),
    _special(
        "bessel_j",
        _bessel_j,
        "jv",
        "",
        "",
        ieee=_bessel_j_ieee,
        inputs=("v", "x"),
        gradients={"x": {}},
        edge=lambda v, x: x < 0 and not v.contains_integer(),
    ),
    _special("logit", lambda x: (x / (1 - x)).log(), "logit", "logit", "paddle jax", edge=_outside(0)),
)

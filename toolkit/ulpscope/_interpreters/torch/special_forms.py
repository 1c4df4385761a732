"""The functions of torch.special that the catalogue lacks, on single real balls."""

import math
from collections.abc import Callable
from typing import Any

from ulpscope._interpreters.exact_arithmetic import as_balls, each, exact, wholes
from ulpscope._operators.elementwise import refined

Form = Callable[..., Any]


def _function(form: Form, outside: Form = lambda *_: False) -> Form:
    """The result is NaN where the arguments are proven `outside` the domain, and unknown at a pole."""

    def at(*balls: Any) -> Any:
        return math.nan if outside(*balls) else refined(form)(*balls)

    return lambda x, **other: each(at, *map(as_balls, (x, *other.values())))


def _negative(*balls: Any) -> bool:
    return any(x < 0 for x in balls)


def _polynomial(form: Form, shifted: bool = False) -> Form:
    """As in torch, the degree is truncated, and a negative one gives 0."""

    def at(x: Any, n: Any) -> Any:
        return 0 if n < 0 else form(2 * x - 1 if shifted else x, int(n))

    return lambda x, n: each(at, as_balls(x), wholes(exact("trunc", n)))


def _hermite_he(x: Any, n: int) -> Any:
    terms = (math.comb(n, 2 * k) * math.prod(range(1, 2 * k, 2)) * (-1) ** k for k in range(n // 2 + 1))
    return sum(factor * x ** (n - 2 * k) for k, factor in enumerate(terms))


_CHEBYSHEV = {
    "t": lambda x, n: x.chebyshev_t(n),
    "u": lambda x, n: x.chebyshev_u(n),
    "v": lambda x, n: x.chebyshev_u(n) - x.chebyshev_u(n - 1),
    "w": lambda x, n: x.chebyshev_u(n) + x.chebyshev_u(n - 1),
}
SPECIAL: dict[str, Form] = {
    **{f"special_chebyshev_polynomial_{kind}": _polynomial(form) for kind, form in _CHEBYSHEV.items()},
    **{
        f"special_shifted_chebyshev_polynomial_{kind}": _polynomial(f, True) for kind, f in _CHEBYSHEV.items()
    },
    "special_hermite_polynomial_h": _polynomial(lambda x, n: x.hermite_h(n)),
    "special_hermite_polynomial_he": _polynomial(_hermite_he),
    "special_laguerre_polynomial_l": _polynomial(lambda x, n: x.laguerre_l(n)),
    "special_legendre_polynomial_p": _polynomial(lambda x, n: x.legendre_p(n)),
    "special_modified_bessel_i0": lambda x: exact("i0", x),
    "special_modified_bessel_i1": lambda x: exact("i1", x),
    "special_modified_bessel_k0": _function(lambda x: x.bessel_k(0), _negative),
    "special_modified_bessel_k1": _function(lambda x: x.bessel_k(1), _negative),
    "special_scaled_modified_bessel_k0": _function(lambda x: x.bessel_k(0, scaled=True), _negative),
    "special_scaled_modified_bessel_k1": _function(lambda x: x.bessel_k(1, scaled=True), _negative),
    "special_spherical_bessel_j0": _function(lambda x: x.sinc()),
    "special_zeta": _function(
        lambda x, q: x.zeta(q),
        lambda x, q: x < 1 or (q < 0 and not (x.contains_integer() or q.contains_integer())),
    ),
    "igamma": _function(lambda a, x: x.gamma_lower(a, regularized=1), _negative),
    "igammac": _function(lambda a, x: x.gamma_upper(a, regularized=1), _negative),
}

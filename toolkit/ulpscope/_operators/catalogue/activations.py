"""Activation functions."""

import math
from functools import partial
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._operators.balls import pi
from ulpscope._operators.elementwise import Form, elementwise, limits, scipy_special
from ulpscope._operators.estimates import taylor
from ulpscope._operators.gradients import saturation_noise
from ulpscope._operators.operator import Convention, Operator, Shape
from ulpscope._operators.tape import ball

from .arithmetic import maximum
from .elementary import logaddexp
from .special import ndtr

# The default `threshold` of softplus in torch and Paddle.
_THRESHOLD = 20


def _sigmoid(x: Any) -> Any:
    return (power := x.exp()) / (1 + power) if x.real.mid() < 0 else 1 / (1 + (-x).exp())


def _sigmoid_series(x: Any) -> Any:
    return 1 / (1 + (-x).exp()) if x[0] > 0 else x.exp() / (1 + x.exp())


def _sigmoid_ieee(x: Array) -> Array:
    power = np.exp(np.where(x.real < 0, x, -x))
    return np.where(x.real < 0, power, 1) / (1 + power)


def _softplus(x: Any) -> Any:
    return logaddexp(x, ball(0))


def _linear_past_threshold(**params: Any) -> dict[str, Any]:
    def ieee(x: Array, beta: float) -> Array:
        return np.where(beta * x > _THRESHOLD, x, np.logaddexp(beta * x, 0) / beta)

    def form(x: Any, beta: float) -> Any:
        return x if beta * x.mid() > _THRESHOLD else _softplus(beta * x) / beta

    op = elementwise("softplus", form, ieee, {}, "")
    return {"exact": op.exact, "orders": op.orders}


def _gelu(x: Any, approximate: str, sigmoid: Form = _sigmoid) -> Any:
    if approximate == "none":
        return x * ndtr(x)
    return x * sigmoid((8 / pi()).sqrt() * x * (1 + x * x * 44715 / 10**6))


def _gelu_ieee(x: Array, approximate: str) -> Array:
    if approximate == "none":
        return x * scipy_special("ndtr")(x)
    return x * _sigmoid_ieee(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))


def _elu(x: Any, alpha: float) -> Any:
    if not x.is_finite():
        return ball(-alpha)
    return x if x >= 0 else alpha * x.expm1() if x < 0 else x.union(alpha * x.expm1())


def _checked(x: Array, approximate: Any = "none", alpha: Any = 1, beta: Any = 1) -> Shape:
    if approximate not in ("none", "tanh"):
        raise ValueError("approximate must be 'none' or 'tanh'")
    if type(alpha) not in (int, float):
        raise ValueError("alpha must be a number")
    if type(beta) not in (int, float) or beta == 0:
        raise ValueError("beta must be a number other than 0")
    return x.shape


def _activation(name: str, form: Form, ieee: Form, aliases: str, **fields: Any) -> Operator:
    arguments = "".join(f", {param}={param}" for param in fields.get("params", ()))
    usual = {"scipy": "", "onnxruntime": "", "jax": f"jax.nn.{name}(x{arguments})"}
    usual |= {backend: f"{backend}.nn.functional.{name}(x{arguments})" for backend in ("torch", "paddle")}
    spellings = {backend: fields.pop(backend, text) for backend, text in usual.items()}
    fields.setdefault("gradients", {"x": {"noise": saturation_noise}})
    return elementwise(name, form, ieee, spellings, aliases, domain=_checked, **fields)


OPERATORS = (
    _activation(
        "sigmoid",
        _sigmoid,
        _sigmoid_ieee,
        "sigmoid special_expit expit",
        on_complex=True,
        estimate=taylor(_sigmoid_series),
        scipy="special.expit",
        torch="sigmoid",
        onnxruntime="Sigmoid",
    ),
    _activation(
        "log_sigmoid",
        lambda x: -_softplus(-x),
        lambda x: -np.logaddexp(-x, 0),
        "log_sigmoid log_sigmoid_forward log_expit",
        scipy="special.log_expit",
        torch="nn.functional.logsigmoid",
    ),
    _activation(
        "softplus",
        lambda x, beta: _softplus(beta * x) / beta,
        lambda x, beta: np.logaddexp(beta * x, 0) / beta,
        "softplus",
        params={"beta": 1},
        choices={"beta": (1, 2, 0.5)},
        conventions=[
            Convention(
                ("torch", "paddle"),
                f"softplus is linear past threshold={_THRESHOLD} in torch and Paddle",
                _linear_past_threshold,
            )
        ],
        scipy=lambda beta: "scipy.special.softplus(x)" if beta == 1 else None,
        jax=lambda beta: "jax.nn.softplus(x)" if beta == 1 else None,
        onnxruntime=lambda beta: "out = Softplus(x)" if beta == 1 else None,
    ),
    _activation(
        "silu",
        lambda x: x * _sigmoid(x),
        limits(lambda x: x * _sigmoid_ieee(x), -0.0, math.inf),
        "silu",
        on_complex=True,
        estimate=taylor(lambda x: x * _sigmoid_series(x)),
    ),
    _activation(
        "gelu",
        _gelu,
        limits(_gelu_ieee, -0.0, math.inf),
        "gelu",
        estimate=taylor(partial(_gelu, sigmoid=_sigmoid_series)),
        params={"approximate": "none"},
        choices={"approximate": ("none", "tanh")},
        paddle="paddle.nn.functional.gelu(x, approximate == 'tanh')",
        jax="jax.nn.gelu(x, approximate == 'tanh')",
        onnxruntime=lambda approximate: f'out = Gelu<approximate="{approximate}">(x)',
    ),
    _activation(
        "mish",
        lambda x: x * _softplus(x).tanh(),
        limits(lambda x: x * np.tanh(np.logaddexp(x, 0)), -0.0, math.inf),
        "mish",
        onnxruntime="Mish",
    ),
    _activation(
        "elu",
        _elu,
        lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
        "elu",
        params={"alpha": 1},
        choices={"alpha": (1, 0.5, 2)},
        onnxruntime=lambda alpha: f"out = Elu<alpha={float(alpha)!r}>(x)",
    ),
    _activation(
        "relu",
        lambda x: maximum(x, ball(0)),
        lambda x: np.maximum(x, 0),
        "relu",
        onnxruntime="Relu",
        unrounded=True,
        gradients={"x": {"unrounded": True}},
        integer_result="int",
    ),
)

"""Loss functions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, Format
from ulpscope._operators.balls import mapped
from ulpscope._operators.enclosures import (
    as_balls,
    by_signs,
    enclosing,
    in_orders,
    log,
    squares,
    summed,
)
from ulpscope._operators.operator import Convention, Operator, Shape

from .elementary import logaddexp
from .normalizations import log_softmax
from .reductions import average, total
from .statistics import log_sum_noise

_REDUCTIONS = ("mean", "sum", "none")
# The default `ignore_index` in torch and Paddle.
_IGNORED = -100


def _is_ignored(target: Array) -> Array:
    return np.asarray(target == _IGNORED, bool) & (target.ndim == 1)


def _reduce(losses: Array, reduction: str, order: str = "pairwise") -> Array:
    reducer = average if reduction == "mean" else total
    return losses if reduction == "none" else reducer(np.asarray(losses), None, False, order)


def _cross_entropy(x: Array, target: Array, order: str) -> Array:
    logs = log_softmax(x, -1, order)
    if target.ndim == 2:
        return -summed(target * logs, order)
    # Any other label that names no class leaves the result unknown.
    named = np.asarray(target[:, None] == np.arange(x.shape[1]).astype(target.dtype), bool)
    unknown = as_balls(math.nan) if x.dtype == object else math.nan
    losses = np.where(named.any(-1), -np.where(named, logs, 0).sum(-1), unknown)
    return np.where(_is_ignored(target), as_balls(0) if x.dtype == object else 0, losses)


def _counting_all(x: Array, target: Array, reduction: str = "mean", order: str = "pairwise") -> Array:
    return _reduce(_cross_entropy(x, target, order), reduction, order)


_LABEL_CONVENTIONS = (
    Convention(
        ("paddle",),
        f"Paddle's cross_entropy counts the ignored label {_IGNORED} in the mean",
        lambda reduction: {"exact": enclosing(_counting_all), "orders": in_orders(_counting_all)},
    ),
    Convention(
        ("torch", "paddle"),
        f"cross_entropy ignores the label {_IGNORED}",
        avoided=lambda x, target: (x, np.where(_is_ignored(target), 0, target)),
    ),
)


def _cross_entropy_noise(x: Array, target: Array, form: Format, reduction: str) -> Array:
    weights = np.abs(target).sum(-1) if target.ndim == 2 else 1
    return _reduce(log_sum_noise(x, form, -1, False) * weights, reduction)


def _softplus(x: Array) -> Array:
    return mapped(logaddexp, x, as_balls(0)) if x.dtype == object else np.logaddexp(0, x)


def _binary_cross_entropy(x: Array, target: Array, order: str) -> Array:
    if order == "forward":
        return np.maximum(x, 0) - x * target + np.log1p(np.exp(-np.abs(x)))
    return (1 - target) * _softplus(x) + target * _softplus(np.asarray(-x))


def _sigmoid_noise(x: Array, target: Array, dy: Array, form: Format, reduction: str) -> Array:
    """Libraries subtract the target from a rounded sigmoid."""
    share = np.abs(dy) / max(x.size, 1) if reduction == "mean" else np.abs(dy)
    return share * form.eps * (np.abs(target) + np.exp(-np.logaddexp(0, -x)))


def _kl_div(x: Array, target: Array, order: str) -> Array:
    logs = log(np.where(target == 0, 1, target))
    return target * logs - target * x if order == "forward" else target * (logs - x)


def _probabilities(x: Array) -> Array:
    return np.abs(x) / np.abs(x).sum(-1 if x.ndim else None, keepdims=True)


def _domain(x: Array, target: Array, reduction: Any) -> Shape:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be {' or '.join(map(repr, _REDUCTIONS))}")
    if x.shape != target.shape:
        raise ValueError("x and target must have the same shape")
    return x.shape if reduction == "none" else ()


def _class_domain(x: Array, target: Array, reduction: Any) -> Shape:
    if x.ndim != 2 or not x.shape[1] or target.shape not in (x.shape, x.shape[:1]):
        raise ValueError("x must be (samples, classes), and target the same or one class per sample")
    return _domain(x[:, 0], x[:, 0], reduction)


def _loss(name: str, losses: Callable[..., Array], paddle: str = "", **fields: Any) -> Operator:
    def loss(x: Array, target: Array, reduction: str = "mean", order: str = "pairwise") -> Array:
        each = losses(x, target, order)
        if name == "cross_entropy" and reduction == "mean" and target.ndim == 1:
            each = each[~_is_ignored(target)]
        return _reduce(each, reduction, order)

    call = f"nn.functional.{name}(x, target, reduction=reduction"
    declared: dict[str, Any] = {"domain": _domain, "axes": "mk,mk", "shapes": ((4, 8),)}
    return Operator(
        name,
        inputs=("x", "target"),
        exact=enclosing(loss),
        spellings={"torch": f"torch.{call})", "paddle": f"paddle.{call}{paddle})"},
        params={"reduction": "mean"},
        choices={"reduction": _REDUCTIONS},
        special=by_signs(loss, infinities=False) if name != "cross_entropy" else None,
        orders=in_orders(loss),
        complex_inputs=False,
        work=lambda x, target: 10 * math.prod(x),
        **declared | fields,
    )


OPERATORS = (
    _loss("mse_loss", lambda x, target, order: squares(x - target)),
    _loss(
        "cross_entropy",
        _cross_entropy,
        paddle=", soft_label=target.ndim == 2",
        domain=_class_domain,
        noise=_cross_entropy_noise,
        conventions=_LABEL_CONVENTIONS,
        prepare=lambda x, target: (x, _probabilities(target)),
    ),
    _loss(
        "binary_cross_entropy_with_logits",
        _binary_cross_entropy,
        gradients={"x": {"noise": _sigmoid_noise}, "target": {}},
        prepare=lambda x, target: (x, np.abs(target) % 1),
    ),
    _loss(
        "kl_div",
        _kl_div,
        cancels=True,
        prepare=lambda x, target: (np.log(_probabilities(x)), _probabilities(target)),
    ),
)

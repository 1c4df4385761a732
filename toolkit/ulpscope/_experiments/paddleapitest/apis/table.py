"""The table of Paddle's APIs: each one's signature, and its translation into a Plan."""

from collections.abc import Callable, Mapping
from typing import Any

from ulpscope._common.errors import UlpscopeError
from ulpscope._experiments.paddleapitest.arguments import Arguments
from ulpscope._experiments.paddleapitest.grammar import ApiCall
from ulpscope._experiments.paddleapitest.plan import Plan, View
from ulpscope._operators.catalogue.contractions import Labels, labels_of
from ulpscope._operators.lookup import CATALOGUE, find

Translation = Callable[[Arguments], Plan]
APIS: dict[str, tuple[str, Translation]] = {}
# Where an API lives: p is paddle itself.
_HOMES = {"p": "", "t": "Tensor.", "f": "nn.functional.", "l": "linalg.", "d": "fft."}


def add(homes: str, names: str, signature: str, translation: Translation) -> None:
    for name in names.split():
        APIS.update({f"paddle.{_HOMES[home]}{name}": (signature, translation) for home in homes})


def translate(call: ApiCall, changes: Mapping[str, Any]) -> tuple[Plan, Arguments]:
    """The call's meaning once `changes` replace some arguments, or UlpscopeError with why there is none."""
    if call.api not in APIS:
        raise UlpscopeError("the catalogue has no operator for it")
    signature, translation = APIS[call.api]
    a = Arguments(call, signature, changes)
    try:
        plan = translation(a)
    except UlpscopeError:
        raise
    except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:
        raise UlpscopeError(f"its shapes and arguments do not fit together: {error}") from error
    a.finish()
    return plan, a


def planned(
    a: Arguments, op: str, params: Mapping[str, Any], *inputs: tuple[Any, Any], **fields: Any
) -> Plan:
    """Each input is a tensor's name or view, and the labels of its own axes, or text such as "...mK"."""
    views = [View(x) if isinstance(x, str) else x for x, _ in inputs]
    axes = fields.pop("unused", {})
    for view, (_, labels) in zip(views, inputs, strict=True):
        rank = len(a.tensor(view.name).shape)
        axes[view.name] = labels_of(labels, rank) if isinstance(labels, str) else labels
    return Plan(find(CATALOGUE[op], dict(params)).taking(len(views)), views, axes, **fields)


def direct(op: str, axes: str, *params: str) -> Translation:
    """The translation of an API of one tensor x, whose `params` the operator takes by the same names."""
    return lambda a: planned(a, op, {name: a[name] for name in params}, ("x", axes))


def swapped(rank: int) -> tuple[int, ...]:
    return *range(rank - 2), rank - 1, rank - 2


def long_axes(rank: int, axis: Any) -> Labels:
    chosen = range(rank) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    return tuple(f"K{n}" if n in chosen or n - rank in chosen else n - rank for n in range(rank))

"""The catalogue: what each operator means, and how each framework spells it."""

from typing import Any

from .._errors import unknown
from . import linalg, reductions
from .base import Operator

CATALOGUE: dict[str, Operator] = {op.name: op for family in (linalg, reductions) for op in family.OPERATORS}


def find(op: Any, params: dict[str, Any] | None = None) -> Operator:
    """The operator of that name, with `params` set."""
    if not isinstance(op, Operator):
        if not isinstance(op, str) or op not in CATALOGUE:
            raise unknown("operator", op, CATALOGUE)
        op = CATALOGUE[op]
    return op.bind(params or {})

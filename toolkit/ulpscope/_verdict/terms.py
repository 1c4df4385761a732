"""The names that a verdict gives to sides and to what is wrong with them."""

import enum
from typing import NamedTuple

ROLES = ("actual", "expected")


class Cause(enum.StrEnum):
    ROUNDING = "rounding"
    ILL_CONDITIONED = "ill_conditioned"
    PRECISION_LOSS = "precision_loss"
    DIFFERENT_FORMULA = "different_formula"
    RANGE = "range"
    TYPE_SEMANTICS = "type_semantics"
    EMPTY_INPUT = "empty_input"
    NON_UNIQUE = "non_unique"
    UNDECIDED = "undecided"

    @property
    def words(self) -> str:
        return self.replace("_", " ")


class Symptom(NamedTuple):
    """A finer cause, such as a narrow accumulator."""

    name: str
    evidence: str
    advice: str
    # The cause that it proves, if it proves one.
    cause: Cause | None = None
    # No definition asks for it: errors that stay in place when the inputs are rotated, or unwritten results.
    is_never_meant: bool = False


class Edit(NamedTuple):
    # It completes "actual matches expected if ...". Ties are listed with "or".
    condition: str
    # The reference's source line, or "".
    place: str
    # The edit only rounds something to a narrower format.
    is_narrowing: bool
    # It changes a step that jumps, such as a rounding to integers.
    is_of_jump: bool = False
    # It rounds a running sum.
    is_accumulator: bool = False

"""The interpreter for torch. Promotion, replay, tracing and the others are handlers of `interpreter.py`."""

from .promotion import call_wide
from .recording import call_recorded
from .replay import call_exact
from .stepwise import call_stepwise

__all__ = ["call_exact", "call_recorded", "call_stepwise", "call_wide"]

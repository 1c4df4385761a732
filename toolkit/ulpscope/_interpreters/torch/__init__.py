"""The interpreter for torch. Promotion, replay and tracing are three handlers of `interpreter.py`."""

from .promotion import call_wide
from .recording import call_recorded
from .replay import call_exact

__all__ = ["call_exact", "call_recorded", "call_wide"]

"""The interpreter for JAX. A function is traced to a jaxpr, whose equations are then run another way."""

from .promotion import call_wide
from .recording import call_recorded
from .replay import call_exact

__all__ = ["call_exact", "call_recorded", "call_wide"]

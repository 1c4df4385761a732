"""The interpreter for NumPy, which hands a function arrays that intercept its calls.

Promotion's array is an ndarray, so that compiled code accepts it. Replay's must not be one, or `np.asarray`
would take values out of the replay unseen.
"""

from .promotion import call_wide
from .recording import call_recorded
from .replay import call_exact

__all__ = ["call_exact", "call_recorded", "call_wide"]

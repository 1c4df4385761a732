"""Whether a side is a black box, which must never be given another dtype or shape in this process."""

from ulpscope._sides.side import Inputs, Local, Side


def why_opaque(side: Side, inputs: Inputs) -> str:
    """What hides some of the side's operations, as a clause for a message. It is "" if all are seen."""
    return "" if isinstance(side, Local) else "it does not run in this process"

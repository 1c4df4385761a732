"""Recording one output of a transparent function on a tape."""

from collections.abc import Sequence
from typing import Any

from ulpscope._arrays.convert import outputs_of
from ulpscope._arrays.formats import Format
from ulpscope._common.errors import NoReference
from ulpscope._sides.gradients import input_names
from ulpscope._sides.outcome import JOINED
from ulpscope._sides.side import Inputs, Local, Side

from .lookup import entry_point
from .promotion import promote
from .tape import MOST_STEPS, Tape, TapeSlot
from .watch import Watch

# For its cost, a function whose steps are not seen is taken to pass over its inputs this often.
_STEPS_ASSUMED = 10


def record(side: Side, inputs: Inputs, form: Format, needs_steps: bool = False) -> Tape:
    """The steps of a function whose result has the format `form`. It must not be a black box.

    Without `needs_steps`, a function outside torch that cannot be recorded is promoted as a single step.
    """
    if not isinstance(side, Local) or side.pick == JOINED:
        raise NoReference("it is not one output of a function")
    local, framework = side.prepared(inputs), side.framework or side.backend or ""
    tape = Tape(inputs.arrays, input_names(local, inputs), form)

    def output(arguments: Sequence[Any]) -> Any:
        result = local.apply(arguments)
        return result if hasattr(result, "dtype") else [x for _, x in outputs_of(result)][side.pick or 0]

    try:
        with local.keeping_state():
            tape.result = entry_point(framework, "call_recorded")(output, local.arguments(inputs), tape)
    except Exception as error:
        if needs_steps or framework == "torch" or len(tape.steps) >= MOST_STEPS:
            raise NoReference(f"its steps cannot be recorded ({error})") from error
        return as_one_step(side, inputs, form)
    return tape


def as_one_step(side: Local, inputs: Inputs, form: Format) -> Tape:
    """A tape whose only step is the promoted function."""

    def promoted(*arrays: Any) -> Any:
        return promote(side, inputs, arrays, Watch(side.framework or side.backend or "", form.dtype))

    tape = Tape(inputs.arrays, input_names(side.prepared(inputs), inputs), form)
    tape.result = tape.add("the function", promoted, *map(TapeSlot, range(len(inputs.arrays))))
    tape.elements *= _STEPS_ASSUMED
    return tape

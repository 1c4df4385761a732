"""Recording one output of a transparent function on a tape."""

from collections.abc import Sequence
from typing import Any

from ulpscope._arrays.convert import outputs_of
from ulpscope._arrays.formats import Format
from ulpscope._common.errors import NoReference
from ulpscope._sides.outcome import JOINED
from ulpscope._sides.side import Inputs, Local, Side, signature_of

from .lookup import entry_point
from .promotion import promote
from .tape import Slot, Tape
from .watch import Watch


def _input_names(side: Local, inputs: Inputs) -> list[str]:
    signature = None if side.source else signature_of(side.function)
    parameters = signature.parameters.values() if signature else ()
    names = inputs.names or getattr(
        side.op, "inputs", [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
    )
    return [names[i] if i < len(names) else f"input {i}" for i in range(len(inputs.arrays))]


def record(side: Side, inputs: Inputs, form: Format) -> Tape:
    """The steps of a function whose result has the format `form`. It must not be a black box.

    Where the framework has no recorder, the promoted function is a single step.
    """
    if not isinstance(side, Local) or side.pick == JOINED:
        raise NoReference("it is not one output of a function")
    local = side.prepared(inputs)
    tape = Tape(inputs.arrays, _input_names(local, inputs), form)

    def output(arguments: Sequence[Any]) -> Any:
        return [value for _, value in outputs_of(local.apply(arguments))][side.pick or 0]

    def promoted(*arrays: Any) -> Any:
        return promote(side, inputs, arrays, Watch(side.framework, form.dtype))

    if call_recorded := entry_point(side.framework or side.backend or "", "call_recorded"):
        try:
            tape.result = call_recorded(output, local.arguments(inputs), tape)
        except Exception as error:
            raise NoReference(f"its steps cannot be recorded ({error})") from error
    else:
        tape.result = tape.add("function", promoted, *map(Slot, range(len(inputs.arrays))))
    return tape

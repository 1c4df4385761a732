"""Results made elsewhere: their file, and the sides that replay them."""

import dataclasses
import gzip
import hashlib
import json
import math
import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ulpscope._arrays.formats import Array
from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._arrays.frameworks.bits import encode
from ulpscope._common.errors import UlpscopeError, several, unknown, whole_number
from ulpscope._common.files import as_path, check_version
from ulpscope._common.result import Message, Result, count, plain, printable
from ulpscope._common.text import decoded
from ulpscope._operators.distributions import Cell, as_input_shapes
from ulpscope._operators.lookup import changed_params
from ulpscope._operators.operator import Operator

from .machine import platform_name, tags
from .outcome import STATUSES, Outcome, read_array
from .side import Computed, Inputs, Side
from .source import definition_source
from .worker.recorder import RECORDING_VERSION

MAX_BYTES = 2**28


def _key(op: str, params: Mapping[str, Any], arrays: Sequence[Array]) -> bytes:
    header = json.dumps([op, params, [(x.dtype.name, x.shape) for x in arrays]], sort_keys=True)
    return hashlib.sha256(header.encode() + b"".join(x.tobytes() for x in arrays)).digest()


def case_entry(op: Operator, arrays: Sequence[Any]) -> dict[str, Any]:
    return _entry(op.name, plain(changed_params(op)), arrays)


def function_entry(name: str, inputs: Inputs) -> dict[str, Any]:
    return _entry(name, keywords_of(inputs), inputs.arrays)


def _entry(name: str, params: Mapping[str, Any], arrays: Sequence[Any]) -> dict[str, Any]:
    return {"op": name, "params": params, "inputs": [encode(x.dtype.name, x) for x in arrays]}


def keywords_of(inputs: Inputs) -> dict[str, Any]:
    """What a function's case has in place of an operator's parameters."""
    return {"names": list(inputs.names), "options": plain(dict(inputs.options))}


@dataclass(frozen=True)
class RecordedCase:
    """`params` holds those that differ from the defaults. `origin` is a sweep's cell, seed and draw."""

    op: str
    params: Mapping[str, Any]
    inputs: tuple[Array, ...]
    results: Mapping[str, Outcome]
    origin: tuple[Cell, int, int] | None

    def as_inputs(self) -> Inputs:
        """For a function's case, with its keywords."""
        names, options = tuple(self.params["names"]), self.params["options"]
        return dataclasses.replace(Inputs.of(self.inputs), names=names, options=options)


@dataclass(frozen=True, repr=False, eq=False)
class Recording(Result):
    """What `load` gives for a recording. `recording[name]` is one of its sides, and replays only."""

    name: str
    machine: Mapping[str, str]
    sides: Mapping[str, Mapping[str, str]]
    cases: int
    _cases: Mapping[bytes, RecordedCase]
    # For a recording of a function, its source in each dtype. That is compared as text, and never run.
    _sources: Sequence[str] = ()
    # The name of that function; "" for operators.
    _definition: str = ""

    def __getitem__(self, name: str) -> "Recorded":
        if not isinstance(name, str) or name not in self.sides:
            raise unknown(f"side of {self.name}", name, self.sides)
        about = self.sides[name]
        own = f"{self.name}:{name}" if len(self.sides) > 1 else self.name
        return Recorded(
            own,
            backend=about["backend"],
            device=about["device"],
            title=about["function"],
            build=self,
            key=name,
        )

    def _of(self, op: Operator) -> list[RecordedCase]:
        params = plain(changed_params(op))
        return [case for case in self._cases.values() if case.op == op.name and case.params == params]

    def _message(self) -> Message:
        rows = []
        for name in self.sides:
            states = Counter(
                case.results[name].status for case in self._cases.values() if name in case.results
            )
            rows.append((name, self[name].label, ", ".join(f"{n:,} {state}" for state, n in states.items())))
        kinds = Counter(f"{case.op} {case.inputs[0].dtype}" for case in self._cases.values())
        where = ", ".join(filter(None, [platform_name(self.machine), self.machine.get("processor")]))
        built = [f"{key}: {self.machine[key]}" for key in ("system", "blas") if self.machine.get(key)]
        held = ", ".join(f"{kind} ({n:,})" for kind, n in kinds.items())
        return Message(f"{self.name}: {count(self.cases, 'case')} recorded on {where}", rows, [held, *built])


@dataclass(frozen=True, repr=False, kw_only=True)
class Recorded(Computed):
    """The side that a recording holds under the name `key`."""

    build: Recording = field()
    key: str
    reruns = False

    def about(self) -> Mapping[str, Any]:
        return {**self.build.sides[self.key], "machine": self.build.machine}

    def tags(self) -> list[str]:
        where, *settings = tags(self.build.machine, native=True)
        return [f"recorded on {where}", *settings]

    def check_definition(self, definition: Side | None) -> None:
        """Results that were recorded for one function are never held against another."""
        if definition and definition_source(definition) not in self.build._sources:
            raise UlpscopeError(
                f"{self.build.name} was recorded for {self.build._definition}, and this {definition.name} "
                "differs from it in source or weights. Use that definition, or record again."
            )

    def run(self, inputs: Inputs) -> Outcome:
        if self.op:
            key = _key(self.op.name, plain(changed_params(self.op)), inputs.arrays)
        else:
            key = _key(self.build._definition, keywords_of(inputs), inputs.arrays)
        case = self.build._cases.get(key)
        if case is None or self.key not in case.results:
            return Outcome(None, "unrecorded", f"{self.build.name} does not hold this case")
        found = case.results[self.key]
        return found if found.value is None else Outcome.picked({"": found.value.copy()}, 0)


def _texts(item: Any, required: Sequence[str]) -> dict[str, str]:
    if not all(isinstance(item[key], str) for key in (*item, *required)):
        raise TypeError
    return {key: printable(text[:300]) for key, text in item.items()}


def _case(item: Any, sides: Mapping[str, Any]) -> RecordedCase:
    origin = None
    if cell := item.get("cell"):
        kind = Cell.of(
            next(as_input_shapes([cell["shape"]])), cell["dtype"], cell["distribution"], cell["scale"]
        )
        origin = kind, whole_number("seed", cell["seed"]), whole_number("draw", cell["draw"])
    replies = item["results"]
    if not (isinstance(item["op"], str) and isinstance(item["params"], dict) and item["inputs"]):
        raise TypeError
    if any(name not in sides or reply["status"] not in STATUSES for name, reply in replies.items()):
        raise TypeError
    results = {name: Outcome.read(reply) for name, reply in replies.items()}
    return RecordedCase(item["op"], item["params"], tuple(map(read_array, item["inputs"])), results, origin)


def _definition(item: Any, cases: Sequence[RecordedCase]) -> tuple[list[str], str]:
    for each in map(RecordedCase.as_inputs, cases):
        if len(each.names) not in (0, len(each.arrays)) or not isinstance(each.options, dict):
            raise TypeError
    return ["\n".join(lines) for lines in item["sources"]], printable(item["name"])


def _document(path: Path) -> Any:
    with path.open("rb") as file:
        # Browsers and mail programs may have unpacked it.
        zipped = file.peek(2).startswith(b"\x1f\x8b")
        data = (gzip.GzipFile(fileobj=file) if zipped else file).read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise UlpscopeError(f"it unpacks to more than {MAX_BYTES // 2**20} MiB")
    document = json.loads(data)
    if not isinstance(document, dict) or document.get("format") != "recording":
        raise UlpscopeError("it is JSON, but not a recording")
    check_version(document, RECORDING_VERSION)
    return document


def looks_like_recording(path: Path) -> bool:
    """By its usual name, or by its format key, which a program that sorts keys puts after the cases."""
    if path.name.lower().endswith(".json.gz"):
        return True
    try:
        with path.open("rb") as file:
            text = decoded(file)
            seen = text.read(2**16)
            for _ in range(MAX_BYTES // 2**20) if seen.lstrip().startswith("{") else ():
                if re.search(r'"format"\s*:\s*"recording"', seen):
                    return True
                if not (more := text.read(2**20)):
                    break
                seen = seen[-200:] + more
    except (OSError, EOFError, zlib.error, UlpscopeError):
        pass
    return False


def read_recording(path: Path) -> Recording:
    try:
        document = _document(path)
        host = _texts(document["machine"], ("platform", "architecture"))
        required = ("backend", "device", "version", "function")
        sides = {name: _texts(side, required) for name, side in document["sides"].items()}
        if not sides or any(side["backend"] not in FRAMEWORKS for side in sides.values()):
            raise UlpscopeError("it names no backend that this release knows")
        cases = [_case(item, sides) for item in document["cases"]]
        if any(math.prod(n or 1 for n in x.shape) > MAX_BYTES for case in cases for x in case.inputs):
            raise UlpscopeError("an empty array in it claims an enormous shape")
        definition = _definition(document["definition"], cases) if document["format_version"] > 1 else ()
        keyed = {_key(case.op, case.params, case.inputs): case for case in cases}
    except UlpscopeError as error:
        raise UlpscopeError(f"Cannot read {path}: {str(error).rstrip('.')}.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError, RecursionError) as error:
        raise UlpscopeError(f"Cannot read {path}: it is empty, truncated or damaged ({error}).") from error
    except OSError as error:
        raise UlpscopeError(f"Cannot read {path}: {error.strerror}.") from error
    except (KeyError, TypeError, AttributeError, OverflowError) as error:
        raise UlpscopeError(f"Cannot read {path}: a field of the recording is missing or damaged.") from error
    name = path.name.removesuffix(".gz").removesuffix(".json")
    return Recording(name, host, sides, len(keyed), keyed, *definition)


def as_recordings(given: Any) -> list[Recording]:
    """None, one or several, each loaded or a path."""
    none = given is None or (isinstance(given, list | tuple) and not given)
    items = [] if none else several("recordings", given)
    return [item if isinstance(item, Recording) else read_recording(as_path(item)) for item in items]

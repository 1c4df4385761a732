"""Takes steps out of a run: as a comparison, or as a script with saved inputs."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ulpscope._arrays.convert import to_array
from ulpscope._arrays.formats import as_dtype, round_to
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.files import as_path, check_free, write_file, write_text
from ulpscope._compare.compare import compare
from ulpscope._compare.comparison import Comparison
from ulpscope._experiments.export.codegen import comment
from ulpscope._interpreters.torch.calls import Call
from ulpscope._interpreters.torch.float64 import is_repeatable
from ulpscope._interpreters.torch.places import StepKey
from ulpscope._interpreters.torch.shadows import is_float, span, whole

from . import thresholds as limits
from .recorder import checksum
from .traced_run import TracedRun
from .widening import Widened

_LITERALS = torch.dtype | torch.layout | torch.memory_format | int | float | complex | str | None
_SCRIPT = '''from pathlib import Path

import torch
from safetensors.torch import load_file

saved = load_file(Path(__file__).with_suffix(".safetensors"))


def load(name, shape, strides, dtype, device="cpu"):
    """Kernels are chosen by layout too, so each input has the strides that it had."""
    return saved[name].clone().view(dtype).to(device).as_strided(shape, strides)


def error(result):
    """Relative, in the 2-norm, against the same steps in float64."""
    exact = saved["reference"]
    result = result.cpu().resolve_conj()
    result = (torch.view_as_real(result) if result.is_complex() else result).double()
    finite = result.isfinite() & exact.isfinite()
    unmatched = ~finite & (result != exact) & ~(result.isnan() & exact.isnan())
    gap = (result - exact)[finite].norm()
    relative = gap and gap / exact[finite].norm()
    broken = f"{{(~result.isfinite()).sum()}} NaN or infinity, of which {{unmatched.sum()}} not in float64"
    return f"{{relative:.3g}} relative error" + ("" if finite.all() else f"; {{broken}}")


{body}

print("here:  ", error({result}))
print("traced:", error(saved["traced"]))
'''


def _geometry(x: Any) -> tuple[Any, ...]:
    return x.dtype, tuple(x.shape), x.stride(), x.storage_offset()


def _real(x: Any) -> Any:
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).cpu().contiguous().clone()


def loading(name: str, x: Any, saved: dict[str, Any]) -> str:
    """Add a tensor to those that are saved, and return the code that loads it."""
    if span(x) > 2 * x.numel():  # a slice of something far larger
        x = x.contiguous()
    saved[name] = whole(x, x.dtype)[x.storage_offset() :][: span(x)].cpu().clone().view(torch.uint8)
    device = "" if x.is_cpu else f", {str(x.device)!r}"
    return f"load({name!r}, {tuple(x.shape)}, {x.stride()}, {x.dtype}{device})"


class _Transcriber(Widened):
    """A plain rerun that writes some steps down as code."""

    def __init__(self, keys: Collection[StepKey], until: StepKey) -> None:
        super().__init__(until=until)
        self.keys, self.source, self.result = keys, "", ""
        self.lines: list[str] = []
        self.saved: dict[str, Any] = {}
        self.custom: set[str] = set()
        # By storage: the name and geometry of the tensor that the script makes there, and the names of those
        # that it loads, by geometry.
        self._made: dict[Any, tuple[str, tuple[Any, ...]]] = {}
        self._loaded: dict[Any, dict[tuple[Any, ...], str]] = {}

    def _load(self, x: Any) -> str:
        name = f"x{len(self.saved)}"
        self.lines.append(f"{name} = {loading(name, x, self.saved)}")
        return name

    def _tensor(self, x: Any) -> str:
        storage, geometry = x.untyped_storage(), _geometry(x)
        name, own = self._made.get(storage, ("", ()))
        if not name or own[0].itemsize != x.dtype.itemsize:
            if geometry not in (loaded := self._loaded.setdefault(storage, {})):
                loaded[geometry] = self._load(x)
            name, own = loaded[geometry], geometry
        if own[0] != x.dtype:
            name += f".view({x.dtype})"
        if own[1:] != geometry[1:]:
            name += f".as_strided{geometry[1:]}"
        name = f"{name}.conj()" if x.is_conj() else name
        return f"torch._neg_view({name})" if x.is_neg() else name

    def _code(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._code, value))}]"
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        if isinstance(value, float | complex) and not math.isfinite(abs(value)):
            return f"{type(value).__name__}({str(value)!r})"
        if isinstance(value, _LITERALS):
            return repr(value)
        raise UlpscopeError(f"The step takes a {type(value).__name__}, which cannot be saved.")

    def step(self, call: Call, key: StepKey) -> Any:
        if key not in self.keys:
            for x in call.written:  # what the script holds of it is now out of date
                self._made.pop(x.untyped_storage(), None)
                self._loaded.pop(x.untyped_storage(), None)
            return super().step(call, key)
        if not call.is_dense or not is_repeatable(call):
            raise UlpscopeError("A step that is random, or has sparse or nested tensors, cannot be saved.")
        if key.source != self.source:
            self.source = key.source
            self.lines.append(comment(key.source).rstrip())
        given = [*map(self._code, call.args), *(f"{k}={self._code(v)}" for k, v in call.kwargs.items())]
        name = f"y{len(self.lines)}"
        self.lines.append(f"{name} = torch.ops.{call.func}({', '.join(given)})")
        self.custom |= {call.op} if call.is_custom else set()
        try:
            return super().step(call, key)
        finally:
            returns = call.func._schema.returns
            several = len(returns) > 1 or any("List" in str(each.type) for each in returns)
            for place, x in enumerate(call.results):
                if not any(x is each for each in call.written) and not call.is_view:
                    self._made[x.untyped_storage()] = f"{name}[{place}]" if several else name, _geometry(x)
            if self.last is not None and call.is_view:
                self.result = f"{name}[0]" if several else name
            elif self.last is not None:
                self.result = self._tensor(self.last)


def _results(run: TracedRun, part: Sequence[int], rerun: Widened) -> tuple[Any, Any]:
    """The last step's result in its own dtype, and in float64 with all of the steps widened."""
    row = run.rows[part[-1]]
    if row.dtype is None:
        raise UlpscopeError(f"Step {row.index} ({row.key.op}) gives no tensor.")
    if row.blind and math.isnan(row.scores.strict):
        raise UlpscopeError(f"Step {row.index} ({row.key.op}) has no reference: {row.blind}.")
    run.subject.run(rerun)
    got, want = rerun.last_wide, run.result_of(row.index, part)
    if got is not None and want is not None:
        is_same = math.isclose(checksum(got), row.checksum, rel_tol=limits.CHECKSUM_RTOL)
        if is_same or not row.checksum:
            return got.to(row.dtype), want
    raise UlpscopeError(
        "The function, its weights or its inputs have changed since the trace. Trace it again."
    )


def comparison(run: TracedRun, part: Sequence[int]) -> Comparison:
    got, want = _results(run, part, Widened(until=run.rows[part[-1]].key))
    return compare(got, round_to(to_array(want), as_dtype(got.dtype)) if is_float(got) else want)


def script_path(path: Any, overwrite: bool) -> Path:
    if (script := as_path(path)).suffix != ".py":
        raise UlpscopeError(
            f"The reproducer is a Python script, so end its name in .py, unlike {script.name}."
        )
    for each in (script, script.with_suffix(".safetensors")):
        check_free(each, overwrite)
    return script


class Reproducer(NamedTuple):
    """`body` makes `result` from the `saved` inputs. It was `got` in the trace, and should be `want`."""

    title: str
    remarks: Sequence[str]
    body: Sequence[str]
    result: str
    saved: dict[str, Any]
    got: Any
    want: Any

    def write(self, script: Path, overwrite: bool) -> str:
        from safetensors.torch import save_file

        saved = self.saved | {"traced": _real(self.got).double(), "reference": _real(self.want).double()}
        origin = f"Written by ulpscope with torch {torch.__version__}."
        head = "".join(
            map(comment, [f"{self.title}, on the inputs that it received. {origin}", *self.remarks])
        )
        write_file(script.with_suffix(".safetensors"), lambda to: save_file(saved, to), overwrite)
        return write_text(
            script, head + _SCRIPT.format(body="\n".join(self.body), result=self.result), overwrite
        )


def export(run: TracedRun, part: Sequence[int], title: str, path: Any, overwrite: bool) -> str:
    script, code = script_path(path, overwrite), _Transcriber(run.keys(part), run.rows[part[-1]].key)
    got, want = _results(run, part, code)
    remarks = [f"First import the library that registers {op}." for op in sorted(code.custom)]
    return Reproducer(title, remarks, code.lines, code.result, code.saved, got, want).write(script, overwrite)

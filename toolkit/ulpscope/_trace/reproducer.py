"""Takes steps out of a run: as a comparison, or as a script with saved inputs."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch

from ulpscope._arrays.convert import to_array
from ulpscope._arrays.formats import as_dtype, round_to
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.files import as_path, check_free, write_file, write_text
from ulpscope._compare.compare import compare
from ulpscope._compare.comparison import Comparison
from ulpscope._experiments.export.codegen import comment
from ulpscope._interpreters.key import Key
from ulpscope._interpreters.torch.calls import Call, span
from ulpscope._interpreters.torch.shadows import is_float, whole

from .evidence import Evidence
from .recorder import checksum
from .widening import Widened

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
    return f"{{relative:.3g}} relative error" + f"; {{broken}}" * (not finite.all())


{body}

print("here:  ", error({result}))
print("traced:", error(saved["traced"]))
'''


def _geometry(x: Any) -> tuple[Any, ...]:
    return x.dtype, tuple(x.shape), x.stride(), x.storage_offset()


def _real(x: Any) -> Any:
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).cpu().contiguous().clone()


class _Writer(Widened):
    """A plain rerun that writes some steps down as code."""

    def __init__(self, keys: Collection[Key], until: Key) -> None:
        super().__init__(lambda key: False, until=until)
        self.keys, self.source, self.result = keys, "", ""
        self.lines: list[str] = []
        self.saved: dict[str, Any] = {}
        self.custom: set[str] = set()
        # By storage: the name of the tensor that a written step made there, and its geometry.
        self._made: dict[Any, tuple[str, tuple[Any, ...]]] = {}
        self._loaded: dict[tuple[Any, ...], str] = {}

    def _load(self, x: Any) -> str:
        name = f"x{len(self.saved)}"
        if span(x) > 2 * x.numel():  # a slice of something far larger
            x = x.contiguous()
        row = whole(x, x.dtype)[x.storage_offset() :][: span(x)]
        self.saved[name] = row.cpu().clone().view(torch.uint8)
        device = f", {str(x.device)!r}" * (x.device.type != "cpu")
        self.lines.append(f"{name} = load({name!r}, {tuple(x.shape)}, {x.stride()}, {x.dtype}{device})")
        return name

    def _tensor(self, x: Any) -> str:
        storage, geometry = x.untyped_storage(), _geometry(x)
        name, own = self._made.get(storage, ("", ()))
        if not name or own[0].itemsize != x.dtype.itemsize:
            if (key := (storage, geometry)) not in self._loaded:
                self._loaded[key] = self._load(x)
            name = self._loaded[key]
        else:
            name += f".view({x.dtype})" * (own[0] != x.dtype)
            name += ".as_strided({}, {}, {})".format(*geometry[1:]) * (own[1:] != geometry[1:])
        name += ".conj()" * x.is_conj()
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
        if isinstance(
            value, torch.dtype | torch.layout | torch.memory_format | int | float | complex | str | None
        ):
            return repr(value)
        raise UlpscopeError(f"The step takes a {type(value).__name__}, which cannot be saved.")

    def step(self, call: Call, key: Key) -> Any:
        if key not in self.keys:
            for x in call.written:  # what the script holds of it is now out of date
                self._made.pop(x.untyped_storage(), None)
                self._loaded = {
                    k: name for k, name in self._loaded.items() if k[0] is not x.untyped_storage()
                }
            return super().step(call, key)
        if not call.is_dense or call.is_random:
            raise UlpscopeError(
                "A step that is random, or works on sparse or nested tensors, cannot be saved."
            )
        if key[1] != self.source:
            self.source = key[1]
            self.lines.append(comment(key[1]).rstrip())
        given = [*map(self._code, call.args), *(f"{k}={self._code(v)}" for k, v in call.kwargs.items())]
        name = f"y{len(self.lines)}"
        self.lines.append(f"{name} = torch.ops.{call.func}({', '.join(given)})")
        self.custom |= {call.op} if call.is_custom else set()
        try:
            return super().step(call, key)
        finally:
            several = len(call.func._schema.returns) > 1 or "List" in str(
                call.func._schema.returns and call.func._schema.returns[0].type
            )
            for place, x in enumerate(call.results):
                if not any(x is each for each in call.written) and not call.is_view:
                    self._made[x.untyped_storage()] = name + f"[{place}]" * several, _geometry(x)
            if key == self.until and self.shown is not None:
                self.result = name + "[0]" * several if call.is_view else self._tensor(self.shown)


def _rerun(evidence: Evidence, part: Sequence[int], run: Widened) -> tuple[Any, Any]:
    """The last step's result in its own dtype, and in float64 with all of the steps widened."""
    row = evidence.rows[part[-1]]
    if row.dtype is None:
        raise UlpscopeError(f"Step {row.index} ({row.key[2]}) gives no tensor.")
    if row.blind and math.isnan(row.scores.strict):
        raise UlpscopeError(f"Step {row.index} ({row.key[2]}) has no reference: {row.blind}.")
    evidence.subject.run(run)
    wide = evidence.result_of(row.index, part)
    if (
        not run.seen
        or not wide
        or (row.checksum and not math.isclose(checksum(run.seen[0]), row.checksum, rel_tol=1e-3))
    ):
        raise UlpscopeError(
            "The function, its weights or its inputs have changed since the trace. Trace it again."
        )
    return run.seen[0].to(row.dtype), wide[0]


def comparison(evidence: Evidence, part: Sequence[int]) -> Comparison:
    got, want = _rerun(evidence, part, Widened(lambda key: False, until=evidence.rows[part[-1]].key))
    return compare(got, round_to(to_array(want), as_dtype(got.dtype)) if is_float(got) else want)


def export(evidence: Evidence, part: Sequence[int], title: str, path: Any, overwrite: bool) -> str:
    from safetensors.torch import save_file

    if (script := as_path(path)).suffix != ".py":
        raise UlpscopeError(
            f"The reproducer is a Python script, so end its name in .py, unlike {script.name}."
        )
    data = script.with_suffix(".safetensors")
    for each in (script, data):
        check_free(each, overwrite)
    run = _Writer({evidence.rows[index].key for index in part}, evidence.rows[part[-1]].key)
    got, want = _rerun(evidence, part, run)
    saved = run.saved | {"traced": _real(got).double(), "reference": _real(want).double()}
    head = comment(
        f"{title}, on the inputs that it received. Written by ulpscope with torch {torch.__version__}."
    )
    head += "".join(comment(f"First import the library that registers {op}.") for op in sorted(run.custom))
    write_file(data, lambda to: save_file(saved, to), overwrite)
    return write_text(script, head + _SCRIPT.format(body="\n".join(run.lines), result=run.result), overwrite)

"""What decides a sweep's rows besides its arguments: the code that runs, and the state it runs in."""

import contextlib
import functools
import hashlib
import importlib
import operator
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ulpscope._arrays.flush_to_zero import _flushing
from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._sides.machine import versions
from ulpscope._sides.recording import Recorded
from ulpscope._sides.remote import Remote
from ulpscope._sides.side import Runnable, Side
from ulpscope._verdict.function_spec import FunctionSpec

from .digest import Digest
from .job import Job
from .rows import side_names

# A function that fills a cache or counts its calls is still the same function. By its id and the digest
# that a sweep left it with, this holds the digest that it had before.
_earlier: dict[tuple[int, str | None], str | None] = {}
# What changes torch's rounding or its choice of kernel. A name that ends in () is called.
_TORCH_SETTINGS = (
    "get_default_dtype()",
    "get_default_device()",
    "get_float32_matmul_precision()",
    "are_deterministic_algorithms_enabled()",
    *(f"backends.{each}.fp32_precision" for each in ("cuda.matmul", "cudnn.conv", "cudnn.rnn")),
    *(f"backends.mkldnn.{each}.fp32_precision" for each in ("matmul", "conv", "rnn")),
    *(f"backends.mkldnn.{each}" for each in ("enabled", "deterministic", "allow_tf32")),
    *(f"backends.cudnn.{each}" for each in ("enabled", "deterministic", "benchmark", "allow_tf32")),
    *(f"backends.cuda.matmul.allow_{each}_reduced_precision_reduction" for each in ("fp16", "bf16")),
    "backends.cuda.matmul.allow_fp16_accumulation",
    *(f"backends.cuda.{each}_sdp_enabled()" for each in ("flash", "mem_efficient", "math", "cudnn")),
    "backends.cuda.fp16_bf16_reduction_math_sdp_allowed()",
    "backends.mha.get_fastpath_enabled()",
    "backends.opt_einsum.enabled",
)


@functools.cache
def own_code() -> str:
    """A clone changes from day to day under one version number."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(b"".join(file.read_bytes().splitlines()) for file in files)).hexdigest()


def _side(side: Side) -> Digest:
    parts: list[Any] = [side.function if side.source is None else side.source]
    parts += [side.backend, side.device, side.wrt, side.pick]
    if isinstance(side, Runnable):
        parts += [dict(side.keywords), side.names, dict(side.options)]
    if isinstance(side, Recorded):
        cases = side.build._cases
        held = hashlib.sha256()
        for key, case in cases.items():
            if found := case.results.get(side.key):
                value = (
                    ()
                    if found.value is None
                    else (found.value.dtype, found.value.shape, found.value.tobytes())
                )
                held.update(ascii((key, found.status, found.reason, value)).encode())
        parts += [held.hexdigest(), dict(side.about())]
    elif isinstance(side, Remote):
        env = side.build
        parts += [dict(side.about()), list(env.requirements), dict(env.variables), env.timeout]
    module = getattr(side.function, "imports", None)
    if not isinstance(module, str) or module.partition(".")[0] == side.backend in FRAMEWORKS:
        return Digest(*parts)
    if side.build is None:
        with contextlib.suppress(ImportError):
            return Digest(*parts, importlib.import_module(module))
    digest = Digest(*parts)
    digest.value, digest.doubt = None, f"it imports {module}, which cannot be read from here"
    return digest


class Identity:
    def __init__(self, job: Job) -> None:
        self._job = job
        named = zip(side_names(job.sides), job.sides, strict=True)
        self._parts = {f"the side {name}": (id(side.function), _side(side)) for name, side in named}
        if op := job.own_operator:
            self._parts[f"the operator {op.name}"] = id(op.exact), Digest(op.exact)
        if isinstance(job.spec, FunctionSpec) and (definition := job.spec.definition):
            self._parts["the definition"] = id(definition.function), _side(definition)
        if (example := job.spec.example) and callable(example.given):
            self._parts["the draw function"] = id(example.given), Digest(example.given)
        elif example:
            inputs = example.inputs
            views = [(i, each.strides, each.offset) for i, each in enumerate(inputs.layouts) if each]
            digest = Digest(inputs.given, inputs.names, dict(inputs.options), views)
            self._parts["the example"] = id(example), digest
        self.digests = {name: digest for name, (_, digest) in self._parts.items()}
        self.libraries = {
            key: value for each in self.digests.values() for key, value in each.libraries.items()
        }
        in_torch = any(side.backend == "torch" and not side.build for side in job.sides)
        self.torch: Any = sys.modules.get("torch") if in_torch or "torch" in self.libraries else None

    def versions(self) -> dict[str, str]:
        """Of the sides' backends, and of the frameworks that the user's functions refer to."""
        used = {name: FRAMEWORKS[name].version() for name in self.libraries if name in FRAMEWORKS}
        return versions(self._job.sides) | used

    def _settings(self) -> dict[str, str]:
        found = {"ulpscope's code": own_code(), "flush-to-zero mode": str(_flushing())}
        for name in _TORCH_SETTINGS if self.torch else ():
            # A release lacks some, and the older switches raise once the newer ones have been used.
            with contextlib.suppress(AttributeError, RuntimeError):
                value = operator.attrgetter(name.removesuffix("()"))(self.torch)
                found[f"torch.{name}"] = str(value() if name.endswith("()") else value)
        if self.torch:
            dtypes = (
                self.torch.get_autocast_dtype(x) for x in ("cpu", "cuda") if self.torch.is_autocast_enabled(x)
            )
            found["torch.autocast"] = ", ".join(map(str, dtypes)) or "off"
        return found

    def stored(self) -> dict[str, str | None]:
        """What a later run has to match. None stands for what could not be read, and matches nothing."""
        found = {
            name: _earlier.get((key, each.value), each.value) for name, (key, each) in self._parts.items()
        }
        return found | self._settings()

    def marks(self) -> dict[str, str]:
        """What a worker has to match, as far as it has them too."""
        found = {key: value for each in self.digests.values() for key, value in each.definitions.items()}
        return self.libraries | versions(self._job.sides) | found | self._settings()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Notes what the functions change in themselves."""
        before = self.stored()
        try:
            yield
        finally:
            for name, (key, digest) in Identity(self._job)._parts.items():
                if digest.value not in (None, before[name]):
                    _earlier[key, digest.value] = before[name]

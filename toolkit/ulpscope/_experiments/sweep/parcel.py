"""A job as bytes for a worker, and the worker's check that it has the same job."""

import contextlib
import dataclasses
import importlib
import io
import os
import pickle
import runpy
import sys
import types
from dataclasses import dataclass
from typing import Any, cast

from ulpscope._common.errors import UlpscopeError
from ulpscope._operators.lookup import CATALOGUE, find
from ulpscope._operators.operator import Operator
from ulpscope._sides.remote import Remote
from ulpscope._sides.side import Computed, Runnable, Side
from ulpscope._sides.source import standalone
from ulpscope._sides.worker.failures import one_line
from ulpscope._verdict.operator_spec import OperatorSpec
from ulpscope._verdict.trial import Spec

from .identity import Identity, own_code
from .job import Job
from .triton import reduce_kernel


def _from_file(path: str, module: str, name: str) -> Any:
    if (folder := os.path.dirname(path)) not in sys.path:
        sys.path.append(folder)
    with contextlib.redirect_stdout(sys.stderr):
        return runpy.run_path(path, run_name=module)[name]


def _was_run(scope: dict[str, Any]) -> bool:
    """Whether these are the globals of a file that the command line ran for FILE.py:NAME."""
    named = os.path.basename(scope.get("__file__") or "") == f"{scope.get('__name__')}.py" != "__main__.py"
    return named and scope.get("__spec__", True) is None


def _by_name(contents: Any) -> bytes:
    """The worker imports what it can, so that a module's compiled kernels are loaded and registered there."""
    base: Any = pickle.Pickler
    with contextlib.suppress(ImportError):
        base = importlib.import_module("cloudpickle").Pickler

    class Pickler(base):
        def reducer_override(self, item: Any) -> Any:
            scope = item.__globals__ if isinstance(item, types.FunctionType) else {}
            if _was_run(scope):
                for name in (name for name, value in scope.items() if value is item):
                    return _from_file, (os.path.abspath(scope["__file__"]), scope["__name__"], name)
            if (kernel := reduce_kernel(item)) is not NotImplemented:
                return kernel
            return NotImplemented if base is pickle.Pickler else super().reducer_override(item)

    Pickler(buffer := io.BytesIO()).dump(contents)
    return buffer.getvalue()


def _by_value(contents: Any, modules: set[str]) -> bytes:
    """For a worker that lacks the user's modules, or has them in another state."""
    import cloudpickle

    with contextlib.ExitStack() as stack:
        for name in (modules & sys.modules.keys()) - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return cloudpickle.dumps(contents)


def _unresolved(side: Side) -> Side:
    if isinstance(side, Remote):
        side = dataclasses.replace(side, text=standalone(side))
    if isinstance(side, Runnable) and side.source:
        side = dataclasses.replace(side, function=None)
    return dataclasses.replace(side, op=None) if isinstance(side, Computed) else side


def _packed(job: Job) -> tuple[Spec, str, dict[str, Any]]:
    """The spec, without an operator of the catalogue, and then the name and parameters to find that by."""
    if not isinstance(spec := job.spec, OperatorSpec) or job.own_operator:
        return spec, "", {}
    op, absent = spec.op, cast(Operator, None)
    params = {name: op.params[name] for name in op.given}
    params |= {} if op.wrt is None else {"grad": op.inputs[op.wrt]}
    return dataclasses.replace(spec, op=absent), (op.forward or op).name, params


@dataclass(frozen=True)
class Parcel:
    """`forms` are pickles of one job, of which the worker takes the first that gives it the same job."""

    forms: tuple[bytes, ...]
    python: tuple[int, int]
    marks: dict[str, str]
    digests: dict[str, str | None]
    torch_threads: int

    @classmethod
    def of(cls, job: Job, prepared: bool = False) -> "Parcel":
        """`prepared` workers have run an initializer, so their modules are meant to be in another state."""
        identity = Identity(job)
        contents = *_packed(job), list(map(_unresolved, job.sides)), job.cells, job.seeds, job.draws
        modules = {name for digest in identity.digests.values() for name in digest.modules}
        forms, errors = [], []
        for pack in [_by_name, lambda contents: _by_value(contents, modules)] if modules else [_by_name]:
            try:
                forms.append(pack(contents))
            except Exception as error:
                errors.append(error)
        if not forms:
            raise UlpscopeError(
                f"A side or the operator cannot be sent to another process ({one_line(str(errors[0]))}). "
                "Define it at the top of a module that the workers can import, or use threads."
            ) from errors[0]
        threads = identity.torch.get_num_threads() if identity.torch else 0
        digests = {} if prepared else {name: each.value for name, each in identity.digests.items()}
        return cls(tuple(dict.fromkeys(forms)), sys.version_info[:2], identity.marks(), digests, threads)

    def _load(self, form: bytes) -> tuple[Job, bool]:
        """The job, and whether even the data that its functions refer to are the caller's."""
        try:
            spec, name, params, sides, *axes = pickle.loads(form)  # the caller's own objects, never a file's
            if name:
                spec = dataclasses.replace(spec, op=find(CATALOGUE[name], params))
            job = Job(spec, list(map(spec.side, sides)), *axes)
        except Exception as error:
            cause = f"{type(error).__name__}: {one_line(str(error)).rstrip('.')}"
            raise UlpscopeError(f"A worker cannot load a side or the operator: {cause}.") from error
        identity = Identity(job)
        for name, found in identity.marks().items():
            if (wanted := self.marks.get(name, found)) != found:
                raise UlpscopeError(
                    f"A worker differs from this process in {name} ({found:.24}, not {wanted:.24}). Give the "
                    "workers the same code and settings, and restart them."
                )
        return job, all(
            self.digests.get(name) in (None, each.value) for name, each in identity.digests.items()
        )

    def open(self) -> Job:
        if self.python != sys.version_info[:2]:
            here, there = (".".join(map(str, each)) for each in (self.python, sys.version_info[:2]))
            raise UlpscopeError(f"A worker has Python {there}, not {here}. Give the workers the same.")
        if self.marks.get("ulpscope's code", own_code()) != own_code():
            raise UlpscopeError(
                "A worker differs from this process in ulpscope's code. Install the same ulpscope on the "
                "workers, and restart them."
            )
        jobs, errors = [], []
        for form in self.forms:
            try:
                job, identical = self._load(form)
            except UlpscopeError as error:
                errors.append(error)
                continue
            if identical:
                return job
            jobs.append(job)
        if not jobs:
            raise errors[-1]
        # The last is the copy of the caller's own, if that could be made.
        return jobs[-1]

    def match_threads(self) -> None:
        """Torch splits a long sum among its threads, so their number shows in the rows. Dask sets it to 1."""
        torch: Any = sys.modules.get("torch")
        if self.torch_threads and torch and torch.get_num_threads() != self.torch_threads:
            torch.set_num_threads(self.torch_threads)

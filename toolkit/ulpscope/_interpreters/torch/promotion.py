"""A torch function in float64: its tensors, weights and dtype arguments are all widened."""

import contextlib
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ulpscope._arrays.convert import to_array
from ulpscope._interpreters.watch import Watch, compared

_KEYED = {"sort", "topk", "argmax", "argmin", "max", "min", "median"}
_KEYED |= {"_linalg_eigh", "linalg_eig", "_linalg_svd", "linalg_qr"}
_DRAWS = re.compile(r"rand|bernoulli|normal|uniform|multinomial|poisson|exponential|native_dropout")
ESCAPES = {"numpy", "__array__", "data_ptr", "__dlpack__"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def wide_dtype(dtype: Any) -> Any:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def _is_narrow(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and wide_dtype(value.dtype) != value.dtype


def is_random(func: Any) -> bool:
    """Attention and recurrent kernels are tagged so even without dropout."""
    return torch.Tag.nondeterministic_seeded in func.tags and bool(_DRAWS.search(func.name()))


def _storages(tree: Any) -> list[int]:
    tensors = (x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.layout == torch.strided)
    return [x.untyped_storage()._cdata for x in tensors]


class _Widener:
    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        # The original is kept, so that its id stays its own. Writes go to the copy.
        self.copies: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self, value))
        if type(value) is dict:
            return {key: self(item) for key, item in value.items()}
        if isinstance(value, torch.dtype):
            return wide_dtype(value)
        if not _is_narrow(value):
            return value
        if id(value) not in self.copies:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                self.copies[id(value)] = value, self._weight(value).requires_grad_(value.requires_grad)
        return self.copies[id(value)][1]

    def _weight(self, value: Any) -> Any:
        wide, watch = value.detach().to(wide_dtype(value.dtype)), self.watch
        if wide.layout != torch.strided or (whole := wide.abs().nan_to_num(posinf=0)).equal(whole.round()):
            return wide  # masks and counts are exact
        watch.weights.add((torch.finfo(value.dtype).eps, float(f"{whole.sum():.12g}")))
        return _shaken(wide, watch, watch.amount)


def _shaken(x: Any, watch: Watch, amount: float) -> Any:
    """In a probe, a constant is moved by one rounding. Whole numbers, as in masks and counts, are exact."""
    if not watch.rng or x.numel() < 2 or not x.is_floating_point():
        return x
    signs = torch.as_tensor(watch.rng.integers(0, 2, tuple(x.shape), "int8") * 2 - 1).to(x.device, x.dtype)
    return x * (1 + amount * signs * (x != x.round()))


class _Calls(TorchFunctionMode):
    """Composite operators check their arguments' dtypes before any reaches ATen."""

    def __init__(self, widen: _Widener) -> None:
        super().__init__()
        self.widen = widen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        self.widen.watch.names.add(name)
        self.widen.watch.thorough &= name not in ESCAPES
        if torch._C._is_any_autocast_enabled():
            self.widen.watch.names.add("autocast")
        if name == "view":
            return func(self.widen(args[0]), *args[1:], **kwargs or {})
        if name in ("tensor", "as_tensor") and "dtype" not in (kwargs or {}) and len(args) == 1:
            with torch._C._DisableTorchDispatch():
                kwargs = {**(kwargs or {}), "dtype": func(*args).dtype}
        args, kwargs = self.widen(args), self.widen(kwargs or {})
        return func(*args, **kwargs)


class Mode(TorchDispatchMode):
    """A dispatch mode that does not load torch's compiler, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def is_composite(func: Any) -> bool:
    """In inference mode and in decompositions, these arrive before they are taken apart."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return func.namespace == "aten" and bool(has_kernel(func.name(), _COMPOSITE))


def in_parts(mode: Mode, func: Any, args: Any, kwargs: Any) -> Any:
    """Runs a composite operator so that `mode` sees its parts."""
    with mode:
        return func._op_dk(_COMPOSITE, *args, **kwargs)


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Compiled functions run as written, so that their operations can be seen."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()


class _Operations(Mode):
    def __init__(self, widen: _Widener, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.widen, self.watch = widen, widen.watch
        # The storages that depend on the inputs. A reused address only spares a constant its probe.
        self.varying = set(_storages(inputs))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._widened(func, args, kwargs)
        if self.watch.rng is None:
            return result
        if not self.varying.isdisjoint(_storages([args, kwargs])):
            self.varying.update(_storages(result))
        elif isinstance(result, torch.Tensor) and not (func.is_view or func._schema.is_mutable):
            # A table that the function builds, such as of frequencies, is as good as float32 can make it.
            return _shaken(result, self.watch, min(self.watch.amount, 2.0**-24))
        return result

    def _widened(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = func.overloadpacket.__name__
        self.watch.names.add(name)
        self.watch.steps += 1
        if is_random(func):
            self.watch.names.add("random_numbers")
        self.watch.thorough &= func.namespace in ("aten", "prims", "profiler")
        if func is torch.ops.aten.view.dtype:
            return self._reinterpret(*args)
        args, kwargs = self.widen(args), self.widen(kwargs or {})
        args = [compared(name, x, self.watch.dtype) for x in args]
        if name in _KEYED and len(self.watch.keys) < 8:
            self.watch.keys.append(to_array(args[0]).copy())
        result = func(*args, **kwargs)
        if self.watch.sizes is not None and isinstance(result, torch.Tensor) and "empty" not in name:
            self.watch.measure(to_array(result))
        if (
            func.is_view
            or func._schema.is_mutable
            or not any(map(_is_narrow, result if isinstance(result, tuple) else [result]))
        ):
            return result
        # It fell back on the default dtype, as a factory or the quotient of integers does.
        if isinstance(result, torch.Tensor) and any(each.name == "dtype" for each in func._schema.arguments):
            return func(*args, **kwargs | {"dtype": wide_dtype(result.dtype)})
        return func(*(x.double() if isinstance(x, torch.Tensor) else x for x in args), **kwargs)

    def _reinterpret(self, x: Any, dtype: Any) -> Any:
        """Bits are those of the narrow value, and a way back that only drops some of them is a cast."""
        if x.dtype == torch.float64 and dtype.itemsize < 8:
            own = getattr(torch, self.watch.dtype.name)
            narrow = (
                own
                if own.itemsize == dtype.itemsize
                else {4: torch.float32}.get(dtype.itemsize, torch.bfloat16)
            )
            self.watch.origin = to_array(x).copy()
            x = x.to(narrow)
        if not _is_narrow(result := x.view(dtype)):
            return result
        if self.watch.is_a_cast(to_array(result := result.to(wide_dtype(dtype)))):
            return torch.tensor(self.watch.origin, device=x.device)
        self.watch.thorough = False
        return result


def call_wide(
    function: Callable[..., Any], inputs: Sequence[Any], given: Mapping[str, Any], watch: Watch
) -> Any:
    widen, watch.thorough = _Widener(watch), True
    operations = _Operations(widen, inputs)
    with uncompiled(), _Calls(widen), operations:
        return function(*inputs, **given)

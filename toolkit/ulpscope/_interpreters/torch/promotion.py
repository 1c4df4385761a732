"""The handler that promotes a torch function: its tensors, weights and dtype arguments are all widened."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ulpscope._arrays.convert import to_array
from ulpscope._arrays.formats import DTYPES, Array, as_dtype
from ulpscope._arrays.frameworks.torch_codes import can_dequantise
from ulpscope._arrays.perturb import PERIOD, random_steps
from ulpscope._interpreters.spares import spares
from ulpscope._interpreters.traits import Trait
from ulpscope._interpreters.watch import MOST_KEYS, Watch, unprofiled

from .calls import Call, mapped, tensors
from .interpreter import BACKWARD_NAMES, Handler, unwatched
from .quantised import is_code_dtype, wide_values
from .shadows import is_dense, wide_dtype

# A table that the function builds, such as of frequencies, is as accurate as float32 can make it.
_TABLE_ERROR = 2.0**-24
# A weight is known by about this many of its elements.
_CHECKED = 2048
# The copy of a weight with more elements is not held for the whole run, unless that needs it.
_MOST_HELD = 2**16


def _is_narrow(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and wide_dtype(value.dtype) != value.dtype
    return is_float and not is_code_dtype(value.dtype)


class Promotion(Handler):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self.watch = watch
        # Autograd must meet one copy of each weight. The original is kept so that its id is not reused.
        self._copies: dict[int, tuple[Any, Any]] = {}
        # By the id of a parameter, the kind of buffer that holds its copy, and that buffer.
        self._buffers: dict[int, tuple[Any, Any]] = {}
        self._released: set[int] = set()

    def _wide(self, value: Any) -> Any:
        if type(value) is torch.dtype:
            return wide_dtype(value)
        if not _is_narrow(value):
            return value
        if id(value) not in self._copies:
            exact = wide_values(value) if can_dequantise(value) else None
            with unwatched():
                self._copies[id(value)] = (
                    value,
                    self._weight(value, exact).requires_grad_(value.requires_grad),
                )
        return self._copies[id(value)][1]

    def _widened_parameter(self, value: Any) -> Any:
        kind = value.shape, wide_dtype(value.dtype), value.device
        buffer = unused.pop() if (unused := spares(kind)) else value.new_empty(kind[0], dtype=kind[1])
        self._buffers[id(value)] = kind, buffer
        return buffer.detach().copy_(value.detach())

    def release(self) -> None:
        for kind, buffer in self._buffers.values():
            spares(kind).append(buffer)

    def _release_used(self, arguments: Any, result: Any) -> None:
        """Lets the next layer have the buffers of large weights that this call has only read."""
        with unwatched():
            # Any other result, such as a sparse tensor or a NumPy array, may hold a weight unseen.
            found = tensors(result)
            results = list(map(self.shadows.of, found)) if all(map(is_dense, found)) else []
            for key in {id(x) for x in tensors(arguments)} & self._buffers.keys() if results else ():
                kind, buffer = self._buffers[key]
                shadow = self.shadows.of(buffer)
                shadow.made |= any(shadow is each for each in results)  # a view of it lives on
                # A weight that is used again, as in a recurrent layer, is not widened a third time.
                if buffer.numel() > _MOST_HELD and not shadow.made and key not in self._released:
                    spares(kind).append(buffer)
                    del self._buffers[key], self._copies[key]
                    self._released.add(key)

    def _weight(self, value: Any, exact: Any) -> Any:
        if exact is not None:
            wide = exact
        elif type(value) is torch.nn.Parameter and is_dense(value) and value.is_contiguous():
            wide = self._widened_parameter(value)
        else:
            wide = value.detach().to(wide_dtype(value.dtype))
        self.watch.weight_count += wide.numel()
        if wide.layout != torch.strided:
            return wide
        some = wide.reshape(-1)[:: wide.numel() // _CHECKED | 1]
        if (sizes := some.abs().nan_to_num(posinf=0)).equal(sizes.round()):
            return wide  # masks and counts are exact
        self.watch.add_weight(eps := torch.finfo(value.dtype).eps, sizes.sum())
        return self._perturbed(wide, min(self.watch.amount, eps / 2))

    @functools.cached_property
    def _many_steps(self) -> Array:
        assert self.watch.rng
        return random_steps(PERIOD, self.watch.rng)

    def _perturbed(self, x: Any, amount: float) -> Any:
        """In a probe, move a new constant by one rounding. Whole numbers, as in masks and counts, stay."""
        if not self.watch.rng or x.numel() < 2 or not x.is_floating_point():
            return x
        if x.numel() <= PERIOD:
            steps = random_steps(x.numel(), self.watch.rng)
        else:
            steps = np.roll(self._many_steps, self.watch.rng.integers(PERIOD))
        factors = torch.as_tensor(1 + amount * steps).to(x)
        if x.numel() <= PERIOD or not x.is_contiguous() or x.requires_grad:
            factors = factors.repeat(-(-x.numel() // PERIOD))[: x.numel()].view(x.shape)
            return x * factors.masked_fill(x == x.round(), 1)
        whole_periods = x.view(-1)[: x.numel() // PERIOD * PERIOD]
        whole_periods.view(-1, PERIOD).mul_(factors)
        return x

    def escape(self, name: str, tensor: Any, exposed: bool) -> Any:
        self.watch.thorough &= not exposed
        return tensor

    def function(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in BACKWARD_NAMES:  # these run the user's code
            return self._widened_call(name, func, args, kwargs)
        return unprofiled(self._widened_call, name, func, args, kwargs)

    def _widened_call(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Arguments are widened here too, since composite operators check dtypes before any operation."""
        self.watch.names.add(name)
        if torch._C._is_any_autocast_enabled():
            devices = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps"))
            self.watch.autocast |= {as_dtype(torch.get_autocast_dtype(each)).name for each in devices}
        if name == "rms_norm" and (kwargs.get("eps") if len(args) < 4 else args[3]) is None:
            self.watch.names.add("finfo")  # its default eps
        if name == "__get__" and can_dequantise(args[0]):  # its methods check its dtype
            return func(*args, **kwargs)
        if name == "view":
            return func(self._wide(args[0]), *args[1:], **kwargs)
        if name in ("tensor", "as_tensor") and "dtype" not in kwargs and len(args) == 1:
            with torch._C._DisableTorchDispatch():
                kwargs = {**kwargs, "dtype": func(*args).dtype}
        result = func(*mapped(args, self._wide), **mapped(kwargs, self._wide))
        if self.watch.is_forward_only and self._buffers:
            self._release_used([args, kwargs], result)
        for dtype in self._kept_casts([*args, *kwargs.values()]):
            with unwatched():
                rounding = result.to(dtype).to(result.dtype) - result
            result = result + rounding
        return result

    def _kept_casts(self, arguments: list[Any]) -> list[Any]:
        """Note the dtypes among the arguments, and return those that have to round."""
        dtypes = {x: str(x).removeprefix("torch.") for x in arguments if type(x) is torch.dtype}
        return [x for x, name in dtypes.items() if name in DTYPES and self.watch.keeps(DTYPES[name])]

    def operation(self, call: Call) -> Any:
        watch = self.watch
        watch.steps += 1
        watch.names.update([call.name, "random_numbers"] if call.is_random else [call.name])
        watch.thorough &= not call.is_custom
        self._kept_casts([call.kwargs.get("dtype")])
        for x in call.written if call.is_mutable else ():
            self.shadows.of(x).made = True
        is_fresh = not (call.func.is_view or call.is_mutable)
        if call.func is torch.ops.aten.view.dtype:
            result = self._reinterpreted(*call.args)
        else:
            result = self._evaluated(call, is_fresh)
        if watch.rng is None:
            return result
        if any(self.shadows.of(x).varies for x in tensors([*call.args, *call.kwargs.values()])):
            for x in tensors(result):
                self.shadows.of(x).varies = True
        elif is_fresh and isinstance(result, torch.Tensor):
            return self._perturbed(result, min(watch.amount, _TABLE_ERROR))
        return result

    def _evaluated(self, call: Call, is_fresh: bool) -> Any:
        watch = self.watch
        widen = functools.partial(call.widen, self._wide, watch.dtype, float)
        args, kwargs = mapped(call.args, widen), mapped(call.kwargs, widen)
        if Trait.KEYED in call.traits and len(watch.keys) < MOST_KEYS:
            watch.keys.append(to_array(args[0]).copy())
        result = call.func(*args, **kwargs)
        if watch.sizes is not None and isinstance(result, torch.Tensor) and not call.is_blank:
            watch.measure(to_array(result))
        if is_fresh and (narrow := [x.dtype for x in tensors(result) if _is_narrow(x)]):
            call.force_wide_result(named := mapped(call.named, widen), narrow[0])
            args, kwargs = call.split(named)
            return call.func(*args, **kwargs)
        return result

    def _reinterpreted(self, x: Any, dtype: Any) -> Any:
        if dtype == wide_dtype(dtype) and not (x.dtype == torch.float64 and dtype.itemsize < 8):
            return x.view(dtype)
        if is_code_dtype(dtype) and x.dtype.itemsize == 1:
            return x.view(dtype)
        values = self.watch.reinterpreted(to_array(x), as_dtype(dtype), "bfloat16")
        return torch.tensor(values, device=x.device)


def call_wide(
    function: Callable[..., Any], inputs: Sequence[Any], keywords: Mapping[str, Any], watch: Watch
) -> Any:
    promotion, watch.thorough = Promotion(watch), True
    for x in tensors(inputs):
        promotion.shadows.of(x).varies = True
    try:
        return promotion.interpret(function, *inputs, **keywords)
    finally:
        promotion.release()

"""One call of an ATen or custom operator, and the same call in float64."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ulpscope._arrays.formats import as_dtype
from ulpscope._interpreters.watch import Watch, compared

from .float64_forms import Unmeasured, form_of
from .promotion import call_wide, is_random, wide_dtype
from .shadows import is_dense, is_float

_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_COPIES = {"embedding", "index", "index_select", "gather", "clone", "cat", "stack", "repeat"}
_BLANK = re.compile(r"(new_)?empty")
# They take only a shape or a dtype from their first argument.
_SHAPED = re.compile(r"new_|.*_like$|(copy|fill|zero)_$")
# Their further results are for the backward pass.
_FIRST_ONLY = re.compile(r"_norm|attention|loss|dropout|rnn|log_sigmoid|embedding_bag")
# Signs, bases or pivots are free, or a threshold follows the dtype. The number is the result that is unique.
_FREE = {"_linalg_svd": 1, "_linalg_eigh": 0, "_linalg_det": 0, "_linalg_slogdet": 1, "_linalg_solve_ex": 0}
_NOT_UNIQUE = re.compile(r"_linalg_(svd|eigh)$|linalg_(eig|qr|lu|ldl|pinv|lstsq|matrix_rank)|geqrf|nextafter")
_PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv", "addbmm"}
_PIECE = 2**19


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """An operator's arguments nest only in lists, which spares them torch's slower walk."""
    return [mapped(each, change) for each in value] if isinstance(value, list | tuple) else change(value)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from leaves(each)
    else:
        yield value


def tensors(value: Any) -> list[Any]:
    return [each for each in leaves(value) if isinstance(each, torch.Tensor)]


def span(x: Any) -> int:
    """How many elements of its storage lie between the tensor's first and its last, with both."""
    return int(sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) + 1)


def _overlap(written: list[Any]) -> bool:
    spans = sorted((x.data_ptr(), x.data_ptr() + span(x) * x.element_size()) for x in written if x.numel())
    return any(first[1] > second[0] for first, second in itertools.pairwise(spans))


class Call:
    def __init__(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.name = name = func.overloadpacket.__name__
        self.op, self.is_custom = f"{func.namespace}.{name}", func.namespace not in ("aten", "prims")
        schema = func._schema.arguments
        self.named = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
        self.is_view = func.is_view or name in _VIEWS or torch.Tag.inplace_view in func.tags
        self.is_blank = not self.is_custom and bool(_BLANK.match(name))
        self.is_copy = not self.is_custom and name in _COPIES
        self.is_random = is_random(func) and name != "native_dropout"
        self.is_unique = self.is_custom or not _NOT_UNIQUE.match(name)
        written = [each.name for each in schema if each.alias_info and each.alias_info.is_write]
        if "batch_norm" in name and self.named.get("training"):  # its schema does not own up to it
            written += ["running_mean", "running_var"]
        self._written = [] if self.is_view else [*dict.fromkeys(written)]
        self.written = tensors([self.named.get(key) for key in self._written])
        self.given = tensors([*self.named.values()])
        unread = {each.name for each in schema if each.is_out}
        if self.is_blank or (not self.is_custom and _SHAPED.match(name)):
            unread.add("self")
        self.operands = tensors([value for key, value in self.named.items() if key not in unread])
        self.results: list[Any] = []
        # False once a custom operator has taken its values out of torch, where they cannot be widened.
        self.thorough = True

    def run(self) -> Any:
        result = self.func(*self.args, **self.kwargs)
        self.results = self._gathered(result, self.written)
        return result

    @staticmethod
    def _gathered(result: Any, written: list[Any]) -> list[Any]:
        found = tensors(result)
        return found + [each for each in written if not any(each is other for other in found)]

    @property
    def is_dense(self) -> bool:
        return all(map(is_dense, self.given + self.results))

    @property
    def judged(self) -> list[int]:
        """Which results are held to the reference."""
        if self.name in _FREE:
            return [_FREE[self.name]]
        places = [i for i, each in enumerate(self.results) if is_float(each) and self.is_unique]
        return places[:1] if not self.is_custom and _FIRST_ONLY.search(self.name) else places

    @property
    def terms(self) -> int:
        """About how many values meet in one result."""
        if self.name in _PRODUCTS:
            return int(self.operands[-2].shape[-1])
        if "convolution" in self.name or "attention" in self.name:
            return int(max(self.operands[1][:1].numel(), 1))
        if torch.Tag.pointwise in self.func.tags or not self.operands:
            return 1
        most = max(each.numel() for each in self.operands)
        return int(max(most // max(self.results[0].numel(), 1), *self.operands[0].shape, 1))

    def wide(self, read: Callable[[Any], Any], number: Callable[[float], float] = float) -> tuple[Any, Any]:
        """The call on `read` of each tensor: what it returns, and the tensors that answer to `results`."""
        dtype = next((each.dtype for each in self.operands if each.is_floating_point()), torch.float64)

        def change(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return read(value)
            if type(value) is float:
                return number(compared(self.name, value, _format(dtype)))
            return wide_dtype(value) if isinstance(value, torch.dtype) else value

        if len(self.written) > 1 and _overlap(self.written):
            raise Unmeasured("it writes to tensors that overlap")
        named = {key: mapped(value, change) for key, value in self.named.items()}
        for key in self._written:
            named[key] = mapped(named.get(key), lambda x: None if x is None else x.clone())
        try:
            result = self._evaluate(named)
        except Unmeasured:
            raise
        except Exception as error:
            raise Unmeasured(f"it fails in float64: {str(error).partition(chr(10))[0][:120]}") from None
        found = self._gathered(result, tensors([named[key] for key in self._written]))
        if any(i >= len(found) or found[i].dtype != wide_dtype(found[i].dtype) for i in self.judged):
            raise Unmeasured("it gives no float64 result for float64 inputs")
        return result, found

    def _evaluate(self, named: dict[str, Any]) -> Any:
        func, first = self.func, self.results[0] if self.results else None
        if form := form_of(self.name):
            return form(named)
        if self.name == "native_dropout":
            kept = 1 - named["p"] if named["train"] is not False else 1
            return named["input"] * self.results[1] / (kept or 1)
        if self.name.startswith("nan_to_num"):
            info = torch.finfo(self.operands[0].dtype)
            limits = {"nan": 0.0, "posinf": info.max, "neginf": info.min}
            given = {key: named[key] for key in limits if named.get(key) is not None}
            return named["self"].nan_to_num(**limits | given)
        if "half_to_float" in named:
            named["half_to_float"] = False
        if first is not None and is_float(first) and not any(map(is_float, self.operands)):
            # Left alone, a factory or the quotient of integers would fall back on the default dtype.
            if any(each.name == "dtype" for each in func._schema.arguments):
                named["dtype"] = wide_dtype(first.dtype)
            elif self.operands and not self.is_custom:
                key = next(key for key, value in named.items() if isinstance(value, torch.Tensor))
                named[key] = named[key].double()
        keys = list(self.named)[: len(self.args)]
        args, kwargs = [named[key] for key in keys], {k: v for k, v in named.items() if k not in keys}
        if self.is_custom and self.given:
            return self._inside(args, kwargs)
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            from torch._decomp import decomposition_table

            if func not in decomposition_table:
                raise
            return decomposition_table[func](*args, **kwargs)

    def _inside(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Enters the kernel, so that the casts within it are widened too."""
        device = torch._C._dispatch_key_for_device(self.given[0].device.type)
        keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, device))
        dtype = next((each.dtype for each in self.operands if each.is_floating_point()), torch.float32)
        watch = Watch("torch", _format(dtype))
        with torch._C._EnableTorchFunction():
            result = call_wide(functools.partial(self.func.redispatch, keys), args, kwargs, watch)
        if watch.is_random:
            raise Unmeasured("it draws random numbers")
        self.thorough &= watch.thorough
        return result

    def product_spread(self, read: Callable[[Any], Any]) -> Any:
        """For a real matrix product, the exact effect of independent errors of size 1 in each factor."""
        if self.is_custom or self.name not in _PRODUCTS or self.results[0].is_complex():
            return None
        *added, a, b = (read(each) for each in self.operands)
        # A large weight is squared piece by piece, which spares a copy of it.
        pieces = b.split(max(_PIECE * b.shape[-1] // max(b.numel(), 1), 64), -1) if b.ndim > 1 else [b]
        squares = a.square()
        products = [squares @ piece.square() for piece in pieces]
        product = torch.cat(products, -1) if len(products) > 1 else products[0]
        product *= 2 * self.named.get("alpha", 1) ** 2
        product = product.sum(0) if self.name == "addbmm" else product
        beta = self.named.get("beta", 1)
        return (product + (added[0] * beta).square() if added and beta else product).sqrt_()


@functools.cache
def _format(dtype: Any) -> Any:
    return as_dtype(dtype if dtype.itemsize > 1 else torch.bfloat16)

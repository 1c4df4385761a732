"""Replays a torch function. It runs as usual, while each storage gets a twin that holds balls."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ulpscope._arrays.convert import outputs_of, to_array
from ulpscope._arrays.formats import Array, as_dtype
from ulpscope._common.errors import NoReference
from ulpscope._interpreters import exact_arithmetic as forms
from ulpscope._interpreters.exact_arithmetic import Budget, Unsettled
from ulpscope._interpreters.watch import compared
from ulpscope._sides.side import Inputs, Side

from .exact_forms import FORMS, MOVES
from .promotion import ESCAPES, Mode, in_parts, is_composite, uncompiled

_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "driver"}
_INDICES = {"index", "indices", "mask", "condition"}
_SHAPE_ONLY = ("empty", "zeros", "ones", "full", "new_", "lift_fresh")
_ESCAPES = ESCAPES | {"tolist"}
_PRODUCTS = ("mm", "attention", "convolution", "dist", "linalg")


def _tensors(tree: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _values(tensor: Any) -> Array:
    """As they lie in the storage, before any pending conjugate or sign."""
    plain = tensor.conj() if tensor.is_conj() else tensor
    return to_array(torch._neg_view(plain) if plain.is_neg() else plain)


@dataclass
class _Twin:
    """Holding the tensor keeps its storage's address from being used again."""

    tensor: Any
    balls: Array
    seen: Array
    known: Array
    # It was made inside the function, and it depends on the inputs.
    made: bool = False
    varies: bool = False
    # The operation without a form that made it.
    missing: str = ""


class _Memory:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.twins: dict[tuple[int, Any], _Twin] = {}

    def twin(self, tensor: Any) -> _Twin:
        storage = tensor.untyped_storage()
        size, key = storage.nbytes() // tensor.element_size(), (storage._cdata, tensor.dtype)
        if key not in self.twins or self.twins[key].balls.size < size:
            self.budget.spend(size / 8)
            balls, seen, known = (np.zeros(size, dtype) for dtype in (object, as_dtype(tensor.dtype), bool))
            self.twins[key] = _Twin(tensor, balls, seen, known)
        return self.twins[key]

    def _places(self, tensor: Any) -> Array:
        self.budget.spend(tensor.numel() / 2 + 20)
        steps = zip(np.indices(tensor.shape, sparse=True), tensor.stride(), strict=True)
        return np.ravel(sum(index * stride for index, stride in steps) + tensor.storage_offset()).astype(int)

    def _flagged(self, tensor: Any, balls: Array) -> Array:
        balls = forms.apply("conjugate", balls) if tensor.is_conj() else balls
        return forms.exact("negative", balls) if tensor.is_neg() else balls

    def read(self, tensor: Any) -> Array:
        twin, places, now = self.twin(tensor), self._places(tensor), _values(tensor).ravel()
        if twin.missing:
            raise NoReference(f"{twin.missing} has no exact form")
        if (new := ~twin.known[places]).any():
            twin.balls[places[new]] = self.budget.constant(now[new], weight=not twin.made)
            twin.seen[places[new]], twin.known[places] = now[new], True
        if twin.seen[places].tobytes() != now.tobytes():
            raise NoReference("something other than ATen writes to its tensors")
        return self._flagged(tensor, twin.balls[places].reshape(tensor.shape))

    def write(self, tensor: Any, balls: Any, varies: bool) -> None:
        twin, places = self.twin(tensor), self._places(tensor)
        balls = forms.stored(forms.held(balls, as_dtype(tensor.dtype)), tensor.is_complex())
        if not varies and self.budget.rng and tensor.is_floating_point() and balls.size == places.size > 1:
            balls = self.budget.shaken(balls.reshape(tensor.shape), to_array(tensor))
        balls = balls if balls.size == places.size else np.broadcast_to(balls, tensor.shape)
        twin.balls[places] = self._flagged(tensor, balls).ravel()
        twin.seen[places], twin.known[places] = _values(tensor).ravel(), True
        twin.made, twin.varies = True, twin.varies or varies

    def forget(self, tensor: Any) -> None:
        """Its real values will be taken as they are."""
        twin = self.twin(tensor)
        twin.known[self._places(tensor)], twin.made = False, True


class _Escapes(TorchFunctionMode):
    def __init__(self, memory: _Memory) -> None:
        super().__init__()
        self.memory = memory

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _ESCAPES and self.memory.twin(args[0]).varies:
            raise NoReference(f"it takes values out of torch with {name}")
        if name in ("tensor", "as_tensor") and isinstance(args[0], list | tuple) and _tensors(args[0]):
            raise NoReference("it takes values out of torch by listing tensors in torch.tensor")
        return func(*args, **kwargs or {})


class _Replay(Mode):
    def __init__(self, memory: _Memory) -> None:
        super().__init__()
        self.memory = memory
        # Inside a decomposition, the numbers that the operation itself was given.
        self.numbers: list[Any] | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, memory, name = kwargs or {}, self.memory, func.overloadpacket.__name__.rstrip("_")
        if is_composite(func):
            return in_parts(self, func, args, kwargs)
        title, operands = f"{func.namespace}.{name}", _tensors((args, {**kwargs, "out": None}))
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            raise NoReference(f"{title} is random")
        for number in tree_leaves((args, kwargs)) if self.numbers is not None else ():
            short = (
                not isinstance(number, float)
                or not math.isfinite(number)
                or math.frexp(number)[0] * 2**24 % 1 == 0
            )
            if not short and number not in (self.numbers or ()):
                raise NoReference("a rounded constant is no exact form")
        if func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags:
            return self._viewed(name, args[0], func(*args, **kwargs))
        if not operands or name.startswith(_SHAPE_ONLY) or not func._schema.returns:
            if not func._schema.returns and func._schema.is_mutable:
                raise NoReference(f"{title} has no exact form")
            for tensor in _tensors(result := func(*args, **kwargs)):
                memory.forget(tensor)
            return result

        varies = any(memory.twin(tensor).varies for tensor in operands)
        named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        named = {key: value for key, value in named.items() if key not in _PLACEMENT and key != "out"}
        balls = tree_map_only(torch.Tensor, memory.read, named)
        result = func(*args, **kwargs)
        if not (outputs := _tensors(result)):
            return self._scalar(title, result, next(iter(balls.values())), varies)
        if any(word in name for word in _PRODUCTS):
            memory.budget.spend(outputs[0].numel() * max(x.shape[-1] for x in operands if x.ndim) / 10)
        try:
            found = self._exact(func, name, named, balls, result)
        except TypeError:
            found = None
        found = self._decomposed(func, args, kwargs) if found is None else found
        found = found if isinstance(found, tuple | list) else [found]
        for index, tensor in enumerate(outputs):
            if index < len(found) and found[index] is not None:
                memory.write(tensor, found[index], varies)
            elif varies:
                memory.twin(tensor).missing, memory.twin(tensor).varies = title, True
            else:
                memory.forget(tensor)
        return result

    def _viewed(self, name: str, source: Any, result: Any) -> Any:
        memory = self.memory
        if name == "lift_fresh":
            memory.forget(result)
        elif isinstance(result, torch.Tensor) and result.dtype != source.dtype:
            if name == "view_as_real":
                parts = [forms.each(lambda z, i=i: (z.real, z.imag)[i], memory.read(source)) for i in (0, 1)]
                memory.write(result, np.stack(parts, -1), memory.twin(source).varies)
            elif name == "view_as_complex":
                pairs = memory.read(source)
                memory.write(
                    result, FORMS["complex"](pairs[..., 0], pairs[..., 1]), memory.twin(source).varies
                )
            else:
                raise NoReference("aten.view reads a tensor's bits, which has no exact form")
        return result

    def _scalar(self, title: str, result: Any, balls: Array, varies: bool) -> Any:
        """A Python number leaves the replay, so it has to be exact already."""
        if varies and (title != "aten._local_scalar_dense" or not isinstance(result, int)):
            raise NoReference(f"it takes a number out of torch ({title}), which has no exact form")
        if varies and forms.wholes(balls).item() != result:
            raise Unsettled
        return result

    def _exact(self, func: Any, name: str, named: dict[str, Any], balls: dict[str, Any], result: Any) -> Any:
        first, *rest = balls
        if name in ("_to_copy", "copy", "convert_element_type"):
            source = "src" if name == "copy" else first
            return forms.cast(balls[source], as_dtype(named[source].dtype), as_dtype(result.dtype))
        whole = isinstance(result, torch.Tensor) and not (result.is_floating_point() or result.is_complex())
        if whole and name in ("sum", "cumsum", "prod", "cumprod") and named[first].is_floating_point():
            balls = balls | {first: forms.held(balls[first], as_dtype(result.dtype))}
        if name in ("linalg_pinv", "linalg_lstsq") and named[first].dtype not in (
            torch.float64,
            torch.complex128,
        ):
            return None  # its form keeps clear of float64's threshold only
        if func.namespace == "aten" and name in MOVES:
            return self._moved(func, named, balls)
        if getattr(result, "dtype", None) == torch.bool and name in forms.BOOLEAN:
            return forms.apply(forms.BOOLEAN[name], *balls.values())
        if form := FORMS.get(name if func.namespace == "aten" else f"{func.namespace}.{name}"):
            given = {key: balls[key] for key in rest}
            if "real" in inspect.signature(form).parameters:
                given["real"] = tree_map_only(torch.Tensor, to_array, result)
            return form(balls[first], **given)
        own = func.namespace in ("aten", "prims") or name in forms.DEFINED
        plain: Callable[..., Array] | None = forms.elementwise(name) if own else None
        if plain is None:
            return None
        dtype = as_dtype(_tensors(named)[0].dtype)
        found = plain(*(compared(name, x, dtype) for x in balls.values()))
        reals = tree_map_only(torch.Tensor, to_array, list(named.values()))
        return (
            forms.unless_signs_matter(found, to_array(result), reals)
            if isinstance(result, torch.Tensor)
            else found
        )

    def _moved(self, func: Any, named: dict[str, Any], balls: dict[str, Any]) -> Any:
        if named.get("accumulate") or named.get("reduce"):
            return None
        pool: list[Any] = [0]

        def numbered(value: Any) -> Any:
            start = len(pool)
            pool.extend(np.ravel(np.asarray(value, object)).tolist())
            numbers = torch.arange(start, len(pool), dtype=torch.float64)
            return numbers.reshape(value.shape) if isinstance(value, np.ndarray) else start

        def settled(value: Any, tensor: Any) -> Any:
            return value if tensor is None else torch.from_numpy(forms.wholes(value)).to(tensor.dtype)

        given = {}
        for key, value in balls.items():
            if key in _INDICES:
                given[key] = tree_map(settled, value, named[key])
            elif key in ("value", "other", "self") or _tensors(named[key]):
                given[key] = tree_map(numbered, value)
            else:
                given[key] = value
        places = func(*given.values()) if len(given) == 1 else func(**given)
        return np.fromiter(pool, object, len(pool))[places.long().numpy()]

    def _decomposed(self, func: Any, args: Any, kwargs: Any) -> Any:
        """By torch's own definition of it in simpler operations, if those all have forms."""
        if func not in decomposition_table or func._schema.is_mutable:
            return None
        before = self.numbers
        self.numbers = [x for x in tree_leaves((args, kwargs)) if isinstance(x, float)]
        try:
            with self:
                parts = _tensors(decomposition_table[func](*args, **kwargs))
            return [None if self.memory.twin(x).missing else self.memory.read(x) for x in parts]
        except NoReference:
            self.memory.budget.spend(0)
            return None
        finally:
            self.numbers = before


def replay(side: Side, inputs: Inputs, balls: Sequence[Array], budget: Budget) -> Array:
    memory, arguments = _Memory(budget), side.arguments(inputs)
    for argument, own in zip(arguments, balls, strict=True):
        if isinstance(argument, torch.Tensor):
            memory.write(argument, own, varies=True)
        elif not all(isinstance(x, int | float | complex) for x in tree_leaves(argument)):
            raise NoReference(
                "an input is neither one tensor nor Python numbers; on('torch', fn) converts arrays"
            )
    with uncompiled(), _Escapes(memory), _Replay(memory):
        result = side.apply(arguments)
    output = list(outputs_of(result))[side.pick or 0][1]
    if not isinstance(output, torch.Tensor):
        raise NoReference("its result is no tensor")
    return memory.read(output)

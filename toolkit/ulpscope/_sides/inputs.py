"""The inputs of one call, by position or by keyword."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ulpscope._arrays.convert import arrays_within, is_array, to_array, to_inputs
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, as_dtype
from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._arrays.frameworks.base import adapter_of
from ulpscope._arrays.on_device import as_array, kept_on_device
from ulpscope._common.errors import UlpscopeError, UlpscopeWarning
from ulpscope._operators.operator import Operator

from .layout import Layouts, in_memory, layouts_of, refilled, views_of
from .outcome import Outcome
from .tensors import convert, copied, held_like


def _is_random_key(value: Any) -> bool:
    return "key" in str(getattr(value, "dtype", ""))


def _is_data(value: Any) -> bool:
    """Whether a keyword input is an array. NumPy's integers and flags are options, as Python's are."""
    return is_array(value) and not (_is_random_key(value) or isinstance(value, np.integer | np.bool_ | str))


def _holds_arrays(value: Any) -> bool:
    return any(_is_data(x) or _is_random_key(x) for _, x in arrays_within(value))


def fresh_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """With copies of the options that hold arrays, since a call may change them, as it does a cache."""
    return {name: copied(value) if _holds_arrays(value) else value for name, value in options.items()}


@dataclass(frozen=True)
class Inputs:
    """One set of inputs, as the user gave them and as arrays. `bits` says how to read raw bits."""

    given: tuple[Any, ...]
    arrays: tuple[Array, ...]
    bits: np.dtype | None = None
    # For inputs given as a dict: the keyword of each array, and the entries that are not arrays.
    names: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    # Where the first inputs lie in memory. The others are contiguous, and have their memory to themselves.
    layouts: Layouts = field(default=(), repr=False, compare=False)
    # What `promote` keeps for this case.
    promoted_runs: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    # By `Local.key`, the results of costly trial runs, until `repeated_trial` takes them.
    trial_runs: dict[Any, Outcome] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def of(cls, inputs: Any, dtype: Any = None) -> "Inputs":
        """From one array, a tuple of positional inputs, or a mapping of keyword inputs."""
        bits = None if dtype is None else as_dtype(dtype)
        if isinstance(inputs, Mapping):
            if not all(isinstance(name, str) for name in inputs):
                raise UlpscopeError("A dict of inputs holds keyword arguments, so its keys must be strings.")
            if not (names := tuple(name for name in inputs if _is_data(inputs[name]))):
                raise UlpscopeError("The dict of inputs holds no array or tensor. Give one, as in {'x': x}.")
            options = {name: value for name, value in inputs.items() if name not in names}
            positional = cls.of(tuple(inputs[name] for name in names), bits)
            return dataclasses.replace(positional, names=names, options=options)
        given = inputs if isinstance(inputs, tuple) else (inputs,)
        if not given:
            raise UlpscopeError("There are no inputs. Give a tuple of arrays, such as (x,).")
        if isinstance(inputs, list) and inputs and all(getattr(x, "ndim", 0) for x in inputs):
            text = "A list is stacked into one input. Give several inputs, or just one, as a tuple."
            warnings.warn(text, UlpscopeWarning, stacklevel=3)
        for index, x in enumerate(given):
            if x is None or isinstance(x, str | Mapping) or _is_random_key(x):
                raise UlpscopeError(
                    f"Expected an array or a number as input {index}, not {type(x).__name__}. Bind other "
                    "arguments in a lambda or with functools.partial, or give all inputs as one dict."
                )
        with ieee():
            arrays = to_inputs(given, bits)
        return cls(given, arrays, bits, layouts=layouts_of(given, arrays))

    @property
    def is_dense(self) -> bool:
        """Whether every input is contiguous, and has its memory to itself."""
        return not any(self.layouts)

    @functools.cached_property
    def resident(self) -> tuple[Array, ...]:
        """`arrays`, but for the large tensors on a GPU, which are read where they are."""
        held = (kept_on_device(given, x.dtype) for given, x in zip(self.given, self.arrays, strict=True))
        return tuple(x if own is None else own for own, x in zip(held, self.arrays, strict=True))

    @property
    def quantised(self) -> list[int]:
        """The positions of the tensors of codes and scales. Only the user can make others of their kind."""
        return [i for i, x in enumerate(self.given) if (adapter := adapter_of(x)) and adapter.is_quantised(x)]

    def refuse_encoded(self) -> None:
        """For generated code, which stores values and would give the side another kind of tensor."""
        if any((adapter := adapter_of(x)) and adapter.is_encoded(x) for x in self.given):
            raise UlpscopeError(
                "Generated code cannot store a quantised or packed tensor. Give its codes and scales as "
                "plain tensors and build it in the function, or call assert_accurate in your test."
            )

    def dequantised(self) -> "Inputs":
        """With plain tensors in place of the quantised ones."""
        given = list(self.given)
        for i in self.quantised:
            given[i] = held_like(given[i], self.arrays[i])
        return dataclasses.replace(self, given=tuple(given))

    def dense(self) -> "Inputs":
        """The same values without their strides, offsets and aliasing."""
        return dataclasses.replace(self, layouts=()).replaced(self.arrays)

    def _laid_out(self, layouts: Layouts, otherwise: Callable[[int], Any]) -> list[Any]:
        """Each input as a view in its layout, or else as `otherwise` of its position."""
        views = {i: view for i, view in enumerate(views_of(layouts)) if view is not None}
        return [views[i] if i in views else otherwise(i) for i in range(len(self.given))]

    def as_given(self) -> list[Any]:
        """The inputs as the user holds them, in fresh memory."""
        return self._in(in_memory(self.layouts, copied))

    def _in(self, layouts: Layouts) -> list[Any]:
        values = self._laid_out(layouts, lambda i: copied(self.given[i]))
        for value, given, layout in zip(values, self.given, layouts, strict=False):
            if layout and getattr(given, "requires_grad", False):
                value.requires_grad_()
        return values

    def layouts_for(self, backend: str) -> Layouts:
        """Those that the backend can be given. Only NumPy has negative strides."""
        if not (adapter := FRAMEWORKS[backend]).has_views:
            return ()
        return [
            None if each and adapter.tensor_class and min(each.strides, default=0) < 0 else each
            for each in self.layouts
        ]

    def converted(self, backend: str, device: str) -> list[Any]:
        """The inputs as that framework's tensors, in fresh memory."""
        layouts = in_memory(
            self.layouts_for(backend), lambda memory: convert(to_array(memory, self.bits), backend, device)
        )

        def whole(i: int) -> Any:
            if (adapter := FRAMEWORKS[backend]).owns(x := self.given[i]) and adapter.is_encoded(x):
                return copied(x if adapter.device_of(x) == device else x.to(device))
            return convert(self.arrays[i], backend, device)

        return self._laid_out(layouts, whole)

    def for_operator(self, op: Operator | None) -> "Inputs":
        """Keyword inputs as positional ones, in the order that `op` or one of its variants takes them."""
        if op is None or not self.names:
            return self
        entries = dict(zip(self.names, self.given, strict=True))
        entries |= {name: value for name, value in self.options.items() if value is not None}
        forward = op.forward or op
        forms = [each.inputs for each in (forward, *forward.variants)]
        if op.forward:
            forms += [(*form, "dy") for form in forms]
        for form in forms:
            if entries.keys() == set(form):
                layouts = dict(zip(self.names, self.layouts, strict=False))
                positional = Inputs.of(tuple(entries[name] for name in form), self.bits)
                return dataclasses.replace(positional, layouts=[layouts.get(name) for name in form])
        takes = " or ".join(dict.fromkeys(f"({', '.join(form)})" for form in forms))
        hints = [f" Give {name}= as a keyword of its own." for name in entries if name in op.params]
        raise UlpscopeError(
            f"{op.name} takes the inputs {takes}, but the dict has ({', '.join(entries)}).{''.join(hints)}"
        )

    def completed(self, op: Operator | None, rng: np.random.Generator) -> "Inputs":
        """As `op` takes them, with a random output gradient added if it needs one and none was given."""
        inputs = self.for_operator(op)
        if op is None or op.forward is None or len(inputs.arrays) != len(op.forward.inputs):
            return inputs
        with ieee():
            return inputs.followed_by([op.cotangent(inputs.arrays, rng)])

    def followed_by(self, arrays: Sequence[Array]) -> "Inputs":
        """Positional inputs: these, and then `arrays` in the same kind of container."""
        model = next(filter(is_array, self.given), self.given[0])
        added = (self._held_like(model, x) for x in arrays)
        return Inputs((*self.given, *added), (*self.arrays, *arrays), self.bits, layouts=self.layouts)

    def _held_like(self, old: Any, x: Array) -> Any:
        raw = isinstance(old, np.ndarray) and self.bits is not None and x.dtype == self.bits
        return held_like(old, x.view(old.dtype) if raw else x)

    def has_options(self, options: Mapping[str, Any]) -> bool:
        """Whether `options` are those of these inputs. Ones that hold arrays must be the same objects."""
        return options.keys() == self.options.keys() and all(
            own is options[name] or (not _holds_arrays((own, options[name])) and own == options[name])
            for name, own in self.options.items()
        )

    def copy(self) -> "Inputs":
        """A snapshot, since a draw function may refill one buffer."""
        layouts, arrays = in_memory(self.layouts, copied), tuple(x.copy() for x in self.arrays)
        return Inputs(
            tuple(self._in(layouts)), arrays, self.bits, self.names, fresh_options(self.options), layouts
        )

    def replaced(self, arrays: Sequence[Array], force_layout: bool = False) -> "Inputs":
        """Other values, in the same kinds of container, and in the same layout where the shape is the same.

        If the values do not fit a broadcast or aliased layout, that is given up. With `force_layout`, the
        values give way instead. A quantised tensor stays as it is, since a plain one would run other code.
        """
        arrays, kept = list(map(as_array, arrays)), self.quantised
        for i in kept:
            if arrays[i].shape != self.arrays[i].shape:
                cause = f"The {type(self.given[i]).__name__} cannot be given another shape"
                raise UlpscopeError(f"{cause}. Make it in a function draw(rng, shape).")
            arrays[i] = self.arrays[i]
        layouts = refilled(self.layouts, self.arrays, arrays, force_layout)
        holders = {id(each.memory): self.given[i] for i, each in enumerate(layouts) if each}
        for i, layout in enumerate(layouts):
            if layout and force_layout:
                arrays[i] = layout.view().copy()
        layouts = in_memory(layouts, lambda memory: self._held_like(holders[id(memory)], memory))
        given = self._laid_out(
            layouts, lambda i: self.given[i] if i in kept else self._held_like(self.given[i], arrays[i])
        )
        return dataclasses.replace(self, given=tuple(given), arrays=tuple(arrays), layouts=layouts)

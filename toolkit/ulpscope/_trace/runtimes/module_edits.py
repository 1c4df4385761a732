"""The ways in which an export's or a port's module commonly differs, as edits of torch's."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

_EPS = (0.0, 1e-12, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2)
# The settings of torch's modules in which frameworks and exporters differ.
_SETTINGS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("eps", "variance_epsilon"), _EPS),
    **dict.fromkeys(("align_corners", "count_include_pad", "ceil_mode", "training"), (False, True)),
    "approximate": ("none", "tanh"),
    "padding_mode": ("zeros", "reflect", "replicate", "circular"),
    "mode": ("nearest", "nearest-exact", "bilinear", "bicubic"),
    "dim": (0, 1, -2, -1),
}
_WEIGHTS: dict[str, Callable[[Any], Any]] = {
    "transposed": lambda w: w.transpose(0, 1).reshape(w.shape),
    "reshaped where it should be transposed": lambda w: (
        w.reshape(w.shape[::-1]).mT if len({*w.shape}) > 1 else w
    ),
    "transposed in its spatial axes": lambda w: w.mT.reshape(w.shape) if w.ndim > 2 else w,
    "flipped along its spatial axes": lambda w: w.flip([*range(2, w.ndim)]),
    "missing, or 0": torch.zeros_like,
    "missing, or 1": torch.ones_like,
    "rounded to float16": lambda w: w.half().to(w.dtype),
    "rounded to bfloat16": lambda w: w.bfloat16().to(w.dtype),
}


@contextlib.contextmanager
def _set(owner: Any, key: str, value: Any) -> Iterator[None]:
    old = getattr(owner, key)
    setattr(owner, key, value)
    try:
        yield
    finally:
        setattr(owner, key, old)


def weights_of(module: Any) -> dict[str, Any]:
    named = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return {key: x for key, x in named if x.is_floating_point()}


class ModuleEdit(NamedTuple):
    module: str
    detail: str
    # As in "its eps" and "0.001", or "its weight" and "transposed".
    subject: str
    state: str


# Each edit, with a context in which the module has it.
Edits = Iterator[tuple[ModuleEdit, Any]]


@contextlib.contextmanager
def _given(module: Any, change: Callable[[Any], Any]) -> Iterator[None]:
    with module.register_forward_pre_hook(lambda module, args: (change(args[0]), *args[1:])):
        yield


@contextlib.contextmanager
def _left_out(module: Any) -> Iterator[None]:
    with module.register_forward_hook(lambda module, args, y: args[0] if torch.is_tensor(y) else y):
        yield


@contextlib.contextmanager
def _together(*edits: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for edit in edits:
            stack.enter_context(edit)
        yield


def _padded_as_same(module: Any, fill: float, x: Any) -> Any:
    """As TensorFlow, JAX and Paddle pad: no more than the last window needs, and the odd one at the end."""
    sizes, amounts = x.shape[2:], list[int]()
    options = (getattr(module, key, 1) for key in ("kernel_size", "stride", "dilation"))
    per_axis = [each if isinstance(each, Sequence) else [each] * len(sizes) for each in options]
    for size, kernel, stride, dilation in zip(sizes, *per_axis, strict=True):
        total = max((size - 1) // stride * stride + (kernel - 1) * dilation + 1 - size, 0)
        amounts = [total // 2, total - total // 2, *amounts]
    return torch.nn.functional.pad(x, amounts, value=fill)


def _paddings(name: str, module: Any) -> Edits:
    if {"padding", "kernel_size", "stride"} <= vars(module).keys():
        subject = f"its padding, {module.padding!r} in torch,"
        fill = -torch.inf if "Max" in type(module).__name__ else 0
        same = _given(module, functools.partial(_padded_as_same, module, fill))
        yield ModuleEdit(name, "different code", subject, "0"), _set(module, "padding", 0)
        yield (
            ModuleEdit(name, "different code", subject, "'SAME'"),
            _together(_set(module, "padding", 0), same),
        )


def edits_of(name: str, module: Any) -> Edits:
    for key, values in _SETTINGS.items():
        for value in values if key in vars(module) else ():
            subject = f"its {key}, {getattr(module, key)!r} in torch,"
            yield ModuleEdit(name, "different code", subject, repr(value)), _set(module, key, value)
    yield from _paddings(name, module)
    if not list(module.children()):
        yield ModuleEdit(name, "different code", type(module).__name__.lower(), "left out"), _left_out(module)
    for key, x in weights_of(module).items():
        for state, edit in _WEIGHTS.items():
            with contextlib.suppress(RuntimeError, IndexError):  # it has too few axes
                detail = "rounded weights" if "rounded" in state else "different weights"
                yield ModuleEdit(name, detail, f"its {key}", state), _set(x, "data", edit(x.data))


def flattened_with_channels_last(name: str, module: Any, shape: Sequence[int]) -> Edits:
    """`shape` is that of the module's input before torch flattens it."""
    edit = _given(module, lambda x: x.reshape(shape).movedim(1, -1).reshape(x.shape))
    yield ModuleEdit(name, "different code", "its input", "flattened with channels last"), edit


def _layouts(x: Any, shape: Sequence[int]) -> list[Any]:
    orders = itertools.permutations(range(x.ndim))
    return [x.permute(axes) for axes in orders if x.permute(axes).shape == shape]


def loadings(name: str, module: Any, arrays: Mapping[str, Sequence[tuple[str, Any]]]) -> Edits:
    """Each way to give the module other weights. `arrays` has each one's candidates, with what they are."""
    weights = weights_of(module)
    choices = [
        [
            (f"its {key} is {what}", weights[key], y)
            for what, x in each
            for y in _layouts(x, weights[key].shape)
        ]
        for key, each in arrays.items()
    ]
    for chosen in itertools.product(*choices) if choices else ():
        subject, _, state = " and ".join(phrase for phrase, _, _ in chosen).partition(" is ")
        edits = [_set(weight, "data", x.to(weight)) for _, weight, x in chosen]
        yield ModuleEdit(name, "different weights", subject, state), _together(*edits)

"""The handler that runs a torch function as it is, and notices values that ATen did not compute."""

import re
from typing import Any

import numpy as np

from ulpscope._arrays.blocks import same_bits
from ulpscope._arrays.convert import outputs_of, to_array
from ulpscope._interpreters.traits import Trait
from ulpscope._interpreters.watch import unprofiled

from .blanks import BLANK_FUNCTIONS
from .calls import Call, tensors
from .interpreter import BACKWARD_NAMES, Handler, unwatched
from .shadows import Shadow, is_float

_POINTERS = {"data_ptr", "const_data_ptr", "untyped_storage", "storage", "__dlpack__"}
_FILL = re.compile(r"^(new_)?(zeros|ones|full)")


def _is_constant(x: Any) -> bool:
    values = to_array(x)
    return same_bits(values, np.broadcast_to(values.flat[0], values.shape))


def _is_quantized_kernel(call: Call) -> bool:
    """Such as `_scaled_mm`. These private kernels take only some dtypes, and crash on some shapes."""
    is_private_product = call.name.startswith("_") and Trait.MULTIPLIES_MATRICES in call.traits
    return is_private_product and any(x.element_size() == 1 for x in call.operands)


class Escapes(Handler):
    def __init__(self) -> None:
        super().__init__()
        # The first sign that the function is a black box.
        self.reason = ""
        # It asks for uninitialized tensors, and so may leave a part of one unwritten.
        self.makes_blanks = False
        self.differentiates = False
        # By the ids of their shadows, the tensors that hold one constant as far as torch knows.
        self._filled: dict[int, Shadow] = {}

    def follow(self, apply: Any, arguments: list[Any]) -> Any:
        for x in tensors(arguments):
            self.shadows.of(x).varies = True
        result = self.interpret(apply, arguments)
        self._check_written(tensors([value for _, value in outputs_of(result)]))
        return result

    def _note(self, reason: str) -> None:
        self.reason = self.reason or reason

    def _check_written(self, read: list[Any]) -> None:
        for x in read:
            shadow = self.shadows.of(x)
            if x.numel() and (shadow.blank or (id(shadow) in self._filled and not _is_constant(x))):
                self._note("it uses values that no torch operation wrote")

    def function(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.makes_blanks |= name in BLANK_FUNCTIONS
        self.differentiates |= name in BACKWARD_NAMES
        if (name == "numpy" or name in _POINTERS) and tensors(args[:1]):
            with unwatched():
                shadow = self.shadows.of(args[0])
            # A pointer to a tensor that the function made may be where a kernel puts its result.
            if shadow.varies or (shadow.made and name in _POINTERS):
                self._note(f"it takes values out of torch with {name}()")
        return func(*args, **kwargs)

    def operation(self, call: Call) -> Any:
        if call.is_custom:
            self._note(f"it calls the custom operator {call.op}")
        elif _is_quantized_kernel(call):
            self._note(f"it calls the quantized kernel {call.op}")
        result = call.run()
        if not call.is_view or call.name == "lift_fresh":
            unprofiled(self._remember, call, result)
        return result

    def _remember(self, call: Call, result: Any) -> None:
        with unwatched():
            self._check_written([x for x in call.operands if not any(x is y for y in call.written)])
            varies = any(self.shadows.of(x).varies for x in call.operands)
            for shadow in map(self.shadows.of, call.results):
                shadow.made, shadow.blank, shadow.varies = True, call.is_blank, shadow.varies or varies
                self._filled.pop(id(shadow), None)
                if _FILL.search(call.name) and is_float(result) and not result.is_meta:
                    self._filled[id(shadow)] = shadow

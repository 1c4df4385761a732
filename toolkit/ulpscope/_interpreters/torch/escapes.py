"""The handler that runs a torch function as it is, and notices values that ATen did not compute."""

from typing import Any

from ulpscope._arrays.convert import outputs_of
from ulpscope._interpreters.traits import Trait

from .calls import Call, tensors
from .interpreter import Handler, unwatched

_POINTERS = {"data_ptr", "const_data_ptr", "untyped_storage", "storage", "__dlpack__"}


def _is_quantized_kernel(call: Call) -> bool:
    """Such as `_scaled_mm`. These private kernels take only some dtypes, and crash on some shapes."""
    is_private_product = call.name.startswith("_") and Trait.MULTIPLIES_MATRICES in call.traits
    return is_private_product and any(x.element_size() == 1 for x in call.operands)


class Escapes(Handler):
    def __init__(self) -> None:
        super().__init__()
        # The first sign that the function is a black box.
        self.reason = ""

    def follow(self, apply: Any, arguments: list[Any]) -> None:
        for x in tensors(arguments):
            self.shadows.of(x).varies = True
        result = self.interpret(apply, arguments)
        self._check_written(tensors([value for _, value in outputs_of(result)]))

    def _note(self, reason: str) -> None:
        self.reason = self.reason or reason

    def _check_written(self, read: list[Any]) -> None:
        if any(x.numel() and self.shadows.of(x).blank for x in read):
            self._note("it uses a tensor that no torch operation wrote")

    def function(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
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
        if call.is_view and call.name != "lift_fresh":
            return result
        with unwatched():
            self._check_written([x for x in call.operands if not any(x is y for y in call.written)])
            varies = any(self.shadows.of(x).varies for x in call.operands)
            for shadow in map(self.shadows.of, call.results):
                shadow.made, shadow.blank, shadow.varies = True, call.is_blank, shadow.varies or varies
        return result

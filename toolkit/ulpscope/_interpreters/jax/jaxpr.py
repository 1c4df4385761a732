"""A JAX function as a version for a trace. Its jaxpr runs one equation at a time."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ulpscope._arrays.convert import is_array, to_array
from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._common.errors import UlpscopeError
from ulpscope._interpreters.tape import source_line
from ulpscope._interpreters.version import Observer, Port, Results, RunPart

from .equations import bind, evaluate, scanned, wrapped

_LIBRARIES = (jax.__path__[0], str(Path(__file__).parents[2]))


def _line(equation: Any) -> str:
    """The innermost line of the user's. An equation within one of JAX's own functions has none."""
    frames = equation.source_info.traceback.frames if equation.source_info.traceback else []
    own = next((each for each in frames if not each.file_name.startswith(_LIBRARIES)), None)
    return source_line(own.file_name, own.line_num) if own else ""


def _is_data(x: Any) -> bool:
    """Random keys and tokens have no NumPy form."""
    return isinstance(getattr(x, "dtype", None), np.dtype)


class Jaxpr(Port):
    name = "the JAX function"

    def __init__(self, function: Any, args: Any, kwargs: Any) -> None:
        super().__init__(function, args, kwargs)
        self.leaves, self.layout = jax.tree.flatten((args, kwargs))
        self.arrays = [to_array(x) for x in self.leaves if is_array(x)]

    def _setting(self) -> Any:
        return FRAMEWORKS["jax"].settings(True, any(x.dtype == np.float64 for x in self.arrays))

    def _call(self, *arrays: Any) -> Any:
        waiting = iter(arrays)
        args, kwargs = self.layout.unflatten([next(waiting) if is_array(x) else x for x in self.leaves])
        return self.function(*args, **kwargs)

    def run(self) -> Results:
        with self.reporting(), self._setting():
            return jax.tree.map(np.array, self._call(*map(jax.numpy.array, self.arrays)))

    @functools.cached_property
    def _traced(self) -> tuple[Any, Any]:
        try:
            traced, results = jax.make_jaxpr(self._call, return_shape=True)(*self.arrays)
        except Exception as error:
            raise UlpscopeError(
                f"trace() reads a JAX function's jaxpr, and jax.make_jaxpr raised {type(error).__name__}. "
                "The function must not branch on values, or take them out of JAX."
            ) from error
        return traced, jax.tree.structure(results)

    def observe(self, see: Observer) -> Results:
        def run(line: str, body: Any, inputs: list[Any]) -> list[Any]:
            return evaluate(body, inputs, jax.numpy.asarray, functools.partial(step, line), inlines=False)

        def step(outer_line: str, equation: Any, values: list[Any]) -> list[Any]:
            name, line = equation.primitive.name, _line(equation) or outer_line
            if body := wrapped(equation):
                return run(line, body, values)
            if name == "scan" and equation.params["length"]:
                return scanned(equation.params, values, functools.partial(run, line))
            inputs, results = [np.asarray(x) for x in values if _is_data(x)], bind(equation, values)
            for i, x in enumerate(results):
                new = see(RunPart(f"jax.{name}", np.asarray(x), inputs, source=line)) if _is_data(x) else None
                results[i] = x if new is None else jax.numpy.array(new)
            return results

        with self._setting():
            traced, layout = self._traced
            results = run("", traced, [jax.numpy.array(x) for x in self.arrays])
            return layout.unflatten(map(np.array, results))

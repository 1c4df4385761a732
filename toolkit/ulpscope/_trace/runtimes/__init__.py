"""Traces a version that is not eager torch, such as an ONNX graph or a port, against a torch model.

One procedure serves every runtime:

1. Both run for real, which gives the final gap.
2. The version runs part by part (`observation.py`). Its values go to a temporary file, and each part that has
   a definition is scored against it.
3. The torch model runs, and each tensor that enters or leaves a module is replaced by its counterpart among
   those values (`lining_up.py`). So a module gets the very inputs that the version's did, and in float64
   shows the gap that it adds. Counterparts are found by value, then by name, then by shape and order.
4. The version runs again with torch's result in place of the suspect's, to see how much of the gap goes away
   (`tracing.py`).

To plug a runtime in, subclass `Version` of `_interpreters/version.py` in `_interpreters/<runtime>/`, and make
it in `version_of` below. It works on NumPy arrays, and needs only `run` and `observe`:

- A graph shows one `RunPart` for each result of each node, with as many of `module`, `enters` and `leaves` as
  it knows. A graph without names, such as a jaxpr, leaves all three out.
- A tree of layers with hooks shows each input of a layer (`enters=[path]`, `module=` its parent's path) and
  each output (`leaves=[path]`, `module=path`), and passes on what `see` returns. Paths are the torch model's;
  a layer that has no namesake there leaves them out.

A counterpart may be reshaped, or have its axes in another order, as with channels last. What differs in
the culprit (eps, an activation, a transposed or missing weight) is found for every runtime by editing the
torch module until it gives the version's value, so `describe` is only for what a runtime alone can know.
"""

import os
from typing import TYPE_CHECKING, Any

from ulpscope._arrays.convert import to_array
from ulpscope._common.errors import UlpscopeError
from ulpscope._sides.side import Side

if TYPE_CHECKING:
    from ulpscope._interpreters.torch.runs import Subject
    from ulpscope._interpreters.version import Version

_SAVED_MODEL = "trace() sees inside an ONNX model that is saved and runs here. Give on('onnxruntime', path)."


def runtime_of(function: Any) -> str | None:
    """The runtime that a version needs, or None for torch. It imports no runtime."""
    from .ports import port_of

    if isinstance(function, Side) and function.backend == "onnxruntime":
        return function.backend
    is_session = type(function).__module__.startswith("onnxruntime.")
    if is_session or (isinstance(function, str | os.PathLike) and str(function).endswith(".onnx")):
        raise UlpscopeError(_SAVED_MODEL)
    return port_of(function)


def version_of(runtime: str, function: Any, subject: "Subject") -> "Version":
    """`subject` is the torch model, with its `args` and `kwargs`."""
    from ulpscope._interpreters.torch.runs import labelled

    from .ports import unwrapped

    modules = {path: module for module, paths in subject.places.paths.values() for path in paths if path}
    if runtime == "paddle":
        from ulpscope._interpreters.paddle.layers import Layers

        return Layers(unwrapped(function), subject.args, subject.kwargs, modules)
    if runtime == "jax":
        from ulpscope._interpreters.jax.jaxpr import Jaxpr

        return Jaxpr(unwrapped(function), subject.args, subject.kwargs)
    if function.build or not (path := getattr(function.function, "model_path", None)):
        raise UlpscopeError(_SAVED_MODEL)
    from ulpscope._interpreters.onnxruntime.graph import Graph

    args = [to_array(x) for x in labelled(subject.args).values()]
    keywords = {
        k + label: to_array(x) for k, each in subject.kwargs.items() for label, x in labelled(each).items()
    }
    return Graph(path, args, keywords, [*modules])

"""A tolerance as statements on `actual` and `expected`, and several as a function that looks one up.

They may be pasted inside a test, where `import torch` would hide the module from the lines above. So they
import names only.
"""

from __future__ import annotations

import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ulpscope._arrays.formats import is_integer, is_storage_only
from ulpscope._common.errors import UlpscopeError
from ulpscope._sides.side import Local, Side

if TYPE_CHECKING:
    from ulpscope._experiments.tolerance.tolerance import Tolerance

_NAMES = {
    "numpy": ("asarray",),
    "numpy.testing": ("assert_allclose", "assert_array_equal"),
    "torch.testing": ("assert_close",),
    "unittest.mock": ("patch",),
}
_FROM_BFLOAT16 = """def from_bfloat16(x):  # Paddle and many dumps hold it as raw bits
    x = asarray(x)
    return ((x.astype("uint32") << 16).view("float32") if x.dtype.kind in "iu" else x).astype("float64")"""
_FROM_BITS = """def from_{0}(x):  # Paddle and many dumps hold it as raw bits
    import ml_dtypes

    x = asarray(x)
    return (x.view(ml_dtypes.{0}) if x.dtype.kind in "iu" else x).astype("float64")"""
_AS_TENSOR = """def as_tensor(x, dtype):  # from any framework and device
    import torch

    return torch.tensor(x.tolist(), dtype=getattr(torch, dtype)).reshape(tuple(x.shape))"""
_AS_ARRAY = """def as_array(x):  # a tensor in a format that NumPy lacks becomes raw bits
    import torch

    if not isinstance(x, torch.Tensor):
        return x
    if "bfloat" in str(x.dtype) or "float8" in str(x.dtype):
        x = x.view(getattr(torch, f"int{8 * x.element_size()}"))
    return x.numpy(force=True)"""
_LOOKUP = '''def check(actual, expected, *inputs):
    """Give the arrays that the results came from{dy}. Their dtypes and shapes pick the limits."""
    shapes = " and ".join("x".join(map(str, getattr(x, "shape", ()))) or "()" for x in inputs)
    dtypes = [str(x.dtype).split(".")[-1] for x in [x for x in inputs if getattr(x, "ndim", 0)] or inputs[:1]]
    dtypes = [name for name in dtypes if not name.startswith(("int", "bool"))] or dtypes
    cell = f"{{'/'.join(dict.fromkeys(dtypes))}} {{shapes}}"
    if cell not in TOLERANCES:
        raise KeyError(f"No tolerance was measured for {{cell}}.")
    rtol, atol = TOLERANCES[cell]'''
_IN_RANGE = """largest = max(abs(n) for x in inputs for n in x.flatten().tolist())
assert largest <= SAFE_RANGE[cell], f"The inputs reach {largest}, beyond the safe range.\""""


class OutputPair(NamedTuple):
    """One output: the code for both sides' arrays, and the dtypes that were measured."""

    names: tuple[str, str]
    dtypes: tuple[np.dtype, np.dtype]


# From a tolerance and the code for its limits to statements.
Writer = Callable[["Tolerance", str], list[str]]


def pairs_of(t: Tolerance) -> list[OutputPair]:
    actual, expected = (
        [(path, x.dtype) for path, x in outcome.by_path().items() if x.dtype in t._result_dtypes]
        for outcome in t._samples[0].outcomes
    )
    if len(actual) != len(expected):
        raise UlpscopeError("The sides return different numbers of arrays. Return the same from both.")
    return [
        OutputPair(
            ("actual", "expected") if len(t._gradients) == 1 else (f"actual{a}", f"expected{e}"), (x, y)
        )
        for (a, x), (e, y) in zip(actual, expected, strict=True)
    ]


def _is_narrow(dtype: np.dtype) -> bool:
    """NumPy and torch would evaluate the tolerance in such a format, and round it."""
    return dtype.itemsize < 4 and not is_integer(dtype)


def _whole(t: Tolerance, code: str, dtype: np.dtype) -> str:
    return t._cut.code.format(code) if t._cut and not is_integer(dtype) else code


def numpy_values(t: Tolerance, pair: OutputPair, limits: str) -> str:
    """The assertion on one output's values."""
    values, stored = [], next(filter(is_storage_only, pair.dtypes), None)
    for name, dtype in zip(pair.names, pair.dtypes, strict=True):
        if stored and not is_integer(dtype):
            name = f"from_{stored.name}({name})"
        elif dtype.kind != "c" and not is_integer(dtype) and (t._cut or any(map(_is_narrow, pair.dtypes))):
            name = f'asarray({name}, "float64")'
        values.append(_whole(t, name, dtype))
    # assert_allclose goes through float64, and misses 2**53 + 1.
    call = "assert_array_equal({}, {})" if t.exact else f"assert_allclose({{}}, {{}}, {limits})"
    return call.format(*values)


def numpy_shape(pair: OutputPair) -> str:
    return "assert asarray({}).shape == asarray({}).shape".format(*pair.names)


def numpy_dtype(pair: OutputPair) -> str:
    dtype, found = pair.dtypes[0], f"assert asarray({pair.names[0]}).dtype.name"
    if is_storage_only(dtype):
        return f"{found} in {(dtype.name, f'uint{8 * dtype.itemsize}', f'int{8 * dtype.itemsize}')!r}"
    return f"{found} == {dtype.name!r}"


def tensor_dtype(name: str, dtype: np.dtype) -> str:
    return f'assert str({name}.dtype).split(".")[-1] == {dtype.name!r}'


def numpy_lines(t: Tolerance, limits: str) -> list[str]:
    lines, (actual, expected) = [], ("as_array({})" if own else "{}" for own in gives_tensors(t))
    for pair in pairs_of(t):
        pair = pair._replace(names=(actual.format(pair.names[0]), expected.format(pair.names[1])))
        if t.exact:
            lines += [numpy_shape(pair), numpy_dtype(pair)]
        lines.append(numpy_values(t, pair, limits))
    return lines


def _gives(side: Side) -> str | None:
    """A function of tensors may return NumPy's arrays or Python's numbers."""
    return (side.gives if isinstance(side, Local) else "") or side.framework or side.backend


def gives_tensors(t: Tolerance) -> list[bool]:
    """For each side, whether its results are torch's."""
    return [_gives(side) == "torch" for side in t._sides]


def torch_lines(t: Tolerance, limits: str, tensors: bool = False) -> list[str]:
    """`assert_close` checks shapes itself. With `tensors`, both sides are torch's whatever was measured."""
    lines, options = [], f"{limits}, equal_nan=True" if t._has_nan else limits
    are_torch = [tensors or own for own in gives_tensors(t)]
    forms = ["asarray({})" if _gives(side) == "python" and not tensors else "{}" for side in t._sides]
    for paths, dtypes in pairs_of(t):
        names = list(map(str.format, forms, paths))
        wide, cast = "float64", ".double()"
        if all(map(is_integer, dtypes)):
            wide, cast = "int64", ".long()"
        elif any(dtype.kind == "c" for dtype in dtypes):
            wide, cast = "complex128", ".cdouble()"
        if dtypes[0] == dtypes[1] and not _is_narrow(dtypes[0]) and (all(are_torch) or is_integer(dtypes[0])):
            wide, cast = dtypes[0].name, ""
        values = []
        for name, dtype, side, is_torch in zip(names, dtypes, t._sides, are_torch, strict=True):
            has_bits = "paddle" in (side.framework, side.backend) or t._samples[0].inputs.bits is not None
            array = f"from_{dtype.name}({name})" if has_bits and is_storage_only(dtype) else name
            # The CPU comes first, since Apple's MPS has no float64.
            read = f"{name}.cpu(){cast}" if is_torch else f'as_tensor({array}, "{wide}")'
            values.append(_whole(t, read, dtype))
        if t.exact:
            lines.append(tensor_dtype(names[0], dtypes[0]))
        lines.append(f"assert_close({', '.join(values)}, {options})")
    return lines


def preamble(body: str, library: str) -> list[str]:
    """The blocks that define what `body` calls: the imports, and then any helpers."""
    stored = dict.fromkeys(re.findall(r"\bfrom_(b?float\w+)\(", body))
    helpers = [_FROM_BFLOAT16 if name == "bfloat16" else _FROM_BITS.format(name) for name in stored]
    helpers += [text for name, text in (("as_array(", _AS_ARRAY), ("as_tensor(", _AS_TENSOR)) if name in body]
    used = set(re.findall(r"(?<![.\w])(\w+)[(.]", "\n".join([body, *helpers])))
    modules = _NAMES | {library: (*_NAMES.get(library, ()), "floor", "sign", "trunc")}
    imports = [
        f"from {module} import {', '.join(name for name in names if name in used)}"
        for module, names in sorted(modules.items())
        if used & set(names)
    ]
    return ["\n".join(imports), *helpers]


def snippet(blocks: Sequence[str], library: str) -> str:
    return "\n\n".join([*preamble("\n".join(blocks), library), *blocks]) + "\n"


def _table(name: str, rows: dict[str, object], remark: str) -> str:
    entries = "".join(f"    {cell!r}: {value!r},\n" for cell, value in rows.items())
    return f"{name} = {{  # {remark}\n{entries}}}"


def range_table(tolerances: Sequence[Tolerance]) -> list[str]:
    """No block, or one."""
    rows: dict[str, object] = {
        f"{t.dtype} {shape}": n for t in tolerances for shape, n in t.safe_range.items()
    }
    return [_table("SAFE_RANGE", rows, "the largest |input| that the test may use")] if rows else []


def input_dtypes(t: Tolerance, bfloat16: str = "") -> list[str]:
    """As `check` sees them: raw bits by the dtype that holds them, scalars and indices only if alone."""
    inputs, names = t._samples[0].inputs, []
    pairs = list(zip(inputs.arrays, inputs.given, strict=True))
    for x, given in [pair for pair in pairs if pair[0].ndim] or pairs[:1]:
        held = x.dtype.name if inputs.bits is None else str(getattr(given, "dtype", x.dtype)).split(".")[-1]
        names.append(bfloat16 if bfloat16 and x.dtype.name == "bfloat16" else held)
    return list(dict.fromkeys([name for name in names if not name.startswith(("int", "bool"))] or names))


def lookup(tolerances: Sequence[Tolerance], write: Writer, bfloat16: str = "") -> list[str]:
    """The blocks that define `check(actual, expected, *inputs)`. Its inputs may call `bfloat16` otherwise."""
    rows, bodies = dict[str, object](), defaultdict(list)
    for t in tolerances:
        body = "\n".join([*([_IN_RANGE] if t.safe_range else []), *write(t, "rtol=rtol, atol=atol")])
        dtypes = "/".join(input_dtypes(t, bfloat16))
        for shape in t.shapes:
            if (cell := f"{dtypes} {shape}") in rows:
                raise UlpscopeError(
                    f"This format holds one tolerance per dtype and shape, but {cell} is given twice."
                )
            rows[cell] = (t.rtol, t.atol)
            bodies[body].append(cell)
    *special, usual = sorted(bodies, key=lambda body: len(bodies[body]))
    steps = [f"if cell in {bodies[body]!r}:\n{textwrap.indent(body, '    ')}\n    return" for body in special]
    start = _LOOKUP.format(dy=", with dy last" if tolerances[0]._gradients else "")
    function = f"{start}\n" + textwrap.indent("\n".join([*steps, usual]), "    ")
    return [_table("TOLERANCES", rows, "rtol and atol"), *range_table(tolerances), function]

"""What the compiled steps share: their options, their records, and how they read an element."""

import platform
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from llvmlite.binding import get_host_cpu_features
from numba.extending import intrinsic, overload, register_jitable

from ulpscope._compare.thumbnail import KEY_STEP

f32, f64, i32, i64, u32, u64 = np.float32, np.float64, np.int32, np.int64, np.uint32, np.uint64
CHUNK = KEY_STEP
# The places in `counts` and in `maxima`.
OUT, UNPAIRED, NANS, STEPS, WORST = range(5)
GAP, RELATIVE, NEEDED, SIZE, RANK = range(5)
# Without numba's runtime, a slice costs no atomic count. The caller owns all memory.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
inner = register_jitable(**OPTIONS)


@intrinsic
def recast(_: Any, x: Any) -> Any:
    """A float's bits as a signed integer, or the other way round."""
    twin = getattr(numba, f"{'int' if isinstance(x, numba.types.Float) else 'float'}{x.bitwidth}")
    return twin(x), lambda context, builder, _, given: builder.bitcast(given[0], context.get_value_type(twin))


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, in one instruction where there is one."""

    def build(context: Any, builder: Any, _: Any, given: Any) -> Any:
        return builder.fadd(builder.fmul(*given[:2], flags=["contract"]), given[2], flags=["contract"])

    return a(a, a, a), build


@intrinsic
def _half_by_processor(_: Any, x: Any) -> Any:
    return numba.float32(x), lambda _, builder, __, given: builder.fpext(
        builder.bitcast(given[0], ir.HalfType()), ir.FloatType()
    )


def _half_by_bits(x: Any) -> Any:
    size = i32(x & 0x7FFF)
    bits = i32((size << 13) + (0x70000000 if size >= 0x7C00 else 0x38000000))
    # Not by scaling a subnormal float32, which some processors do slowly.
    bits = recast(f32(size) * f32(2.0**-24)) if size < 0x400 else bits
    return recast(i32(bits | (i32(x) & -0x80000000)))


def value_of(x: Any) -> Any:
    """An element as float32 or float64. int16 stands for float16, and uint16 for bfloat16."""


@overload(value_of, strict=False)
def _typed_value(x: Any) -> Any:
    if x == numba.int16:
        # Without the instruction, LLVM would call a routine that is not there.
        config = numba.config
        native = config.ENABLE_AVX and config.CPU_NAME is None and config.CPU_FEATURES is None
        has_it = native and platform.machine() in ("x86_64", "AMD64") and get_host_cpu_features().get("f16c")
        return (lambda x: _half_by_processor(x)) if has_it else _half_by_bits
    return (lambda x: recast(i32(i32(x) << 16))) if x == numba.uint16 else (lambda x: x)

"""The blamed operators in mpmath, so that a blame is confirmed without ulpscope's references."""

import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mpmath as mp
import numpy as np

TESTS = Path(__file__).parents[1] / "tests"
sys.path += [str(TESTS), str(TESTS / "operators")]
import test_elementwise as elementwise  # noqa: E402
import test_structured as structured  # noqa: E402
from helpers.oracle import LAYOUTS, to_mp  # noqa: E402

_exp, _log = np.frompyfunc(mp.exp, 1, 1), np.frompyfunc(mp.log, 1, 1)


def _batched(axes: int, function: Callable[..., Any]) -> Callable[..., Any]:
    def each(*arrays: np.ndarray) -> np.ndarray:
        batch = arrays[0].shape[:-axes]
        found = np.array([function(*(x[index] for x in arrays)) for index in np.ndindex(batch)], object)
        return found.reshape(*batch, *found.shape[1:])

    return each


_ORACLES = {name: function for name, (_, function) in structured.ORACLES.items()} | {
    "sum": np.sum,
    "mean": lambda x: x.sum() / x.size,
    "einsum": np.dot,
    "cumsum": lambda x: np.cumsum(x, -1),
    "cumprod": _batched(1, lambda v: list(itertools.accumulate(v, lambda a, b: a * b))),
    "logcumsumexp": lambda x: _log(np.cumsum(_exp(x), -1)),
    "softmax": _batched(1, lambda v: _exp(v) / _exp(v).sum()),
    "log_softmax": _batched(1, lambda v: v - structured.lse(v)),
    "layer_norm": _batched(1, structured.standard),
    "ifft": _batched(1, lambda v: structured.dft(v / len(v), 1)),
    "attention": _batched(2, structured.attend),
    "matrix_exp": _batched(2, lambda x: mp.expm(structured.matrix(x)).tolist()),
    "svdvals": _batched(2, lambda x: list(mp.svd(structured.matrix(x), compute_uv=False))),
}


def exact(op: Any, inputs: tuple[np.ndarray, ...], index: tuple[int, ...] | None) -> Any:
    """One element of the result, or with None the result's shape."""
    if op.elementwise:
        return elementwise.oracle(op, *(to_mp(x[index]).item() for x in inputs))
    result = np.asarray(_ORACLES[op.name](*map(to_mp, inputs)), object)
    return result.shape if index is None else result[index]


def ulps(value: Any, meant: Any, dtype: str) -> float:
    """The distance in that format's spacing at `meant`. It is infinite for NaN."""
    exponent_bits, fraction_bits = LAYOUTS[dtype]
    least = 2 - 2 ** (exponent_bits - 1)
    exponent = max(mp.floor(mp.log(abs(meant), 2)), least) if meant else least
    error = abs(mp.mpmathify(complex(value)) - meant) / mp.mpf(2) ** (exponent - fraction_bits)
    return float(error) if mp.isfinite(error) else float("inf")

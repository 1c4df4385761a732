"""Times certified references beside a float64 product and mpmath, and checks that they agree with mpmath."""

import time
from collections.abc import Callable
from typing import Any

import mpmath
import numpy as np

import ulpscope as us

# As many bits as Arb starts with.
mpmath.mp.prec = 128


def timed(call: Callable[..., Any], *inputs: Any, runs: int = 5) -> tuple[float, Any]:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        result = call(*inputs)
        times.append(time.perf_counter() - start)
    return min(times), result


def product(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    rows, columns = ([list(map(mpmath.mpf, line)) for line in side.tolist()] for side in (x, y.T))
    return np.array([[float(mpmath.fdot(row, column)) for column in columns] for row in rows])


def each(name: str, x: np.ndarray) -> np.ndarray:
    function = getattr(mpmath, name)
    return np.array([float(function(value)) for value in x.tolist()])


def row(label: str, op: str, inputs: Any, peer: str, theirs: float, values: np.ndarray | None) -> None:
    ours, reference = timed(us.exact, op, *inputs)
    assert reference.certified and (values is None or (reference.value == values).all())
    verdict = timed(us.diagnose, "torch", "exact", tuple(inputs), op, runs=2)[0]
    print(f"{label}: {ours * 1e3:.0f} ms, {reference.method}")
    print(f"    {peer} {theirs * 1e3:,.1f} ms; a verdict {verdict:.2f} s")


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    print(f"mpmath {mpmath.__version__} on {mpmath.libmp.BACKEND} integers")
    pair = rng.standard_normal((2, 512, 512), np.float32)
    plain = timed(np.matmul, *pair.astype(float), runs=50)[0]
    row("float32 matmul, 512x512", "matmul", pair, "float64 product", plain, None)
    wide = rng.standard_normal((2, 256, 256))
    row("float64 matmul, 256x256", "matmul", wide, "mpmath", *timed(product, *wide, runs=1))
    normal = rng.standard_normal(10**5)
    for name, kind, x in (
        ("exp", "normal", normal),
        ("exp", "uniform up to 700", rng.uniform(-700, 700, 10**5)),
        ("erf", "normal", normal),
        ("asinh", "normal", normal),
    ):
        row(f"float64 {name}, 1e5 {kind}", name, [x], "mpmath", *timed(each, name, x, runs=2))

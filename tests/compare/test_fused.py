"""The fused pass, blocks and the short cut of assert_close all give what one NumPy pass gives."""

import math
import subprocess
import sys
import tracemalloc
import warnings
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from helpers.oracle import dtype_of
from hypothesis import given
from hypothesis import strategies as st

import ulpscope as us
from ulpscope._arrays import double_double
from ulpscope._arrays.blocks import blocks
from ulpscope._compare.statistics import fused

pytestmark = pytest.mark.filterwarnings("ignore::ulpscope.UlpscopeWarning", "ignore::RuntimeWarning")
WIDE = ["float64", "float32", "float16", "bfloat16"]


@pytest.fixture
def both(monkeypatch):
    """Compares both ways, checks that they agree in every figure, and returns the fused result."""

    def compare(a, e, **limit):
        monkeypatch.setattr(fused, "START_UP", math.inf)
        plain = us.compare(a, e, **limit)
        monkeypatch.setattr(fused, "START_UP", 0)
        assert fused.repays(a, e)
        quick = us.compare(a, e, **limit)
        assert (quick.to_dict(), quick._scaled) == (plain.to_dict(), plain._scaled), limit
        sample = quick._sample
        for kept, side in ((sample.actual, a), (sample.expected, e)):
            assert kept.tobytes() == side.take(sample.index).tobytes()
        shares = [
            np.minimum(c._sample.shares(c.rtol or 0, c.atol or 0, c.ulp_limit), 1e37) for c in (quick, plain)
        ]
        np.testing.assert_allclose(*shares, rtol=1e-3, atol=1e-37)
        return quick

    return compare


def pairs(name, rng, n=30_000):
    dtype, info = dtype_of(name), ml_dtypes.finfo(dtype_of(name))
    eps, bits = float(info.eps), f"u{dtype.itemsize}"
    normal, noise = rng.standard_normal((2, n))
    any_bits = rng.integers(0, 2 ** (8 * dtype.itemsize), n, dtype=bits)
    spoilt = normal.copy()
    spoilt[rng.integers(0, n, 40)] = rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], 40)
    for a, e in (
        (normal * (1 + eps * noise), normal),
        (normal + eps * noise, normal),
        (normal + 1, normal),
        (normal * 0, normal),
        (normal, normal * (noise > -3)),
        (np.sort(normal) * 1.01, np.sort(normal)),
        (normal, normal),
        (spoilt * (1 + eps * noise * (noise < 1)), np.where(noise > 1, normal, spoilt)),
        (spoilt, normal),
        (np.round(normal * 4) / 4 + np.round(noise) / 8, np.round(normal * 4) / 4),
        ((normal + eps * 4 * noise) * float(info.tiny), normal * float(info.tiny)),
        (normal * (float(info.max) / 5), normal * np.where(noise > 3, -1, 1 - eps) * (float(info.max) / 5)),
    ):
        yield a.astype(dtype), e.astype(dtype)
    yield (any_bits + rng.integers(0, 4, n, dtype=bits)).view(dtype), any_bits.view(dtype)
    yield rng.permutation(any_bits).view(dtype), any_bits.view(dtype)


def limits(name):
    eps = float(ml_dtypes.finfo(dtype_of(name)).eps)
    yield from ({}, {"max_ulp": 0}, {"max_ulp": 2}, {"max_ulp": 2**70, "equal_nan": False})
    yield from ({"rtol": eps}, {"atol": eps}, {"rtol": 8 * eps, "atol": eps}, {"rtol": 0.01}, {"atol": 0.125})
    yield from ({"rtol": 0.5, "atol": 0.125}, {"rtol": 1e-45, "atol": 1e-60}, {"rtol": 1e40})
    yield from ({"rtol": 1e-270}, {"atol": 1e-270})


@pytest.mark.parametrize("name", WIDE)
def test_equal_to_numpy(name, both):
    rng, outcomes = np.random.default_rng(0), set()
    for a, e in pairs(name, rng, 12_000):
        for limit in limits(name):
            shape = [(-1,), (-1, 3), (-1, 150), (2, -1), (4, 5, -1)][rng.integers(5)]
            outcomes.add(both(a.reshape(shape), e.reshape(shape), **limit).ok)
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "names",
    [
        *(("float32", "float64"), ("float64", "float16"), ("bfloat16", "float32"), ("float16", "bfloat16")),
        *(("float8_e4m3fn", "float8_e4m3fn"), ("float8_e5m2", "float32")),
        *(("float8_e4m3fnuz", "float32"), ("float4_e2m1fn", "float32"), ("float8_e4m3fn", "float8_e4m3fnuz")),
    ],
    ids="-".join,
)
def test_equal_for_mixed_and_8_bit_formats(names, both):
    finer = max(names, key=lambda name: ml_dtypes.finfo(dtype_of(name)).nmant)
    coarser = names[names[0] == finer]
    for pair in pairs(finer, np.random.default_rng(1), 3000):
        a, e = (x.astype(np.float64).astype(dtype_of(name)) for x, name in zip(pair, names, strict=True))
        for limit in list(limits(coarser))[::2]:
            both(a, e, **limit)


@pytest.mark.parametrize("name", WIDE[2:])
def test_every_code_point_against_fractions(name, both):
    e = np.arange(2**16, dtype=np.uint16)
    a, e = (np.random.default_rng(2).permutation(x).view(dtype_of(name)) for x in (e + 2, e))
    values = [(x, y) for x, y in zip(a.tolist(), e.tolist(), strict=True) if math.isfinite(x - y)]
    rtol = 0.01 if name == "bfloat16" else 2.0**-9
    wanted = sum(abs(Fraction(x - y)) > Fraction(rtol) * abs(Fraction(y)) for x, y in values)
    c = both(a, e, rtol=rtol)
    assert (c.mismatched - c.nonfinite_mismatches, c.max_ulp) == (wanted, 2)


def test_threads_strides_and_blocks(both, monkeypatch):
    monkeypatch.setattr(fused, "_HELD", 2**19)
    rng = np.random.default_rng(3)
    e = rng.standard_normal((1100, 1000), np.float32)
    a = e * (1 + rng.standard_normal(e.shape, np.float32) / 2**20)
    a[700, 3] = a[1050, 9] = 9
    e[700, 3] = e[1050, 9] = 1
    assert both(a, e, rtol=1e-6).worst == "9.0 against 1.0 at [700, 3]"
    assert both(a.T, e.T.copy(), rtol=1e-6).worst == "9.0 against 1.0 at [3, 700]"
    assert both(a[::-1, ::3], e[::-1, ::3], max_ulp=9).worst == "9.0 against 1.0 at [49, 3]"


def test_threads_do_not_flush(both, flush_to_zero):
    e = np.zeros(2**20 + 5, np.float32)
    a = np.ones(e.size, np.uint32).view(np.float32)
    flush_to_zero()
    assert us.compare(a[:1], e[:1], rtol=1e-3).mismatched == 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "START_UP", 0)
        assert us.compare(a, e, rtol=1e-3).mismatched == e.size


@pytest.mark.parametrize("kind", ["complex64", "int64", "masked", "printed", "mostly equal"])
def test_the_block_size_changes_nothing(kind, monkeypatch):
    e = np.random.default_rng(4).standard_normal((30, 20, 20)) * 100
    a = e + (e > 200) + (e > 300)
    if kind == "masked":
        a, e = np.ma.array(a, mask=e < 0), np.ma.array(e, mask=e < 0)
    elif kind == "mostly equal":
        e = e.astype(np.int16)
        a = e.copy()
        a[17, 3] += 2
    elif kind == "printed":
        a = us.load("\n".join(f"{x:.4f}" for x in a.ravel()), shape=a.shape)
    else:
        a, e = a.astype(kind), e.astype(kind)
    whole = us.compare(a, e, atol=1.5)
    monkeypatch.setattr("ulpscope._compare.statistics.BLOCK", 333)
    pieces = us.compare(a, e, atol=1.5)
    assert pieces.to_dict() == whole.to_dict() and whole.mismatched > 0
    assert kind == "masked" or (pieces._sample.index == whole._sample.index).all()


@given(st.lists(st.integers(0, 5), max_size=4), st.integers(1, 30))
def test_blocks_cover_an_array_in_order(shape, most):
    x, seen = np.arange(math.prod(shape)).reshape(shape), []
    for start, index in blocks(x.shape, most):
        assert start == len(seen) and x[index].size <= most
        seen += x[index].ravel().tolist()
    assert seen == list(range(x.size))


moderate = st.floats(-1e100, 1e100).map(lambda x: x * (abs(x) > 1e-100))


@given(moderate, moderate.map(abs), moderate.map(abs), st.sampled_from([-1, 1]), st.integers(-1, 1))
def test_the_edge_in_floats_alone(e, rtol, atol, sign, steps):
    a = e + sign * (atol + rtol * abs(e))
    a = float(np.nextafter(a, steps * np.inf)) if steps else a
    if double_double.is_moderate(abs(a)):
        wanted = abs(Fraction(a) - Fraction(e)) > Fraction(atol) + Fraction(rtol) * abs(Fraction(e))
        assert double_double.beyond(a, e, rtol, atol) == wanted


@pytest.mark.parametrize("name", WIDE)
def test_assert_close_agrees_with_compare(name):
    def outcome(check, *sides, **limit):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", us.UlpscopeWarning)
            try:
                passed = check(*sides, **limit) in (None,) or bool(us.compare(*sides, **limit))
            except AssertionError:
                passed = False
        return passed, {str(each.message) for each in caught if each.category is us.UlpscopeWarning}

    for a, e in pairs(name, np.random.default_rng(5), 3):
        for limit in limits(name):
            assert outcome(us.assert_close, a, e, **limit) == outcome(us.compare, a, e, **limit), (
                a,
                e,
                limit,
            )


@pytest.mark.parametrize("start_up", [0, math.inf])
def test_memory_does_not_grow_with_strided_input(start_up, monkeypatch):
    monkeypatch.setattr(fused, "START_UP", start_up)
    a = np.broadcast_to(np.linspace(1, 2, 2000), (2000, 2000)).T
    us.compare(a[:1], a[:1])
    tracemalloc.start()
    try:
        assert us.compare(a, a[::-1], rtol=0.5).total == a.size
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < a.nbytes * 0.75


def test_small_work_loads_nothing_heavy():
    code = (
        "import sys, numpy, ulpscope as us; x = numpy.ones(100_000); us.compare(x, x); us.assert_close(x, x);"
        "print({'numba', 'ml_dtypes', 'flint', 'ulpscope._operators'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

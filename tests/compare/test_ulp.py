from fractions import Fraction

import numpy as np
import pytest
from helpers.oracle import SMALL, every_value
from hypothesis import given
from hypothesis import strategies as st

import ulpscope as us

UNBOUNDED = 2**64 - 1


@pytest.mark.parametrize("name", SMALL)
def test_every_code_point_against_its_rank(name):
    """All pairs for 8 bits; for 16, every code point against 40 partners."""
    array, values = every_value(name)
    ranks = {v: i for i, v in enumerate(sorted({v for v in values if isinstance(v, Fraction)}))}
    rank = np.array([ranks.get(v, -1) for v in values])
    kind = np.array(["" if isinstance(v, Fraction) else str(v) for v in values])
    shifts = (
        range(256) if len(array) == 256 else [0, 1, 2**15, *np.random.default_rng(0).integers(2**16, size=37)]
    )
    for shift in shifts:
        want = np.abs(rank - np.roll(rank, shift)).astype(np.uint64)
        want[kind != np.roll(kind, shift)] = UNBOUNDED
        got = us.ulp_distance(array, np.roll(array, shift))
        assert got.dtype == np.uint64
        assert np.array_equal(got, want)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@given(st.floats(-1e30, 1e30), st.integers(0, 20))
def test_nextafter_is_one_step(dtype, start, n):
    x = y = dtype(start)
    for _ in range(n):
        y = np.nextafter(y, dtype(np.inf))
    assert us.ulp_distance(x, y) == us.ulp_distance(y, x) == n


def test_across_the_whole_range():
    assert us.ulp_distance(np.float16(65504), np.float16(-65504)) == 63486
    largest = np.finfo(float).max
    assert int(us.ulp_distance(largest, -largest)) == 2 * 0x7FEFFFFFFFFFFFFF
    assert us.ulp_distance(-0.0, 0.0) == 0
    assert us.ulp_distance(np.inf, largest) == UNBOUNDED


@pytest.mark.parametrize("dtype", [f"{sign}{size}" for sign in "iu" for size in (1, 2, 4, 8)])
def test_integers_give_their_difference(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    a, b = np.array([low, high, high], dtype), np.array([high, low, high - 1], dtype)
    assert us.ulp_distance(a, b).tolist() == [high - low, high - low, 1]


def test_complex_gives_the_larger_part():
    assert us.ulp_distance(np.complex64(1 + 1j), np.complex64(1 + 2**-23 + (1 + 3 * 2**-23) * 1j)) == 3


def test_two_formats_count_in_the_coarser_and_round_once():
    with pytest.warns(us.UlpscopeWarning, match="float16 steps"):
        got = us.ulp_distance(np.float16([1, 1, 65504]), np.array([1 + 2**-11, 1 + 2**-11 + 2**-40, 1e6]))
    assert got.tolist() == [0, 1, UNBOUNDED]


def test_shapes_are_not_broadcast():
    with pytest.raises(us.UlpscopeError, match="never broadcast"):
        us.ulp_distance(np.ones((3, 1)), np.ones(3))

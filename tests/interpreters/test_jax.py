"""JAX functions, replayed and promoted."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from helpers.oracle import to_mp
from jax import lax

import ulpscope as us
from ulpscope._arrays.formats import FLOATS
from ulpscope._interpreters.exact_arithmetic import Budget
from ulpscope._interpreters.jax import call_exact, call_wide
from ulpscope._interpreters.watch import Watch
from ulpscope._operators.balls import at_precision, balls_of

X, Y = np.random.default_rng(0).standard_normal((2, 4, 4))
INDEX = np.array([2, 0, 2])


def replayed(function, *arrays):
    with at_precision(200):
        balls = call_exact(lambda x: function(*x), list(arrays), arrays, balls_of(arrays), Budget())
        return balls.astype(float)


def loops(x, y):
    carry, rows = lax.scan(lambda c, row: (c * row + 0.1, c), x[0], y, reverse=True)
    doubled = lax.while_loop(lambda c: abs(c).max() < 9, lambda c: c * 2 + y, x)
    return rows + carry + doubled + lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, y)


FUNCTIONS = {
    "activations": lambda x, y: jax.nn.softmax(x) + jax.jit(jax.nn.softplus)(y),
    "reductions": lambda x, y: x.var(0) + lax.cumsum(y, 1, reverse=True) + x.argmin(1) + jnp.sort(y, 0),
    "indices": lambda x, y: x.at[INDEX].add(y[:3]) + y.at[INDEX * 3].get(mode="fill", fill_value=7).sum(0),
    "products": lambda x, y: jnp.einsum("bi,jb->b", x, y) + x @ y.T + jnp.convolve(x[0], y[0, :3], "same"),
    "matrices": lambda x, y: jnp.linalg.solve(x, y) + jnp.fft.irfft2(jnp.fft.rfft2(y) ** 2),
    "gradient": lambda x, y: jax.grad(lambda z: jax.nn.relu(z @ y).max(0).sum())(x),
    "loops": loops,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_jax_replay_agrees_with_the_library(name):
    wanted = us.on("jax", jax.jit(FUNCTIONS[name]))(X, Y)
    np.testing.assert_allclose(replayed(FUNCTIONS[name], X, Y), wanted, rtol=1e-11, atol=1e-12)


def test_a_jax_replay_keeps_numbers_as_written_and_the_dtypes_own_eps():
    x = np.geomspace(1e-9, 1, 8, dtype="float32")
    with mpmath.workprec(300):
        wanted = [float(mpmath.exp(each * 0.1) - 1 + 2.0**-23) for each in to_mp(x)]
    assert replayed(lambda x: jnp.exp(x * 0.1) - 1 + jnp.finfo(x.dtype).eps, x).tolist() == wanted


def test_a_jax_function_is_judged_in_float64():
    x = np.geomspace(1e-12, 1e-3, 8)
    verdict = us.diagnose(us.on("jax", lambda x: jnp.exp(x) - 1), us.on("jax", jnp.expm1), x)
    assert verdict.culprit == "actual" and "certified" in verdict.reference
    verdict = us.diagnose(us.on("jax", lambda x: lax.zeta(x + 2, x + 1)), "exact", x)
    assert verdict.culprit == "undecided" and "zeta has no exact form" in str(verdict)


def test_casts_in_a_loop_and_reduce_precision_are_switched_off():
    def total(x):
        rows = lax.reduce_precision(x, 8, 7).astype("float16")
        return lax.scan(lambda c, row: (c + row, None), jnp.zeros(4, "float16"), rows)[0]

    watch = Watch("jax", np.dtype("float32"))
    result = us.on("jax", lambda x: call_wide(total, [x], {}, watch))(X)
    assert watch.thorough and watch.formats == {"bfloat16", "float16"}
    np.testing.assert_allclose(result, X.sum(0), rtol=1e-14)


def test_a_cast_to_8_bits_stays_if_it_is_part_of_the_formula():
    def quantised(x):
        return x.astype(jnp.float8_e4m3fn).astype("float32") / 3

    watch = Watch("jax", np.dtype("float32"), quantises=True)
    result = us.on("jax", lambda x: call_wide(quantised, [x], {}, watch))(X)
    np.testing.assert_allclose(result, X.astype(jnp.float8_e4m3fn).astype(float) / 3, rtol=1e-15)


def test_a_weight_is_moved_by_the_finer_format():
    weight = X.astype("float32")
    with at_precision(200):
        balls = Budget(np.random.default_rng(0), FLOATS["bfloat16"]).constant(weight, weight=True)
    assert 0 < np.abs(balls.astype(float) / weight - 1).max() < 2.0**-23

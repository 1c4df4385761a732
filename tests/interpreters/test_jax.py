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
from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._interpreters.exact_arithmetic import Budget
from ulpscope._interpreters.jax import call_exact, call_wide, on_host
from ulpscope._interpreters.jax.equations import bind, evaluate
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


def test_each_primitive_on_the_host_agrees_with_xla():
    def function(x):
        y = jax.lax.stop_gradient(jax.lax.cumsum(x, 1, reverse=True) - x.cumsum(0)[::-1].copy())
        y = jnp.pad(y.T[1::2], ((1, 0), (0, 2)), constant_values=3.0) / x.sum(0, keepdims=True)
        y = jnp.concatenate([-y, jnp.square(y)]).reshape(5, 1, 6).squeeze(1) * x.max(0)[:, None]
        y = jnp.minimum(jnp.maximum(abs(y) ** -3, jnp.tanh(y)), 9.0)
        y = y.sum() * jax.lax.broadcast_in_dim(x, (5, 2, 3), (2, 0))
        z = jax.lax.pad(x, 1.0, [(-1, 1, 0), (0, 0, 1)]), jax.lax.reshape(x, (15,), (1, 0)), x.astype("f4")
        return y, *z, jax.grad(lambda x: (jnp.log(x) + jnp.exp(x) * jnp.sqrt(x) + jax.lax.rsqrt(x)).sum())(x)

    def step(equation, values):
        wanted = bind(equation, values)
        if found := on_host.on_host(equation, values):
            seen.add(equation.primitive.name)
            np.testing.assert_allclose(found[0], wanted[0], 1e-7 if wanted[0].itemsize == 4 else 1e-14)
            assert found[0].shape == wanted[0].shape
        return wanted

    seen, x = set(), np.random.default_rng(0).uniform(0.5, 2, (3, 5))
    with FRAMEWORKS["jax"].settings(True, True):
        evaluate(jax.make_jaxpr(function)(x), [jnp.asarray(x)], jnp.asarray, step)
    assert seen == set(on_host._FORMS)


def test_a_gradient_that_needs_a_donated_input_says_why_it_fails():
    kernel, x = jax.jit(lambda x: x * x, donate_argnums=0), jnp.asarray(X, "f4")
    assert us.diagnose(kernel, jnp.square, x).culprit == "neither"
    assert "has been deleted" in str(us.diagnose(kernel, jnp.square, x, grad=True))

"""Disagreements of the kinds that people report, diagnosed without op=. The verdicts are model-labelled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.spatial.distance
import scipy.special
import scipy.stats
import torch
import torch.nn.functional as F
from helpers.draws import J, T, attention, bf16, f16, f32, f64, gram_schmidt, normal, qkv, uniform, whole

import ulpscope as us


def graded(n, condition, dtype=f64, symmetric=False):
    left, right = (np.linalg.qr(normal(n, n, dtype=f64, seed=seed))[0] for seed in (1, 2 - symmetric))
    m = (left * np.geomspace(1, 1 / condition, n)) @ right.T
    return ((m + m.T) / 2 if symmetric else m).astype(dtype)


def wide(function):
    """The usual reference of a test: computed in float64, and cast back."""
    return lambda *inputs: np.asarray(function(*(x.astype(f64) for x in inputs))).astype(inputs[0].dtype)


def naive_softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def causal_gradient(q, k, v):
    out = F.scaled_dot_product_attention(q.requires_grad_(), k, v, is_causal=True)
    return torch.autograd.grad(out, q, v)[0]


def rotary(x):
    angles = torch.arange(len(x))[:, None] / 10000 ** (torch.arange(8) / 8)
    return x * angles.cos() + x.flip(1) * angles.sin()


ROUNDING = {
    "sum_orders": (T(torch.sum), lambda x: np.cumsum(x)[-1], [uniform(0, 1, 3000)]),
    "sum_float64": (T(lambda x: x.sum(0)), lambda x: x.sum(0), [normal(2000, 5, dtype=f64)]),
    "cumsum": (T(lambda x: x.cumsum(0)), np.cumsum, [uniform(0, 1, 4000)]),
    "long_product": (T(torch.matmul), np.matmul, [uniform(0, 1, 4, 4096), uniform(0, 1, 4096, 8)]),
    "reciprocal": (T(lambda x: x / 3), lambda x: x * f32(1 / 3), [normal(100)]),
    "rsqrt": (T(torch.rsqrt), lambda x: 1 / np.sqrt(x), [uniform(0, 9, 200, dtype=f64)]),
    "sigmoid": (T(torch.sigmoid), scipy.special.expit, [normal(200, scale=4)]),
    "softmax_half": (T(lambda x: x.softmax(-1)), naive_softmax, [normal(8, 64, dtype=f16)]),
    "log_softmax": (
        T(lambda x: x.log_softmax(-1)),
        lambda x: scipy.special.log_softmax(x, -1),
        [normal(8, 50)],
    ),
    "gelu_alike": (T(F.gelu), T(lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2), [normal(2000)]),
    "attention_bfloat16": (T(F.scaled_dot_product_attention), T(attention), qkv(bf16, 2, 4, 64, 32)),
    "attention_float64": (T(F.scaled_dot_product_attention), T(attention), qkv(f64, 1, 2, 12, 8)),
    "convolution": (
        T(F.conv1d),
        lambda x, w: np.correlate(x[0, 0], w[0, 0])[None, None],
        [normal(1, 1, 300), normal(1, 1, 31)],
    ),
    "fft": (T(torch.fft.rfft), np.fft.rfft, [normal(3, 64, dtype=f64)]),
    "complex": (T(torch.div), np.divide, [normal(40) + 1j * normal(40, seed=1), normal(40, seed=2) + 2j]),
    "labels": (
        T(F.cross_entropy),
        lambda x, y: -scipy.special.log_softmax(x.astype(f64), 1)[range(len(y)), y].mean(),
        [normal(16, 10), whole(0, 10, 16)],
    ),
    "eigenvalues": (T(torch.linalg.eigvalsh), np.linalg.eigvalsh, [graded(8, 1e5, f32, symmetric=True)]),
    "jax_float64": (jnp.tanh, np.tanh, [normal(50, dtype=f64)]),
    "jax_casts": (
        J(lambda x: jax.nn.softmax(x.astype(f32)).astype(jnp.bfloat16)),
        J(jax.nn.softmax),
        [normal(8, 64, dtype=bf16)],
    ),
    "residual": (
        T(lambda a, b: a @ torch.linalg.solve(a, b) - b),
        lambda a, b: a @ np.linalg.solve(a, b) - b,
        [normal(8, 8), normal(8)],
    ),
    "invariant": (
        T(lambda x: x.softmax(-1).sum(-1) - 1),
        lambda x: naive_softmax(x).sum(-1) - 1,
        [normal(9, 20, dtype=f64)],
    ),
    "causal_gradient": (
        T(causal_gradient),
        T(lambda *x: causal_gradient(*(each.double() for each in x)).float()),
        qkv(f32, 1, 2, 16, 8),
    ),
    "rotary": (T(rotary), T(lambda x: rotary(x.double()).float()), [normal(1024, 8)]),
    "small_losses": (
        T(lambda x, y: F.binary_cross_entropy_with_logits(x, y, reduction="none")),
        wide(lambda x, y: np.logaddexp(0, x * (1 - 2 * y))),
        [normal(2000, scale=2), whole(0, 2, 2000, dtype=f32)],
    ),
    "equality": (T(lambda x: x == 0.1), lambda x: x == 0.1, [f32([0.1, 0.2])]),
    "masks_add": (
        T(lambda x: ((x > 0) + (x > 1)) * x),
        lambda x: ((x > 0) | (x > 1)) * x,
        [normal(30, dtype=f64)],
    ),
    "pseudoinverse": (T(torch.linalg.pinv), np.linalg.pinv, [normal(4, 7, dtype=f64)]),
    "rank": (T(torch.linalg.matrix_rank), np.linalg.matrix_rank, [graded(6, 10, f32)]),
    "masked": (
        T(lambda x: x.masked_fill(x < 0, -torch.inf).softmax(-1)),
        lambda x: naive_softmax(np.where(x < 0, -np.inf, x)),
        [normal(4, 30, dtype=f64)],
    ),
}
ILL_CONDITIONED = {
    "inverse": (T(torch.linalg.inv), np.linalg.inv, [graded(8, 1e6, f32)]),
    "hilbert": (T(torch.linalg.inv), scipy.linalg.inv, [scipy.linalg.hilbert(9)]),
    "cholesky_solve": (
        T(lambda a, b: torch.cholesky_solve(b, torch.linalg.cholesky(a))),
        np.linalg.solve,
        [graded(8, 1e6, f32, True), normal(8, 1)],
    ),
    "least_squares": (
        T(lambda a, b: torch.linalg.solve(a, b)),
        scipy.linalg.solve,
        [graded(12, 1e12), normal(12, dtype=f64)],
    ),
    "lstsq": (
        T(lambda a, b: torch.linalg.lstsq(a, b).solution),
        lambda a, b: np.linalg.lstsq(a, b)[0],
        [graded(9, 1e9), normal(9, 1, dtype=f64)],
    ),
    "cancelling_sum": (
        T(torch.sum),
        lambda x: np.cumsum(x)[-1],
        [np.concatenate([x := normal(500, scale=1e4), -x[::-1], [f32(1)]])],
    ),
    "sine_of_a_product": (
        T(lambda x: torch.sin(x * torch.pi)),
        wide(lambda x: np.sin(np.pi * x)),
        [uniform(1e4, 1e5, 50)],
    ),
    "acos_of_cosine": (
        T(lambda x, y: (x * y).sum(-1) - 1),
        lambda x, y: np.einsum("ij,ij->i", x, y) - 1,
        [x := uniform(1, 2, 9, 64) / f32(12), (x / (x * x).sum(-1, keepdims=True))],
    ),
    "floor_of_quotient": (
        T(lambda x, y: torch.floor(x / y)),
        np.floor_divide,
        [np.arange(1, 50, dtype=f32) * f32(0.1), np.full(49, 0.1, f32)],
    ),
    "cut_to_integers": (
        T(lambda x: (x * 100).long()),
        lambda x: (x.astype(f64) * 100).astype(np.int64),
        [(np.arange(100) / 100).astype(f32)],
    ),
}
ACTUAL_LOSES = {
    "one_pass_variance": (T(lambda x: (x * x).mean() - x.mean() ** 2), np.var, [normal(1000, mean=1e3)]),
    "one_pass_float64": (
        lambda x: (x * x).mean() - x.mean() ** 2,
        np.var,
        [normal(200, mean=1e7, dtype=f64)],
    ),
    "cdist": (
        T(torch.cdist),
        scipy.spatial.distance.cdist,
        [x := normal(40, 8, mean=50), x + normal(40, 8, scale=1e-2, seed=1)],
    ),
    "cdist_with_itself": (
        T(lambda x: torch.cdist(x, x)),
        lambda x: scipy.spatial.distance.cdist(x, x).astype(f32),
        [normal(40, 8)],
    ),
    "log_of_one_plus": (T(lambda x: torch.log(1 + x)), np.log1p, [np.geomspace(1e-10, 1, 50).astype(f32)]),
    "exp_minus_one": (T(lambda x: x.exp() - 1), np.expm1, [uniform(1e-12, 1e-9, 50, dtype=f64)]),
    "all_digits": (T(lambda x: (x + 1) - 1), lambda x: x, [uniform(1e-20, 1e-18, 9, dtype=f64)]),
    "normal_tail": (T(torch.special.ndtr), scipy.special.ndtr, [uniform(-9, -6, 40, dtype=f64)]),
    "log_softmax_confident": (
        T(lambda x: x.log_softmax(-1)[:, 0]),
        wide(lambda x: -np.log1p(np.exp(x[:, 1] - x[:, 0]))),
        [normal(20, 2) + f32([14, 0])],
    ),
    "stray_cast": (T(lambda x: x.half().float().softmax(-1)), naive_softmax, [normal(4, 40)]),
    "jax_stray_cast": (
        J(lambda x: x + jnp.exp(x.astype(jnp.bfloat16)).astype(x.dtype)),
        J(lambda x: x + jnp.exp(x)),
        [normal(99)],
    ),
    "float32_inside": (T(lambda x: x.float().exp().double()), np.exp, [normal(30, dtype=f64)]),
    "hidden_float16": (lambda x: np.exp(np.asarray(x, f16)).astype(x.dtype), T(torch.exp), [normal(99)]),
    "column_sums": (lambda x: x.mean(0), T(lambda x: x.mean(0)), [np.full((200_000, 2), 0.1, f32)]),
    "matrix_exp": (T(torch.matrix_exp), scipy.linalg.expm, [np.array([[0, 0.01], [-0.01, 0]])]),
    "bessel": (T(torch.special.bessel_j0), scipy.special.j0, [uniform(5, 8, 30, dtype=f64)]),
    "lost_in_float64_too": (T(lambda x: (1 + x).log()), np.log1p, [uniform(1e-20, 1e-19, 9)]),
    "gram_schmidt": (gram_schmidt, lambda a: np.linalg.qr(a)[0], [graded(10, 1e6)]),
}
ACTUAL_LEAVES_RANGE = {
    "softmax": (naive_softmax, T(lambda x: x.softmax(-1)), [normal(3, 9, mean=100)]),
    "softmax_beyond_float64": (
        J(lambda x: jnp.exp(x) / jnp.exp(x).sum()),
        scipy.special.softmax,
        [normal(9, mean=1000)],
    ),
    "beside_a_mask": (naive_softmax, T(lambda x: x.softmax(-1)), [f32([-np.inf, 1000, 999])]),
    "softplus": (
        T(lambda x: x.exp().log1p()),
        lambda x: np.logaddexp(0, x),
        [uniform(700, 900, 9, dtype=f64)],
    ),
    "log_of_softmax": (T(lambda x: x.softmax(-1).log()), scipy.special.log_softmax, [f32([0, -200, -5])]),
    "norm_underflows": (T(torch.linalg.norm), lambda x: f32(scipy.linalg.norm(x)), [normal(16, scale=1e-30)]),
    "norm_half_underflows": (np.linalg.norm, scipy.linalg.norm, [normal(16, scale=1e-160, dtype=f64)]),
    "normalised_to_zero": (
        T(F.normalize),
        wide(lambda x: x / np.linalg.norm(x, axis=1, keepdims=True)),
        [normal(2, 8, scale=1e25)],
    ),
    "half_rms": (
        T(lambda x: x * torch.rsqrt((x * x).mean() + 1e-5)),
        T(lambda x: F.rms_norm(x, x.shape, eps=1e-5)),
        [normal(64, scale=300, dtype=f16)],
    ),
    "half_mean": (lambda x: x.sum() / x.size, np.mean, [uniform(100, 200, 1000, dtype=f16)]),
    "geometric_mean": (T(lambda x: x.prod() ** (1 / len(x))), scipy.stats.gmean, [uniform(1e-3, 1e-2, 50)]),
    "log_determinant": (
        T(lambda x: x.det().abs().log()),
        lambda x: np.linalg.slogdet(x)[1],
        [normal(30, 30, scale=1e-3)],
    ),
    "hypot": (T(lambda x, y: (x * x + y * y).sqrt()), np.hypot, [normal(9, scale=1e200, dtype=f64)] * 2),
    "complex_modulus": (T(lambda z: (z * z.conj()).real.sqrt()), np.abs, [(normal(9) + 1j) * f32(1e25)]),
    "zero_over_zero": (T(lambda x: torch.sin(x) / x), lambda x: np.sinc(x / np.pi), [f32([0, 1, 2])]),
    "zero_log_zero": (lambda x: x * np.log(x), T(lambda x: torch.xlogy(x, x)), [f32([0, 0.5, 2])]),
}
NEITHER_TYPES = {
    "integer_quotient": (T(torch.true_divide), np.true_divide, [whole(1, 2**40, 20), whole(1, 99, 20)]),
    "integer_root": (T(torch.sqrt), np.sqrt, [whole(1, 10**6, 20)]),
    "scalar_does_not_promote": (T(torch.mul), np.multiply, [normal(20, dtype=f16), np.array(0.1)]),
    "integers_cancel": (T(torch.sub), np.subtract, [whole(2**26, 2**26 + 99, 20), np.full(20, 2**26, f32)]),
    "compared_as_floats": (T(torch.gt), np.greater, [whole(2**24, 2**24 + 9, 40), np.full(40, 2**24, f32)]),
    "cast_overflows": (T(lambda x: x.int()), lambda x: x.astype(np.int64), [f32([3e9, 5e9, 1])]),
    "sum_wraps": (T(lambda x: x.sum(dtype=torch.int8)), np.sum, [whole(50, 100, 20, dtype=np.int8)]),
    "abs_of_least": (T(torch.abs), lambda x: np.abs(x.astype(np.int16)), [np.int8([-128, 5, -7])]),
    "power_wraps": (T(lambda x: x**5), lambda x: x.astype(f64) ** 5, [whole(100, 999, 9, dtype=np.int32)]),
    "mean_truncates": (lambda x: x.mean(0).astype(x.dtype), lambda x: x.mean(0), [whole(0, 99, 7, 5)]),
    "truth_values_add": (
        T(torch.add),
        lambda x, y: x.astype(int) + y,
        [whole(0, 2, 20, dtype=bool, seed=s) for s in (0, 1)],
    ),
}
ACTUAL_TYPES = {
    "difference_wraps": (
        T(lambda x, y: (x - y).abs().sum()),
        lambda x, y: np.abs(x.astype(int) - y).sum(),
        [whole(0, 255, 30, dtype=np.uint8, seed=s) for s in (0, 1)],
    ),
    "midpoint": (
        lambda x, y: (x + y) / 2,
        lambda x, y: (x.astype(f64) + y) / 2,
        [whole(100, 255, 30, dtype=np.uint8, seed=s) for s in (0, 1)],
    ),
    "through_float64": (lambda x: (x / 3).astype(np.int64), T(lambda x: x // 3), [whole(2**60, 2**62, 9)]),
}
NON_UNIQUE = {
    "svd": (T(torch.linalg.svd), lambda a: [-(x := np.linalg.svd(a))[0], x[1], -x[2]], [normal(5, 5)]),
    "left_vectors": (
        T(lambda a: torch.linalg.svd(a).U),
        lambda a: np.linalg.svd(-a)[0] * -1.0 * [1, -1, 1, 1, 1, 1],
        [normal(6, 4, dtype=f64)],
    ),
    "right_vectors": (
        T(lambda a: torch.linalg.svd(a, False).Vh),
        lambda a: np.linalg.eigh(a.T @ a)[1].T[::-1],
        [normal(9, 3, dtype=f64)],
    ),
    "q": (T(lambda a: torch.linalg.qr(a).Q), gram_schmidt, [normal(7, 4, dtype=f64)]),
    "r": (T(lambda a: torch.linalg.qr(a).R), lambda a: np.linalg.cholesky(a.T @ a).T, [normal(7, 4)]),
    "repeated_eigenvalue": (
        T(lambda a: torch.linalg.eigh(a, "U")),
        np.linalg.eigh,
        [np.eye(5) + np.outer(x := normal(5, dtype=f64), x)],
    ),
    "complex_phases": (
        T(lambda a: torch.linalg.eigh(a, "U")[1]),
        lambda a: np.linalg.eigh(a)[1],
        [(x := normal(4, 4) + 1j * normal(4, 4, seed=1)) + x.conj().T],
    ),
    "eigenvalue_order": (
        T(torch.linalg.eigvals),
        lambda a: np.sort_complex(np.linalg.eigvals(a)),
        [normal(6, 6, dtype=f64)],
    ),
    "null_space": (
        T(lambda a: torch.linalg.svd(a).Vh[2:].T.flip(1)),
        scipy.linalg.null_space,
        [normal(2, 5, dtype=f64)],
    ),
    "of_a_covariance": (
        T(lambda x: torch.linalg.eigh(x.T @ x, "U")[1]),
        lambda x: np.linalg.eigh(x.T @ x)[1],
        [normal(30, 5)],
    ),
    "projection": (
        T(lambda x: x @ torch.linalg.eigh(x.T @ x, "U")[1]),
        lambda x: x @ np.linalg.eigh(x.T @ x)[1],
        [normal(30, 5)],
    ),
    "argsort": (T(lambda x: x.argsort(descending=True)), lambda x: np.argsort(x)[::-1], [whole(0, 5, 60)]),
    "sort_with_values": (
        T(lambda x: x.sort(descending=True, stable=True)),
        lambda x: (np.sort(x)[:, ::-1], np.argsort(x, kind="stable")[:, ::-1]),
        [whole(0, 3, 4, 9, dtype=f32)],
    ),
    "last_argmax": (
        T(lambda x: x.argmax(1)),
        lambda x: x.shape[1] - 1 - x[:, ::-1].argmax(1),
        [whole(0, 3, 6, 9, dtype=f64)],
    ),
    "top_of_magnitudes": (
        T(lambda x: x.abs().topk(5).indices),
        lambda x: np.argsort(-np.abs(x), kind="stable")[:5],
        [whole(-3, 4, 50, dtype=f32)],
    ),
    "mode": (
        T(lambda x: x.mode().indices),
        lambda x: np.argmax(x == scipy.stats.mode(x)[0]),
        [f32([1, 2, 2, 0, 2])],
    ),
    "partition": (T(lambda x: x.topk(9).indices), lambda x: np.argpartition(x, -9)[-9:], [normal(99)]),
    "unsorted_values": (
        T(lambda x: x.topk(9, sorted=False).values),
        lambda x: np.sort(x)[:-10:-1],
        [normal(99)],
    ),
}
EMPTY = {
    "max_refuses": (T(torch.max), lambda x: np.max(x, initial=-np.inf), [np.zeros(0, f32)]),
    "mean_of_nothing": (T(torch.mean), lambda x: x.sum() / max(x.size, 1), [np.zeros(0, f32)]),
    "shapes": (T(lambda x: x.sum(0)), np.sum, [np.zeros((0, 3))]),
}
FORMULAS = {
    "variance": (T(torch.var), np.var, [normal(50)]),
    "variance_hidden_by_rounding": (
        T(lambda x: x.var(-1)),
        T(lambda x: x.var(-1, correction=0)),
        [normal(8, 1024, dtype=bf16)],
    ),
    "gelu": (T(lambda x: F.gelu(x, approximate="tanh")), T(F.gelu), [normal(200)]),
    "remainder": (T(torch.fmod), np.mod, [whole(-50, 50, 30), whole(2, 9, 30)]),
    "halves": (T(torch.round), lambda x: np.floor(x + 0.5), [np.arange(-4, 4, 0.25, dtype=f32)]),
    "median": (T(torch.median), np.median, [normal(20, dtype=f64)]),
    "epsilon": (J(lambda x: x / (x.std() + 1e-3)), J(lambda x: x / jnp.sqrt(x.var() + 1e-3)), [normal(64)]),
    "opaque": (T(lambda x: x.std()), scipy.stats.sem, [normal(20, dtype=f64)]),
    "domain": (T(torch.acos), lambda x: np.arccos(np.clip(x, -1, 1)), [f32([0.5, 2])]),
    "sign_bug": (
        T(lambda a, b: torch.linalg.solve((qr := torch.linalg.qr(a)).R, -qr.Q.T @ b)),
        np.linalg.solve,
        [normal(5, 5), normal(5)],
    ),
    "float32_inside": (
        lambda x: np.asarray(x, f32).var(-1, ddof=1).astype(x.dtype),
        T(lambda x: x.var(-1, correction=0)),
        [normal(4, 768)],
    ),
    "transposed_v": (T(torch.svd), np.linalg.svd, [normal(4, 4)]),
    "direction": (T(lambda x: x.argsort(descending=True)), np.argsort, [normal(20)]),
}
KINDS = [
    (ROUNDING, "neither", "rounding"),
    (ILL_CONDITIONED, "neither", "ill_conditioned"),
    (ACTUAL_LOSES, "actual", "precision_loss"),
    (ACTUAL_LEAVES_RANGE, "actual", "range"),
    (NEITHER_TYPES, "neither", "type_semantics"),
    (ACTUAL_TYPES, "actual", "type_semantics"),
    (NON_UNIQUE, "neither", "non_unique"),
    (EMPTY, "neither", "empty_input"),
    (FORMULAS, "undecided", "different_formula"),
]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("case", "culprit", "cause"),
    [
        pytest.param(case, culprit, cause, id=f"{cause}-{name}")
        for cases, culprit, cause in KINDS
        for name, case in cases.items()
    ],
)
def test_the_verdict_whichever_side_comes_first(case, culprit, cause):
    one, other, inputs = case
    verdict = us.diagnose(one, other, tuple(inputs))
    assert (verdict.culprit, verdict.cause) == (culprit, cause), str(verdict)
    verdict = us.diagnose(other, one, tuple(inputs))
    assert (verdict.culprit, verdict.cause) == (culprit.replace("actual", "expected"), cause), str(verdict)


def test_agreement_clears_nobody():
    x = normal(3, 9, mean=1000)
    verdict = us.diagnose(naive_softmax, T(lambda x: x.exp() / x.exp().sum(-1, keepdim=True)), (x,))
    assert (verdict.culprit, verdict.cause) == ("both", "range")
    verdict = us.diagnose(lambda x: np.log(1 + x), T(lambda x: (1 + x).log()), (uniform(1e-7, 1e-6, 30),))
    assert (verdict.culprit, verdict.cause) == ("both", "precision_loss")


@pytest.mark.parametrize(
    ("side", "x"),
    [
        (lambda x: (1 + x).log(), uniform(1e-20, 1e-19, 9)),
        (F.gelu, uniform(-12, -9, 9)),
        (lambda x: x.exp() / x.exp().sum(), f32([-np.inf, 1000, 999])),
    ],
)
def test_what_float64_loses_too_is_not_cleared(side, x):
    assert us.diagnose(T(side), "exact", (x,)).culprit == "actual"


def test_a_faulty_promoted_reference_blames_no_one_else():
    def opaque(x):
        return scipy.special.ndtr(np.asarray(x, f64)).astype(f32)

    def cancelling(x):
        return (1 + jax.scipy.special.erf(x / 2**0.5)) / 2

    assert us.diagnose(J(cancelling), opaque, (uniform(-8, -5, 30),)).culprit == "actual"


def test_an_empty_sum_is_no_matter_of_convention():
    verdict = us.diagnose(lambda x: x.sum() + 1, np.sum, (np.zeros(0),))
    assert (verdict.culprit, verdict.cause) == ("undecided", "empty_input")


@pytest.mark.parametrize(
    ("one", "other", "inputs"),
    [
        (lambda x: np.angle(-(x + 0j)), "exact", [np.array([2.0, 3])]),
        (T(lambda x: (x * 4).to(torch.uint8) * x), "exact", [normal(9, dtype=f64)]),
        (T(torch.atan2), np.arctan2, [np.array([-0.0, 1]), np.array([-1.0, 1])]),
        (lambda x: np.log(np.conj(x + 0j)), "exact", [np.array([-2.0, 3])]),
        (T(lambda x: F.interpolate(x, scale_factor=3, mode="bilinear")), "exact", [normal(1, 1, 2, 200)]),
        (T(torch.linalg.matrix_rank), np.linalg.matrix_rank, [normal(6, 2) @ normal(2, 6)]),
        (T(torch.linalg.pinv), np.linalg.pinv, [normal(6, 2) @ normal(2, 6)]),
        (
            T(lambda x: F.rms_norm(x, x.shape)),
            lambda x: x / np.sqrt(np.mean(x * x) + np.finfo(x.dtype).eps),
            [normal(30, scale=1e-4)],
        ),
        (
            J(lambda x: jnp.log(x + jnp.finfo(x.dtype).eps)),
            lambda x: np.log(x + 2.0**-23),
            [f32([0, 1e-7, 1])],
        ),
        (T(lambda x: (x * 31 + 7) // 5), lambda x: (x * 31 + 7) // 5, [whole(0, 255, 30, dtype=np.uint8)]),
        (
            T(lambda x: x.softmax(-1).topk(9).indices),
            lambda x: np.argsort(-x)[:9],
            [normal(999, dtype=bf16, scale=0.01)],
        ),
    ],
)
def test_what_depends_on_the_dtype_blames_nobody(one, other, inputs):
    verdict = us.diagnose(one, other, tuple(inputs))
    assert verdict.culprit in ("neither", "undecided"), str(verdict)

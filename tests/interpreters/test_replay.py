"""A replay has to mean what the library means: its result lies within rounding of the real one."""

import copy

import mpmath
import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
from helpers.oracle import to_mp

import ulpscope as us
from ulpscope._operators import define
from ulpscope._sides.detect import detect_framework
from ulpscope._sides.resolve import resolve
from ulpscope._sides.side import Inputs
from ulpscope._verdict.function_spec import FunctionSpec
from ulpscope._verdict.trial import Trial


def reference_of(side, inputs):
    return FunctionSpec().exact(Trial(FunctionSpec(), [side], inputs))


RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((2, 4, 4))
INDEX = torch.tensor([2, 0, 2])


def in_place(x, y):
    z = x.clone()
    row, corner = z[1], z.T[:2, :2]
    row.mul_(y[0]).add_(1, alpha=0.3)
    corner -= y[2:, 2:]
    z[3, ::2] = z[0, 1::2].exp()
    z[z < -1] = 0.5
    torch.add(z[0], z[2], out=z[2])
    return z.t_()


def gradient(x, y):
    x.requires_grad_()
    return torch.autograd.grad((F.silu(x @ y).softmax(-1) * y).sum(), x)[0]


def filled(x, y):
    out = np.zeros_like(x)
    for i, row in enumerate(x):
        out[i] += row * y[i, 0]
    view = out.T
    view[0] *= 3
    out[out < 0] = 0.25
    return out


TORCH = [
    "x + 2 * y - torch.sub(x, y, alpha=3) + (1 - x) + x / y + x**3 + 2**y + x.abs() ** y",
    "torch.div(x, y, rounding_mode='floor') + torch.div(x, y, rounding_mode='trunc') + x % y + x.fmod(y)",
    "x.clamp(-0.5, 0.7) + x.clamp(min=y) + x.maximum(y) + torch.lerp(x, y, 0.3) + torch.addcmul(x, x, y, "
    "value=2)",
    "F.gelu(x) + F.gelu(x, approximate='tanh') + F.softplus(x, 3, 2) + F.logsigmoid(x) + F.leaky_relu(x, "
    "0.1)",
    "F.elu(x, 0.7) + F.hardswish(x) + F.hardtanh(x) + F.mish(x) + F.glu(torch.cat([x, y], 1)) + "
    "x.polygamma(2)",
    "x.sum() + x.mean(0) + x.prod(1, True) + x.amax((0, 1)) + x.min() + x.logsumexp(1) + x.max(0).values",
    "x.var() + x.std(0, correction=0) + sum(torch.var_mean(x, 1)) + x.norm(1) + x.norm(torch.inf, 0) + "
    "x.norm()",
    "x.cumsum(0) + x.cumprod(1) + x.logcumsumexp(0) + x.softmax(0) + x.log_softmax(1) + x.trace() + "
    "x.median()",
    "x.sort(0, True).values + x.topk(1).values + x.median(0).values + y.gather(1, x.argsort()) + x.argmax(0)",
    "torch.where((x > y) & ~(y < 0), x, 0.1) + x.masked_fill(y >= 0, 3) + x.triu(1) + x.flip(0).roll(1, 1)",
    "x[INDEX].sum(0) + x.index_select(1, INDEX)[:, :1] + F.pad(x, (1, 0), value=2)[:, :4] + x[x > 0].sum()",
    "x.index_add(0, INDEX, y[:3]) + x.scatter_add(1, INDEX[None], y) + x.scatter(0, INDEX[:2, None], y)",
    "F.embedding(INDEX, x).mean() + torch.stack([x, y]).repeat(2, 1, 1).sum(0) + x.long() + (x > 0).any(0)",
    "x @ y + x @ y[0] + x[0] @ y[1] + torch.addmm(y, x, y, beta=2, alpha=3) + torch.einsum('ij,kj', x, y)",
    "F.layer_norm(x, (4,), y[0], y[1]) + F.layer_norm(x, (4, 4)) + F.rms_norm(x, (4,), y[0], 1e-3)",
    "F.group_norm(x, 2, y[0]) + F.batch_norm(x, y[0], y[1] ** 2) + F.batch_norm(x, None, None, "
    "training=True)",
    "F.scaled_dot_product_attention(*(z[None, None] for z in (x, y, x)), is_causal=True, scale=0.3)",
    "F.scaled_dot_product_attention(*(z[None, None] for z in (x, y, x, y.abs() > 0.3)))",
    "F.scaled_dot_product_attention(x, y, x, y)",
    "F.conv2d(x[None, None], y[None, None, :2, :3], y[0, :1], (1, 2), 1) + F.conv1d(x, y[:2, :2, None], "
    "groups=2).sum()",
    "F.cross_entropy(x[:3], INDEX) + F.mse_loss(x, y) + F.smooth_l1_loss(x, y) + F.kl_div(x, y.abs(), "
    "reduction='sum')",
    "F.binary_cross_entropy_with_logits(x, y.sigmoid()) + F.cosine_similarity(x, y) + F.normalize(x)",
    "torch.cdist(x, y) + torch.cdist(x, y, 1) + torch.cdist(x, y, compute_mode='use_mm_for_euclid_dist')",
    "torch.fft.fft(x, norm='ortho') + torch.fft.ifft2(torch.complex(x, y)).conj() + torch.fft.rfft(x, "
    "dim=0).sum()",
    "(z := torch.complex(x, y).exp()).real * z.conj().imag + z.abs() + z.angle() + (z.mH @ z).real",
    "torch.linalg.solve(x, y) + torch.linalg.solve(x, y[0]) + x.inverse() + x.det() + sum(x.slogdet())",
    "torch.linalg.cholesky(x @ x.T, upper=True) + torch.linalg.eigvalsh(x, 'U') + torch.linalg.svdvals(x)",
    "x.matrix_exp() + x.matrix_power(3) + (x if x[0, 0] > 0 else y)",
    "torch.inference_mode()(lambda: F.linear(x, y).softmax(0).to(torch.float64).reshape(-1))()",
    "((x > 0) + (y > 0)) * y + (x * 3).sum(dtype=int) + x.long().masked_fill(y > 0, 2.7) + torch.any(x > "
    "0, dim=())",
    "in_place(x, y)",
    "gradient(x, y)",
]
NUMPY = [
    "x + 2 * y - x / y + x**3 + np.abs(x) ** 0.5 + x // y + x % y + np.clip(x, -1, 0.3) + np.round(x * 9)",
    "np.exp(x) * scipy.special.erf(y) + np.arctan2(x, y) + np.sinc(x) + scipy.special.expit(x)",
    "x.sum() + x.mean(axis=0) + np.var(x, axis=1, ddof=1) + x.max(1, keepdims=True) + np.add.reduce(x) + "
    "x.std()",
    "np.cumsum(x, 1) + np.sort(x, axis=0) + np.median(x) + np.linalg.norm(x, 1, axis=0) + np.linalg.norm(x)",
    "np.where(x > y, x, 0.1) + np.triu(x).T + np.concatenate([x[:1], y[1:]]) + x.reshape(2, 8).ravel()[:4]",
    "x @ y + x.dot(y[0]) + np.einsum('ij,kj', x, y) + np.outer(x[0], y[0]) + np.trace(x) + x.argmax(1)",
    "np.linalg.solve(x, y) + np.linalg.inv(x) + np.linalg.det(x) + np.fft.fft(x).real + x.astype(int)",
    "((x > 0) + (y > 0)) * y + (x > 0) @ (y > 0) + np.reciprocal(np.abs(x * 2).astype(int) + 1) + "
    "x.T.flatten()[:4]",
    "filled(x, y)",
]


def function(text):
    return eval(f"lambda x, y: {text}")


@pytest.mark.parametrize("text", TORCH + NUMPY, ids=lambda text: text[:40])
def test_a_replay_agrees_with_the_library(text):
    own = us.on("torch" if text in TORCH else "numpy", function(text))
    inputs = Inputs.of((X, Y))
    replayed = reference_of(detect_framework(own, inputs), inputs)
    assert replayed.status == "ok", replayed.reason
    np.testing.assert_allclose(replayed.value, own.run(inputs).value, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize(
    "side", [us.on("torch", lambda x: (x.exp() - 1 - x).float().double()), lambda x: np.exp(x) - 1 - x]
)
def test_a_replay_is_correctly_rounded(side):
    inputs = Inputs.of(x := np.geomspace(1e-30, 1, 20))
    with mpmath.workprec(400):
        wanted = [float(mpmath.exp(each) - 1 - each) for each in to_mp(x)]
    assert reference_of(detect_framework(resolve(side, None), inputs), inputs).value.tolist() == wanted


@torch.library.custom_op("tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * 3)


def behind_its_back(x):
    out = torch.zeros_like(x) + 1
    out.numpy()[:] = 2
    return out * x


@pytest.mark.parametrize(
    ("side", "named"),
    [
        (torch.special.airy_ai, "aten.special_airy_ai has no exact form"),
        (triple, "the custom operator tests.triple"),
        (lambda x: x / x.max().item(), "takes a number out of torch"),
        (lambda x: torch.from_numpy(np.exp(x.numpy())), "out of torch with numpy"),
        (lambda x: torch.tensor([x[0, 0], x[1, 1]]), "out of torch"),
        (lambda x: x.new_tensor([x[0, 0] / 3]), "out of torch with new_tensor"),
        (lambda x: copy.deepcopy(x / 3), "out of torch with __deepcopy__"),
        (lambda x: (x.view(torch.int64) & -2).view(torch.float64), "reads a tensor's bits"),
        (behind_its_back, "other than ATen writes"),
        (lambda x: x.repeat(999, 999).sum(), "more than 6e+06 operations"),
    ],
)
def test_what_cannot_be_replayed_is_named(side, named):
    verdict = us.diagnose(us.on("torch", side), us.on("torch", side), (X,))
    assert (verdict.culprit, verdict.cause) == ("undecided", "undecided")
    assert named in str(verdict)


def test_a_users_exact_form_is_an_operator_and_serves_replays():
    x = np.linspace(1.5, 9, 12)
    assert us.diagnose(scipy.special.shichi, "exact", x).culprit == "undecided"
    zeta = us.define("special_zeta", lambda x, q: x.zeta(q), elementwise=True)
    with mpmath.workprec(200):
        assert us.exact(zeta, x, x).value.tolist() == [float(mpmath.zeta(each, each)) for each in x]
    assert (
        us.diagnose(
            scipy.special.zeta, lambda x, q: 1.001 * scipy.special.zeta(x, q), (x, x), op=zeta
        ).culprit
        == "expected"
    )
    assert (
        "certified"
        in us.diagnose(us.on("torch", lambda x: torch.special.zeta(x, 2) / 3), "exact", x).reference
    )
    spread = us.define("spread", lambda x, axis=0: (x * x).sum(axis) - x.sum(axis) ** 2 / x.shape[axis])
    assert us.diagnose(lambda x: 4 * x.var(1), "exact", X, op=spread, axis=1).culprit == "neither"
    assert set(us.sweep(spread, [lambda x: len(x) * x.var(0)], [(9, 2)], draws=2).frame["grade"]) == {"sound"}


@pytest.mark.parametrize(
    ("name", "form", "cause"),
    [
        ("exp", lambda x: x, "catalogue"),
        ("own", lambda *x: x, "name each"),
        ("own", lambda x: x.astype(float), "gives floats"),
        ("own", lambda x: x.nothing, "raised AttributeError"),
    ],
)
def test_a_bad_exact_form_is_refused(name, form, cause):
    with pytest.raises(us.UlpscopeError, match=cause):
        us.exact(us.define(name, form), X)


def test_a_growing_catalogue_takes_no_name_from_users(monkeypatch):
    monkeypatch.setattr("ulpscope._operators.lookup.DEFINED", defined := {})
    monkeypatch.setattr("ulpscope._operators.define.DEFINED", defined)
    us.define("linear", lambda x: 2 * x + 1, elementwise=True)
    assert us.exact("linear", np.float32([3])).value == 7
    assert len(define.RESERVED) == 126

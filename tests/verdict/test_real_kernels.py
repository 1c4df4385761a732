"""What kernel authors bring: black boxes, mixed formats, small faults and large results."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ulpscope as us

BF16 = torch.bfloat16


def randn(*shape, dtype=BF16, seed=0, scale=1.0):
    return (torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * scale).to(dtype)


def black_box(body, dtype=None):
    """A kernel in NumPy's float32, which insists on the dtypes and shapes of its first call."""
    first = []

    def kernel(*inputs):
        first.append([(x.dtype, x.shape) for x in inputs])
        if first[-1] != first[0]:
            pytest.exit("a black box got another dtype or shape")
        result = body(*(x.float().numpy() for x in inputs))
        return torch.tensor(result).to(dtype or inputs[0].dtype)

    return kernel


def rounded(x):
    return torch.tensor(x).to(BF16).float().numpy()


def answer(*arguments, **options):
    verdict = us.diagnose(*arguments, **options)
    return verdict.culprit, verdict.cause


def rms_norm(x):
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def np_rms_norm(x, terms=None, eps=1e-6):
    return x / np.sqrt((x * x)[:, :terms].sum(-1, keepdims=True) / x.shape[-1] + eps)


@pytest.mark.parametrize("seed", range(3))
def test_sound_black_boxes_are_cleared_in_every_style(seed):
    def stepwise(x):
        mean = rounded(rounded(x * x).mean(-1, keepdims=True))
        return x * rounded(1 / np.sqrt(rounded(mean + 1e-6)))

    def softmax(x):
        e = rounded(np.exp(rounded(x - x.max(-1, keepdims=True))))
        return e / rounded(e.sum(-1, keepdims=True))

    x = randn(1 + 5 * seed, 200, seed=seed, scale=2)
    for body, reference in (
        (np_rms_norm, rms_norm),
        (stepwise, rms_norm),
        (softmax, lambda x: x.softmax(-1)),
    ):
        assert answer(black_box(body), reference, (x,), op=reference) == ("neither", "rounding")


def test_an_error_under_the_limit_for_one_element_shows_in_norm():
    a, b = randn(24, 512), randn(512, 40, seed=1)

    def chunked(a, b):
        total = 0
        for k in range(0, 512, 2):
            total = rounded(total + a[:, k : k + 2] @ b[k : k + 2])
        return total

    verdict = us.diagnose(black_box(chunked), torch.matmul, (a, b), op=torch.matmul)
    assert (verdict.culprit, verdict.cause) == ("actual", "precision_loss"), str(verdict)


def test_one_bad_row_is_found_and_named():
    def kernel(x):
        y = np_rms_norm(x)
        y[37] *= 1 + 0.03 * np.resize([1, -1], x.shape[1])
        return y

    verdict = us.diagnose(black_box(kernel), rms_norm, (randn(300, 256),), op=rms_norm)
    assert verdict.culprit == "actual" and "in row 37" in str(verdict), str(verdict)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16])
def test_a_logic_bug_leads_with_its_edit(dtype):
    kernel, x = black_box(lambda x: np_rms_norm(x, terms=64)), randn(8, 70, dtype=dtype)
    for op, culprit in ((rms_norm, "actual"), (None, "undecided")):
        verdict = us.diagnose(kernel, rms_norm, (x,), op=op)
        assert (verdict.culprit, verdict.cause) == (culprit, "different_formula")
        assert verdict.edit == "the last 6 of 70 terms are left out"
        assert f"actual matches expected if {verdict.edit}" in str(verdict).splitlines()[0]
        assert "test_real_kernels.py" in str(verdict)


def test_a_result_is_judged_in_its_own_format():
    def reference(a, b):
        return a.float() @ b.float()

    inputs = randn(8, 32), randn(32, 8, seed=1)
    sound, rough = (black_box(f, torch.float32) for f in (np.matmul, lambda a, b: rounded(a @ b)))
    assert answer(sound, reference, inputs, op=reference) == ("neither", "rounding")
    assert answer(rough, reference, inputs, op=reference) == ("actual", "precision_loss")
    # A definition that computes in 16 bits itself asks for no more.
    assert answer(rough, "exact", inputs, op=lambda a, b: (a @ b).float())[0] == "neither"
    assert answer(lambda a, b: (a @ b).float(), "exact", inputs)[0] == "neither"


def test_float8_inputs_are_exact():
    def reference(a, b):
        return (a.float() @ b.float()).to(BF16)

    inputs = tuple(randn(16, 16, seed=seed, dtype=torch.float8_e4m3fn) for seed in (0, 1))
    kernel = black_box(lambda a, b: a[:, :-1] @ b[:-1], BF16)
    assert answer(kernel, reference, inputs, op=reference) == ("actual", "different_formula")


def test_a_cast_that_the_definition_makes_is_meant():
    def quantised(x, w):
        return x.to(torch.float8_e4m3fn).float() @ w

    def kernel(factor):
        return black_box(lambda x, w: torch.tensor(x).to(torch.float8_e4m3fn).float().numpy() @ w * factor)

    inputs = randn(8, 32, dtype=torch.float32), randn(32, 8, dtype=torch.float32, seed=1)
    for op in (None, quantised):
        assert answer(kernel(1), quantised, inputs, op=op) == ("neither", "rounding")
    # This is far less than the cast costs.
    assert answer(kernel(1.001), quantised, inputs, op=quantised) == ("actual", "different_formula")
    assert answer(quantised, torch.matmul, inputs, op=torch.matmul) == ("actual", "precision_loss")


def test_autocast_is_meant_but_hides_no_bug():
    def mixed(factor):
        def run(x, w):
            with torch.autocast("cpu", BF16):
                return (x @ w).float() * factor

        return run

    inputs = randn(8, 32, dtype=torch.float32), randn(32, 8, dtype=torch.float32, seed=1)
    for op in (None, torch.matmul, "matmul"):
        assert answer(mixed(1), torch.matmul, inputs, op=op)[0] == "neither"
        assert answer(mixed(1.001), torch.matmul, inputs, op=op)[1] == "different_formula"


def test_a_float32_table_cast_to_16_bits_is_a_loss():
    table = 1 - torch.linspace(1e-4, 1e-2, 64)
    early, late = (lambda x: x * (1 - table.to(x.dtype)), lambda x: (x * (1 - table)).to(x.dtype))
    assert answer(early, late, (randn(4, 64),)) == ("actual", "precision_loss")


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_a_gap_that_outlasts_float64_is_never_rounding(dtype):
    x = randn(4, 64, dtype=dtype)
    assert answer(lambda x: x.exp() * (1 + 1e-6), torch.exp, (x,), op=torch.exp) == (
        "actual",
        "different_formula",
    )
    # A constant with all of float32's digits is the same constant.
    assert answer(lambda x: torch.exp2(x * 1.44269504), torch.exp, (x,), op=torch.exp)[0] == "neither"


def test_lost_digits_in_a_few_elements():
    x = randn(300, dtype=torch.float32).abs() + 0.5
    x[::100] *= 1e-6
    assert answer(black_box(lambda x: np.exp(x) - 1), torch.expm1, (x,))[0] == "actual"
    assert answer(lambda x: x.exp() - 1, torch.expm1, (x,)) == ("actual", "precision_loss")
    assert answer(lambda x: x.exp() - 1, "exact", (x,))[0] == "undecided"


def test_a_large_result_gets_the_same_answers_from_few_runs():
    calls = []

    def reference(x):
        calls.append(x.dtype)
        return F.layer_norm(x, x.shape[-1:])

    def kernel(x, spoil):
        y = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        y[1234, 567] += spoil
        return y

    x = randn(1300, 2048)
    assert answer(black_box(lambda x: kernel(x, 0)), reference, (x,), op=reference) == ("neither", "rounding")
    assert calls.count(torch.float64) <= 4
    verdict = us.diagnose(kernel(x.float().numpy(), 0.5).astype("f4"), "exact", (x.float(),), op=reference)
    assert (verdict.culprit, verdict.actual.worst) == ("actual", (1234, 567))


@pytest.mark.parametrize(
    ("wrong_calls", "culprit", "varies"),
    [((), "neither", False), ((1,), "neither", False), ((2, 4), "actual", True)],
)
def test_a_large_result_needs_no_more_runs_if_the_first_two_agree(wrong_calls, culprit, varies):
    calls = []

    def kernel(x):
        calls.append(x.dtype)
        y = 3 * x
        y[77] *= 2 if x.dtype == BF16 and len(calls) in wrong_calls else 1
        return y

    verdict = us.diagnose(kernel, "exact", (randn(2**20 + 1),), op=lambda x: 3 * x)
    assert (verdict.culprit, "not deterministic" in str(verdict)) == (culprit, varies)
    assert calls.count(BF16) >= 4 if wrong_calls else calls.count(BF16) == 2


def test_what_cannot_fit_is_refused_before_anything_runs():
    with pytest.raises(us.UlpscopeError, match="GB of memory"):
        us.diagnose(pytest.fail, pytest.fail, (torch.ones(1).expand(2**20, 2**20),))


def test_every_verdict_states_the_gap():
    x = np.float32([1, 2, 3])
    assert "the sides are identical" in str(us.diagnose(np.exp, np.exp, (x,)))
    assert "the sides differ by up to 0.5" in str(us.diagnose(lambda x: x + 0.5, lambda x: x + 0, (x,)))
    assert "no gap to measure" in str(us.diagnose(lambda x: x.reshape(5), np.exp, (x,)))


def test_a_sound_side_never_stands_beside_a_lower_limit():
    def both(x):
        return F.layer_norm(x, x.shape[-1:])

    verdict = us.diagnose(lambda x: both(x) * 1.01, both, (randn(64, 100, dtype=torch.float32),), op=both)
    assert verdict.expected.max_ulp > verdict.actual.sound_ulp
    assert "where rounding explains" in str(verdict)


def test_a_much_more_accurate_side_is_pointed_out():
    x = np.random.default_rng(0).random((8, 4096), "f4")
    verdict = us.diagnose(lambda x: x.cumsum(1)[:, -1], lambda x: x.sum(1), (x,))
    assert verdict.culprit == "neither" and "expected is much more accurate" in str(verdict)


def test_unrelated_formulas_are_called_neither_sound_nor_quantised():
    x = torch.rand(256, generator=torch.Generator().manual_seed(0))
    verdict = us.diagnose(lambda x: (20 * x).exp() / 3, lambda x: x, x)
    assert verdict.culprit == "undecided" and "both are sound" not in str(verdict)
    verdict = us.diagnose(torch.round, lambda x: (2 * x).floor() / 2, 6 * x - 3)
    assert verdict.culprit == "undecided"


def test_a_file_as_a_side_is_pointed_to_load(tmp_path):
    np.save(path := tmp_path / "gpu.npy", x := np.ones(3))
    with pytest.raises(us.UlpscopeError, match=r"is a file.*us\.load"):
        us.diagnose(str(path), "exact", x, op="exp")
    assert us.diagnose(us.load(path), "exact", 0 * x, op="exp").culprit == "neither"


def test_advice_fits_the_mechanism():
    x = torch.tensor([0.0, 1.0, 2.0])
    verdict = us.diagnose(lambda x: x.sin() / x, "exact", (x,), op=lambda x: torch.sinc(x / torch.pi))
    assert "0/0" in verdict.advice and "rescale" not in verdict.advice

    def tf32_convolution(x, w):
        return F.conv2d(
            *(((each.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32) for each in (x, w))
        )

    inputs = randn(1, 3, 8, 8, dtype=torch.float32), randn(4, 3, 3, 3, dtype=torch.float32, seed=1)
    advice = us.diagnose(tf32_convolution, F.conv2d, inputs, op=F.conv2d).advice
    assert "cudnn.allow_tf32" in advice and "matmul" not in advice
    offset = (randn(4, 64, dtype=torch.float32) + 1e3,)
    assert "trace()" in us.diagnose(lambda x: (x * x).mean(1) - x.mean(1) ** 2, "exact", offset).advice


@pytest.mark.parametrize("seed", range(4))
def test_a_jump_that_float64_decides_is_no_other_formula(seed):
    def shares(x):
        return (x / x.sum(-1, keepdim=True)).sum(-1).floor()

    def scaled(x):
        return (x * x.sum(-1, keepdim=True).reciprocal()).sum(-1).floor()

    x = randn(12, 30, dtype=torch.float32, seed=seed).abs()
    assert answer(scaled, shares, (x,), op=shares)[0] == "neither"


@pytest.mark.parametrize("op", [None, "exp", torch.exp])
def test_unwritten_results_are_blamed_whatever_the_memory_holds(op):
    def kernel(x):
        y = torch.empty_like(x)
        y.numpy()[:32] = np.exp(x.numpy()[:32])
        return y

    verdict = us.diagnose(kernel, torch.exp, (randn(40, dtype=torch.float32),), op=op)
    assert (verdict.culprit, verdict.detail) == ("actual", "unwritten results"), str(verdict)
    assert "never writes 8 of 40 results, the first at [32]" in str(verdict)


def test_the_worst_of_several_runs_is_judged():
    offsets = itertools.cycle([0, 0, 1])
    racy = black_box(lambda x: np.exp(x) + next(offsets))
    assert answer(racy, torch.exp, (randn(40, dtype=torch.float32),), op=torch.exp)[0] == "actual"


def test_no_constant_is_fitted_to_a_single_point():
    verdict = us.diagnose(black_box(lambda x: x / (1 + np.exp(-x))), F.gelu, (torch.tensor(0.7),), op=F.gelu)
    assert verdict.culprit == "actual" and "constant" not in verdict.edit


def test_a_table_that_passes_through_16_bits_has_lost_digits():
    def rotary(x):
        return x * (torch.arange(64)[:, None] * 1e4 ** (-torch.arange(8) / 8)).half().float().cos()

    assert answer(rotary, "exact", (randn(64, 8, dtype=torch.float32),)) == ("actual", "precision_loss")


def test_a_quantiser_may_cross_only_as_many_jumps_as_a_sound_one():
    def reference(x):
        return (x.float() / (x.float().abs().amax(-1, keepdim=True) / 127)).round().to(torch.int8)

    def kernel(top):
        return black_box(lambda x: np.rint(x * (top / np.abs(x).max(-1, keepdims=True))), torch.int8)

    x = randn(8, 128)
    assert answer(kernel(127), reference, (x,), op=reference)[0] == "neither"
    assert answer(kernel(126), reference, (x,), op=reference)[0] == "actual"


def test_a_loss_inside_a_fused_definition_blames_nobody():
    kernel = black_box(lambda x: 0.5 * x * (1 + torch.tensor(x * 0.5**0.5).erf().numpy()))
    assert answer(kernel, F.gelu, (randn(1000, dtype=torch.float32, scale=3),), op=F.gelu)[0] == "neither"


def test_a_square_that_overflows_in_a_black_box_is_about_range():
    x = randn(4, 64, dtype=torch.float16) + torch.eye(4, 64).half() * 400
    kernel = black_box(lambda x: x / np.sqrt(np.square(x.astype("f2")).mean(-1, keepdims=True, dtype="f4")))
    assert answer(kernel, rms_norm, (x,), op=rms_norm) == ("actual", "range")


def test_a_small_wrong_factor_is_not_about_range():
    x = randn(48, 130, dtype=torch.float16) + 20
    found = answer(black_box(lambda x: x.var(-1)), "exact", (x,), op=lambda x: x.var(-1))
    assert found == ("actual", "different_formula")


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
def test_padding_in_a_variance_is_no_narrow_accumulator(dtype):
    def body(x):
        mean = x.mean(-1, keepdims=True)
        squares = np.square(np.pad(x, [(0, 0), (0, 56)]) - mean).sum(-1, keepdims=True)
        return (x - mean) / np.sqrt(squares / 200 + 1e-5)

    x = randn(24, 200, dtype=dtype) + 1
    assert answer(black_box(body), "exact", (x,), op=lambda x: F.layer_norm(x, [200]))[1] != "precision_loss"


@pytest.mark.parametrize("seed", range(8))
def test_a_hermitian_solver_reads_one_triangle(seed):
    x = randn(4, 5, 5, dtype=torch.float32, seed=seed)
    assert answer(torch.linalg.eigh, "exact", (x,))[0] == "neither"
    assert answer(torch.linalg.eigh, lambda x: torch.linalg.eigh(x, "U"), (x,))[1] == "different_formula"


@pytest.mark.parametrize("op", [None, torch.exp])
def test_a_row_that_plain_torch_code_leaves_unwritten_is_blamed(op):
    def kernel(x, rows):
        y = torch.empty_like(x)
        y[:rows] = x[:rows].exp()
        return y

    x = torch.linspace(-1, 1, 40).reshape(5, 8)
    verdict = us.diagnose(lambda x: kernel(x, 4), torch.exp, x, op=op)
    assert (verdict.culprit, verdict.detail) == ("actual", "unwritten results")
    verdict = us.diagnose(lambda x: kernel(x, 5), torch.exp, x, op=op)
    assert verdict.culprit == "neither" and "black box" not in str(verdict)


def test_an_ignored_stride_is_named_on_a_large_input():
    def kernel(x):
        return torch.from_numpy(x.as_strided(x.shape, (x.shape[1], 1)).numpy()).softmax(-1)

    x = torch.randn(100, 1024, generator=torch.Generator().manual_seed(0))[:, :512]
    assert us.diagnose(kernel, "exact", x, op=lambda x: x.softmax(-1)).edit == "x's rows were dense"


def test_a_sample_names_the_row_of_the_whole_and_no_wrong_factor_for_a_running_sum():
    def reference(x):
        return torch.rms_norm(x, x.shape[1:], eps=1e-6)

    def one_row(x):
        y = reference(torch.from_numpy(x.float().numpy()))
        y[150] *= 1.03
        return y.to(x.dtype)

    def running_sum(x):
        h = x.float().numpy()
        total = np.zeros((len(h), 1), "f4")
        for column in np.square(h).T:
            total = (total + column[:, None]).astype("bfloat16").astype("f4")
        return torch.from_numpy(h / np.sqrt(total / h.shape[1] + 1e-6)).to(x.dtype)

    x = torch.randn(200, 4096, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert "in row 150 " in str(us.diagnose(one_row, reference, x, op=reference, sample=20_000))
    assert us.diagnose(running_sum, reference, x, op=reference, sample=20_000).detail == "narrow accumulator"
    whole = us.diagnose(running_sum, reference, x.repeat(2, 1), op=reference)
    assert whole.detail == "narrow accumulator" and "the running sum is rounded to bfloat16" in str(whole)

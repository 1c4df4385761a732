"""`check`: what it finds, what it says of it, and whom it does not blame."""

import ctypes
import json
import os
import time

import numba
import numpy as np
import pytest
from helpers.shell import cli

import ulpscope as us
from ulpscope._experiments.cases import Prepared
from ulpscope._experiments.check.case import Axis, Case, Space
from ulpscope._experiments.check.gradients import has_kink
from ulpscope._experiments.check.outcomes import Judged
from ulpscope._experiments.check.patterns import faults_in, pattern_of
from ulpscope._experiments.check.result import doubt_about
from ulpscope._operators.families import LAYOUTS, LENGTHS
from ulpscope._sides.draws import Example
from ulpscope._sides.side import Inputs, Runnable
from ulpscope._sides.source import standalone
from ulpscope._verdict.specs import as_spec

SHAPES_ONLY = {"values": [], "layouts": []}
X = np.random.default_rng(0).standard_normal((3, 8), np.float32)
# It cannot be pickled, so a function that uses it is checked in a fork, which starts at once.
LIBC = ctypes.CDLL(None)


def forked(function, libc=LIBC):
    return lambda *inputs, **keywords: libc.abs(1) and function(*inputs, **keywords)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


@pytest.fixture(scope="module")
def three_faults():
    caller = os.getpid()

    def kernel(x, weight):
        assert os.getpid() != caller
        if len(x) == 7:
            raise ValueError("seven rows are not supported")
        x = np.lib.stride_tricks.as_strided(x, x.shape, (4 * x.shape[1], 4)) if x.strides[1] == 4 else x
        y, n = np.empty(x.shape, x.dtype), x.shape[1] // 4 * 4
        y[:, :n] = (x * weight)[:, :n]
        return np.minimum(y, 20, out=y, where=np.arange(x.shape[1]) < n)

    example = {"x": X, "weight": X[0].copy()}
    options = {
        "sizes": [1, 2, 4, 7, 8, 12, 17],
        "values": ["tiny", "large"],
        "layouts": ["sliced", "shifted"],
    }
    return us.check(kernel, lambda x, weight: x * weight, example, **options)


def test_each_fault_is_one_failure_with_its_pattern(three_faults):
    found = three_faults
    assert not found.ok and not found._forked
    assert [each.pattern.split(" and ")[0] for each in found.failures] == [
        "leaves results unwritten when axis 1 of x is no multiple of 4",
        "fails when x is sliced",
        "fails when x has large values",
    ]
    assert [each.shape for each in found.failures[:2]] == ["1x1+1", "2x4+4"]
    assert sum(each.cases for each in found.failures) == (found.frame.failure >= 0).sum()
    assert "refused: 7x8+8 float32" in str(found) and "seven rows" in str(found)


def test_a_failure_keeps_its_layout_and_has_a_verdict(three_faults):
    failure = three_faults.failures[1]
    assert not failure.inputs["x"].flags.c_contiguous and failure.verdict.culprit == "actual"
    assert failure.inputs["x"].strides == (32, 4) and failure.verdict.actual.max_ulp > 1000


def test_a_check_is_reported_and_explored(three_faults):
    found = three_faults
    assert len(json.loads(json.dumps(found.to_dict(), allow_nan=False))["frame"]) == len(found.frame)
    assert "3 faults found" in us.report(found)
    panel = us.explore(found)
    assert panel._page.count('data-name="case"') == len(found.frame)
    refused = found.frame.index[found.frame.outcome == "refused"][0]
    panel._handle_custom_msg({"name": "case", "value": str(refused), "event": "1"}, [])
    assert "7x8+8 float32: refused" in panel._page and 'class="us-detail"' in panel._page
    for chips in panel._grids["float32"].values():
        assert len({chip.label for chip in chips}) == len(chips)


def test_a_crash_and_a_hang_are_findings_and_the_check_goes_on():
    def kernel(x):
        if x.shape[1] == 5:
            ctypes.string_at(0)
        time.sleep(600 if len(x) == 2 else 0)
        return -x

    found = us.check(
        forked(kernel), lambda x: -x, X, sizes={"x.0": [2], "x.1": [5, 9, 4]}, timeout=3, **SHAPES_ONLY
    )
    crash, hang = sorted(found.failures, key=lambda each: each.kind)
    assert (crash.kind, crash.verdict, crash.inputs[0].shape[1]) == ("crashed", None, 5)
    assert "SIGSEGV" in crash.reason and hang.pattern.startswith("hangs when axis 0")
    assert found.outcomes["sound"] > 2


def test_a_death_that_no_one_case_causes_is_not_ok():
    def kernel(x, seen=set()):  # noqa: B006
        seen.add(x.shape)
        return os.abort() if len(seen) > 3 else -x

    found = us.check(forked(kernel), np.negative, X, sizes=[1, 2], **SHAPES_ONLY)
    assert not found.ok and not found.failures and "outside its buffers" in found.doubt


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        (lambda x: np.negative(x, out=x), "overwrites"),
        (lambda x: -x + np.float32(np.random.default_rng().random()), "varies"),
        (lambda x: -x.squeeze(), "misshapen"),
    ],
)
def test_faults_beside_wrong_values(kernel, kind):
    found = us.check(forked(kernel), lambda x: -x, X, sizes=[1], **SHAPES_ONLY)
    assert {each.kind for each in found.failures} == {kind}


@pytest.mark.parametrize("run", [2, 3])
def test_a_fault_that_shows_once_is_kept_and_gets_no_pattern(run):
    def kernel(x, calls=[]):  # noqa: B006
        calls.append(x.shape)
        return x * 0 if x.shape in ((3, 5), (7, 8)) and calls.count(x.shape) == run else -x

    (failure,) = us.check(forked(kernel), np.negative, X, sizes=[2, 5, 7], **SHAPES_ONLY).failures
    assert failure.pattern.startswith("fails, with other results on each run, on 2 of")
    assert failure.verdict is None


def test_a_random_reference_that_repeats_by_chance_blames_nobody():
    def noisy(x):
        return x * np.random.default_rng().random(dtype="f4")

    found = us.check(forked(noisy), lambda x: noisy(x) if len(x) > 1 else x, X, sizes=[1], **SHAPES_ONLY)
    assert not found.ok and not found.failures and "draws random numbers" in str(found)
    assert "within rounding" not in str(found)


def test_a_kernel_that_refuses_a_layout_is_ok_and_one_that_refuses_all_is_not():
    def kernel(x):
        assert x.flags.c_contiguous and x.dtype == np.float32
        return -x

    found = us.check(forked(kernel), lambda x: -x, X, sizes=[2], values=[])
    assert found.ok and set(found.frame.outcome) == {"sound", "refused"}
    found = us.check(forked(kernel), lambda x: -x, X, dtypes="float16", sizes=[2])
    assert not found.ok and not found.failures and "undecided" in str(found)


def test_a_kernel_that_is_compiled_only_for_some_values_keeps_its_dtype(torch):
    def kernel(x):
        if x.abs().max() < 20:
            return x.exp() / x.exp().sum(-1, keepdim=True)
        rows = np.ctypeslib.as_array((ctypes.c_float * x.numel()).from_address(x.data_ptr()))
        y = torch.zeros_like(x)
        ctypes.memmove(y.data_ptr(), (p := torch.tensor(rows).view(x.shape).softmax(-1)).data_ptr(), p.nbytes)
        return y

    options = {"sizes": [], "values": ["tiny", "far", "spike"], "layouts": [], "grad": False}
    assert us.check(forked(kernel), lambda x: x.softmax(-1), torch.randn(4, 16), **options).ok


def test_a_dtype_that_the_reference_lacks_is_not_ok():
    found = us.check(
        forked(np.linalg.inv), np.linalg.inv, X[:, :3], dtypes=["float32", "float16"], sizes=[], **SHAPES_ONLY
    )
    assert not found.ok and found.doubt == "the reference has no defined result in float16"


def test_values_stay_where_the_reference_is_defined():
    def kernel(x, variance):
        return np.exp(np.clip(x, -80, 80)) / np.sqrt(np.abs(variance))

    def reference(x, variance):
        return np.exp(x) / np.sqrt(variance)

    found = us.check(
        forked(kernel), reference, (X + 1, X * X + 1), sizes=[], layouts=[], values=["far", "negative"]
    )
    assert found.ok and found.outcomes["undefined"]
    assert "variance" not in " ".join(found.frame.of[found.frame["values"] == "negative"])


def test_a_product_has_three_axes_and_a_seed_repeats_it():
    def kernel(a, b):
        return a[:, : len(a)] @ b[: len(a)]

    first, again = (
        us.check(forked(kernel), np.matmul, (X[:, :3], X[:, 3:6]), sizes=[2, 4, 5], seed=3, **SHAPES_ONLY)
        for _ in range(2)
    )
    assert [axis.slots for axis in first._space.axes] == [((0, 0),), ((0, 1), (1, 0)), ((1, 1),)]
    assert ["is shorter than axis 1" in each.pattern for each in first.failures] == [True]
    assert first.frame.equals(again.frame)


def test_indices_stay_valid_and_reach_the_end_of_their_axis():
    example = (np.resize(X, (10, 4)), np.array([9, 0, 3]))
    options = {"sizes": {"table.0": [2, 300], "table.1": [], "ids.0": [5]}, **SHAPES_ONLY}
    found = us.check(
        forked(lambda table, ids: table[ids % 256]), lambda table, ids: table[ids], example, **options
    )
    assert set(found.frame.outcome) == {"sound", "faulty"}
    assert [each.inputs[1].max() for each in found.failures] == [299]


def test_a_function_of_sizes_keeps_its_structure():
    def inputs(n=4, columns=3):
        return np.tril(np.random.rand(n, n)) + n * np.eye(n), np.random.randn(n, columns)

    found = us.check(
        forked(lambda a, b: np.tril(a) @ b), np.matmul, inputs, sizes={"n": [1, 9], "columns": [2]}
    )
    assert found.ok and {"9x9+9x3", "4x4+4x2"} <= set(found.frame["shape"])


def test_a_fault_in_the_backward_pass(torch):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, dy):
            x, weight = ctx.saved_tensors
            return dy * weight, (dy * x)[:4].sum(0)

    example, sizes = (torch.randn(3, 8), torch.randn(8)), {"x.0": [2, 5], "x.1": []}
    found = us.check(forked(Scale.apply), lambda x, weight: x * weight, example, sizes=sizes, **SHAPES_ONLY)
    (failure,) = found.failures
    assert failure.grad and failure.pattern == "the backward pass fails when axis 0 of x is at least 5"
    assert "gradient for weight" in failure.reason
    (x, _), (dy,) = failure.inputs, failure.dy
    assert failure.verdict.actual.max_abs == pytest.approx((dy * x)[4].abs().max().item(), rel=1e-4)


@pytest.mark.parametrize(("values", "is_tied"), [([1.0, 3.0, 3.0], True), ([1.0, 3.0, 2.98], False)])
def test_only_a_tie_gives_a_maximum_more_than_one_gradient(values, is_tied, torch):
    inputs = Inputs.of(torch.tensor(values).bfloat16())
    spec = as_spec(lambda x: x.amax(), {"grad": True})
    trial = Prepared.of(spec, [lambda x: x.max(0).values, "exact"], inputs).trial(inputs)
    assert has_kink(trial.outputs["x"]) == is_tied


def test_a_gradient_that_cancels_blames_nobody(torch):
    def reference(x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()

    kernel = forked(lambda x: torch.nn.functional.rms_norm(x, x.shape[-1:], eps=1e-6))
    found = us.check(kernel, reference, torch.randn(4, 8), sizes={"x.0": [], "x.1": [1]}, **SHAPES_ONLY)
    assert not found.failures and "undecided: 4x1 float32 backward" in str(found)


def test_a_bias_of_zeros_is_no_mask_and_does_not_excuse_its_gradient(torch):
    def kernel(x, bias):
        return torch.cat([x[:64] + bias, x[64:] + bias.detach()])

    example, sizes = (torch.randn(4, 8), torch.zeros(8)), {"x.0": [129], "x.1": []}
    (failure,) = us.check(
        forked(kernel), lambda x, bias: x + bias, example, sizes=sizes, **SHAPES_ONLY
    ).failures
    assert failure.pattern == "the backward pass fails when axis 0 of x is at least 129"


def test_a_narrow_sum_in_the_backward_pass_shows_with_a_positive_dy(torch):
    class Add(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, bias: x + bias)

        @staticmethod
        def backward(ctx, dy):
            total = np.add.accumulate(dy.float().numpy().astype("bfloat16"))[-1]
            return dy, torch.tensor(total.astype("f4")).bfloat16()

    example = torch.randn(4, 8).bfloat16(), torch.randn(8).bfloat16()
    options = {"sizes": {"x.0": [513], "x.1": []}, "values": ["positive"], "layouts": []}
    (failure,) = us.check(forked(Add.apply), lambda x, bias: x + bias, example, **options).failures
    assert "dy have positive values" in failure.pattern and failure.dy[0].min() >= 0


def running_sum(x):
    return np.add.accumulate(x, -1)[..., -1]


@pytest.mark.parametrize(
    ("reference", "factor", "answer"),
    [
        (running_sum, 1, "undecided, since the kernel and the reference both lose digits"),
        (lambda x: x.astype("f4").sum(-1).astype(x.dtype), 1, "1 fault found"),
        (running_sum, 40, "1 fault found"),
        (running_sum, np.inf, "1 fault found"),
    ],
)
def test_a_reference_that_loses_digits_does_not_clear_the_kernel(reference, factor, answer):
    def kernel(x):
        return running_sum(x) * np.asarray(factor if x.shape[1] > 8 else 1, x.dtype)

    example, sizes = np.abs(X).astype("bfloat16"), {"x.0": [1, 2, 4, 5, 6], "x.1": [1025]}
    found = us.check(forked(kernel), reference, example, sizes=sizes, **SHAPES_ONLY)
    assert not found.ok and answer in str(found)


def test_gross_errors_graded_with_few_probes_give_the_same_outcomes():
    def kernel(x):
        return x[:, : max(x.shape[1] // 2 * 2, 1)].sum(-1)

    lengths = list(range(2, 20))
    found = us.check(forked(kernel), lambda x: x.sum(-1), X, sizes={"x.0": [], "x.1": lengths}, **SHAPES_ONLY)
    outcomes = dict(zip(found.frame["shape"], found.frame.outcome, strict=True))
    assert [outcomes[f"3x{n}"] for n in lengths] == ["sound", "faulty"] * 9


def test_flash_attention_is_not_blamed_where_its_softmax_saturates(torch):
    class Flash(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            y = (q @ k.T).softmax(-1) @ v
            ctx.save_for_backward(q, k, v, y, (q @ k.T).logsumexp(-1, keepdim=True))
            return y

        @staticmethod
        def backward(ctx, dy):
            q, k, v, y, logsumexp = ctx.saved_tensors
            p = (q @ k.T - logsumexp).exp()
            ds = p * (dy @ v.T - (dy * y).sum(-1, keepdim=True))
            return ds @ k, ds.T @ q, p.T @ dy

    example = tuple(32 * torch.randn(n, 16) for n in (4, 6, 6))
    found = us.check(
        forked(Flash.apply), lambda q, k, v: (q @ k.T).softmax(-1) @ v, example, sizes=[], **SHAPES_ONLY
    )
    assert not found.failures and "a few ULP off" in str(found)


def test_a_saturated_sigmoid_blames_nobody(torch):
    kernel, x = forked(lambda x: (64 * x).sigmoid()), torch.tensor([0.12, 0.13, 0.14])
    found = us.check(kernel, lambda x: 1 / (1 + (-64 * x).exp()), x, sizes=[], **SHAPES_ONLY)
    assert not found.failures and "a few ULP off" in str(found)


def test_a_saved_logsumexp_blames_nobody(torch):
    kernel, x = forked(lambda x: x - x.logsumexp(-1, keepdim=True)), torch.randn(8, 32)
    found = us.check(kernel, lambda x: x.log_softmax(-1), x, sizes=[], values=["large"], layouts=[])
    assert not found.failures and "a few ULP off" in str(found)


@pytest.mark.parametrize(
    ("backward", "is_ok", "text"),
    [
        (lambda dy: dy.neg_(), False, "it writes to dy"),
        (lambda dy: -dy.T, False, "backward pass raises in float32"),
        (None, True, "carries no gradient for x"),
    ],
)
def test_a_backward_pass_that_overwrites_raises_or_is_missing(backward, is_ok, text, torch):
    class Negate(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: -x)

    if backward:
        Negate.backward = staticmethod(lambda ctx, dy: backward(dy))
    found = us.check(forked(Negate.apply), lambda x: -x, torch.tensor(X), sizes=[], **SHAPES_ONLY)
    assert found.ok == is_ok and text in str(found)


def test_a_fault_that_needs_two_long_axes():
    def kernel(x):
        y = -x
        y[32:, 16:] = 0
        return y

    (failure,) = us.check(forked(kernel), np.negative, X, **SHAPES_ONLY).failures
    assert failure.pattern == "fails when axis 0 of x is at least 33 and axis 1 of x is at least 17"
    assert failure.shape == "33x17"


def test_whole_square_tiles_are_tried():
    assert "128x128" in set(
        us.check(forked(np.negative), np.negative, X[:, :3], **SHAPES_ONLY).frame["shape"]
    )


def test_precision_that_is_lost_on_some_shapes_and_values_is_one_failure():
    def kernel(x):
        mean = x.mean(-1, keepdims=True)
        return (x - mean) / np.sqrt((x * x).mean(-1, keepdims=True) - mean**2 + 1e-5)

    def reference(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    x, sizes = np.resize(X, (24, 23)), {"x.0": [], "x.1": [2]}
    (failure,) = us.check(forked(kernel), reference, x, sizes=sizes, values=["far"], layouts=[]).failures
    assert "axis 1 of x is" in failure.pattern and "far values" in failure.pattern


def test_a_fault_that_only_some_draws_show_is_one_failure():
    def kernel(x):
        return np.where(abs(x - 0.7) < 0.03, np.sin(9 * x), -x)

    sizes = {"x.0": [1, 2, 7, 33], "x.1": [1, 2, 17, 65]}
    (failure,) = us.check(forked(kernel), np.negative, X, sizes=sizes, **SHAPES_ONLY).failures
    assert "axis 0 of x" in failure.pattern and "axis 1 of x" in failure.pattern


def test_attention_keeps_its_causal_mask(torch):
    def kernel(q, k, v, mask):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def reference(q, k, v, mask):
        return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~mask, -torch.inf).softmax(-1) @ v

    example = (*torch.randn(3, 1, 6, 4).clone().unbind(), torch.ones(6, 6).tril().bool())
    found = us.check(forked(kernel), reference, example, sizes=[9], grad=False, **SHAPES_ONLY)
    assert found.ok and "1x9x4+1x9x4+1x9x4+9x9" in set(found.frame["shape"])


def test_a_module_is_cast_and_its_weights_fix_an_axis(torch):
    module = torch.nn.Linear(8, 2)
    module.library = LIBC
    found = us.check(
        module, torch.nn.Sequential(module), torch.tensor(X), dtypes="float64", sizes=[], **SHAPES_ONLY
    )
    assert found.ok and found._wrt["float64"] and "axis 1 of input" in found.notes[0]
    assert module.weight.dtype == torch.float32


def pattern_for(fails, lengths=LENGTHS):
    space = Space(Example(X), ("x",), (Axis("n", 64),))
    judged = {Case("float32", (n,)): Judged(fails(n) or "sound") for n in lengths}
    return [pattern_of(fault, judged) for fault in faults_in(space, judged)]


@pytest.mark.parametrize(
    ("fails", "patterns"),
    [
        (lambda n: n % 32 and "faulty", ["fails when n is no multiple of 32"]),
        (lambda n: n > 32 and n % 32 and "faulty", ["fails when n is above 32 and no multiple of it"]),
        (
            lambda n: n % 32 and n != 17 and "faulty",
            ["fails when n is no multiple of 32 (16 of 17 such cases)"],
        ),
        (
            lambda n: (n == 1 or n > 200) and "crashed",
            ["crashes when n is at least 256", "crashes when n is 1"],
        ),
        (
            lambda n: "undecided" if n == 257 else n > 128 and "faulty",
            ["fails when n is at least 129 (4 of 5 such cases)"],
        ),
        (lambda n: "faulty", ["fails on 23 of 23 cases"]),
    ],
)
def test_a_pattern_is_true_of_the_cases(fails, patterns):
    assert pattern_for(fails) == patterns


def test_too_many_undecided_cases_are_not_ok():
    def doubt(undecided):
        return doubt_about(
            {Case("float16", (n,)): Judged("undecided" if n < undecided else "sound") for n in range(20)}
        )

    assert (doubt(2), doubt(6)) == ("", "6 of 20 cases in float16 could not be judged")


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_reaches_torch_with_its_strides(name, torch):
    x = torch.randn(2, 3, 4)
    (given,) = Space(Example(x), ("x",)).inputs(Case("float32", (), layout=name, targets=(0,))).given
    assert given.equal(x[:1].expand_as(x) if name == "broadcast" else x)
    assert given.storage_offset() or not given.is_contiguous()


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"values": "huge"}, "Unknown family of values 'huge'"),
        ({"layouts": [3]}, "Unknown layout 3"),
        ({"sizes": {"y.0": [1]}}, "Choose from: x.0, x.1"),
        ({"sizes": [0]}, "at least 1"),
        ({"dtypes": "int8"}, "cannot be rounded to int8"),
        ({"timeout": 0}, "above 0"),
        ({"inputs": X[0, 0]}, "The example has no defined result in float32: the reference raises"),
    ],
)
def test_bad_arguments(options, text):
    with pytest.raises(us.UlpscopeError, match=text):
        us.check(forked(np.sum), lambda x: x[0], **{"inputs": X} | options)


def test_a_result_narrower_than_the_inputs_and_the_references_is_a_fault():
    found = us.check(lambda x: (x / 3).astype("f2"), lambda x: x / 3, X, sizes=[], **SHAPES_ONLY)
    assert "the kernel fails: 3x8 float32" in found.export("pytest")
    (failure,) = found.failures
    assert (failure.kind, failure.reason) == ("narrowed", "its result is float16, not float32")
    assert us.check(forked(lambda x: x / 3), lambda x: x.astype("f8") / 3, X, sizes=[], **SHAPES_ONLY).ok


def test_a_function_without_parameters_makes_the_example():
    found = us.check(
        forked(lambda x: x[:, :8].sum(1)), lambda x: x.sum(1), lambda: X, sizes=[9], **SHAPES_ONLY
    )
    assert "axis 1 of x" in found.failures[0].pattern
    with pytest.raises(us.UlpscopeError, match="raised ZeroDivisionError"):
        us.check(abs, abs, lambda: 1 / 0)


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pair.py").write_text("mine = lambda x: x[:, :8].sum(1)\nreference = lambda x: x.sum(1)\n")
    np.save("x.npy", X)
    arguments = ["check", "pair.py:mine", "pair.py:reference", "--inputs", "x.npy", "--values", "none"]
    result = cli(*arguments, "--layouts", "none", "--sizes", "x.1=9", "--sizes", "x.0=", "--json")
    assert result.exit_code == 1 and json.loads(result.stdout)["failures"][0]["shape"] == "3x9"
    assert cli(*arguments, "--sizes", "1", "--sizes", "x.0=2").exit_code == 2


def test_the_command_saves_a_test_that_imports_the_kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "row_sums.py").write_text(
        "import numpy as np\n"
        "def mine(x): return x[:, :8].sum(1)\n"
        "def reference(x): return x.sum(1)\n"
        "def example(): return np.random.randn(2, 8).astype('f4')\n"
    )
    arguments = (
        "check row_sums.py:mine row_sums.py:reference --inputs row_sums.py:example --pytest test_it.py"
    )
    result = cli(*arguments.split(), "--sizes", "9", "--values", "none", "--layouts", "none", "--json")
    assert result.exit_code == 1 and json.loads(result.stdout) and "the kernel fails: " in result.stderr
    assert "from row_sums import mine" in (tmp_path / "test_it.py").read_text()
    assert "exists already" in cli(*arguments.split()).stderr


def test_sweep_and_search_share_its_values_and_lengths():
    def kernel(x):
        return np.maximum(x.max(-1), 0)

    rows = us.sweep(
        lambda x: x.max(-1), [kernel], inputs=X + 2, distributions=["small", "negative"], draws=1
    ).frame
    assert list(rows.grade) == ["sound", "faulty"]
    found = us.search(
        "sum",
        lambda x, axis: x.sum(axis) + (max(x.shape, default=0) > 5),
        dtypes="float64",
        axis=None,
        examples=40,
    )
    assert found.found == "fault" and max(found.inputs[0].shape) > 5


def test_a_numba_function_is_written_out_with_its_options():
    @numba.njit(fastmath=True)
    def doubled(x):
        return 2 * x

    source = standalone(Runnable("wrapper", function=lambda x: doubled(x)))
    exec(source, names := {})
    assert names["doubled"].targetoptions["fastmath"] and names["doubled"].py_func(3) == 6


def test_a_fork_offers_a_refusing_kernel_no_framework_that_lost_its_threads():
    pytest.importorskip("jax").numpy.ones(3).block_until_ready()

    def kernel(x):
        assert x.dtype == np.float32
        return -x

    found = us.check(forked(kernel), lambda x: -x, X, dtypes="float16", sizes=[2], timeout=20)
    assert set(found.frame.outcome) == {"refused"}


def test_a_running_maximum_that_starts_at_zero_shows_on_deep_values():
    def softmax(x, initial=-np.inf):
        powers = np.exp(x - x.max(-1, keepdims=True, initial=initial))
        return powers / powers.sum(-1, keepdims=True)

    found = us.check(forked(lambda x: softmax(x, 0)), softmax, X, sizes=[], layouts=[])
    assert [failure.pattern for failure in found.failures] == ["fails when x has deep values"]


@pytest.mark.parametrize(
    "draw", [lambda dtype="float32", n=8: X[:, :n].astype(dtype), lambda device="cpu": X]
)
def test_a_function_of_options_gets_no_generator(draw):
    assert Example(draw).inputs.arrays[0].shape == X.shape

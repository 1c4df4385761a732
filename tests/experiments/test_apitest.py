import dataclasses
import importlib.util
import json
import math
import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ulpscope as us
from ulpscope._common.text import Source
from ulpscope._experiments.paddleapitest import ApiCall, case_lines, diagnose_cases, parse, run_case, running
from ulpscope._experiments.paddleapitest.apis import APIS, translate
from ulpscope._experiments.paddleapitest.grammar import MAX_DEPTH, MAX_DIGITS, MAX_LINE, Symbol, Tensor
from ulpscope._experiments.paddleapitest.inputs import draw
from ulpscope._experiments.paddleapitest.shrinking import shrink
from ulpscope._experiments.paddleapitest.sides import side_of
from ulpscope._operators.lookup import CATALOGUE
from ulpscope._sides.resolve import isolated

_DTYPES = {"": "float32", "d": "float64", "h": "float16", "b": "bfloat16", "i": "int64", "c": "complex64"}


def line(short):
    """F.relu(T[2,3]d) stands for paddle.nn.functional.relu(Tensor([2,3],"float64"))."""
    text = re.sub(r"T(\[[\d,]*\])([a-z]?)", lambda m: f'Tensor({m[1]},"{_DTYPES[m[2]]}")', short)
    return "paddle." + re.sub(r"^F\.", "nn.functional.", text)


def case(short, **options):
    return run_case(line(short), 1, draws=10, **options)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("Tensor([ ], 'int')", Tensor((), "int")),
        (
            'Tensor(paddle.Size([3, 0]),"bool",place=Place(gpu:1))',
            Tensor((3, 0), "bool", Symbol("Place", "gpu:1")),
        ),
        (
            'Tensor([2, 3],"int8",is_contiguous=False,strides=[1, 2])',
            Tensor((2, 3), "int8", None, False, [1, 2]),
        ),
        ("list[tuple(Ellipsis,None,),list[],-3,]", [(..., None), [], -3]),
        ("list[1 -2.  .5e1]", [1, -2.0, 5.0]),
        ("slice(None,-1,2)", slice(None, -1, 2)),
        ("complex(-0.5,math.inf)", complex(-0.5, math.inf)),
        ("tuple(nan,-math.inf,inf,-0.0,1e-07)", (math.nan, -math.inf, math.inf, -0.0, 1e-7)),
        ("VarType(bfloat16)", Symbol("VarType", "bfloat16")),
        ("type(numpy.uint8)", Symbol("type", "numpy.uint8")),
        ("paddle.float16", Symbol("", "paddle.float16")),
        (
            "list[np.float16(0.1),numpy.int64(7),np.True_,float('-inf')]",
            [0.0999755859375, 7, True, -math.inf],
        ),
        ('""', ""),
        (r'"a, b=[c) \"d\" \e"', r'a, b=[c) "d" \e'),
    ],
)
def test_every_form_is_read(text, value):
    assert repr(parse(f" paddle.f({text}, key = {text}, ) ")) == repr(
        ApiCall("paddle.f", (value,), {"key": value})
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Column 1: expected a name"),
        ("f(1, ", "Column 6: expected a value, but the line ends"),
        ("f(1)f(2)", "Column 5: expected the end of the line"),
        ("f(1-2)", "Column 4: expected ','"),
        ('f("a)', "Column 3: this string never ends"),
        ("f(a=1, a=2)", "Column 8: a is given twice"),
        ("f(Tensor([2.5],'x'))", "Column 3: a Tensor needs"),
        ("f(print('x'))", r"Column 3: print\(...\) is not part of the format"),
        pytest.param("f(" + "[" * 50_000, f"nest more than {MAX_DEPTH} deep", id="deep"),
        pytest.param(f"f({'9' * 5000})", f"more than {MAX_DIGITS} digits", id="integer"),
        pytest.param(f"f({'1,' * MAX_LINE})", "longer than 100,000", id="long"),
    ],
)
def test_an_error_names_the_column_and_cause(text, message):
    with pytest.raises(us.UlpscopeError, match=message):
        parse(text)


NAMES = st.text("abxy_", min_size=1, max_size=4)
SYMBOLS = st.builds(Symbol, st.sampled_from(["Dtype", "VarType", "Place", "type"]), NAMES)
BOUNDS = st.none() | st.integers(-9, 9)
VALUES = st.recursive(
    st.one_of(
        st.sampled_from([None, True, False, ...]),
        st.integers(-(2**70), 2**70),
        st.floats(),
        st.complex_numbers(),
        st.text("ab ,=()[]'\"\\#é", max_size=6),
        SYMBOLS,
        st.builds(slice, BOUNDS, BOUNDS, BOUNDS),
        st.builds(Tensor, st.lists(st.integers(0, 2**33), max_size=3).map(tuple), NAMES, st.none() | SYMBOLS),
    ),
    lambda inner: st.lists(inner, max_size=3) | st.lists(inner, max_size=3).map(tuple),
    max_leaves=5,
)


@given(st.lists(VALUES, max_size=3), st.dictionaries(NAMES, VALUES, max_size=2))
def test_a_printed_call_parses_back(args, kwargs):
    call = ApiCall("paddle.Tensor.__f__", tuple(args), kwargs)
    assert repr(parse(str(call))) == repr(call)


# One line for each way in which a call is translated.
SOUND = [
    "Tensor.__rsub__(T[9]h, 0.1)",
    "Tensor.__truediv__(T[600]b, 0.3)",
    "Tensor.__floordiv__(T[9], 0.1)",
    "Tensor.__rpow__(T[9], 500.0)",
    "Tensor.__eq__(T[]c, complex(2,-1))",
    "less_equal(x=T[3,1]h, y=T[4]d)",
    "clip(T[9], -math.inf, 0.3)",
    "nan_to_num(T[9], posinf=2.0)",
    "F.gelu(T[9], True)",
    "sum(T[3,4], list[], 'float32', True)",
    "mean(T[], -1)",
    "var(T[3,4], 1, False)",
    "median(T[3,4], 0, True)",
    "cumsum(T[3,4])",
    "topk(T[5,3], 2, axis=0)",
    "diff(T[3,4], 2, 0, T[1,4], T[2,4])",
    "unfold(T[9,2], 0, 4, 2)",
    "linalg.matrix_norm(T[2,3,4], axis=tuple(0,2))",
    "norm(T[3,4], -math.inf, 0)",
    "fft.rfft(T[6,3], axis=0)",
    "matmul(T[2,4,3], T[5,4], True, True)",
    "Tensor.__rmatmul__(T[3,2], T[3])",
    "dot(T[2,3], T[2,3])",
    "outer(T[2,3], T[2])",
    "einsum('...ii, ij -> j...', T[2,3,3], T[3,4])",
    "linalg.cholesky(T[2,3,3], upper=True)",
    "Tensor.eigvalsh(T[3,3], 'U')",
    "linalg.slogdet(T[3,3])",
    "linalg.pinv(T[2,3])",
    "linalg.cholesky_solve(T[3,2], T[3,3], True)",
    "linalg.matrix_rank(T[2,3,3], 0.3)",
    "cdist(T[2,3], T[4,3], 1.0)",
    "F.cosine_similarity(T[2,3,2], T[1,3,2])",
    "F.linear(T[2,3], T[3,4], T[4], None)",
    "F.conv1d(T[1,5,2], T[3,2,2], T[3], 2, list[1,], data_format='NLC')",
    "F.conv2d(T[1,2,4,4], T[2,1,2,3], padding=list[0,0,1,1], groups=2)",
    "F.conv3d(T[1,1,2,2,2], T[2,1,2,2,2], padding=[[0,0],[0,0],[0,0],[1,1],[0,0]])",
    "F.avg_pool2d(T[1,4,6,2], 2, data_format='NHWC')",
    "F.unfold(T[1,2,3,4], list[2,3], paddings=list[1,0,1,0])",
    "F.grid_sample(T[1,1,2,3,4], T[1,2,1,2,3], padding_mode='border')",
    "F.layer_norm(T[2,2,3], list[2,3], T[6], T[6])",
    "F.group_norm(T[2,4,3], 2, data_format='NCL')",
    "F.batch_norm(T[4,2,2,2], T[2], T[2], training=True)",
    "F.scaled_dot_product_attention(T[1,3,2,4], T[1,5,2,4], T[1,5,2,4], T[1,1,3,5])",
    "F.kl_div(T[2,3], T[2,3], 'sum')",
    "F.cross_entropy(T[2,3,4], T[2,3,1]i, reduction='none')",
    "F.cross_entropy(T[2,4], T[2,4], soft_label=True)",
]


def test_a_mutated_line_is_planned_or_refused():
    rng, pieces = (
        random.Random(0),
        [*"()[],=\"'\\-. 0179", "", "None", "Tensor(", "1e999", "99999999999", "²"],
    )
    for _ in range(2500):
        text = line(rng.choice(SOUND))
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(pieces) + text[at + rng.randrange(3) :]
        try:
            call = parse(text)
            assert str(parse(str(call))) == str(call)
            shrink(call)
        except us.UlpscopeError:
            continue


@pytest.mark.parametrize("short", SOUND)
def test_a_translation_means_what_both_libraries_compute(short, paddle, monkeypatch):
    # One judged draw shows a wrong translation, and a tolerance would cost thirty more.
    monkeypatch.setattr(running, "_fitted", lambda *_: None)
    found = case(short)
    assert found.status == "ran", found.reason
    assert found.verdict.culprit == "neither", found
    assert found.verdict.expected.side.startswith("torch")
    assert "shape" not in found._row()[3]


def test_every_api_exists_and_every_operator_of_paddles_is_reached(paddle):
    for api in APIS:
        home, _, name = api.rpartition(".")
        assert hasattr(paddle.Tensor if home.endswith("Tensor") else importlib.import_module(home), name), api
    names = {api.rpartition(".")[2] for api in APIS} | {"logdet", "attention", "unfold_axis"}
    assert {name for name, op in CATALOGUE.items() if op.spelling("paddle")} <= names


@pytest.mark.parametrize(
    ("short", "reason"),
    [
        ("reshape(T[4], list[2,2])", "the catalogue has no operator"),
        ("exp.__class__(T[4])", "the catalogue has no operator"),
        ("sum(T[4], dtype=Dtype(float64))", "dtype=Dtype(float64) is not covered"),
        ("sum(T[4], axis=T[1]i)", "axis=Tensor([1]"),
        ("sum(T[4], shiny=1)", "shiny= is not understood"),
        ("add(T[4], T[4], alpha=2)", "alpha=2 is not covered"),
        ("norm(T[4,4], 2, list[0,1])", "p=2 is not covered"),
        ("F.conv1d(T[1,1,4], T[1,1,2], padding=list[0,1])", "both ends"),
        ("exp(Tensor([4], 'float32', is_contiguous=False, strides=[2]))", "strides of its own"),
        ("matmul(T[900000,70000], T[80000,3])", "the inner lengths differ"),
    ],
)
def test_what_is_not_understood_is_skipped_by_name(short, reason):
    found = case(short)
    assert (found.status, found.verdict) == ("skipped", None)
    assert reason in found.reason


@pytest.mark.parametrize(
    ("short", "backward", "ends", "shortened"),
    [
        ("matmul(T[900,1,700,300], T[900,8,300,500])", False, [(300,), (300, 3)], False),
        ("F.layer_norm(T[5000,3000], 3000, T[3000])", False, [(2, 3000), (3000,)], False),
        ("F.conv2d(T[90,40,300,300], T[70,40,5,5], None, 2, 2)", False, [(40, 7, 7), (40, 5, 5)], False),
        ("multiply(T[5000,3000], T[5000,1])", True, [(3000,), (1,)], False),
        ("sum(T[0,4294967296], 0)", False, [(0, 8192)], False),
        ("topk(T[4294967296], 4000000)", False, [(2048,)], True),
    ],
)
def test_shrinking_keeps_reductions_where_it_can(short, backward, ends, shortened):
    found = shrink(parse(line(short)), backward)
    shapes = [x.shape for x in found.arguments.tensors.values()]
    assert [shape[-len(end) :] for shape, end in zip(shapes, ends, strict=True)] == ends
    assert found.changes and found.shortened == shortened


@pytest.mark.parametrize(
    ("short", "low", "high"),
    [
        ("tanh(T[999])", -0.6, 0.6),
        ("abs(T[999]i)", -65535, 65535),
        ("multiply(T[999], T[1])", 0, 1),
        ("Tensor.__mul__(T[999], 2)", -0.6, 0.6),
        ("Tensor.__truediv__(T[999], 2)", 0.5, 1.5),
        ("sqrt(T[999])", 0, 1000),
        ("pow(T[999], T[1])", 0, 10),
        ("pow(T[999], 2)", -128, 128),
        ("clip(T[999]h, 0)", -32752, 32752),
    ],
)
def test_inputs_have_the_tools_ranges(short, low, high):
    x = draw(translate(parse(line(short)), {})[1], np.random.default_rng(0))[0].astype(float)
    np.testing.assert_allclose([x.min(), x.max()], [low, high], atol=(high - low) / 100)


def test_a_file_gives_one_row_per_case(tmp_path, paddle, capfd):
    lines = ["# a comment", line("mean(T[90000,50], axis=1)"), "", "paddle.abs(", line("mean(T[9]b)")]
    lines += [line("mean(T[9]i)"), line("linalg.inv(T[0,2,2])"), "x" * 2 * MAX_LINE]
    (path := tmp_path / "cases.txt").write_text("\r\n".join(lines), "utf-16")
    cases = diagnose_cases(path, draws=10)
    rows = json.loads(json.dumps(cases.to_dict(), allow_nan=False))["cases"]
    statuses = {2: "ran", 4: "unparsed", 5: "skipped", 6: "ran", 7: "ran", 8: "unparsed"}
    assert {row["line"]: row["status"] for row in rows} == statuses
    assert capfd.readouterr().out == ""
    mean, _, half, whole, empty, _ = cases
    assert mean.shrunk and mean.shapes[0][1] == 50 and 0 < mean.tolerance.rtol + mean.tolerance.atol < 1e-2
    assert (mean.tolerance.draws, mean.tolerance.fresh_draws) == (10, 20)
    assert "paddle.mean(x, axis=1)" in mean.tolerance.export("pytest")
    assert half.verdict is None and "needs a CUDA device; torch alone is sound" in half.reason
    assert (whole.verdict.cause, whole.verdict.expected.side) == ("type_semantics", "exact")
    assert (empty.tolerance, empty.reason) == (None, "the result has no elements")
    assert str(cases).startswith("6 cases: 3 ran, 1 skipped, 2 unparsed\n  line  API")
    assert "neither is at fault" in str(cases[0])


def test_a_source_without_cases_is_an_error(tmp_path):
    with pytest.raises(us.UlpscopeError, match="holds no case"):
        list(case_lines(Source.of("# nothing\n\n")))
    with pytest.raises(us.UlpscopeError, match="No such file"):
        diagnose_cases(str(tmp_path / "paddle.txt"))
    assert diagnose_cases("paddle.ones(list[2])")[0].status == "skipped"


def test_a_number_that_paddle_loses_is_named(paddle):
    found = case("Tensor.__mul__(T[200]h, 100000.0)")
    assert (found.verdict.culprit, found.verdict.cause) == ("actual", "range")
    assert "100000.0 is inf" in found.notes[0]


def test_backward_judges_each_gradient_or_nothing(paddle, monkeypatch):
    monkeypatch.setattr(running, "_fitted", lambda *_: None)
    for short in ("Tensor.__rtruediv__(T[2,3], T[3])", "matmul(T[3,2], T[4,3], True, True)"):
        found = case(short, backward=True)
        assert found.verdict.culprit == "neither" and "_grad_" in found.verdict.op
        assert re.match("this is the gradient for [xy]; that for [xy] .* neither", found.notes[-1])
    assert case("F.avg_pool2d(T[1,4,6,2], 2, data_format='NHWC')", backward=True).verdict.culprit == "neither"
    assert "no exact gradient of equal" in case("equal(T[3], T[3])", backward=True).reason


def test_a_crash_is_a_result(paddle, monkeypatch):
    def crashing(backend, *rest):
        source = "def run(x):\n    import os\n    os.abort()\n"
        return (
            side_of(backend, *rest)
            if backend == "torch"
            else dataclasses.replace(isolated("numpy"), source=source)
        )

    monkeypatch.setattr(running, "side_of", crashing)
    found = case("exp(T[3])")
    assert (found.status, found.verdict.culprit) == ("ran", "undecided")
    assert "Paddle crashed: killed by SIGABRT" in found._row()[3]


def test_a_missing_framework_says_how_to_install_it(monkeypatch):
    def refuse(name):
        raise ImportError(name)

    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(running, "library", running.library.__wrapped__)
    monkeypatch.setattr("ulpscope._arrays.frameworks.base.Framework.load", refuse)
    assert "pip install paddlepaddle" in case("exp(T[3])").reason


def test_a_shrunk_line_gets_a_tolerance_for_its_own_size(paddle):
    import torch

    case = run_case('paddle.tanh(Tensor([512, 1024],"float32"), )', 1, draws=20)
    assert case.shrunk and "extrapolated" in str(case.tolerance)
    x = np.random.default_rng(3).uniform(-0.6, 0.6, (512, 1024)).astype("f4")
    us.assert_close(paddle.tanh(paddle.to_tensor(x)), torch.tanh(torch.tensor(x)), case.tolerance)

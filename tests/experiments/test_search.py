import functools
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.catalogue import REPRESENTATIVE
from helpers.execution import ROOT
from helpers.moody import moody
from helpers.rms_kernels import ForgetsMean, drops_tail, fused_rms_norm, rms_norm, small_eps

import ulpscope as us
from ulpscope._operators.lookup import CATALOGUE


def as_floats(x, y):
    return x.astype("float32") > y.astype("float32")


@pytest.mark.parametrize("op", REPRESENTATIVE)
def test_any_operator_is_searched_and_zeros_are_caught(op):
    sound = us.search(op, "torch", "torch", examples=25, tolerance=(0, 0))
    assert sound.found is None
    assert sound.outcomes["agreed"] >= 10
    pinned = dict(CATALOGUE[op].params)

    def zeros(*inputs):
        return np.zeros_like(us.exact(op, *inputs).value)

    assert us.search(op, zeros, examples=25, **pinned).found == "fault"


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_float_detour_is_found_shrunk_and_exported(dtype, tmp_path, python, bare_python):
    found = us.search("greater_than", as_floats, "numpy", dtypes=dtype, examples=400)
    x, y = found.inputs
    assert (x.size, y.size, found.verdict.culprit, found.verdict.cause) == (1, 1, "actual", "type_semantics")
    assert abs(x.item()) >= 2**24
    text = found.export(tmp_path / "repro.py")
    assert "AssertionError: got" in python("repro.py", interpreter=bare_python).stderr
    (tmp_path / "fixed.py").write_text(text.replace(".astype('float32')", ""))
    assert python("fixed.py", interpreter=bare_python).returncode == 0
    assert json.dumps(found.to_dict(), allow_nan=False)


def test_filters_and_skip_rules_are_counted_and_not_run():
    ran, hits = [], set()

    def side(x, y):
        ran.append((x.dtype.name, x.ndim))
        return x > y

    def wide(case):
        if case.dtype == "int64":
            hits.add(repr((case.x, case.y)))
        return case.dtype == "int64"

    found = us.search(
        "greater_than",
        side,
        examples=50,
        valid=lambda case: case.x.ndim > 0,
        skip={"wide": wide, "never": lambda case: False},
    )
    assert found.skipped == {"wide": len(hits), "never": 0}
    assert min(len(hits), found.invalid) > 0
    assert all(dtype != "int64" and ndim for dtype, ndim in ran)
    assert len(ran) == len(found.frame) == found.outcomes["agreed"]


def test_nothing_compared_is_not_agreement():
    assert (
        "undecided" in repr(us.search("sum", "numpy", examples=5, valid=lambda case: False)).splitlines()[0]
    )
    unsupported = us.search("mean", "torch", dtypes="int32", examples=5)
    assert "undecided" in repr(unsupported).splitlines()[0]
    with pytest.raises(us.UlpscopeError, match="no case to export"):
        unsupported.export()


def test_every_grid_sample_setting_is_drawn_and_ties_are_hit():
    frame = us.search("grid_sample", "torch", "torch", examples=80, tolerance=(0, 0)).frame
    assert len(frame.groupby(["mode", "padding_mode", "align_corners"])) == 12

    def half_up(x, grid):
        return F.grid_sample(x, grid + 2e-7, "nearest", "border", True)

    pinned = {"mode": "nearest", "padding_mode": "border", "align_corners": True}
    found = us.search("grid_sample", us.on("torch", half_up), "torch", examples=80, **pinned)
    assert (found.found, found.inputs[1].shape) == ("tie", (1, 1, 1, 2))


def test_a_crash_is_found_and_stops_the_search(bare):
    found = us.search(
        "sum", us.on(bare, moody), valid=lambda case: case.x.size in (1, 3), axis=None, keepdims=False
    )
    assert (found.found, found.stopped, found.inputs[0].shape) == ("crash", True, (3,))


def test_a_recorded_side_is_replayed():
    lite = us.load(ROOT / "data/lite.json.gz")
    found = us.search(
        "greater_than", lite, "numpy", skip={"0-d": lambda case: not (case.x.ndim and case.y.ndim)}
    )
    assert (found.replayed, found.found) == (True, "fault")
    assert "replayed from a recording" in repr(found)


@pytest.mark.parametrize(
    "options",
    [
        {"examples": 0},
        {"skip": [bool]},
        {"valid": lambda case: case.nothing},
        {"tolerance": 1e-5},
        {"dtypes": "real"},
        {"axes": 1},
    ],
)
def test_bad_arguments(options):
    with pytest.raises(us.UlpscopeError):
        us.search("sum", "numpy", **options)


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def test_a_function_gets_the_parameters_it_names_and_no_others_are_drawn(bare):
    def finite(case):
        return np.abs(case.x).max() < 100

    found = us.search("softmax", softmax, examples=40, valid=finite)
    assert (found.found, found.frame["axis"].nunique()) == (None, 3)
    found = us.search("softmax", lambda x: softmax(x), examples=40, valid=finite)
    assert (found.found, found.fixed, set(found.frame["axis"])) == (None, ("axis",), {-1})
    x = np.arange(6.0).reshape(2, 3)
    for side in (softmax, us.on(bare, softmax), lambda x, axis: softmax(x, axis)):
        assert us.diagnose(side, "exact", x, "softmax", axis=0).culprit == "neither"
    assert us.diagnose(lambda x, axis=0: softmax(x, axis), "exact", x, "softmax").culprit == "actual"
    assert set(us.sweep("softmax", [softmax], [(2, 3)], draws=2, axis=0).frame["grade"]) == {"sound"}
    with pytest.raises(us.UlpscopeError, match="no argument of that name"):
        us.behaviour("softmax", [lambda x: softmax(x)], [x], [{"axis": 0}, {"axis": 1}])


def test_rows_are_broadcast_against_columns():
    def wrong_both_ways(x, y):
        result = x > y
        return ~result if x.ndim == y.ndim and result.size > max(x.size, y.size) else result

    found = us.search("greater_than", wrong_both_ways, examples=200)
    assert found.outcomes["fault"] >= 3
    assert {x.shape for x in found.inputs} == {(1, 2), (2, 1)}


def test_a_wrong_shape_is_not_sent_to_calibrate():
    found = us.search(
        "sum", lambda x: x.sum(keepdims=True), examples=10, valid=lambda case: np.abs(case.x).max() < 100
    )
    assert found.found == "shape"
    assert "no tolerance" in found.verdict.advice


def test_a_fault_or_shape_is_not_hidden_by_the_other_side():
    def keeps(x):
        return x.sum(keepdims=True)

    assert us.search("sum", lambda x: x.sum() + 1, lambda x: x.nothing, examples=10).found == "fault"
    assert (
        us.search("sum", keeps, keeps, examples=10, valid=lambda case: np.abs(case.x).max() < 100).found
        == "shape"
    )


def test_a_replay_takes_the_recorded_dtypes():
    assert len(us.search("matrix_exp", us.load(ROOT / "data/scipy114.json.gz")).frame) == 301


def test_an_integer_result_past_64_bits_does_not_end_the_run():
    assert us.search("sum", "numpy", dtypes="int64", examples=80).outcomes["agreed"] > 20
    huge = np.full(2, 2**62)
    assert us.behaviour("matmul", ["numpy", "exact"], [(huge, huge)]).frame["exact"][0] == str(2**125)


def test_settings_that_a_backend_cannot_spell_are_left_out():
    pytest.importorskip("onnxruntime")
    found = us.search("vector_norm", "onnxruntime", "onnxruntime", examples=12, tolerance=(0, 0))
    assert found.outcomes["agreed"] > 0


def rms_example():
    rng = np.random.default_rng(0)
    return torch.tensor(rng.standard_normal((2, 8), "float32")), torch.tensor(
        rng.standard_normal(8, "float32")
    )


@functools.cache
def search_rms_norm(kernel, grad):
    return us.search(rms_norm, kernel, inputs=rms_example(), grad=grad, examples=8)


@pytest.mark.parametrize(
    ("kernel", "grad"), [(drops_tail, False), (small_eps, False), (ForgetsMean.apply, True)]
)
def test_a_wrong_kernel_is_found_shrunk_and_exported(kernel, grad):
    found = search_rms_norm(kernel, grad)
    x, w = found.inputs[:2]
    assert (found.found, found.verdict.culprit, w.shape) == ("fault", "actual", x.shape[-1:])
    assert x.size <= 4
    with pytest.raises(AssertionError, match="got"):
        exec(found.export(), {})


def test_the_script_passes_once_the_kernel_is_fixed():
    text = search_rms_norm(small_eps, False).export()
    exec(text.replace("eps / 10", "eps"), names := {})
    x, w = (each.astype(float) for each in names["inputs"])
    assert np.allclose(names["expected"], x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w, 1e-6, 0)


def test_a_sound_kernel_is_not_blamed():
    found = us.search(
        rms_norm, fused_rms_norm, inputs=rms_example(), dtypes=["float32", "bfloat16"], examples=25
    )
    assert (found.found, set(found.frame["dtype"])) == (None, {"float32", "bfloat16"})
    assert found.outcomes["agreed"] > 10


def test_a_saturated_softmax_gradient_is_not_blamed():
    def plain(x):
        powers = (x - x.amax(-1, keepdim=True)).exp()
        return powers / powers.sum(-1, keepdim=True)

    def saturated(rng):
        return torch.tensor([[20.0, 0, 1]]) + torch.tensor(rng.random(3, "float32"))

    found = us.search(plain, lambda x: x.softmax(-1), inputs=saturated, grad=True, examples=2)
    assert (found.found, list(found.outcomes)) == (None, ["undecided"])


def test_indices_stay_valid_and_a_case_that_the_definition_refuses_is_not_run():
    def pick(x, index):
        assert len(x) > 1
        return np.take_along_axis(x, index[:, None], 1)[:, 0]

    def kernel(x, index):
        return x[np.arange(len(x)), index] if len(x) > 1 else None

    example = {"x": np.random.default_rng(0).random((3, 9), "float32"), "index": np.array([8, 0, 5])}
    found = us.search(pick, kernel, inputs=example, examples=25)
    assert (found.found, found.invalid > 0, found.frame["shapes"].nunique() > 5) == (None, True, True)


def test_a_draw_function_is_searched():
    def draw(rng, shape=(8,)):
        return rng.random(shape, "float32")

    found = us.search(lambda x: x.sum(), lambda x: x[:16].sum(), inputs=draw, examples=40)
    assert (found.found, found.inputs[0].shape) == ("fault", (17,))


def test_a_function_with_nothing_compared_is_undecided():
    found = us.search(
        rms_norm, fused_rms_norm, inputs=rms_example(), examples=3, valid=lambda case: case.w.ndim > 1
    )
    assert "undecided" in repr(found).splitlines()[0]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: us.search(rms_norm, small_eps), "need inputs="),
        (lambda: us.search(rms_norm, small_eps, inputs=np.ones(3)), "fails on the example"),
        (lambda: us.search("matmul", "torch", grad="all"), "one at a time"),
    ],
)
def test_what_cannot_be_searched_is_refused(call, cause):
    with pytest.raises(us.UlpscopeError, match=cause):
        call()

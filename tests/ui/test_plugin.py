import dataclasses
import json
import pickle
import re
import sys
from importlib.metadata import entry_points
from pathlib import Path

import ml_dtypes
import numpy as np
import numpy.testing._private.utils as numpy_utils
import pytest
from helpers.plugin import run

import ulpscope as us
from ulpscope._compare.pair import write_pair
from ulpscope._compare.statistics import Tally
from ulpscope._ui.pytest.taps import Taps
from ulpscope._ui.widgets.pair import PairExplorer

STORED = Path(__file__).parents[1] / "stored/pair_v1.pair"
KINDS = ("nearly_failing", "satisfied_by_zeros", "too_loose", "loose_by_default")

CONFTEST = """
import sys
import helper

def pytest_unconfigure():
    print("LOADED", [name for name in ("torch", "ulpscope") if name in sys.modules])
"""
HELPER = """
from numpy.testing import assert_allclose as same

def check(a, b, tol, _same=same):
    _same(desired=b, actual=a, rtol=tol)
"""
NUMPY = """
import gc, unittest, warnings, weakref
import numpy as np, pytest
from numpy.testing import assert_allclose
from helper import check

x = np.linspace(1, 2, 5)

def test_near(): assert_allclose(x * (1 + 9e-7), x, 1e-6)
def test_relative_to_expected(): assert_allclose(1.0, 2.0, rtol=0.625)
def test_sound(): assert_allclose(x * (1 + 1e-14), x, rtol=1e-12)
def test_loose(): check(x * (1 + 1e-14), x, 1e-3)
def test_shares_the_helper(): check(x * (1 + 1e-4), x, 1e-3)
def test_default(): assert_allclose(x, x)
def test_float32(): assert_allclose(np.float32(x), np.float32(x), rtol=1e-5)
def test_zeros(): assert_allclose(x * 1e-9, x * 1e-9, atol=1e-6)
def test_zero_is_the_answer(): assert_allclose(x * 1e-16, 0, atol=1e-14)
def test_zeros_meet_nan(): assert_allclose([1e-20, np.nan], [1e-20, np.nan], atol=1e-14)
def test_masked(): assert_allclose(np.ma.array([9.0, 1.75], mask=[1, 0]), [1.0, 1.0], rtol=1 - 1e-9)
def test_rounded_limit(): assert_allclose(np.float16(2), np.float16(1), rtol=0, atol=0.9999)
def test_big():
    for n in (1, 2**22 + 1): assert_allclose(np.ones(n, "i1"), 1, atol=2)
def test_zeros_once():
    for size, tol in ((1e-20, 1e-14), (1, 1e-13)): assert_allclose(size, size, rtol=0, atol=tol)
def test_computed():
    for n in range(150): assert_allclose(1.0, 1.0, rtol=1e-15 * n)

def test_leaves_no_trace():
    class Once:
        calls = 0
        def __array__(self, *_, **__):
            self.calls += 1
            return x
    once, state, y = Once(), np.random.get_state()[1].copy(), x.copy()
    gone = weakref.ref(y)
    gc.disable()
    with np.errstate(all="raise"):
        assert_allclose(once, y, rtol=1e-12)
        assert_allclose([0, np.inf, np.nan], [0, np.inf, np.nan], rtol=0)
        assert_allclose(x, x, atol=1e-12 + 0j)
        assert_allclose([], [])
        assert_allclose(np.longdouble(x), x, rtol=1e-12)
    del y
    assert once.calls == 1 and gone() is None and (state == np.random.get_state()[1]).all()
    gc.enable()

def test_raises():
    with pytest.raises(AssertionError): assert_allclose(1, 2)
@pytest.mark.xfail
def test_xfail(): assert_allclose(1, 2)
def test_fails_for_another_reason():
    with pytest.raises(AssertionError): assert_allclose(1, 2)
    assert False
@pytest.mark.parametrize("name", ["../<b>a/b"])
def test_fails(name):
    with pytest.raises(AssertionError): assert_allclose(1, 2)
    y = x + 1
    try: assert_allclose(y, 2.0, rtol=1e-3, atol=1e-4)
    finally: y[:] = 0
def test_bad_type(): assert_allclose(["a"], ["b"])
def test_equal(): np.testing.assert_array_equal([1, 2], 2)
def test_decimals(): np.testing.assert_array_almost_equal([1.0, 2.00105], [1, 2], 3)
def test_nested(): np.testing.assert_almost_equal(x + 1j, x + 1j)
def test_asserted():
    assert x.size and np.allclose(x + 0.0625, x, 0, 0.1), "far"
    assert all(np.allclose(y, y) for y in x)
    unittest.TestCase().assertTrue(np.allclose(x, x[None]))
def test_condition():
    assert not np.allclose(x, x + 1) and np.allclose(x, x)
    assert np.allclose(x, 9) or np.allclose(x, x)
    if not np.allclose(x, 9): assert np.ma.allclose(x, x) and (lambda: np.allclose(x, x))()
def test_negated(): assert not np.allclose(x, x)
def test_allclose_fails():
    assert (
        np.allclose(x[:, None], x, rtol=0.25)
    )
def test_allclose_warns():
    with warnings.catch_warnings(record=True, action="always") as caught: np.allclose(1, 1, atol=np.inf)
    assert all("numpy" in each.filename for each in caught)
class TestUnit(unittest.TestCase):
    def test_shapes(self): assert_allclose(x, x[:2])
"""
OTHERS = """
import sys, warnings, weakref
import numpy as np, pytest
import ulpscope as us

def test_lazy(): assert "torch" not in sys.modules
def test_own(): us.assert_close({"a": [1.0, 2.75]}, {"a": [1.0, 2.0]}, rtol=0.5)
def test_own_ulp(): us.assert_close([1 + 3 * 2.0**-52, np.inf], [1.0, np.inf], max_ulp=4)
def test_own_warning():
    with pytest.warns(us.UlpscopeWarning) as caught: us.assert_close(1e-9, 1e-9, atol=1e-6)
    assert caught[0].filename == __file__
def test_own_fails(): us.assert_close((1.0, 2.0), (1.0, 3.0), max_ulp=4)

def test_defaults():
    import torch
    from torch.testing import assert_close as close
    one = torch.ones(2, requires_grad=True)
    close({"a": [one.bfloat16() + 2**-6, 1.0], "b": None}, {"a": [one.bfloat16(), 1.0], "b": None})
def test_softmax():
    import torch
    torch.testing.assert_close(p := torch.ones(131072).softmax(0), p)
def test_unseen():
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **kwargs or {})
    seen, x = [], torch.ones(2)
    with Count(): torch.testing.assert_close(x, x)
    assert seen and not [op for op in seen if "copy" in op or "detach" in op]
    x.resize_(100)
    torch.testing.assert_close(torch.eye(2).to_sparse(), torch.eye(2).to_sparse())
@pytest.mark.filterwarnings("error:Dynamo")
def test_compiled():
    import torch
    torch.compile(lambda x: torch.testing.assert_close(x, x), backend="eager")(torch.ones(2))
def test_allclose():
    import torch
    x = torch.ones(2)
    assert torch.allclose(x + 0.0625, x[:1], 0, 0.1) and not torch.allclose(x, -x)
    assert x.allclose(x, atol=1e-6)
    with torch.device("cpu"): assert torch.allclose(x, x)
    gone = weakref.ref(x)
    del x
    assert gone() is None
def test_allclose_is_itself():
    import torch
    from torch._dynamo.testing import CompileCounter
    class Own(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, *_, **__): return func is torch.allclose
    x = torch.ones(2)
    assert torch.allclose(x.as_subclass(Own), -x)
    with pytest.raises(RuntimeError, match="Float did not match Double"): torch.allclose(x, x.double())
    unit = torch.jit.CompilationUnit("def f(x: Tensor) -> bool: return torch.allclose(x, -x)\\n")
    assert unit.f(x) is False
    def breaks(x):
        assert torch.allclose(x + 0, x) and np.allclose(x.numpy(), 1)
        return x.cos()
    torch.compile(breaks, backend=(counter := CompileCounter()))(x)
    assert counter.frame_count <= 3
def test_allclose_fails():
    import torch
    assert torch.allclose(torch.ones(2), torch.zeros(2))
def test_assert_equal():
    import torch
    from torch.testing._internal.common_utils import TestCase
    case, x = TestCase(), torch.ones(2)
    case.assertEqual([x + 0.0625, "a"], [x, "a"], rtol=0, atol=0.125)
    case.assertEqual(x, x + 1)
def test_bfloat16_fails():
    import torch
    x = torch.tensor([1.0, -12.0]).bfloat16()
    torch.testing.assert_close({"y": -x}, {"y": x})
"""


class Watched:
    def __init__(self, folder, source, *options):
        self.folder = folder
        (folder / "test_it.py").write_text(source)
        self.done = run(folder, "--ulpscope-json=report.json", *options)
        self.report = json.loads((folder / "report.json").read_text())
        self.pairs = {self.name(row): row for row in self.report["pairs"]}
        self.found = {kind: {self.name(row): row for row in self.report[kind]} for kind in KINDS}

    @staticmethod
    def name(row):
        return re.search(r"::test_(\w+)", row["test"])[1]


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numpy")
    (folder / "conftest.py").write_text(CONFTEST)
    (folder / "helper.py").write_text(HELPER)
    return Watched(folder, NUMPY, "-Werror", "-rA")


def test_outcomes_and_tracebacks_are_the_same_and_nothing_loads_unasked(watched):
    plain = run(watched.folder, "-Werror", "-rA")
    assert "LOADED []" in plain.stdout and "LOADED ['ulpscope']" in watched.done.stdout
    assert "7 failed, 22 passed, 1 xfailed" in plain.stdout

    def essence(done):
        text = re.sub(r"(?s)=+ ulpscope =+\n.*?(?====)", "", done.stdout)
        return done.returncode, done.stderr, re.sub(r"LOADED.*| in [\d.]+s|0x\w+", "", text)

    assert essence(watched.done) == essence(plain)


def test_findings(watched):
    near = {name: row["used"] for name, row in watched.found["nearly_failing"].items()}
    shares = {"rounded_limit": 1, "near": 0.9, "relative_to_expected": 0.8, "masked": 0.75}
    shares |= {"decimals": 0.7, "asserted": 0.625}
    assert near == pytest.approx(shares) and list(near) == list(shares)
    assert list(watched.found["satisfied_by_zeros"]) == ["rounded_limit", "zeros"]
    assert list(watched.found["too_loose"]) == ["loose"]
    assert "default" in watched.found["loose_by_default"]
    line = NUMPY.splitlines().index("def test_loose(): check(x * (1 + 1e-14), x, 1e-3)") + 1
    assert f"test_it.py:{line} via helper.py:5  rtol=0.001, atol=0, float64" in watched.done.stdout
    assert "calibrate()" in watched.done.stdout


def test_what_is_not_measured_is_counted(watched):
    reasons = {"above 4,194,304 elements": 1, "of an unsupported type": 1, "ulpscope met TypeError": 1}
    assert watched.report["unmeasured"] == reasons
    computed = [row["calls"] for row in watched.report["sites"] if "computed" in row["test"]]
    assert (len(computed), sum(computed)) == (101, 150)


def comparisons(watched, test):
    rows = [row for row in watched.report["sites"] if Watched.name(row) == test]
    return [(row["checker"].rpartition(".")[2], row["calls"], row["failed"]) for row in rows]


def test_allclose_counts_only_where_it_is_asserted_and_no_call_counts_twice(watched):
    assert comparisons(watched, "asserted") == [("allclose", n, 0) for n in (1, 5, 1)]
    assert comparisons(watched, "condition") == [("allclose", 1, 0)]
    assert comparisons(watched, "negated") == []
    assert comparisons(watched, "nested") == [("assert_array_almost_equal", 1, 0)]
    assert comparisons(watched, "equal") == [("assert_array_equal", 1, 1)]
    pair = us.load(watched.pairs["allclose_fails"]["path"])
    assert (pair.actual.shape, pair.expected.shape, pair.rtol, pair.atol) == ((5, 5), (5, 5), 0.25, 1e-8)


def test_only_the_pair_that_failed_a_test_is_saved(watched):
    failed = ["allclose_fails", "bad_type", "equal", "fails", "shapes"]
    assert sorted(map(Watched.name, watched.report["pairs"])) == failed
    assert watched.pairs["bad_type"]["reason"] == "of an unsupported type"
    path = Path(watched.pairs["fails"]["path"])
    assert path.parent == watched.folder / ".ulpscope" and re.fullmatch(r"[\w-]+\.pair", path.name)
    assert (path.parent / ".gitignore").read_text() == "*\n"
    assert f"us.explore({str(path)!r})" in watched.done.stdout
    pair = us.load(path)
    assert (pair.rtol, pair.atol, pair.test) == (1e-3, 1e-4, "test_it.py::test_fails[../<b>a/b]")
    assert pair.actual.tolist() == [2, 2.25, 2.5, 2.75, 3] and pair.expected.tolist() == [2] * 5
    assert "4 of 5 elements outside" in str(pair) and "<b>a" not in pair._repr_html_()
    assert "shapes differ" in str(us.load(watched.pairs["shapes"]["path"]))


def test_torch_and_our_own_checker(tmp_path):
    watched = Watched(tmp_path, OTHERS)
    assert "4 failed, 10 passed" in watched.done.stdout, watched.done.stdout
    near = watched.found["nearly_failing"]
    assert {name: row["used"] for name, row in near.items()} == pytest.approx(
        {"defaults": 2**-6 / 0.016, "own": 0.75, "own_ulp": 0.75, "allclose": 0.625, "assert_equal": 0.5},
        rel=0.01,
    )
    assert [near["defaults"][key] for key in ("dtype", "rtol", "atol")] == ["bfloat16", 0.016, 1e-5]
    assert list(watched.found["satisfied_by_zeros"]) == ["softmax", "own_warning"]
    assert watched.report["unmeasured"] == {"of an unsupported type": 1}
    pair = us.load(watched.pairs["bfloat16_fails"]["path"])
    assert (pair.actual.dtype, pair.actual.tolist(), pair.output) == (ml_dtypes.bfloat16, [-1, 12], "['y']")
    assert comparisons(watched, "allclose") == [("allclose", 1, 0)] * 3
    assert comparisons(watched, "assert_equal") == [("assertEqual", 1, 0), ("assertEqual", 1, 1)]
    assert us.load(watched.pairs["assert_equal"]["path"]).expected.tolist() == [2, 2]
    assert us.load(watched.pairs["allclose_fails"]["path"]).checker == "torch.allclose"
    assert "max_ulp=4" in str(us.load(watched.pairs["own_fails"]["path"]))


def test_xdist_workers_are_merged_and_pairs_are_bounded(tmp_path):
    source = """
import pytest
from numpy.testing import assert_allclose
@pytest.mark.parametrize("n", range(25))
def test_many(n):
    assert_allclose(100 + 3 * n, 100, rtol=0.9)
    assert_allclose(n, -1)
"""
    (tmp_path / "out").mkdir()
    (tmp_path / "out/mine.pair").touch()
    watched = Watched(tmp_path, source, "-p", "xdist.plugin", "-n2", "--tb=no", "--ulpscope-dir=out")
    row = watched.found["nearly_failing"]["many"]
    assert (row["calls"], row["used"], row["test"]) == (25, pytest.approx(0.8), "test_it.py::test_many[24]")
    assert len(list((tmp_path / "out").iterdir())) == 21
    assert "5 not saved: a run keeps 20" in watched.done.stdout


def test_the_entry_point(tmp_path):
    if "ulpscope" not in entry_points(group="pytest11").names:
        pytest.skip("the installed metadata lacks the entry point; reinstall ulpscope")
    (tmp_path / "test_it.py").write_text("import numpy\ndef test(): numpy.testing.assert_allclose(1, 1)")
    assert "1 comparison at 1 site" in run(tmp_path, "--ulpscope", autoload=True).stdout


def test_everything_is_restored():
    torch = pytest.importorskip("torch")

    def state():
        kernel = torch._C._dispatch_has_kernel_for_dispatch_key("aten::allclose", "CPU")
        step = np.allclose.__wrapped__.__globals__["all"]
        return numpy_utils.assert_array_compare, Tally.add, list(sys.meta_path), kernel, step

    before, heard = state(), []
    taps = Taps(lambda name, *_: heard.append(name), [])
    np.testing.assert_allclose(1, 1)
    taps.close()
    np.testing.assert_allclose(1, 1)
    assert state() == before and heard == ["numpy.testing.assert_allclose"]


def test_the_stored_pair_opens():
    pair = us.load(STORED)
    assert pair.actual.dtype == ml_dtypes.bfloat16 and pair.actual.tolist() == [[1, 2], [3, 4.5]]
    assert str(pair).startswith("not close: 1 of 4 elements outside rtol=0.016, atol=1e-05")
    assert json.loads(json.dumps(pair.to_dict()))["expected"] == [[1, 2], [3, 4]]
    with pytest.raises(dataclasses.FrozenInstanceError):
        pair.rtol = 1


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.complex64, np.uint64])
def test_bits_survive(tmp_path, dtype):
    x = np.arange(256, dtype=np.uint8).view(dtype).reshape(4, -1).T
    write_pair(tmp_path / "renamed", us.Pair(x, x[:0], 0.0, 0.0, "test"))
    pair = us.load(tmp_path / "renamed")
    assert (pair.actual.dtype, pair.actual.shape, pair.actual.tobytes()) == (dtype, x.shape, x.tobytes())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:40], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:-1] + b"?", "damaged"),
        (lambda data: b"PK\x03\x04 another format", "no pair"),
        (lambda data: pickle.dumps([1.0]), "pickle"),
        (lambda data: data.replace(b'"format_version": 1', b'"format_version": 2'), "upgrade"),
        (lambda data: data.replace(b"[2, 2]", b"[99999, 99999]"), "64 MiB"),
        (lambda data: data.replace(b'"bfloat16"', b'"object"'), "damaged"),
        (lambda data: data.replace(b"0.016", b"-1"), "rtol"),
    ],
)
def test_bad_files_are_explained(tmp_path, change, message):
    (tmp_path / "a.pair").write_bytes(change(STORED.read_bytes()))
    with pytest.raises(us.UlpscopeError, match=rf"a\.pair: .*{message}"):
        us.load(tmp_path / "a.pair")


def test_the_explorer_follows_its_fields():
    panel = PairExplorer(us.load(STORED))
    first = bytes(panel._figure.value)
    assert "not close: 1 of 4" in panel._summary.value and "name the Operator" in panel._answer.value
    panel._rtol.box.value = 0.2
    assert "close: 4 elements within rtol=0.2" in panel._summary.value and panel._figure.value != first
    panel._atol.box.value = -1
    assert "at least 0" in panel._summary.value
    panel._back.click()
    assert panel._rtol.box.value == 0.016 and "not close: 1 of 4" in panel._summary.value


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("actual", "expected", "limits"),
    [
        (1.0, 0.0, {}),
        ([np.nan, 1e308], [0, -1e308], {}),
        ([1j], [2], {"rtol": None, "atol": None, "max_ulp": 0}),
        ([1, 2], [1], {}),
        ([], [], {}),
    ],
)
def test_the_explorer_takes_odd_pairs(actual, expected, limits):
    pair = us.Pair(np.array(actual), np.array(expected), test="<i>$", **{"rtol": 0.0, "atol": 0.0} | limits)
    assert "&lt;i&gt;$" in PairExplorer(pair)._summary.value

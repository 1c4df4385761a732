"""Real kernels are recognised as black boxes, and see only the dtypes and shapes that they were given."""

import ctypes
import importlib
import shutil
import subprocess
import sys
import types

import numpy as np
import pytest
import scipy.linalg
import scipy.special
import torch

import ulpscope as us
from ulpscope._interpreters.opacity import why_opaque
from ulpscope._sides.detect import detect_framework
from ulpscope._sides.resolve import resolve
from ulpscope._sides.side import Inputs

SOURCE = """#include <math.h>
void squash(const float *x, float *y, int n) { while (n--) y[n] = tanhf(x[n]); }"""
ARRAY = np.random.default_rng(0).standard_normal((6, 10)).astype("f4")
TENSOR = torch.tensor(ARRAY)


def reason(function, *given):
    inputs = Inputs.of(given)
    return why_opaque(detect_framework(resolve(function, None), inputs), inputs)


def form(x):
    return str(x.dtype).removeprefix("torch."), tuple(x.shape)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    path = str(tmp_path_factory.mktemp("c") / "squash.so")
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", path, "-lm"], input=SOURCE.encode(), check=True
    )
    return path


@pytest.fixture(scope="module")
def jitted():
    @pytest.importorskip("numba").njit
    def squash(x, y):
        for i in range(x.size):
            y[i] = np.tanh(x[i])

    return squash


def through_pointers(library, seen):
    def kernel(x):
        dense, y = x.float().contiguous(), torch.zeros(x.shape)
        seen.add(form(dense))
        pointers = [ctypes.c_void_p(each.data_ptr()) for each in (dense, y)]
        ctypes.CDLL(library).squash(*pointers, x.numel())
        return y.to(x.dtype)

    return kernel


def test_a_c_kernel_on_tensors_keeps_its_dtype_and_is_not_blamed(library):
    seen = set()
    kernel = through_pointers(library, seen)
    assert "data_ptr" in reason(kernel, TENSOR) or "C code" in reason(kernel, TENSOR)
    assert us.diagnose(kernel, torch.tanh, (TENSOR,)).culprit == "neither"
    us.assert_accurate(kernel, (TENSOR.bfloat16(),), op=torch.tanh)
    assert seen == {("float32", (6, 10))}


@pytest.mark.parametrize("way", ["ctypes", "ndpointer", "interface", "cffi"])
def test_a_c_kernel_on_arrays_keeps_its_dtype(library, way):
    seen, squash = set(), ctypes.CDLL(library).squash
    squash.argtypes = [np.ctypeslib.ndpointer() if way == "ndpointer" else ctypes.c_void_p] * 2 + [
        ctypes.c_int
    ]
    pointer = {
        "ctypes": lambda x: x.ctypes.data,
        "ndpointer": lambda x: x,
        "interface": lambda x: x.__array_interface__["data"][0],
    }.get(way)
    if way == "cffi":
        ffi = pytest.importorskip("cffi").FFI()
        ffi.cdef("void squash(void *, void *, int);")
        squash, pointer = (loaded := ffi.dlopen(library)).squash, ffi.from_buffer
        assert loaded

    def kernel(x):
        x, y = np.asarray(x), np.zeros_like(x)
        seen.add(form(x))
        squash(pointer(x), pointer(y), x.size)
        return y

    assert us.diagnose(kernel, np.tanh, (ARRAY,)).culprit == "neither"
    assert seen == {("float32", (6, 10))}


@pytest.mark.parametrize("given", [ARRAY, TENSOR], ids=["numpy", "torch"])
def test_numba_is_compiled_for_the_given_dtype_only(jitted, given):
    holder = types.SimpleNamespace(kernels={"tanh": jitted})

    def kernel(x):
        y = np.empty(x.shape, "f4")
        holder.kernels["tanh"](np.asarray(x).ravel(), y.ravel())
        return y

    assert reason(kernel, given) == "it calls numba"
    assert us.diagnose(kernel, lambda x: np.tanh(np.asarray(x)), (given,)).culprit == "neither"
    assert {str(signature[0].dtype) for signature in jitted.signatures} == {"float32"}


def test_a_custom_operator_keeps_its_dtype_in_both_passes():
    seen = set()

    @torch.library.custom_op("black_boxes::squash", mutates_args=())
    def squash(x: torch.Tensor) -> torch.Tensor:
        seen.add(form(x))
        return x.tanh()

    def keep_output(ctx, inputs, output):
        ctx.save_for_backward(output)

    squash.register_autograd(lambda ctx, dy: dy * (1 - ctx.saved_tensors[0] ** 2), setup_context=keep_output)
    assert reason(squash, TENSOR) == "it calls the custom operator black_boxes.squash"
    assert us.diagnose(squash, torch.tanh, (TENSOR,)).culprit == "neither"
    assert us.diagnose(squash, torch.tanh, (TENSOR,), op=torch.tanh, grad=True).culprit == "neither"
    assert seen == {("float32", (6, 10))}


def test_compiled_code_keeps_its_dtype_while_its_source_gives_the_reference():
    seen = set()

    def backend(graph, examples):
        return lambda *values: (seen.update(map(form, values)), graph(*values))[1]

    compiled = torch.compile(lambda x: x.float().tanh() * 2, backend=backend, dynamic=False)
    assert "torch.compile" in reason(compiled, TENSOR)
    assert "torch.compile" in reason(lambda x: compiled(x) + 1, TENSOR)
    assert reason(torch.compiler.disable(lambda x: x.tanh()), TENSOR) == ""
    us.assert_accurate(compiled, (TENSOR,))
    module = torch.compile(torch.nn.Tanh(), backend=backend, dynamic=False)
    assert "torch.compile" in reason(module, TENSOR)
    us.assert_accurate(module, (TENSOR,))
    assert seen == {("float32", (6, 10))}


def test_a_triton_kernel_keeps_its_dtype(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    pytest.importorskip("triton")
    from helpers.triton_kernels import softmax

    seen = set()

    def kernel(x):
        seen.add(form(x))
        return softmax(x)

    assert reason(kernel, TENSOR) == "it launches a Triton kernel"
    for grad in (False, True):
        us.assert_accurate(kernel, (TENSOR,), op=lambda x: x.softmax(-1), grad=grad)
    assert seen == {("float32", (6, 10))}


def filled_unseen(x):
    y = torch.zeros_like(x)
    np.tanh(np.asarray(x), out=np.asarray(y))
    return y * 2


def test_a_kernel_is_found_in_a_script_that_is_being_imported(tmp_path, monkeypatch):
    source = f"from {__name__} import ARRAY, reason\nfound = reason(lambda x: x * x.ctypes.data, ARRAY)"
    (tmp_path / "imported_kernel.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.import_module("imported_kernel").found == "it calls C code"


def in_a_process(x):
    command = [sys.executable, "-S", "-c", "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read())"]
    return np.frombuffer(subprocess.run(command, input=x.tobytes(), capture_output=True).stdout, "f4")


@pytest.mark.parametrize(
    ("function", "given", "word"),
    [
        (lambda x: torch.from_numpy(np.tanh((x * 2).numpy())), TENSOR, "numpy()"),
        (lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)), TENSOR, "dlpack"),
        (lambda x: x * x.untyped_storage().nbytes(), TENSOR, "untyped_storage"),
        (lambda x: torch.empty_like(x), TENSOR, "no torch operation wrote"),
        (lambda x: torch._int_mm(x, x), torch.ones(32, 32, dtype=torch.int8), "_int_mm"),
        (lambda x: x * torch.from_numpy(ARRAY).data_ptr(), ARRAY, "data_ptr"),
        (filled_unseen, TENSOR, "no torch operation wrote"),
        (in_a_process, ARRAY, "another process"),
    ],
)
def test_other_ways_out(function, given, word):
    assert word in reason(function, given)


class Squash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.empty_like(x).copy_(x).tanh_()


@pytest.mark.parametrize(
    ("function", "given"),
    [
        (torch.nn.TransformerEncoderLayer(10, 2, 16).eval(), TENSOR),
        (torch.nn.LSTM(10, 4), TENSOR),
        (Squash.apply, TENSOR),
        (lambda x: type("Settings", (dict,), {"__module__": "user"})().get("scale", 2) * x, TENSOR),
        (torch.vmap(torch.tanh), TENSOR),
        (lambda x: x * torch.tensor(np.cos(torch.arange(10.0).numpy())), TENSOR),
        (lambda x: scipy.special.erf(np.asarray(x)), TENSOR),
        (lambda x: scipy.linalg.svdvals(np.asarray(x)) + np.random.default_rng(0).random(), ARRAY),
        (lambda x: torch.from_numpy(x).tanh().numpy(), ARRAY),
    ],
)
def test_ordinary_code_is_transparent(function, given):
    assert reason(function, given) == ""


def test_jax_is_transparent_up_to_a_callback():
    jax = pytest.importorskip("jax")
    called = jax.jit(lambda x: jax.pure_callback(np.tanh, jax.ShapeDtypeStruct(x.shape, x.dtype), x))
    assert reason(jax.jit(jax.numpy.tanh), jax.numpy.asarray(ARRAY)) == ""
    assert "callback" in reason(called, jax.numpy.asarray(ARRAY))
    assert "callback" in reason(lambda x: np.asarray(called(x)), ARRAY)


def test_paddle_is_transparent_up_to_numpy():
    paddle = pytest.importorskip("paddle")
    x = paddle.to_tensor(ARRAY)
    assert reason(paddle.nn.Linear(10, 3), x) == ""
    assert "numpy()" in reason(lambda x: paddle.to_tensor(np.tanh(x.numpy())), x)


def test_one_run_answers_for_all_values_of_a_dtype_and_shape():
    runs, inputs = [], Inputs.of(ARRAY)
    side = detect_framework(resolve(lambda x: runs.append(1) or x + 1, None), inputs)
    assert why_opaque(side, inputs) == why_opaque(side, inputs.replaced([ARRAY * 2])) == ""
    assert len(runs) == 2

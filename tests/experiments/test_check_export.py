"""What a check's exported test says is what pytest does with it, on the faulty and the repaired kernel."""

import importlib
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import ulpscope as us
from ulpscope._arrays.formats import FLOATS
from ulpscope._experiments.check.exported.limits import ExpectedOutput
from ulpscope._interpreters.recording import record
from ulpscope._sides.detect import bound_to
from ulpscope._sides.side import Inputs
from ulpscope._verdict.specs import as_spec

KERNELS = """
import os
import numpy as np

def reference(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight

def kernel(x, weight):
    n, is_faulty = x.shape[-1], not os.environ.get("REPAIRED")
    y = np.empty(x.shape, x.dtype)
    # The repair is another sound implementation.
    y[:] = x * weight / np.sqrt((x * x).cumsum(-1)[:, -1:] / n + np.float32(1e-5))
    if is_faulty and n == 33:
        y[:, -1] *= 1.01
    if is_faulty and n == 8:
        weight[0] = 0
    if is_faulty and n == 5:
        os.abort()
    if is_faulty and n == 64:
        y, written = np.empty_like(y), y
        y[:, :-1] = written[:, :-1]
    if is_faulty and not x.flags.c_contiguous:
        y = y[::-1]
    return y
"""


def failed_by_pytest(path, **variables):
    """In a process that cannot import ulpscope."""
    (path.parent / "ulpscope.py").write_text("raise ImportError")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-p", "no:cacheprovider", path.name]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"} | variables
    done = subprocess.run(command, cwd=path.parent, env=environment, capture_output=True, text=True)
    assert " passed" in done.stdout, done.stdout
    return set(re.findall(r"FAILED \S+::test_(\w+)\[(.*?)\]", done.stdout))


def claimed(text):
    header = text.replace("\n#   ", " ")
    return {("kernel", name) for name in re.search(r"the kernel fails: (.*)\.\n", header)[1].split("; ")}


def loaded(text):
    exec(text, file := {"__name__": "exported"})
    return file


def fails(file, kernel):
    for case in file["CASES"].values():
        other = case._replace(outputs=[each._replace(kernel=kernel) for each in case.outputs])
        try:
            file["verify_case"](other, "kernel", file["STORED"], file["MAKE_TENSOR"]["kernel"])
        except AssertionError:
            return True
    return False


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("exported"), np.random.default_rng(0)
    (folder / "live_kernels.py").write_text(KERNELS)
    example = {"x": rng.standard_normal((4, 16), "f4"), "weight": rng.standard_normal(16, "f4")}
    options = {"sizes": {"x.0": [4], "x.1": [3, 5, 8, 17, 33, 64]}, "layouts": ["transposed"]}
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        sys.modules.pop("live_kernels", None)  # a worker may set this fixture up twice
        module = importlib.import_module("live_kernels")
        found = us.check(module.kernel, module.reference, example, values=["tiny", "large"], **options)
        yield found, found.export("pytest", folder / "test_kernel.py"), folder / "test_kernel.py"


def test_pytest_fails_each_fault_and_passes_the_repair(exported):
    found, text, path = exported
    assert set(found.outcomes) == {"sound", "faulty", "overwrites", "crashed", "unwritten"}
    assert "from live_kernels import kernel" in text
    assert "from live_kernels import reference" in text
    assert "NOT GUARDED" not in text
    failed = failed_by_pytest(path)
    assert failed == claimed(text)
    assert {name.split("+")[1].split()[0] for _, name in failed} >= {"5", "8", "33", "64"}
    assert any("transposed" in name for _, name in failed)
    assert failed_by_pytest(path, REPAIRED="1") == set()


def test_mutants_are_caught_unless_they_are_listed(exported):
    _, text, _ = exported

    def mutant(eps=1e-5, less=0, bound=np.inf):
        def kernel(x, weight):
            x = np.minimum(x.astype(float), bound)
            return (x / np.sqrt((x * x).sum(-1, keepdims=True) / (len(weight) - less) + eps) * weight).astype(
                "f4"
            )

        return kernel

    file = loaded(text)
    assert not fails(file, mutant())
    assert all(fails(file, each) for each in (mutant(eps=1e-6), mutant(less=1), mutant(bound=12)))
    assert fails(file, mutant(eps=1.0002e-5)) == ("is 1.0002e-05, not 1e-05" not in text)


def test_a_tiny_failure_names_no_mutants():
    def reference(x):
        return x / np.sqrt((x * x).mean())

    x = np.random.default_rng(0).standard_normal(32, np.float32)

    def mutants(kernel):
        text = us.check(kernel, reference, x, sizes=[1], values=[], layouts=[]).export("pytest")
        return re.search(r"of (\d+) mutants", text.replace("\n#", ""))[1]

    assert mutants(lambda x: reference(x) if x.size > 1 else x) == mutants(reference)


def test_a_wider_result_fails(exported):
    def kernel(x, weight):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight

    file = loaded(exported[1])
    assert not fails(file, kernel)
    assert fails(file, lambda x, weight: kernel(x, weight).astype(float))


def test_small_faults_in_16_bits():
    def kernel(x, store=np.float16, skipped=0):
        total = np.where(abs(x) < skipped, 0, x).sum(-1, float)
        return store(total)

    def truncated(y):
        near = np.float16(y)
        return np.where(abs(near) > abs(y), np.nextafter(near, np.float16(0)), near)

    x = np.random.default_rng(0).standard_normal((2, 4)).astype("f2")
    sizes = {"x.0": [17, 1025], "x.1": [300]}
    found = us.check(lambda x: kernel(x), lambda x: x.sum(-1), x, sizes=sizes, values=["tiny"], layouts=[])
    file = loaded(found.export("pytest"))
    assert "17x300 float16" in file["CASES"]
    assert not fails(file, kernel)
    assert fails(file, lambda x: kernel(x, store=truncated))
    assert fails(file, lambda x: kernel(x, skipped=2**-12))


def test_large_inputs_are_rounded_though_they_are_whole_numbers():
    inputs = Inputs.of(torch.tensor([[200.0, 201.0, 199.0], [150.0, 152.0, 151.0]]).bfloat16())
    side = bound_to(as_spec(lambda x: x.log_softmax(-1), {}).definition, inputs)
    output = ExpectedOutput(record(side, inputs, FLOATS["bfloat16"]), inputs, inputs.arrays[0].dtype)
    assert np.median(output.noise) > 0.1  # the inputs' ULP is 1


def test_the_text_is_shown_as_its_opening_comment(exported):
    assert repr(exported[1]) == exported[1].partition("\nimport pytest")[0]


def test_bad_arguments_are_refused(exported):
    found, _, _ = exported
    with pytest.raises(us.UlpscopeError, match="format"):
        found.export("csv")


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, dy):
        return dy * (2 if os.environ.get("REPAIRED") else 2.5)


def wrong_backward(x):
    return Doubled.apply(x.sigmoid())


def test_a_wrong_gradient_in_bfloat16(monkeypatch):
    x = torch.randn(40, generator=torch.Generator().manual_seed(0)).bfloat16()
    found = us.check(wrong_backward, lambda x: 2 * x.sigmoid(), (x,), sizes=[40], values=[], layouts=[])
    file = loaded(text := found.export("pytest"))
    assert claimed(text) == {("kernel", "40 bfloat16 backward")}
    file["verify"]("40 bfloat16", "kernel")
    with pytest.raises(AssertionError, match=r"error of the gradient for x is .* worst is at \[\d+\]"):
        file["verify"]("40 bfloat16 backward", "kernel")
    monkeypatch.setenv("REPAIRED", "1")
    file["verify"]("40 bfloat16 backward", "kernel")


def step(weights, momentum, gradient, rate):
    momentum[...] = 0.9 * momentum + gradient
    weights -= rate * momentum


def test_results_that_are_written_in_place():
    rng = np.random.default_rng(0)
    example = {name: rng.standard_normal(9, "f4") for name in ("weights", "momentum", "gradient")}
    example["rate"] = 0.25
    file = loaded(us.check(step, step, example, sizes=[9], values=[], layouts=[]).export("pytest"))
    (case,) = file["CASES"].values()
    assert (case.writable, len(case.outputs)) == ([0, 1], 2)
    file["verify"](*file["CASES"], "kernel")
    assert fails(file, lambda weights, momentum, gradient: weights)

"""A real second interpreter, and real crashes."""

import concurrent.futures
import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.explorer import shown
from helpers.moody import moody

import ulpscope as us
from ulpscope._arrays.formats import DTYPES, bits_of
from ulpscope._arrays.frameworks.bits import is_held_as_bits
from ulpscope._sides import environments


def process(x):
    import os

    return os.getpid()


def test_every_failure_is_a_row_and_the_sweep_goes_on(bare):
    frame = us.sweep("sum", [us.on(bare, moody)], [(n,) for n in range(1, 9)], draws=1).frame
    statuses = ["ok", "raised", "crashed", "timed_out", "unsupported", "crashed", "raised", "ok"]
    assert list(frame["status"]) == statuses
    for row, reason in (
        (1, "ValueError: two"),
        (2, "SIGSEGV"),
        (3, "within 3 s"),
        (5, "7: RuntimeError: last words"),
    ):
        assert reason in frame["reason"][row]
    assert frame["grade"].iloc[-1] == "sound"


def test_a_crash_blames_nobody(bare):
    verdict = us.diagnose(us.on(bare, moody), "numpy", np.ones(3), "sum")
    assert (verdict.culprit, verdict.actual.status) == ("undecided", "crashed")


def test_the_worker_persists_and_is_replaced_if_killed(bare):
    side = us.on(bare, process)
    first = int(side(np.ones(1)))
    assert first == side(np.ones(1)) != os.getpid()
    os.kill(first, signal.SIGKILL)
    os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
    assert side(np.ones(1)) != first


def test_an_interrupt_leaves_no_stale_answer(bare, request):
    # A process that a shell starts in the background ignores SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    side = us.on(bare, moody)
    side(np.ones(1))
    threading.Timer(0.3, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        side(np.ones(4))
    assert side(np.ones(8)) == 8


def test_the_other_interpreter_has_no_ulpscope(bare, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(us.__file__).parent.parent))
    with pytest.raises(us.UlpscopeError, match="No module named 'ulpscope'"):
        us.on(bare, "ulpscope:exact")(np.ones(1))


def test_start_up_noise_and_variables(home, tmp_path, bare_python):
    wrapper = tmp_path / "python"
    wrapper.write_text(f'#!/bin/sh\nprintf welcome\nexec "{bare_python}" "$@"\n')
    wrapper.chmod(0o755)
    environments.add("loud", python=str(wrapper), variables={"ULPSCOPE_EMULATOR": "some"})
    verdict = us.diagnose("loud", "exact", np.ones(3), "sum")
    assert verdict.culprit == "neither"
    assert "emulated" in verdict.actual.side


def test_a_vanished_interpreter_is_named(home, tmp_path, bare_python):
    wrapper = tmp_path / "python"
    wrapper.write_text(f'#!/bin/sh\nexec "{bare_python}" "$@"\n')
    wrapper.chmod(0o755)
    environments.add("gone", python=str(wrapper))
    wrapper.unlink()
    with pytest.raises(us.UlpscopeError, match="does not start"):
        us.diagnose("gone", "exact", np.ones(3), "sum")


@pytest.mark.parametrize("backend", ["numpy", "torch", "paddle"])
def test_every_bit_makes_the_round_trip(backend, request):
    if backend == "paddle":
        request.getfixturevalue("paddle")
    side, rng = us.on(f"local:{backend}", lambda x: x), np.random.default_rng(0)
    module = pytest.importorskip("ml_dtypes" if backend == "numpy" else backend)
    for name in DTYPES:
        is_held = not is_held_as_bits(name) or (
            hasattr(module, name) and (backend, name[-4:]) != ("torch", "int4")
        )
        if is_held and not (backend == "paddle" and name in ("uint16", "uint32", "uint64")):
            dtype = DTYPES[name]
            top = 2 if name == "bool" else 2 ** min(bits_of(dtype), 8)
            whole = rng.integers(0, top, (6, 4 * dtype.itemsize), "uint8").view(dtype)
            for x in (whole, whole.T[::-1], whole[:0], whole[0, 0, ...]):
                result = side(x)
                assert (result.dtype, result.shape, result.tobytes()) == (dtype, x.shape, x.tobytes())


def test_a_format_that_the_interpreter_lacks_is_unsupported(bare):
    assert set(us.sweep("sum", [bare], [(3,)], "bfloat16", draws=1).frame["status"]) == {"unsupported"}


def test_an_environment_gives_what_this_process_gives(bare):
    here, there = (us.sweep("mean", [side], draws=5).frame["max_ulp"] for side in ("numpy", bare))
    assert list(here) == list(there)
    assert (
        us.calibrate(
            bare, "numpy", lambda rng: rng.random(9), "sum", portable=False, draws=10, fresh_draws=10
        ).rtol
        == 0
    )
    panel = us.explore("sum", sides=[bare, "exact"], draws=10)
    assert "(bare" in shown(panel)


def test_executors_share_no_pipe(bare):
    alone = list(us.sweep("sum", [bare], draws=20).frame["max_ulp"])
    pools = (
        concurrent.futures.ThreadPoolExecutor(3),
        concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")),
    )
    for pool in pools:
        with pool:
            assert list(us.sweep("sum", [bare], draws=20, executor=pool).frame["max_ulp"]) == alone


def test_a_function_that_cannot_travel_is_refused_at_once(bare):
    table = np.ones(3)
    with pytest.raises(us.UlpscopeError, match="depends on table"):
        us.on(bare, lambda x: x + table)


def test_a_test_is_exported_from_an_environment(bare, python, tmp_path, bare_python):
    t = us.calibrate(bare, "exact", lambda rng: rng.random(9), "sum", draws=20, fresh_draws=0)
    t.export("pytest", tmp_path / "test_it.py")
    assert "3 passed" in python("-m", "pytest", interpreter=sys.executable).stdout


@pytest.mark.parametrize("side", ["torch:cuda:63", "local:torch:cuda:63", "paddle:cuda:63"])
def test_an_absent_device_is_unsupported(side, request):
    if "paddle" in side:
        request.getfixturevalue("paddle")
    verdict = us.diagnose(side, "exact", np.ones(3), "sum")
    assert (verdict.culprit, verdict.actual.status) == ("undecided", "unsupported")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("side", ["torch:cuda", "local:torch:cuda:0"])
def test_cuda_sides(side):
    assert us.on(side, lambda t: t.is_cuda)(np.ones(1))
    frame = us.sweep("unfold", [side], dtypes=["float32", "bfloat16"], draws=3, grad=True).frame
    assert set(frame["status"]) == {"ok"}
    assert torch.cuda.get_device_name(0) in frame["build"][0]

"""Workers end with their caller, and compute as it does."""

import multiprocessing
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest
import torch

import ulpscope as us

CALLER = """
import ctypes, multiprocessing, os, sys
from concurrent.futures import ProcessPoolExecutor
import ulpscope as us
from ulpscope._experiments.sweep import processes

def stuck(x):
    with open(PID_FILE, "w") as pipe:
        pipe.write(str(os.getpid()))
    ctypes.PyDLL(None).sleep(120)  # keeps the GIL

PID_FILE = sys.argv[2]
if __name__ == "__main__":
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    us.sweep("exp", [stuck], "3", draws=1, executor=pool if sys.argv[1] == "pool" else processes(1))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a worker that keeps the GIL")
@pytest.mark.parametrize("where", ["jobs", "pool"])
def test_sigterm_ends_a_worker_that_is_stuck_in_c(tmp_path, where):
    (script := tmp_path / "caller.py").write_text(CALLER)
    (said := tmp_path / "pid").touch()
    with subprocess.Popen([sys.executable, script, where, said], stderr=subprocess.DEVNULL) as caller:
        while not said.read_text():
            with pytest.raises(subprocess.TimeoutExpired):
                caller.wait(0.1)
        worker = psutil.Process(int(said.read_text()))
        caller.send_signal(signal.SIGTERM)
    for _ in range(100):
        if not psutil.wait_procs([worker], 0.1)[1] or worker.status() == psutil.STATUS_ZOMBIE:
            return
    worker.kill()
    pytest.fail("the worker outlived its caller")


def test_workers_with_other_torch_settings_are_refused():
    changes = [
        (torch.backends.mkldnn, "enabled", False, "mkldnn.enabled"),
        (torch.backends.cudnn, "allow_tf32", False, "cudnn"),
    ]
    if hasattr(torch.backends.mkldnn, "matmul"):
        changes.append((torch.backends.mkldnn.matmul, "fp32_precision", "bf16", "matmul.fp32_precision"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:

        def sweep():
            return us.sweep("matmul", ["torch"], "2x2", "float32", draws=1, executor=pool)

        for owner, name, value, named in changes:
            before = getattr(owner, name)
            try:
                setattr(owner, name, value)
                with pytest.raises(us.UlpscopeError, match=f"differs from this process in torch.*{named}"):
                    sweep()
            finally:
                setattr(owner, name, before)
        with torch.autocast("cpu"), pytest.raises(us.UlpscopeError, match="autocast"):
            sweep()
        assert sweep().frame["grade"].tolist() == ["sound"]

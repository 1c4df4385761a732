import json
import multiprocessing
import os
import pickle
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from click.testing import CliRunner
from helpers.explorer import shown

import ulpscope as us
from ulpscope._experiments.sweep import processes
from ulpscope._experiments.sweep.digest import Digest
from ulpscope._operators.lookup import DEFINED
from ulpscope._ui.cli import main

ROOT = Path(__file__).parents[2]
# What the side does is set by files beside it, so that its code stays the same from run to run.
KERNELS = """
import os, pathlib, signal, time
import numpy as np

HERE = pathlib.Path(__file__).parent

def total(x):
    with open(HERE / "calls", "a") as log:
        log.write(f"{os.getpid()}\\n")
    if x.size == 7 and (HERE / "hang").exists():
        (HERE / "hanging").touch()
        time.sleep(600)
    if x.size == 7 and (HERE / "die once").exists():
        (HERE / "die once").unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return np.sum(x)

def deadly(x):
    if x.size == 7:
        os.kill(os.getpid(), signal.SIGKILL)
    return np.sum(x)
"""
COMMAND = "sweep sum --sides numpy,work.py:total --shapes 5,7,9 --draws 20 --out rows"


def small(**options):
    plan = {"op": "sum", "sides": ["numpy", "exact"], "shapes": "5,7,9", "draws": 20}
    return us.sweep(**plan | options)


def same(first, second):
    pd.testing.assert_frame_equal(first.frame, second.frame, check_exact=True)


def shell(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    raise TimeoutError


def calls():
    found = Path("calls").read_text().split() if Path("calls").exists() else []
    Path("calls").unlink(missing_ok=True)
    return len(found)


@pytest.fixture
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("work.py").write_text(KERNELS)
    return runpy.run_path(str(tmp_path / "work.py"), run_name="work")


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    options = {"threads_per_worker": 2, "host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    options |= {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    import dask

    with (
        # Dask writes its workers' settings into the environment.
        pytest.MonkeyPatch.context() as patch,
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
    ):
        for name, value in dask.config.get("distributed.nanny.pre-spawn-environ").items():
            patch.setenv(name, os.environ.get(name, str(value)))
        patch.setenv("PYTHONHASHSEED", "1")
        with (
            distributed.LocalCluster(n_workers=2, silence_logs=60, **options) as cluster,
            distributed.Client(cluster, set_as_default=False) as client,
        ):
            yield client


def stoppable(stop):
    """A side that stands in for Ctrl-C at shape 7, while the file `stop` exists."""

    def total(x):
        if x.size == 7 and stop.exists():
            raise KeyboardInterrupt
        return np.sum(x)

    return total


@pytest.fixture
def begun(tmp_path):
    """The arguments of a sweep that was stopped after 20 of its 60 cases."""
    (stop := tmp_path / "stop").touch()
    options = {"sides": ["numpy", stoppable(stop)], "out": tmp_path / "rows"}
    with pytest.raises(KeyboardInterrupt):
        small(**options)
    stop.unlink()
    return options


class OnlyMaps:
    def map(self, function, items):
        return [function(item) for item in items]


def test_every_executor_gives_the_serial_rows(client):
    scale = 3
    options = {"sides": ["numpy", "exact", lambda x: np.sum(x * scale) / scale], "seed": [4, 1], "draws": 6}
    serial = small(**options)
    with ThreadPoolExecutor(3) as threads:
        for executor in (threads, OnlyMaps(), processes(2), client, client.get_executor()):
            found = small(**options, executor=executor)
            same(found, serial)
            assert (found.machine, found.versions) == (serial.machine, serial.versions)


def test_threads_do_not_share_a_precision():
    options = {"op": "matrix_rank", "shapes": "4x4", "distributions": "near_singular", "draws": 20}
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            for each in (options, {"op": "mean", "dtypes": ["int32", "float64"], "scales": 1e6, "draws": 6}):
                same(small(**each, executor=threads), small(**each))
    finally:
        sys.setswitchinterval(interval)


def test_own_operators_gradients_and_environments_travel(client, bare):
    power = 3
    try:
        cube = us.define("cube", lambda x, shift=0: x**power + shift, elementwise=True)
        for options in (
            {"op": cube, "sides": [lambda x, shift: x**3 + shift], "shift": 2},
            {"sides": [lambda x, dy: np.full_like(x, dy)], "grad": True},
            {"sides": [bare, us.on(bare, lambda x: x.sum())]},
        ):
            serial = small(**options, draws=2)
            assert set(serial.frame["grade"]) == {"sound"}
            same(small(**options, draws=2, executor=client), serial)
    finally:
        del DEFINED["cube"]


def test_workers_run_the_callers_code_and_not_what_they_have_imported(client, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "tuned.py").write_text("FACTOR = [1]\ndef total(x):\n    return x.sum() * FACTOR[0]\n")
    import tuned

    try:
        assert set(small(sides=[tuned.total], executor=client).frame["grade"]) == {"sound"}
        client.run(exec, f"import sys; sys.path.append({str(tmp_path)!r}); import tuned")
        tuned.FACTOR[0] = 2
        assert set(small(sides=[tuned.total], executor=client).frame["grade"]) == {"faulty"}
    finally:
        del sys.modules["tuned"]


def test_a_side_that_cannot_travel_is_refused_at_once(client, tmp_path):
    lock = threading.Lock()
    for executor in (client, processes(1)):
        with pytest.raises(us.UlpscopeError, match=r"cannot be sent to another process.*lock"):
            small(sides=[lambda x: lock and x.sum()], executor=executor, out=tmp_path / "rows")
    assert list(tmp_path.iterdir()) == []


def test_the_workers_machine_is_recorded_and_a_mixture_refused(client):
    setting, workers = "import os; os.environ['MKL_CBWR'] = 'COMPATIBLE'", list(client.nthreads())
    try:
        client.run(exec, setting, workers=workers[:1])
        with pytest.raises(us.UlpscopeError, match="workers differ in MKL_CBWR"):
            small(executor=client, draws=1000)
        client.run(exec, setting)
        assert small(executor=client).machine["MKL_CBWR"] == "COMPATIBLE"
    finally:
        client.run(exec, "import os; os.environ.pop('MKL_CBWR', None)")


def test_a_worker_with_another_version_is_refused(client):
    client.run(exec, "import numpy; numpy.__version__ += '.post9'")
    try:
        with pytest.raises(us.UlpscopeError, match=r"differs from this process in numpy .*post9"):
            small(executor=client)
    finally:
        client.run(exec, "import numpy; numpy.__version__ = numpy.__version__.removesuffix('.post9')")


def test_a_lost_dask_worker_loses_no_row(client, work):
    Path("die once").touch()
    done = shell(f"{COMMAND} --scheduler {client.scheduler.address}")
    assert done.exit_code == 0, done.output
    assert not Path("die once").exists()
    same(us.load("rows"), small(sides=["numpy", work["total"]]))
    client.wait_for_workers(2)


@pytest.mark.parametrize("where", ["pool", "dask"])
def test_a_side_that_kills_its_process_is_a_row(request, work, where):
    options = {"sides": ["numpy", work["deadly"]], "draws": 1}
    if where == "pool":
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with pool, pytest.warns(us.UlpscopeWarning, match="goes on in processes of its own"):
            found = small(**options, executor=pool)
    else:
        found = small(**options, executor=request.getfixturevalue("client"))
    assert found.frame["status"].tolist() == ["ok", "ok", "ok", "crashed", "ok", "ok"]
    assert found.frame["reason"][3] == "crashed: killed by SIGKILL"
    assert found.frame["magnitude"][3] == found.frame["magnitude"][2]


@pytest.mark.parametrize("stop", ["SIGKILL", "SIGINT"])
def test_a_killed_command_leaves_no_process_and_resumes(work, stop):
    Path("hang").touch()
    start = "import signal; signal.signal(2, signal.default_int_handler); import ulpscope.__main__"
    command = psutil.Popen([sys.executable, "-c", start, *COMMAND.split(), "-j", "1"], stderr=subprocess.PIPE)
    try:
        until(lambda: Path("hanging").exists() and len(list(Path("rows").rglob("*.parquet"))) > 3)
        second = shell(COMMAND)
        assert (second.exit_code, "Another sweep is writing" in second.output) == (2, True)
        # From Python 3.14, the progress bar's lock brings a tracker process along.
        (child,) = (each for each in command.children() if "resource_tracker" not in str(each.cmdline()))
        command.send_signal(getattr(signal, stop))
        said = command.communicate()[1]
    finally:
        if command.poll() is None:
            command.kill()
    if stop == "SIGINT":
        assert (command.returncode, said) == (130, b"Stopped. The same command resumes the sweep.\n")
    until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    with pytest.warns(us.UlpscopeWarning, match="unfinished"):
        missing = us.load("rows").missing
    Path("hang").unlink()
    calls()
    assert shell(COMMAND).exit_code == 0
    # One more run shows which tensors the function takes, and at most one per shape if it is a black box.
    assert missing + 1 <= calls() <= missing + 4 < 60
    same(us.load("rows"), small(sides=["numpy", work["total"]]))
    assert os.listdir("rows") == ["sweep.parquet"]


def test_a_full_disk_is_one_line_and_the_sweep_resumes(tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    # The limit would cut compiled modules short.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    whole, path = small(draws=60, out=tmp_path / "whole.parquet"), tmp_path / "full" / "s.parquet"
    line = f"sweep sum --sides numpy,exact --shapes 5,7,9 --draws 60 --out {path}"
    before, size = resource.getrlimit(resource.RLIMIT_FSIZE), (tmp_path / "whole.parquet").stat().st_size
    # It is stopped at the first write, at a part, and at the last write.
    for limit in (100, 10_000, size - 500):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
        try:
            full = shell(line)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        assert full.exit_code == 2
        assert re.fullmatch(r"Error: Cannot write .*: File too large\.( .*resumes\.)?\n", full.output)
    assert f"write {path}:" in full.output
    assert shell(line).exit_code == 0
    same(us.load(path), whole)
    assert os.listdir(path.parent) == ["s.parquet"]


def test_a_finished_sweep_is_not_run_again(tmp_path):
    seen = []
    options = {"sides": [lambda x: seen.append(1) or x.sum()], "out": tmp_path / "s.parquet"}
    first, before = small(**options), contents(tmp_path)
    # One more run shows which tensors it takes, and at most one per shape if it is a black box.
    assert 61 <= (runs := len(seen)) <= 64
    same(small(**options), first)
    assert (len(seen), contents(tmp_path)) == (runs, before)
    same(small(**options, overwrite=True), first)
    assert len(seen) == 2 * runs


@pytest.mark.parametrize("finished", [False, True], ids=["begun", "finished"])
def test_a_different_sweep_is_refused(begun, tmp_path, finished, monkeypatch):
    if finished:
        small(**begun)
    before = contents(tmp_path)

    def total(x):
        return np.sum(x[::-1])

    for change, why in (
        ({"op": "mean"}, "op"),
        ({"axis": 0}, "params"),
        ({"sides": ["numpy"]}, "sides"),
        ({"shapes": "5,9,7"}, "shapes"),
        ({"dtypes": "float32"}, "dtypes"),
        ({"distributions": "normal"}, "distributions"),
        ({"scales": 2}, "scales"),
        ({"seed": 1}, "seed"),
        ({"draws": 21}, "draws 20, not 21"),
        ({"sides": ["numpy", total]}, "the side total has changed"),
    ):
        with pytest.raises(us.UlpscopeError, match=f"different sweep.*{why}"):
            small(**begun | change)
    monkeypatch.setattr(np, "__version__", "1.0")
    with pytest.raises(us.UlpscopeError, match=r"different sweep.*numpy"):
        small(**begun)
    assert contents(tmp_path) == before


def test_overwriting_keeps_the_old_rows_until_the_new_are_whole(begun, tmp_path):
    old = small(out=begun["out"], draws=1, overwrite=True)
    (tmp_path / "stop").touch()
    with pytest.raises(KeyboardInterrupt):
        small(**begun, overwrite=True)
    with pytest.warns(us.UlpscopeWarning, match="earlier rows"):
        same(us.load(begun["out"]), old)
    (tmp_path / "stop").unlink()
    same(small(**begun, overwrite=True), small(sides=begun["sides"]))
    assert os.listdir(begun["out"]) == ["sweep.parquet"]


def test_damaged_parts_run_again_and_other_files_stay(begun):
    folder = begun["out"] / "sweep.parquet.parts"
    parts = sorted(folder.iterdir())
    parts[0].write_bytes(b"")
    parts[1].write_bytes(parts[1].read_bytes()[:-9])
    parts[2].write_bytes(parts[2].read_bytes().replace(b"uniform", b"unifork"))
    parts[3].unlink()
    shutil.copy(parts[4], folder / f"000000050-000000051-{parts[4].name[-16:]}")
    mine = {path: b"mine" for path in (folder / "notes.parquet", begun["out"] / ".hidden.partial")}
    for path, data in mine.items():
        path.write_bytes(data)
    with pytest.warns(us.UlpscopeWarning, match="4 of the saved parts"):
        same(small(**begun), small(sides=begun["sides"]))
    assert {
        path: data for path, data in contents(begun["out"]).items() if path.name != "sweep.parquet"
    } == mine


def test_parts_that_outlive_the_finished_file_are_cleared(begun, tmp_path):
    folder = begun["out"] / "sweep.parquet.parts"
    shutil.copytree(folder, tmp_path / "kept")
    whole = small(**begun)
    shutil.copytree(tmp_path / "kept", folder)
    same(small(**begun), whole)
    assert os.listdir(begun["out"]) == ["sweep.parquet"]


def test_an_unfinished_sweep_says_so_wherever_it_goes(begun, tmp_path):
    with pytest.warns(us.UlpscopeWarning, match="unfinished, with 40 cases to go"):
        part, panel = us.load(begun["out"] / "sweep.parquet"), us.explore(begun["out"])
    pd.testing.assert_frame_equal(part.frame, small(sides=begun["sides"]).frame[:40])
    assert "unfinished: 40 more" in str(part)
    assert "unfinished: 40 more" in shown(panel)
    part.save(tmp_path / "copy.parquet")
    with pytest.warns(us.UlpscopeWarning, match="unfinished"):
        assert us.load(tmp_path / "copy.parquet").to_dict()["missing"] == 40


def test_the_stored_parts_open():
    with pytest.warns(us.UlpscopeWarning, match="unfinished"):
        sweep = us.load(ROOT / "tests/stored/sweep_parts_v1")
    assert (sweep.missing, sweep.frame["draw"].tolist()) == (3, [0, 0, 1, 1, 2, 2])
    assert np.abs(sweep.inputs(4)[0]).sum() == sweep.frame["norm"][4]


def test_a_result_outlives_its_file_and_sums_up_without_reading_it(tmp_path):
    options = {"dtypes": ["float16", "float32"], "sides": ["numpy", lambda x: 1 / 0]}
    stored, held = small(**options, out=tmp_path / "rows"), small(**options)
    shutil.rmtree(tmp_path / "rows")
    assert str(stored) == str(held)
    assert "frame" not in vars(stored)
    assert json.dumps(pickle.loads(pickle.dumps(stored)).to_dict()) == json.dumps(held.to_dict())


def test_what_cannot_be_shown_to_be_the_same_is_refused(tmp_path):
    numbers = (n for n in range(3))
    options = {"sides": [lambda x: numbers and x.sum()], "draws": 1, "out": tmp_path / "a"}
    with pytest.warns(us.UlpscopeWarning, match=r"cannot be resumed.*generator"):
        small(**options).save(tmp_path / "b")
    with pytest.raises(us.UlpscopeError, match="the side lambda cannot be shown to be the same"):
        small(**options)
    with pytest.raises(us.UlpscopeError, match="without a record of the code"):
        small(**options | {"out": tmp_path / "b"})


@pytest.mark.parametrize(
    "text",
    [
        "f = lambda x: x * {}",
        "K = {}\nf = lambda x: x * K",
        "def f(x, k={}): return x * k",
        "f = (lambda k: lambda x: x * k)({})",
        "def g(x): return [y * {} for y in x]\ndef f(x): return g(x) if len(x) else f(x)",
        "import numpy as np\nW = {{'a': [np.full(9999, {})]}}\nf = lambda x: x * W['a'][0]",
        "import numpy as np, functools\nf = functools.partial(np.sum, axis={})",
        "import numpy as np\nf = [np.sin, np.cos, np.tan][{}]",
        "import functools\n@functools.cache\ndef g(): return {}\nf = lambda x: x * g()",
        "class A:\n  @property\n  def k(self): return {}\n  def m(self, x): return x * self.k\nf = A().m",
        "import dataclasses\n@dataclasses.dataclass\nclass A:\n  k: int\nf = A({})",
        "import enum\nclass A(enum.Enum):\n  k = {}\nf = lambda x: x * A.k.value",
        "import numpy as np, re\nR = np.random.default_rng({}), re.compile('a')\nf = lambda x: R",
        "import types\nm = types.ModuleType('m')\nm.k = {}\nf = lambda x: x * m.k",
        "__name__, __file__ = 'json', 'json.py'\nK = {}\nf = lambda x: x * K",
    ],
    ids=range(15),
)
def test_a_digest_follows_what_a_function_computes(text):
    def digest(k, before=""):
        exec(before + text.format(k), scope := {"__name__": __name__})
        return Digest(scope["f"]).value

    assert None is not digest(1) == digest(1, "# a comment\n\n") != digest(2)


def test_a_changed_module_behind_an_import_is_a_different_sweep(work, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("outer.py").write_text("def total(x):\n    from inner import K\n    return x.sum() * K\n")
    codes = []
    for k in (1, 1, 2):
        Path("inner.py").write_text(f"K = {k}\n")
        codes.append(shell("sweep sum --sides outer.py:total --draws 1 --out rows").exit_code)
        del sys.modules["inner"]
    assert codes == [0, 0, 2]


def test_bad_ways_to_run_exit_with_one_line(client, monkeypatch):
    monkeypatch.setattr("ulpscope._experiments.sweep.executors._CONNECT_SECONDS", 0.3)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for flags, cause in (
            ("--jobs 0", "at least 1"),
            (f"--jobs 2 --scheduler {client.scheduler.address}", "not both"),
            ("--scheduler=", "address"),
            ("--scheduler 127.0.0.1:abc", "Cannot reach"),
            (f"--scheduler nonsense://127.0.0.1:{unused.getsockname()[1]}", "Cannot reach"),
            (f"--scheduler 127.0.0.1:{unused.getsockname()[1]}", "Cannot reach"),
        ):
            result = shell(f"sweep sum --sides numpy {flags}")
            assert (result.exit_code, result.output.count("\n"), cause in result.output) == (2, 1, True)


def test_without_dask_the_remedy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "pip install distributed" in shell("sweep sum --sides numpy --scheduler=").output


@pytest.mark.parametrize("path", ["'k.npy'", "FOLDER / 'k.npy'", "f'{FOLDER}/k.npy'", "f'{x.size}.npy'"])
def test_a_file_named_in_the_code_is_part_of_a_function(path, tmp_path, monkeypatch):
    (folder := tmp_path / "weights").mkdir()
    monkeypatch.chdir(tmp_path if "FOLDER" in path else folder)
    exec(f"f = lambda x: x * np.load({path})", scope := {"__name__": __name__, "np": np, "FOLDER": folder})
    digests = []
    for k in (1, 1, 2):
        np.save(folder / "k.npy", k)
        digests.append(Digest(scope["f"]).value)
    assert digests == [None] * 3 if "size" in path else None is not digests[0] == digests[1] != digests[2]


def test_the_shell_says_whether_a_finished_sweep_runs_again(work):
    line = "sweep sum --sides numpy --draws 1 --out rows"
    assert "nothing was run" not in shell(line).output and "nothing was run" in shell(line).output
    assert "--overwrite runs the sweep again" in shell(f"{line} --overwrite").output

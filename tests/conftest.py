import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from hypothesis import settings
from packaging.version import Version

from ulpscope._sides import environments
from ulpscope._sides.side import library

pytest.register_assert_rewrite("helpers")
matplotlib.use("Agg")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("quick")

# These tests expect what only newer releases do: NumPy 2's scalars, and Paddle's later operators.
NEWER = {
    ("numpy", "2"): (
        "test_outcomes_and_tracebacks_are_the_same",
        "test_findings",
        "test_only_the_pair_that_failed",
        "test_the_verdict_whichever_side_comes_first[type_semantics-scalar_does_not_promote",
        "test_what_the_libraries_print",
    ),
    ("paddlepaddle", "3.3"): (
        "test_a_translation_means_what_both_libraries_compute[Tensor.__eq__(T[]c",
        "test_every_api_exists",
        "test_a_file_gives_one_row_per_case",
    ),
}


def pytest_runtest_setup(item):
    for (package, least), names in NEWER.items():
        for found in metadata.distributions(name=package) if item.name.startswith(names) else ():
            if Version(found.version) < Version(least):
                pytest.skip(f"it needs {package} {least}")


def pytest_make_parametrize_id(val, argname):
    """Keep bytes out of test names: archives hold the time, and parallel workers must agree on the names."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session")
def paddle():
    try:
        return library("paddle")
    except ValueError as error:
        pytest.skip(str(error))


@pytest.fixture
def original():
    """The input of Paddle's matrix_exp test."""
    return np.random.RandomState(123).random((5, 5))


@pytest.fixture
def flush_to_zero():
    """Call it to switch flushing on, once the test has built its subnormals."""
    import torch

    yield lambda: torch.set_flush_denormal(True) or pytest.skip("this processor cannot flush subnormals")
    torch.set_flush_denormal(False)


@pytest.fixture(scope="session", autouse=True)
def own_home(request, tmp_path_factory):
    """Only the tests of the old builds see the user's environments."""
    with pytest.MonkeyPatch.context() as patch:
        if request.config.option.markexpr != "builds":
            patch.setenv("ULPSCOPE_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def only_numpy(tmp_path_factory):
    """A folder that offers NumPy and nothing else."""
    folder = tmp_path_factory.mktemp("packages")
    for part in Path(np.__file__).parent.parent.glob("numpy*"):
        (folder / part.name).symlink_to(part)
    return folder


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory, only_numpy):
    """A second interpreter, which has NumPy but neither ulpscope nor ml_dtypes."""
    folder = tmp_path_factory.mktemp("bare") / "a venv"
    venv.create(folder, symlinks=True)
    (next(folder.glob("lib/*/site-packages")) / "numpy.pth").write_text(str(only_numpy))
    return str(folder / "bin/python")


@pytest.fixture(scope="session")
def core_python(tmp_path_factory):
    """An interpreter with this one's packages, less the frameworks and JupyterLab."""
    folder = tmp_path_factory.mktemp("core")
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for part in Path(sysconfig.get_path("purelib")).iterdir():
        if not part.name.startswith(("torch", "paddle", "jax", "onnx", "transformers", "jupyterlab")):
            (packages / part.name).symlink_to(part)
    return str(folder / "bin/python")


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("ULPSCOPE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def bare(home, bare_python):
    return environments.add("bare", python=bare_python, timeout=3).name


@pytest.fixture
def python(tmp_path):
    """Runs a script or module in the test's folder."""

    def run(*arguments, interpreter=sys.executable, **variables):
        command = [interpreter, *map(str, arguments)]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )

    return run


@pytest.fixture(autouse=True)
def settable_torch_flags():
    """Importing torch's own test utilities freezes its backends' flags for the rest of the process."""
    if "torch.testing._internal.common_utils" not in sys.modules:
        yield
        return
    with sys.modules["torch.backends"].__allow_nonbracketed_mutation():
        yield

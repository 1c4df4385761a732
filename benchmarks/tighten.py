"""Tightens a copy of some of SciPy's tests, and runs them patched on other builds and instruction sets.

    micromamba create -p DIR -c conda-forge python=3.11 scipy=VERSION pytest hypothesis mpmath
    python benchmarks/tighten.py [--python DIR/bin/python] [--keep FOLDER] [MODULE ...]

The other interpreter needs the same SciPy release, and no ulpscope.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.util import resolve_name
from pathlib import Path
from xml.etree import ElementTree

import scipy

MODULES = (
    "linalg/tests/test_matfuncs",
    "linalg/tests/test_basic",
    "special/tests/test_basic",
    "special/tests/test_orthogonal",
    "integrate/tests/test_quadrature",
    "interpolate/tests/test_rbf",
    "optimize/tests/test_minpack",
    "optimize/tests/test_slsqp",
    "stats/tests/test_morestats",
    "stats/tests/test_kdeoth",
    "stats/tests/test_mstats_basic",
    "spatial/tests/test_distance",
)
# SciPy's fixtures and markers. Some of its tests draw unseeded inputs, and stay so.
OPTIONS = ("-q", "-p", "no:cacheprovider", "-p", "scipy.conftest", "--import-mode=importlib", "--tb=line")
DESCRIBE = """
import json, numpy, scipy.linalg
from numpy._core._multiarray_umath import __cpu_dispatch__ as targets, __cpu_features__ as has
blas = scipy.show_config("dicts")["Build Dependencies"]["blas"]["name"]
print(json.dumps([scipy.__version__, numpy.__version__, blas, [name for name in targets if has[name]]]))
"""


def describe(python: str, variables: dict[str, str]) -> list:
    """The versions of SciPy and NumPy, the BLAS and its kernels, and the instruction sets that NumPy uses."""
    environment = os.environ | variables | {"OPENBLAS_VERBOSE": "2"}
    done = subprocess.run(
        [python, "-c", DESCRIBE], env=environment, capture_output=True, text=True, check=True
    )
    *versions, targets = json.loads(done.stdout)
    return [*versions, *set(re.findall(r"Core: (\w+)", done.stderr)), targets]


def avx512(python: str, variables: dict[str, str]) -> list[str]:
    return [name for name in describe(python, variables)[-1] if name.startswith(("AVX512", "X86_V4"))]


def copy_tests(modules: list[str], folder: Path) -> None:
    for module in modules:
        source = Path(scipy.__file__).parent / f"{module}.py"
        target = folder / f"{module}.py"
        target.parent.mkdir(parents=True, exist_ok=True)
        # The copy stands outside the package, and the other build may come without SciPy's test helpers.
        text, package = source.read_text("utf-8"), ".".join(("scipy", *Path(module).parent.parts))
        for relative in set(re.findall(r"from (\.[\w.]*) import", text)):
            name = resolve_name(relative, package)
            if name.startswith(f"{package}."):
                name = name.removeprefix("scipy.")
                shutil.copy(source.with_stem(name.rpartition(".")[2]), target.parent)
            text = text.replace(f"from {relative} import", f"from {name} import")
        target.write_text(text, "utf-8")
        if (data := source.parent / "data").is_dir() and not (target.parent / "data").exists():
            shutil.copytree(data, target.parent / "data")


def outcomes(python: str, variables: dict[str, str], folder: Path, *options: str) -> dict[str, str]:
    command = [python, "-B", "-m", "pytest", *OPTIONS, "--junitxml=outcomes.xml", *options]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode > 1:
        sys.exit(done.stdout[-3000:] + done.stderr)
    if options:
        print(*re.findall(r"(?m)^[\d,]+ comparisons at .*|^the patch .*(?:\n  .*)*", done.stdout), sep="\n")
    found = {}
    for case in ElementTree.parse(folder / "outcomes.xml").iter("testcase"):
        tags = {child.tag for child in case}
        outcome = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        found[f"{case.get('classname')}::{case.get('name')}"] = outcome
    return found


def trial(modules: list[str], other: str | None, folder: Path) -> None:
    off = {"NPY_DISABLE_CPU_FEATURES": " ".join(avx512(sys.executable, {}))}
    if avx512(sys.executable, off):
        sys.exit("NPY_DISABLE_CPU_FEATURES had no effect.")
    settings = {"The same build": (sys.executable, {})}
    if off["NPY_DISABLE_CPU_FEATURES"]:
        settings["NumPy's AVX-512 off"] = sys.executable, off
    settings["That, and OpenBLAS's SSE kernels"] = sys.executable, off | {"OPENBLAS_CORETYPE": "Nehalem"}
    if other:
        settings["The other build"] = other, {"PYTHONPATH": ""}
        if describe(other, {})[0] != scipy.__version__:
            sys.exit(f"{other} needs SciPy {scipy.__version__}.")
    plain, patched = folder / "plain", folder / "patched"
    copy_tests(modules, plain)
    copy_tests(modules, patched)
    before = outcomes(sys.executable, {}, plain, "--ulpscope-tighten=../tighten.diff")
    subprocess.run(["git", "apply", "../tighten.diff"], cwd=patched, check=True)
    if all((plain / f"{name}.py").read_bytes() == (patched / f"{name}.py").read_bytes() for name in modules):
        sys.exit("The patch changed nothing.")
    print(f"unpatched: {list(before.values()).count('passed'):,} of {len(before):,} tests pass")
    print("| Patched, on | SciPy, NumPy, BLAS, dispatch | Passed | Failed | Of those, pass unpatched |")
    for name, (python, variables) in settings.items():
        after = outcomes(python, variables, patched)
        failed = [test for test, outcome in after.items() if outcome == "failed"]
        unpatched = outcomes(python, variables, plain) if failed else {}
        broken = [test for test in failed if unpatched[test] == "passed"]
        passed = list(after.values()).count("passed")
        print(
            f"| {name} | {describe(python, variables)} | {passed:,} | {len(failed)} | {len(broken)} |",
            *broken,
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("modules", nargs="*", default=list(MODULES), metavar="MODULE")
    parser.add_argument("--python", help="an interpreter with another build of this SciPy")
    parser.add_argument("--keep", type=Path, help="work in this folder, and leave the copies and the patch")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        trial(given.modules, given.python, given.keep or Path(scratch))
